//! One round: a fresh server and a fresh client of one workload, on one transport.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use crate::endpoint::{CONNECTED, SETTLED};
use crate::metric::Metric;
use crate::process::{self, Process};
use crate::server::Servers;
use crate::traffic::{PortWatch, Source, TcpCount};
use crate::transport::{Environment, Transport};
use crate::workload::{Kind, Outcome, Setup, Workload};

/// What any step may take beyond its planned length. librdmacm waits for ever for a dead peer.
pub const SLACK: Duration = Duration::from_secs(30);

/// What one round measured.
pub struct Sample {
    pub figures: BTreeMap<Metric, f64>,
    /// The bytes that the programs moved, both ways.
    pub payload_bytes: u64,
    pub tcp: TcpCount,
    pub device: Option<String>,
    pub providers: BTreeSet<String>,
}

pub struct Failure {
    pub error: anyhow::Error,
    /// If not, the transport may simply not reach the server.
    pub had_connected: bool,
}

/// What all rounds have in common.
pub struct Conditions {
    pub servers: Box<dyn Servers>,
    /// The servers' host. The port means nothing.
    pub address: SocketAddr,
    pub environment: Environment,
    pub client_cpu: usize,
    pub duration: Duration,
    /// How long to wait for an upgrade that runs in the background, where there may be one.
    pub upgrade_wait: Option<Duration>,
}

/// How long the timed part of a built-in workload may take, with its warm-up.
pub fn time_limit(duration: Duration) -> Duration {
    SLACK + 2 * duration
}

impl Conditions {
    pub fn run_round(
        &mut self,
        workload: &Workload,
        transport: Transport,
    ) -> Result<Sample, Failure> {
        let mut had_connected = false;
        let sample = self.sample(workload, transport, &mut had_connected);
        sample.map_err(|error| Failure {
            error,
            had_connected,
        })
    }

    fn sample(
        &mut self,
        workload: &Workload,
        transport: Transport,
        had_connected: &mut bool,
    ) -> Result<Sample> {
        let mut setup = Setup {
            address: self.address,
            transport,
            duration: self.duration,
            settle: self.upgrade_wait.map(|wait| match transport {
                Transport::Rsocket => wait,
                _ => Duration::ZERO,
            }),
        };
        let port = self.servers.start(workload, &setup)?;
        setup.address.set_port(port);
        let is_external = workload.kind == Kind::External;
        let watch = is_external.then(|| PortWatch::start(port)).transpose()?;

        let result = self.run_client(workload, &setup, had_connected);
        let server = self.servers.stop(result.is_err());
        let (outcome, client_time) = result.map_err(|error| match &server {
            Ok(server) if server.complaints.is_empty() => error,
            Ok(server) => anyhow!("{error:#}\nthe server said:{}", server.complaints),
            Err(lost) => anyhow!("{error:#}\n{lost:#}"),
        })?;
        let cpu_time = client_time + Duration::from_nanos(server?.cpu_ns);

        let tcp = match watch {
            Some(watch) => watch.finish(workload.parameters.connections)?,
            None => TcpCount {
                bytes: outcome
                    .tcp_bytes
                    .context("the client did not count TCP's bytes")?,
                source: Source::TcpInfo,
            },
        };
        ensure!(
            transport != Transport::Direct || !outcome.providers.is_empty(),
            "the client named no provider"
        );
        let mut figures = BTreeMap::from_iter(outcome.figures);
        let (cpu_metric, units) = outcome.work.cpu_metric();
        figures.insert(cpu_metric, cpu_time.as_nanos() as f64 / units);
        Ok(Sample {
            figures,
            payload_bytes: outcome.payload_bytes,
            tcp,
            device: outcome.device,
            providers: outcome.providers,
        })
    }

    /// Returns what the client measured, and its processor time.
    fn run_client(
        &mut self,
        workload: &Workload,
        setup: &Setup,
        had_connected: &mut bool,
    ) -> Result<(Outcome, Duration)> {
        let mut command = (workload.client)(setup);
        self.environment.apply(setup.transport, &mut command)?;
        let mut client = Process::spawn("client", command, self.client_cpu)?;
        let limit = if workload.kind == Kind::External {
            // Wide, because a client that counts requests runs long on a slow machine.
            SLACK + 30 * self.duration
        } else {
            client.await_word(CONNECTED, SLACK)?;
            *had_connected = true;
            time_limit(self.duration)
        };
        if let Some(settle) = setup.settle {
            client.await_word(SETTLED, settle + SLACK)?;
            client.restart_cpu_time()?;
            self.servers.restart_cpu_time()?;
        }
        let output = client.finish(limit)?;
        let outcome = (workload.read_outcome)(&output, setup)
            .and_then(check)
            .map_err(|error| anyhow!("{error:#}{}", process::quote_end(&output)))?;
        Ok((outcome, client.cpu_time()))
    }
}

/// Every figure ends up as a divisor.
fn check(outcome: Outcome) -> Result<Outcome> {
    let usable = |value: f64| value.is_finite() && value > 0.0;
    ensure!(
        outcome.payload_bytes > 0
            && usable(outcome.work.cpu_metric().1)
            && outcome.figures.iter().all(|&(_, value)| usable(value)),
        "the client measured nothing; try more --seconds"
    );
    Ok(outcome)
}
