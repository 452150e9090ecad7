//! The workloads: how to start each one's server and client, and how to read what they measured.

mod built_in;
mod iperf3;
mod redis;
mod sockperf;

use std::env;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail};
use rustix::fs::{Access, access};
use serde::Serialize;

use crate::metric::Metric;

pub static DEFAULT: [&Workload; 2] = [&built_in::PING_PONG, &built_in::STREAM];

pub static ALL: [&Workload; 5] = [
    &built_in::PING_PONG,
    &built_in::STREAM,
    &sockperf::WORKLOAD,
    &iperf3::WORKLOAD,
    &redis::WORKLOAD,
];

pub struct Workload {
    pub name: &'static str,
    pub about: &'static str,
    pub parameters: Parameters,
    pub needs: &'static [Program],
    pub server: fn(&Setup) -> Command,
    pub client: fn(&Setup) -> Command,
    /// Given the client's output, before the server is stopped.
    pub read_outcome: fn(&str, &Setup) -> Result<Outcome>,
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
    /// For the server, a free port that it may take. For the client, the one that it took.
    pub port: u16,
    pub duration: Duration,
}

#[derive(Debug, PartialEq)]
pub struct Outcome {
    pub figures: Vec<(Metric, f64)>,
    pub work: Work,
    pub payload_bytes: u64,
    /// If the client asked its own socket.
    pub tcp_bytes: Option<u64>,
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
            let duration = Duration::from_millis(milliseconds);
            Setup { port: 1, duration }.whole_seconds()
        });
        assert_eq!(seconds, [1, 1, 2]);
    }
}
