//! The workloads: how to start each one's server and client, and how to read what they measured.

mod built_in;
mod iperf3;
mod redis;
mod sockperf;

use std::collections::BTreeSet;
use std::env;
use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail};
use rustix::fs::{Access, access};
use serde::Serialize;

use crate::metric::Metric;
use crate::transport::Transport;

pub static DEFAULT: [&Workload; 2] = [&built_in::PING_PONG, &built_in::STREAM];

pub static ALL: [&Workload; 7] = [
    &built_in::PING_PONG,
    &built_in::STREAM,
    &built_in::TOKIO,
    &built_in::VERBS,
    &sockperf::WORKLOAD,
    &iperf3::WORKLOAD,
    &redis::WORKLOAD,
];

pub struct Workload {
    pub name: &'static str,
    pub about: &'static str,
    pub parameters: Parameters,
    pub kind: Kind,
    pub needs: &'static [Program],
    pub server: fn(&Setup) -> Command,
    pub client: fn(&Setup) -> Command,
    /// Given the client's output, before the server is stopped.
    pub read_outcome: fn(&str, &Setup) -> Result<Outcome>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Our own sockets program, which runs on any address, under any library and on the Rust API.
    Sockets,
    /// The same for tokio's sockets and ours.
    Tokio,
    /// Our own program, on verbs, and on TCP for comparison.
    Verbs,
    /// Somebody else's programs, which run on 127.0.0.1 and must listen on TCP.
    External,
}

/// What tells two runs of one workload apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Parameters {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message_bytes: Option<usize>,
    pub connections: usize,
}

pub struct Program {
    name: &'static str,
    debian_package: &'static str,
}

pub struct Setup {
    /// For the server, with a port that it may take. For the client, with the one that it took.
    pub address: SocketAddr,
    pub transport: Transport,
    pub duration: Duration,
    /// With this, the client first waits up to so long to leave TCP, and then for its input to end.
    pub settle: Option<Duration>,
}

#[derive(Debug, PartialEq)]
pub struct Outcome {
    pub figures: Vec<(Metric, f64)>,
    pub work: Work,
    pub payload_bytes: u64,
    /// If the client asked its own socket.
    pub tcp_bytes: Option<u64>,
    /// If the client chose a device itself.
    pub device: Option<String>,
    /// If the client used the Rust API.
    pub providers: BTreeSet<String>,
}

/// All that the two processes did, warm-up included: what their processor time is divided by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    RoundTrips(u64),
    Requests(u64),
    Bytes(u64),
}

impl Work {
    /// The metric for processor time, and the amount of work in that metric's unit.
    pub fn cpu_metric(self) -> (Metric, f64) {
        match self {
            Self::RoundTrips(count) => (Metric::CpuPerRoundTrip, count as f64),
            Self::Requests(count) => (Metric::CpuPerRequest, count as f64),
            Self::Bytes(count) => (Metric::CpuPerGib, count as f64 / f64::from(1 << 30)),
        }
    }
}

impl Workload {
    pub fn named(name: &str) -> Option<&'static Self> {
        ALL.into_iter().find(|known| known.name == name)
    }

    pub fn runs_on(&self, transport: Transport) -> bool {
        match self.kind {
            Kind::Sockets | Kind::Tokio => transport != Transport::Verbs,
            Kind::Verbs => matches!(transport, Transport::Tcp | Transport::Verbs),
            Kind::External => matches!(transport, Transport::Tcp | Transport::Rsocket),
        }
    }

    pub fn check_installed(&self) -> Result<()> {
        self.needs.iter().try_for_each(Program::check_installed)
    }
}

impl Program {
    fn check_installed(&self) -> Result<()> {
        let folders = env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
        let mut candidates = env::split_paths(&folders).map(|folder| folder.join(self.name));
        if !candidates.any(|path| path.is_file() && access(&path, Access::EXEC_OK).is_ok()) {
            let (name, package) = (self.name, self.debian_package);
            bail!("{name} is not installed; on Debian it is in the package {package}");
        }
        Ok(())
    }

    /// A command with the arguments in `words`, which are split at spaces.
    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(self.name);
        command.args(words.split(' '));
        command
    }
}

impl Setup {
    /// For programs that take no fractions.
    fn whole_seconds(&self) -> u64 {
        self.duration.as_secs_f64().ceil() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_counted_in_gib() {
        assert_eq!(Work::Bytes(3 << 29).cpu_metric(), (Metric::CpuPerGib, 1.5));
    }

    #[test]
    fn part_of_a_second_is_rounded_up() {
        let seconds = [10, 1000, 1001].map(|milliseconds| {
            let setup = Setup {
                address: ([127, 0, 0, 1], 1).into(),
                transport: Transport::Tcp,
                duration: Duration::from_millis(milliseconds),
                settle: None,
            };
            setup.whole_seconds()
        });
        assert_eq!(seconds, [1, 1, 2]);
    }
}
