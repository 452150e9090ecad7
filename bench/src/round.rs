//! One round: a fresh server and a fresh client of one workload, on one transport.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::Signal;

use crate::endpoint::{CONNECTED, SETTLED};
use crate::environment::Environment;
use crate::machine::Machine;
use crate::metric::Metric;
use crate::process::{self, Process};
use crate::server::Servers;
use crate::traffic::{PortWatch, Source, TcpCount};
use crate::transport::{End, Transport};
use crate::workload::{Outcome, Programs, Setup, Workload};

/// What any step may take beyond its planned length. librdmacm waits for ever for a dead peer.
pub const SLACK: Duration = Duration::from_secs(30);

/// What one round measured.
pub struct Sample {
    pub figures: BTreeMap<Metric, f64>,
    pub traffic: Option<Traffic>,
    pub device: Option<String>,
    pub providers: BTreeSet<String>,
}

#[derive(Clone, Copy)]
pub struct Traffic {
    /// The bytes that the programs moved, both ways.
    pub payload_bytes: u64,
    pub tcp: TcpCount,
}

pub struct Failure {
    pub error: anyhow::Error,
    /// If not, the transport may simply not reach the server.
    pub had_connected: bool,
}

/// What all rounds have in common.
pub struct Conditions {
    pub servers: Box<dyn Servers>,
    pub environment: Environment,
    pub machine: Machine,
}

/// How long the client may take, once it has connected. A client that counts its requests runs
/// long on a slow machine.
pub fn time_limit(programs: &Programs, setup: &Setup) -> Duration {
    let connections = setup.parameters.connections as u32;
    let times_the_round = if programs.are_built_in() {
        2
    } else {
        30 + connections / 10
    };
    SLACK + times_the_round * setup.duration + connections * Duration::from_millis(20)
}

impl Conditions {
    pub fn run_round(&mut self, workload: &Workload, setup: Setup) -> Result<Sample, Failure> {
        let mut had_connected = false;
        let sample = self.sample(workload, setup, &mut had_connected);
        sample.map_err(|error| Failure {
            error,
            had_connected,
        })
    }

    fn sample(
        &mut self,
        workload: &Workload,
        mut setup: Setup,
        had_connected: &mut bool,
    ) -> Result<Sample> {
        let programs = workload.programs_for(setup.transport);
        if programs.server.is_none() {
            let (outcome, cpu_time) = self.run_client(programs, &setup, had_connected)?;
            return Ok(Sample::new(outcome, None, cpu_time));
        }
        let port = self.servers.start(workload, &setup)?;
        setup.address.set_port(port);
        let is_watched = !programs.are_built_in() && setup.transport != Transport::Ucx;
        let watch = is_watched.then(|| PortWatch::start(port)).transpose()?;

        let result = self.run_client(programs, &setup, had_connected);
        let server = self.servers.stop(result.is_err());
        let (outcome, client_time) = result.map_err(|error| match &server {
            Ok(server) if server.complaints.is_empty() => error,
            Ok(server) => anyhow!("{error:#}\nthe server said:{}", server.complaints),
            Err(lost) => anyhow!("{error:#}\n{lost:#}"),
        })?;
        let cpu_time = client_time + Duration::from_nanos(server?.cpu_ns);

        let tcp = match watch {
            Some(watch) if setup.transport == Transport::Unix => Some(watch.finish(0)?),
            Some(watch) => Some(watch.finish(setup.parameters.connections)?),
            None => outcome.tcp_bytes.map(|bytes| TcpCount {
                bytes,
                source: Source::TcpInfo,
            }),
        };
        let with_tcp = |payload_bytes| tcp.map(|tcp| Traffic { payload_bytes, tcp });
        let traffic = outcome.payload_bytes.map(with_tcp);
        let traffic = traffic.map(|found| found.context("the client did not count TCP's bytes"));
        ensure!(
            !setup.transport.is_linked() || !outcome.providers.is_empty(),
            "the client named no provider"
        );
        Ok(Sample::new(outcome, traffic.transpose()?, cpu_time))
    }

    /// Returns what the client measured, and its processor time.
    fn run_client(
        &mut self,
        programs: &Programs,
        setup: &Setup,
        had_connected: &mut bool,
    ) -> Result<(Outcome, Duration)> {
        let mut command = (programs.client)(setup);
        self.environment
            .apply(setup.transport.at(End::Client), &mut command)?;
        let cpu = match setup.parameters.one_core {
            true => self.machine.server_cpu,
            false => self.machine.client_cpu,
        };
        let mut client = Process::spawn("client", command, cpu, Signal::KILL)?;
        if programs.are_built_in() {
            client.await_word(CONNECTED, SLACK)?;
            *had_connected = true;
        }
        if let Some(settle) = setup.settle {
            client.await_word(SETTLED, settle + SLACK)?;
            client.restart_cpu_time()?;
            self.servers.restart_cpu_time()?;
        }
        let output = client.finish(time_limit(programs, setup))?;
        let outcome = (programs.read_outcome)(&output, setup)
            .and_then(check)
            .map_err(|error| anyhow!("{error:#}{}", process::quote_end(&output)))?;
        Ok((outcome, client.cpu_time()))
    }
}

impl Sample {
    fn new(outcome: Outcome, traffic: Option<Traffic>, cpu_time: Duration) -> Self {
        let mut figures = BTreeMap::from_iter(outcome.figures);
        if let Some((metric, units)) = outcome.work.map(|work| work.cpu_metric()) {
            figures.insert(metric, cpu_time.as_nanos() as f64 / units);
        }
        Self {
            figures,
            traffic,
            device: outcome.device,
            providers: outcome.providers,
        }
    }
}

/// Every figure but an amount ends up as a divisor.
fn check(outcome: Outcome) -> Result<Outcome> {
    let usable = |value: f64| value.is_finite() && value > 0.0;
    let mut figures = outcome.figures.iter();
    ensure!(
        outcome.payload_bytes != Some(0)
            && outcome.work.is_none_or(|work| usable(work.cpu_metric().1))
            && figures.all(|&(metric, value)| metric.is_amount() || usable(value)),
        "the client measured nothing; try more --seconds"
    );
    Ok(outcome)
}
