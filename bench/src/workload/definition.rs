//! The types that define a workload: its cases, its transports, and the two programs of a round.

use std::fmt;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::external::Executable;
use crate::sample::Sample;
use crate::transport::Transport::{self, ClientOnly, Rsocket, ServerOnly, Tcp, Ucx};

pub struct Workload {
    pub name: &'static str,
    pub about: &'static str,
    /// The cases that `--all` runs. The first is the default.
    pub cases: &'static [Parameters],
    /// The values that `--sizes` and `--connections` may have, if those flags apply.
    pub sizes: Option<RangeInclusive<usize>>,
    pub connections: Option<RangeInclusive<usize>>,
    /// The supported transports. The first two are the default.
    pub transports: &'static [Transport],
    /// Whether the workload runs with `--client` and `--bind`.
    pub crosses_hosts: bool,
    pub programs: Programs,
    /// Replaces `programs` on the UCX transport.
    pub ucx: Option<Programs>,
}

/// A workload with its parameters.
#[derive(Clone, Copy)]
pub struct Case {
    pub workload: &'static Workload,
    pub parameters: Parameters,
}

pub struct Programs {
    /// Empty for a built-in workload. External programs run on 127.0.0.1, and must listen on TCP.
    pub needs: &'static [Executable],
    /// Fills an empty folder, once for all the rounds of a case.
    pub prepare: Option<fn(&Setup) -> Result<()>>,
    pub server: Option<Server>,
    pub client: fn(&Setup) -> Command,
    /// Parses the client's standard output. The server is still running.
    pub parse_output: fn(&str, &Setup) -> Result<Sample>,
}

#[derive(Clone, Copy)]
pub struct Server {
    pub command: fn(&Setup) -> Command,
    /// What the server logs once it serves, if it listens before that.
    pub ready: Option<&'static str>,
    /// The signal that ends the server with nothing left behind.
    pub stop: Signal,
}

/// Everything that the programs of one round are told.
#[derive(Clone)]
pub struct Setup {
    pub workload: &'static Workload,
    /// For the server, with a port that it may take. For the client, with the one that it took.
    pub address: SocketAddr,
    pub transport: Transport,
    pub parameters: Parameters,
    pub duration: Duration,
    /// If set, the client first waits up to this long to leave TCP, and then for its input to end.
    pub upgrade_wait: Option<Duration>,
    /// The folder that [`Programs::prepare`] has filled.
    pub folder: PathBuf,
}

impl Workload {
    /// A workload of one connection on one host, for a definition to override.
    pub const fn new(name: &'static str, about: &'static str, programs: Programs) -> Self {
        Self {
            name,
            about,
            cases: &[Parameters::ONE_CONNECTION],
            sizes: None,
            connections: None,
            transports: &[Tcp, Rsocket, ClientOnly, ServerOnly],
            crosses_hosts: false,
            programs,
            ucx: None,
        }
    }
}

impl Case {
    pub fn runs_on(&self, transport: Transport) -> bool {
        // `ucx_perftest` has one connection, and spins without yielding.
        let suits_ucx = self.parameters.connections == 1 && !self.parameters.one_core;
        self.workload.transports.contains(&transport) && (transport != Ucx || suits_ucx)
    }
}

impl Programs {
    pub fn are_built_in(&self) -> bool {
        self.needs.is_empty()
    }

    pub fn check_installed(&self) -> Result<()> {
        self.needs.iter().try_for_each(Executable::check_installed)
    }
}

impl Server {
    /// A server that serves as soon as it listens, and can be killed.
    pub const fn new(command: fn(&Setup) -> Command) -> Self {
        Self {
            command,
            ready: None,
            stop: Signal::KILL,
        }
    }
}

impl Setup {
    pub fn programs(&self) -> &'static Programs {
        let ucx = self.workload.ucx.as_ref().filter(|_| self.transport == Ucx);
        ucx.unwrap_or(&self.workload.programs)
    }

    pub fn on_port(&self, port: u16) -> Self {
        let mut setup = self.clone();
        setup.address.set_port(port);
        setup
    }
}

/// What tells two cases of one workload apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Parameters {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message_bytes: Option<usize>,
    pub connections: usize,
    /// Both ends run on the server's core.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub one_core: bool,
}

impl Parameters {
    pub const ONE_CONNECTION: Self = Self {
        message_bytes: None,
        connections: 1,
        one_core: false,
    };

    pub const fn of_size(bytes: usize) -> Self {
        Self::ONE_CONNECTION.with_size(bytes)
    }

    pub const fn with_size(mut self, bytes: usize) -> Self {
        self.message_bytes = Some(bytes);
        self
    }

    pub const fn times(mut self, connections: usize) -> Self {
        self.connections = connections;
        self
    }

    pub const fn on_one_core(mut self) -> Self {
        self.one_core = true;
        self
    }

    /// Such as " (64 B)", to end a sentence with. Empty if there is nothing to say.
    pub fn in_brackets(self) -> String {
        match self.to_string() {
            words if words.is_empty() => words,
            words => format!(" ({words})"),
        }
    }

    /// The size of a message, or 1 for a workload that has none.
    pub fn size(self) -> usize {
        self.message_bytes.unwrap_or(1)
    }
}

/// Such as "128 KiB, 4 connections". Empty if there is nothing to say.
impl fmt::Display for Parameters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.message_bytes.map(size_in_words),
            (self.connections > 1).then(|| format!("{} connections", self.connections)),
            self.one_core.then(|| "one core".to_owned()),
        ];
        f.write_str(&parts.into_iter().flatten().join(", "))
    }
}

pub fn size_in_words(bytes: usize) -> String {
    match bytes.trailing_zeros() {
        20.. => format!("{} MiB", bytes >> 20),
        10.. => format!("{} KiB", bytes >> 10),
        _ => format!("{bytes} B"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_are_named_where_they_say_something() {
        let crowded = Parameters::of_size(1536).times(4).on_one_core();
        assert_eq!(crowded.to_string(), "1536 B, 4 connections, one core");
        assert_eq!(Parameters::of_size(128 << 10).to_string(), "128 KiB");
        assert_eq!(Parameters::ONE_CONNECTION.to_string(), "");
    }
}
