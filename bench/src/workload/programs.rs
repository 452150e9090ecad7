//! The two programs of a round: what they are told, and what they report.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, access};
use rustix::process::Signal;

use super::Parameters;
use crate::metric::Metric;
use crate::transport::Transport;

pub struct Programs {
    /// Empty if both are this same executable. Others run on 127.0.0.1, and must listen on TCP.
    pub needs: &'static [Program],
    /// Fills an empty folder, once for all the rounds of a case.
    pub prepare: Option<fn(&Setup) -> Result<()>>,
    pub server: Option<Server>,
    pub client: fn(&Setup) -> Command,
    /// Given the client's output, before the server is stopped.
    pub read_outcome: fn(&str, &Setup) -> Result<Outcome>,
}

#[derive(Clone, Copy)]
pub struct Server {
    pub command: fn(&Setup) -> Command,
    /// What it writes to standard error once it serves, if it listens before that.
    pub ready: Option<&'static str>,
    /// What ends it with nothing left behind.
    pub stop: Signal,
}

pub struct Program {
    pub name: &'static str,
    pub debian_package: &'static str,
}

#[derive(Clone)]
pub struct Setup {
    /// For the server, with a port that it may take. For the client, with the one that it took.
    pub address: SocketAddr,
    pub transport: Transport,
    pub parameters: Parameters,
    pub duration: Duration,
    /// With this, the client first waits up to so long to leave TCP, and then for its input to end.
    pub settle: Option<Duration>,
    /// What [`Programs::prepare`] has filled.
    pub folder: PathBuf,
}

#[derive(Debug, Default, PartialEq)]
pub struct Outcome {
    pub figures: Vec<(Metric, f64)>,
    pub work: Option<Work>,
    /// `None` if the workload has no bytes that could leave TCP.
    pub payload_bytes: Option<u64>,
    /// If the client asked its own sockets.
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
    Messages(u64),
    Bytes(u64),
}

impl Work {
    /// The metric for processor time, and the amount of work in that metric's unit.
    pub fn cpu_metric(self) -> (Metric, f64) {
        match self {
            Self::RoundTrips(count) => (Metric::CpuPerRoundTrip, count as f64),
            Self::Requests(count) => (Metric::CpuPerRequest, count as f64),
            Self::Messages(count) => (Metric::CpuPerMessage, count as f64),
            Self::Bytes(count) => (Metric::CpuPerGib, count as f64 / f64::from(1 << 30)),
        }
    }
}

impl Outcome {
    pub fn new(figures: Vec<(Metric, f64)>, work: Work, payload_bytes: Option<u64>) -> Self {
        Self {
            figures,
            work: Some(work),
            payload_bytes,
            ..Self::default()
        }
    }
}

impl Programs {
    pub fn are_built_in(&self) -> bool {
        self.needs.is_empty()
    }

    pub fn check_installed(&self) -> Result<()> {
        for program in self.needs {
            let (name, package) = (program.name, program.debian_package);
            ensure!(
                program.find().is_some(),
                "{name} is not installed; on Debian it is in the package {package}"
            );
        }
        Ok(())
    }
}

impl Server {
    pub const fn new(command: fn(&Setup) -> Command) -> Option<Self> {
        Some(Self {
            command,
            ready: None,
            stop: Signal::KILL,
        })
    }
}

impl Program {
    /// Servers are often off a user's path: in `sbin` beside a `bin` that is on it, or, for
    /// Debian's PostgreSQL, in a folder for each version. That comes first, since what Debian puts
    /// on the path is a script, whose start-up would be counted.
    fn find(&self) -> Option<PathBuf> {
        let path = env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
        let on_path: Vec<_> = env::split_paths(&path).collect();
        let prefixes = || {
            let prefixes = ["/usr/local", "/usr"].map(Path::new).into_iter();
            prefixes.filter(|prefix| on_path.contains(&prefix.join("bin")))
        };
        let folders = (prefixes().filter_map(newest_postgresql))
            .chain(on_path.iter().cloned())
            .chain(prefixes().map(|prefix| prefix.join("sbin")));
        let mut candidates = folders.map(|folder| folder.join(self.name));
        candidates.find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
    }

    /// A command with the arguments in `words`, which are split at spaces.
    pub(super) fn command(&self, words: &str) -> Command {
        let mut command = Command::new(self.find().unwrap_or_else(|| self.name.into()));
        command.args(words.split(' ')).env("LC_ALL", "C");
        command
    }
}

fn newest_postgresql(prefix: &Path) -> Option<PathBuf> {
    let versions = fs::read_dir(prefix.join("lib/postgresql")).ok()?.flatten();
    let folders = versions.map(|version| (version.file_name(), version.path().join("bin")));
    let servers = folders.filter(|(_, folder)| folder.join("postgres").exists());
    let newest = servers.max_by_key(|(name, _)| name.to_str()?.parse::<u32>().ok());
    newest.map(|(_, folder)| folder)
}

impl Setup {
    /// For programs that take no fractions.
    pub(super) fn whole_seconds(&self) -> u64 {
        self.duration.as_secs_f64().ceil() as u64
    }
}

/// The number that follows the first `label` in a program's output.
pub fn number_after<T: FromStr>(output: &str, label: &str) -> Result<T> {
    let rest = output.split_once(label).map(|(_, rest)| rest.trim_start());
    let number = rest.and_then(|rest| rest.split([';', ' ', '\n']).next()?.parse().ok());
    number.with_context(|| format!("the client printed no number after {label:?}"))
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn setup(parameters: Parameters, milliseconds: u64) -> Setup {
        Setup {
            address: ([127, 0, 0, 1], 1).into(),
            transport: Transport::Tcp,
            parameters,
            duration: Duration::from_millis(milliseconds),
            settle: None,
            folder: PathBuf::new(),
        }
    }

    #[test]
    fn bytes_are_counted_in_gib() {
        assert_eq!(Work::Bytes(3 << 29).cpu_metric(), (Metric::CpuPerGib, 1.5));
    }

    #[test]
    fn part_of_a_second_is_rounded_up() {
        let seconds = [10, 1000, 1001]
            .map(|milliseconds| setup(Parameters::ONE_CONNECTION, milliseconds).whole_seconds());
        assert_eq!(seconds, [1, 1, 2]);
    }
}
