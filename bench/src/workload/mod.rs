//! The workloads: how to start each one's server and client, and how to read what they measured.

mod built_in;
mod iperf3;
mod nginx;
mod pgbench;
mod programs;
mod redis;
mod sockperf;
mod ucx;

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

pub use programs::{Outcome, Programs, Server, Setup, Work};

use crate::transport::Transport;

pub static DEFAULT: [&Workload; 2] = [&built_in::PING_PONG, &built_in::STREAM];

pub static ALL: [&Workload; 15] = [
    &built_in::PING_PONG,
    &built_in::STREAM,
    &built_in::MESSAGES,
    &built_in::TOKIO,
    &built_in::VERBS,
    &built_in::CONNECT,
    &built_in::IDLE,
    &built_in::SLOW_READERS,
    &built_in::CALLS,
    &built_in::START_UP,
    &sockperf::WORKLOAD,
    &iperf3::WORKLOAD,
    &redis::WORKLOAD,
    &nginx::WORKLOAD,
    &pgbench::WORKLOAD,
];

pub struct Workload {
    pub name: &'static str,
    pub about: &'static str,
    /// What `--all` runs. The first is the default.
    pub cases: &'static [Parameters],
    /// What the user may choose in their place.
    pub sizes: Option<RangeInclusive<usize>>,
    pub connections: Option<RangeInclusive<usize>>,
    /// The first two are the default.
    pub transports: &'static [Transport],
    /// Those of them that `--all` leaves out.
    pub on_request: &'static [Transport],
    /// Whether it runs with `--client` and `--bind`.
    pub crosses_hosts: bool,
    pub programs: Programs,
    /// What runs in their place for that transport.
    pub ucx: Option<Programs>,
}

/// What tells two runs of one workload apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parameters {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message_bytes: Option<usize>,
    pub connections: usize,
    /// Both ends run on the server's core.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub one_core: bool,
}

/// A workload with its parameters.
#[derive(Clone, Copy)]
pub struct Case {
    pub workload: &'static Workload,
    pub parameters: Parameters,
}

impl Workload {
    pub fn named(name: &str) -> Option<&'static Self> {
        ALL.into_iter().find(|known| known.name == name)
    }

    pub fn programs_for(&self, transport: Transport) -> &Programs {
        let ucx = self.ucx.as_ref().filter(|_| transport == Transport::Ucx);
        ucx.unwrap_or(&self.programs)
    }
}

impl Case {
    pub fn runs_on(&self, transport: Transport) -> bool {
        self.workload.transports.contains(&transport)
            && (transport != Transport::Ucx || ucx::can_run(self.parameters))
    }
}

impl Parameters {
    const ONE_CONNECTION: Self = Self {
        message_bytes: None,
        connections: 1,
        one_core: false,
    };

    const fn of_size(bytes: usize) -> Self {
        Self {
            message_bytes: Some(bytes),
            ..Self::ONE_CONNECTION
        }
    }

    const fn times(self, connections: usize) -> Self {
        Self {
            connections,
            ..self
        }
    }

    /// For the end of a message.
    pub fn in_brackets(self) -> String {
        match self.to_string() {
            words if words.is_empty() => words,
            words => format!(" ({words})"),
        }
    }

    /// For a workload that has one.
    fn size(self) -> usize {
        self.message_bytes.unwrap_or(1)
    }
}

/// Such as "128 KiB, 4 connections". It is empty if there is nothing to say.
impl fmt::Display for Parameters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.message_bytes.map(size_in_words),
            (self.connections > 1).then(|| format!("{} connections", self.connections)),
            self.one_core.then(|| "one core".to_owned()),
        ];
        f.write_str(&Vec::from_iter(parts.into_iter().flatten()).join(", "))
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
        let crowded = Parameters {
            one_core: true,
            ..Parameters::of_size(1536).times(4)
        };
        assert_eq!(crowded.to_string(), "1536 B, 4 connections, one core");
        assert_eq!(Parameters::of_size(128 << 10).to_string(), "128 KiB");
        assert_eq!(Parameters::ONE_CONNECTION.to_string(), "");
    }

    #[test]
    fn each_workload_allows_its_own_cases() {
        for workload in ALL {
            for case in workload.cases {
                let (sizes, counts) = (workload.sizes.as_ref(), workload.connections.as_ref());
                assert!(sizes.is_none_or(|sizes| sizes.contains(&case.size())));
                assert!(counts.is_none_or(|counts| counts.contains(&case.connections)));
            }
            let names_ucx = workload.transports.contains(&Transport::Ucx);
            assert_eq!(workload.ucx.is_some(), names_ucx, "{}", workload.name);
        }
    }
}
