//! Runs one round: a fresh server and a fresh client of one workload, on one transport.
//! [`LocalServers`] starts the server on this host, and `remote::client` asks another host to.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use crate::endpoint::{CONNECTED, LISTENED, UPGRADE_WAIT_OVER};
use crate::environment::{Environment, Machine};
use crate::metric::Category;
use crate::process::{self, PinnedChild};
use crate::sample::Sample;
use crate::traffic::PortWatch;
use crate::transport::{End, Transport};
use crate::workload::Setup;
use crate::workload::external::{self, START_TIMEOUT};

/// What any step may take beyond its planned length. librdmacm waits for ever for a dead peer.
pub const GRACE_PERIOD: Duration = Duration::from_secs(30);

pub struct RoundRunner {
    pub servers: Box<dyn ServerControl>,
    pub environment: Environment,
    pub machine: Machine,
    /// Whether the last round's client connected. If not, the transport may not reach the server.
    pub has_connected: bool,
}

/// How long the client may take, once it has connected. A client that runs for a count of
/// requests takes long on a slow machine.
pub fn client_timeout(setup: &Setup) -> Duration {
    let connections = setup.parameters.connections as u32;
    let factor = match setup.programs().are_built_in() {
        true => 2,
        false => 30 + connections / 10,
    };
    GRACE_PERIOD + factor * setup.duration + connections * Duration::from_millis(20)
}

impl RoundRunner {
    pub fn run(&mut self, setup: &Setup) -> Result<Sample> {
        self.has_connected = false;
        let (mut sample, cpu_time) = match setup.programs().server {
            Some(_) => self.run_both_ends(setup)?,
            None => self.run_client(setup)?,
        };
        ensure!(
            sample.payload_bytes.is_none() || sample.tcp.is_some(),
            "the client did not count TCP's bytes"
        );
        ensure!(
            !setup.transport.is_rust_api() || !sample.providers.is_empty(),
            "the client named no provider"
        );
        if let Some((metric, units)) = sample.work.map(|work| work.cpu_metric()) {
            let nanos = cpu_time.as_nanos() as f64;
            sample.figures.push((metric, nanos / units));
        }
        Ok(sample)
    }

    /// Returns the client's sample, and the CPU time of both processes.
    fn run_both_ends(&mut self, setup: &Setup) -> Result<(Sample, Duration)> {
        let setup = setup.on_port(self.servers.start(setup)?);
        let is_watched = !setup.programs().are_built_in() && setup.transport != Transport::Ucx;
        let watch = is_watched.then(|| PortWatch::start(setup.address.port()));
        let watch = watch.transpose()?;

        let result = self.run_client(&setup);
        let server = self.servers.stop(result.is_err());
        let (mut sample, client_time) = result.map_err(|error| match &server {
            Ok(server) if server.stderr.is_empty() => error,
            Ok(server) => anyhow!("{error:#}\nthe server said:{}", server.stderr),
            Err(lost) => anyhow!("{error:#}\n{lost:#}"),
        })?;
        let server_time = Duration::from_nanos(server?.cpu_ns);
        if let Some(watch) = watch {
            sample.tcp = Some(watch.finish(match setup.transport {
                Transport::Unix => 0,
                _ => setup.parameters.connections,
            })?);
        }
        Ok((sample, client_time + server_time))
    }

    /// Returns the client's sample, and its CPU time.
    fn run_client(&mut self, setup: &Setup) -> Result<(Sample, Duration)> {
        let (programs, transport) = (setup.programs(), setup.transport.at(End::Client));
        let mut command = (programs.client)(setup);
        self.environment.apply(transport, &mut command)?;
        let cpu = match setup.parameters.one_core {
            true => self.machine.server_cpu,
            false => self.machine.client_cpu,
        };
        let mut client = PinnedChild::spawn("client", command, cpu, Signal::KILL)?;
        if programs.are_built_in() {
            client.wait_for_line(CONNECTED, GRACE_PERIOD)?;
            self.has_connected = true;
        }
        if let Some(upgrade_wait) = setup.upgrade_wait {
            client.wait_for_line(UPGRADE_WAIT_OVER, upgrade_wait + GRACE_PERIOD)?;
            client.restart_cpu_time()?;
            self.servers.restart_cpu_time()?;
        }
        let output = client.finish(client_timeout(setup))?;
        let sample = (programs.parse_output)(&output, setup)
            .and_then(reject_zeros)
            .map_err(|error| anyhow!("{error:#}{}", process::quote_end(&output)))?;
        Ok((sample, client.cpu_time()))
    }
}

/// The counts, and every figure but an amount, end up as divisors.
fn reject_zeros(sample: Sample) -> Result<Sample> {
    let usable = |value: f64| value.is_finite() && value > 0.0;
    let figures = sample.figures.iter();
    let mut divisors = figures.filter(|(metric, _)| metric.info().category != Category::Amount);
    ensure!(
        sample.payload_bytes != Some(0)
            && sample.work.is_none_or(|work| usable(work.cpu_metric().1))
            && divisors.all(|&(_, value)| usable(value)),
        "the client measured nothing; try more --seconds"
    );
    Ok(sample)
}

/// Runs one server at a time.
pub trait ServerControl {
    /// Returns the server's port, once it listens.
    fn start(&mut self, setup: &Setup) -> Result<u16>;
    /// Leaves what the server has used so far out of its CPU time.
    fn restart_cpu_time(&mut self) -> Result<()>;
    fn stop(&mut self, client_failed: bool) -> Result<ServerExit>;
    /// Fails if no further server can be started, on any transport.
    fn check_alive(&self) -> Result<()> {
        Ok(())
    }
}

/// What a stopped server used and logged.
#[derive(Serialize, Deserialize)]
pub struct ServerExit {
    pub cpu_ns: u64,
    /// The end of the server's standard error, quoted.
    #[serde(rename = "complaints")]
    pub stderr: String,
}

pub struct LocalServers {
    environment: Environment,
    cpu: usize,
    running: Option<PinnedChild>,
}

const NO_ROUND: &str = "no round is running";

impl LocalServers {
    pub fn new(environment: Environment, cpu: usize) -> Self {
        Self {
            environment,
            cpu,
            running: None,
        }
    }
}

impl ServerControl for LocalServers {
    fn start(&mut self, setup: &Setup) -> Result<u16> {
        self.running = None;
        let programs = setup.programs();
        let recipe = programs.server.context("the workload has no server")?;
        let setup = setup.on_port(match programs.are_built_in() {
            true => 0,
            false => external::free_port()?,
        });
        let mut command = (recipe.command)(&setup);
        let transport = setup.transport.at(End::Server);
        self.environment.apply(transport, &mut command)?;
        let mut server = PinnedChild::spawn("server", command, self.cpu, recipe.stop)?;
        let port = if !programs.are_built_in() {
            external::wait_for_port(&mut server, recipe.ready)?
        } else {
            let port = server.wait_for_line(LISTENED, START_TIMEOUT)?;
            port.parse().context("the server announced no port")?
        };
        self.running = Some(server);
        Ok(port)
    }

    fn restart_cpu_time(&mut self) -> Result<()> {
        self.running.as_mut().context(NO_ROUND)?.restart_cpu_time()
    }

    fn stop(&mut self, client_failed: bool) -> Result<ServerExit> {
        let mut server = self.running.take().context(NO_ROUND)?;
        if client_failed {
            // A server that fails closes its socket first, and says why only afterwards.
            server.ends_within(Duration::from_secs(2))?;
        }
        server.stop();
        let stderr = process::quote_end(&server.log());
        ensure!(
            !server.log().contains("cannot be preloaded"),
            "the server ran without the library, which its user must be able to read{stderr}"
        );
        Ok(ServerExit {
            cpu_ns: server.cpu_time().as_nanos() as u64,
            stderr,
        })
    }
}
