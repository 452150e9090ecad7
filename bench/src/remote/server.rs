//! `rsocket bench --server`, the server half: starts round servers for clients on other hosts.
//!
//! Clients are not authenticated. A client picks a built-in workload and a transport by name, and
//! two bounded numbers. Nothing else that it sends reaches a command line or an environment.

use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use socket2::{Domain, Socket, Type};

use super::protocol::{Channel, Reply, Request, RoundRequest, ServerHost, VERSION};
use crate::environment::{Environment, Machine, PreloadLists};
use crate::options::Options;
use crate::round::{self, GRACE_PERIOD, LocalServers, ServerControl};
use crate::workload::{self, Setup};
use crate::{report, sys};

const HELLO_TIMEOUT: Duration = Duration::from_secs(5);
/// The limit on a round, and on the upgrade wait before it.
const LONGEST_STEP: Duration = Duration::from_secs(60);
/// The limit on the size of a message times the connections.
const MOST_BUFFERED: usize = 256 << 20;
const LONGEST_SESSION: Duration = Duration::from_secs(3600);
/// The other settings name files and networks, which an unknown client must not learn.
const PUBLIC_SETTINGS: [&str; 3] = ["RSOCKET_MODE", "RSOCKET_PROVIDERS", "RSOCKET_UPGRADE"];

/// Serves clients one after another. Children die with the calling thread, so call it from the
/// main one.
pub fn serve(options: &Options, preload: &PreloadLists, log: &dyn Fn(&str)) -> Result<()> {
    let environment = Environment::new(preload, options.librdmacm.as_deref())?;
    let mut host = ServerHost {
        rsocket_version: env!("CARGO_PKG_VERSION").to_owned(),
        machine: Machine::inspect()?,
        settings: report::settings(),
        has_librdmacm: environment.librdmacm.is_some(),
    };
    host.settings
        .retain(|name, _| PUBLIC_SETTINGS.contains(&name.as_str()));
    sys::prepare_for_children();
    let port = options.port;
    let listener = match options.bind {
        Some(address) => TcpListener::bind((address, port))
            .with_context(|| format!("cannot listen on {}", SocketAddr::new(address, port)))?,
        None => listen_everywhere(port).with_context(|| format!("cannot listen on port {port}"))?,
    };
    writeln!(io::stdout(), "Listening on {}", listener.local_addr()?)?;
    loop {
        let (socket, client) = match listener.accept() {
            Ok(accepted) => accepted,
            Err(error) => {
                log(&format!("cannot accept a client: {error}"));
                thread::sleep(Duration::from_secs(1));
                continue;
            }
        };
        let client = client.ip().to_canonical();
        let mut was_welcomed = false;
        let result = Channel::new(socket).and_then(|mut channel| {
            let result = greet(&mut channel, &host).and_then(|()| {
                was_welcomed = true;
                run_rounds(&mut channel, environment.clone(), host.machine.server_cpu)
            });
            result.inspect_err(|error| {
                let reason = format!("{error:#}");
                // Sending fails if the client has gone.
                let _ = channel.send(&Reply::Refused { reason });
            })
        });
        match result.with_context(|| format!("dropped {client}")) {
            // A port scan, which is never welcomed, does not count for `--once`.
            result if options.once && was_welcomed => return result,
            Ok(()) => log(&format!("served {client}")),
            Err(error) => log(&format!("{error:#}")),
        }
    }
}

fn listen_everywhere(port: u16) -> io::Result<TcpListener> {
    let socket = match Socket::new(Domain::IPV6, Type::STREAM, None) {
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
            return TcpListener::bind((Ipv4Addr::UNSPECIFIED, port));
        }
        other => other?,
    };
    socket.set_only_v6(false)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())?;
    socket.listen(16)?;
    Ok(socket.into())
}

fn greet(channel: &mut Channel, host: &ServerHost) -> Result<()> {
    match channel.receive(HELLO_TIMEOUT)? {
        Some(Request::Hello { version: VERSION }) => channel.send(&Reply::Welcome(host.clone())),
        Some(Request::Hello { version }) => bail!(
            "the client speaks version {version} of the protocol, and the server version {VERSION}"
        ),
        Some(_) => bail!("the client did not begin with hello"),
        None => bail!("the client hung up without a word"),
    }
}

/// Serves one client's requests. No round's server is left running when this returns.
fn run_rounds(channel: &mut Channel, mut environment: Environment, cpu: usize) -> Result<()> {
    let [address, client] = channel.addresses()?;
    environment.peer = Some(client.ip());
    let mut servers = LocalServers::new(environment, cpu);
    let arrival = Instant::now();
    // When the round that is running must be over.
    let mut deadline: Option<Instant> = None;
    loop {
        let may_stay = arrival.elapsed() < LONGEST_SESSION;
        ensure!(may_stay, "a client may stay for {LONGEST_SESSION:?}");
        let left = deadline.map(|end| end.saturating_duration_since(Instant::now()));
        let reply = match (channel.receive(left.unwrap_or(GRACE_PERIOD))?, deadline) {
            (None, None) => return Ok(()),
            (None, Some(_)) => bail!("the client hung up during a round"),
            (Some(Request::Start(request)), None) => {
                let setup = validate(&request, address)?;
                // The client has a grace period to connect and one to upgrade. A third outlasts it.
                let waits = 3 * GRACE_PERIOD + Duration::from_millis(request.upgrade_wait_ms);
                servers.start(&setup).map(|port| {
                    deadline = Some(Instant::now() + waits + round::client_timeout(&setup));
                    Reply::Listening { port }
                })
            }
            (Some(Request::RestartCpuTime), Some(_)) => {
                servers.restart_cpu_time().map(|()| Reply::Restarted)
            }
            (Some(Request::Stop { client_failed }), Some(_)) => {
                deadline = None;
                servers.stop(client_failed).map(Reply::Stopped)
            }
            (Some(_), _) => bail!("a request came out of turn"),
        };
        channel.send(&reply.unwrap_or_else(|error| Reply::Failed {
            reason: format!("{error:#}"),
        }))?;
    }
}

fn validate(request: &RoundRequest, address: SocketAddr) -> Result<Setup> {
    let (name, transport, parameters) = (&request.workload, request.transport, request.parameters);
    let workload = workload::named(name)
        .filter(|workload| workload.crosses_hosts)
        .with_context(|| format!("{name:?} is not a workload that runs between hosts"))?;
    ensure!(
        workload.transports.contains(&transport) && transport.crosses_hosts(),
        "{name} does not run on {}",
        transport.name()
    );
    let size = parameters.message_bytes.unwrap_or(0);
    let count = parameters.connections;
    let is_size_allowed = workload.sizes.as_ref().is_some_and(|it| it.contains(&size));
    let counts = workload.connections.clone().unwrap_or(1..=1);
    ensure!(
        is_size_allowed && counts.contains(&count) && size * count <= MOST_BUFFERED,
        "{name} does not run between hosts with {count} connections and {size} bytes"
    );
    ensure!(
        Duration::from_millis(request.round_ms.max(request.upgrade_wait_ms)) <= LONGEST_STEP,
        "--seconds and --upgrade-wait may each be at most {}",
        LONGEST_STEP.as_secs()
    );
    Ok(Setup {
        workload,
        address,
        transport,
        parameters,
        duration: Duration::from_millis(request.round_ms),
        upgrade_wait: None,
        folder: Default::default(),
    })
}
