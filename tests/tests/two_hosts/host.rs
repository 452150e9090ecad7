//! The two hosts, as the `TEST_` variables describe them.

use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rsocket_tests::TIMEOUT;

use crate::program::Program;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Host {
    /// Runs the tests, and the clients.
    Near,
    /// Runs the servers.
    Far,
}

#[derive(Clone, Copy, Debug)]
pub enum Family {
    V4,
    V6,
}

pub const BOTH_HOSTS: [Host; 2] = [Host::Near, Host::Far];

pub fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: see tests/run --help"))
}

/// Below the ephemeral range, and apart from those of the test processes just before this one.
pub fn fresh_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let offset = std::process::id() * 10 + TAKEN.fetch_add(1, Ordering::Relaxed);
    20_000 + (offset % 12_000) as u16
}

impl Host {
    pub fn address(self, family: Family) -> String {
        variable(match (self, family) {
            (Self::Near, Family::V4) => "TEST_ADDRESS",
            (Self::Near, Family::V6) => "TEST_ADDRESS6",
            (Self::Far, Family::V4) => "TEST_PEER_ADDRESS",
            (Self::Far, Family::V6) => "TEST_PEER_ADDRESS6",
        })
    }

    /// Starts a program, given its `NAME=VALUE` settings and words separated by spaces.
    pub fn start(self, settings: &[String], line: &str) -> Program {
        self.start_words(settings, &line.split_whitespace().collect::<Vec<_>>())
    }

    pub fn start_words(self, settings: &[String], words: &[&str]) -> Program {
        let shell = match self {
            Self::Near => String::new(),
            Self::Far => variable("TEST_PEER_SHELL"),
        };
        let mut prefix = shell.split_whitespace();
        let supervisor = env!("CARGO_BIN_EXE_supervisor");
        let mut command = Command::new(prefix.next().unwrap_or(supervisor));
        if self == Self::Far {
            command.args(prefix).arg(supervisor);
        }
        let settings = settings.iter().map(String::as_str);
        let words: Vec<_> = settings.chain(words.iter().copied()).collect();
        Program::start(self, command, &words)
    }

    /// The output of a program that must succeed.
    #[track_caller]
    pub fn run(self, line: &str) -> String {
        let mut program = self.start(&[], line);
        program.succeeds();
        program.output().join("\n")
    }

    /// Whether the kernel's connection manager has an id in this state with this port at either end.
    pub fn has_rdma_port(self, state: &str, port: u16) -> bool {
        let ids = self.run("rdma resource show cm_id");
        ids.lines().any(|id| {
            let mut words = id.split_whitespace();
            id.contains(&format!("state {state} "))
                && words.any(|word| word.ends_with(&format!(":{port}")))
        })
    }
}

/// Like `wait_until`, for a condition that is costly to ask about.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < 3 * TIMEOUT,
            "timed out waiting until {what}"
        );
        std::thread::sleep(Duration::from_millis(200));
    }
}
