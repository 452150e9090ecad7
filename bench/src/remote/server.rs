//! The server half. A client picks a built-in workload and a transport by name, and two bounded
//! numbers. Nothing else that it sends reaches a command line or an environment.

use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::protocol::{Channel, Host, Reply, Request, VERSION};
use crate::environment::{Environment, PreloadLists};
use crate::machine::Machine;
use crate::options::Options;
use crate::round::{self, SLACK};
use crate::server::{LocalServers, Servers};
use crate::workload::{Setup, Workload};
use crate::{report, sys};

const HELLO_LIMIT: Duration = Duration::from_secs(5);
/// For a round, and for the wait before it.
const LONGEST_STEP: Duration = Duration::from_secs(60);
/// The size of a message, times the connections.
const MOST_BUFFERED: usize = 256 << 20;
const LONGEST_VISIT: Duration = Duration::from_secs(3600);
/// The other settings name files and networks, which are not a stranger's business.
const PUBLIC_SETTINGS: [&str; 3] = ["RSOCKET_MODE", "RSOCKET_PROVIDERS", "RSOCKET_UPGRADE"];

/// Serves clients one after another. Children die with the calling thread, so call it from the
/// main one.
pub fn serve(options: &Options, preload: &PreloadLists, log: &dyn Fn(&str)) -> Result<()> {
    let environment = Environment::new(preload, options.librdmacm.as_deref())?;
    let mut host = Host {
        rsocket_version: env!("CARGO_PKG_VERSION").to_owned(),
        machine: Machine::inspect()?,
        settings: report::settings(),
        has_librdmacm: environment.has_librdmacm(),
    };
    host.settings
        .retain(|name, _| PUBLIC_SETTINGS.contains(&name.as_str()));
    sys::prepare_to_be_a_parent();
    let listener = listen(options)?;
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
                // It may have gone.
                let _ = channel.send(&Reply::Refused {
                    reason: format!("{error:#}"),
                });
            })
        });
        match result.with_context(|| format!("dropped {client}")) {
            // A port scan is not the one client.
            result if options.once && was_welcomed => return result,
            Ok(()) => log(&format!("served {client}")),
            Err(error) => log(&format!("{error:#}")),
        }
    }
}

fn listen(options: &Options) -> Result<TcpListener> {
    let port = options.port;
    match options.bind {
        Some(address) => TcpListener::bind((address, port))
            .with_context(|| format!("cannot listen on {}", SocketAddr::new(address, port))),
        None => listen_everywhere(port).with_context(|| format!("cannot listen on port {port}")),
    }
}

fn listen_everywhere(port: u16) -> io::Result<TcpListener> {
    let socket = match rustix::net::socket_with(
        AddressFamily::INET6,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    ) {
        Err(Errno::AFNOSUPPORT) => return TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)),
        other => other?,
    };
    sockopt::set_ipv6_v6only(&socket, false)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    rustix::net::bind(&socket, &SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)))?;
    rustix::net::listen(&socket, 16)?;
    Ok(socket.into())
}

fn greet(channel: &mut Channel, host: &Host) -> Result<()> {
    match channel.receive(HELLO_LIMIT)? {
        Some(Request::Hello { version: VERSION }) => channel.send(&Reply::Welcome(host.clone())),
        Some(Request::Hello { version }) => bail!(
            "the client speaks version {version} of the protocol, and the server version {VERSION}"
        ),
        Some(_) => bail!("the client did not begin with hello"),
        None => bail!("the client hung up without a word"),
    }
}

/// However this ends, it leaves no server running.
fn run_rounds(channel: &mut Channel, mut environment: Environment, cpu: usize) -> Result<()> {
    let [address, client] = channel.addresses()?;
    environment.peer = Some(client.ip());
    let mut servers = LocalServers::new(environment, cpu);
    let arrival = Instant::now();
    // When the round that is running must be over.
    let mut deadline: Option<Instant> = None;
    loop {
        ensure!(
            arrival.elapsed() < LONGEST_VISIT,
            "a client may stay for {LONGEST_VISIT:?}"
        );
        let limit = deadline.map_or(SLACK, |end| end.saturating_duration_since(Instant::now()));
        let reply = match (channel.receive(limit)?, deadline) {
            (None, None) => return Ok(()),
            (None, Some(_)) => bail!("the client hung up during a round"),
            (
                Some(Request::Start {
                    workload,
                    transport,
                    parameters,
                    round_ms,
                    settle_ms,
                }),
                None,
            ) => {
                let [duration, settle] = [round_ms, settle_ms].map(Duration::from_millis);
                let setup = Setup {
                    address,
                    transport,
                    parameters,
                    duration,
                    settle: None,
                    folder: Default::default(),
                };
                let workload = check_round(&workload, &setup, duration.max(settle))?;
                servers.start(workload, &setup).map(|port| {
                    // The client has slack to connect and to settle, and we outwait it.
                    deadline = Some(
                        Instant::now()
                            + 3 * SLACK
                            + settle
                            + round::time_limit(&workload.programs, &setup),
                    );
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

fn check_round(name: &str, setup: &Setup, longest_step: Duration) -> Result<&'static Workload> {
    let workload = Workload::named(name)
        .filter(|workload| workload.crosses_hosts)
        .with_context(|| format!("{name:?} is not a workload that runs between hosts"))?;
    ensure!(
        workload.transports.contains(&setup.transport) && setup.transport.crosses_hosts(),
        "{name} does not run on {}",
        setup.transport.name()
    );
    let (size, count) = (
        setup.parameters.message_bytes.unwrap_or(0),
        setup.parameters.connections,
    );
    let counts = workload.connections.clone().unwrap_or(1..=1);
    ensure!(
        workload
            .sizes
            .as_ref()
            .is_some_and(|sizes| sizes.contains(&size))
            && counts.contains(&count)
            && size * count <= MOST_BUFFERED,
        "{name} does not run between hosts with {count} connections and {size} bytes"
    );
    ensure!(
        longest_step <= LONGEST_STEP,
        "--seconds and --upgrade-wait may each be at most {}",
        LONGEST_STEP.as_secs()
    );
    Ok(workload)
}
