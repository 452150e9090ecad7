//! Runs each case in a process of its own, on one carrier and with a time limit.
//!
//! A case may therefore count descriptors, handle signals or fork, and a hang fails it alone.
#![allow(dead_code, reason = "each test binary uses a part")]

pub mod pattern;
pub mod process;

use std::fmt::Debug;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

const CARRIER: &str = "TEST_CARRIER";
const CASE: &str = "TEST_CASE";
/// For a wait that must run out. No case depends on how long it really takes.
pub const BRIEF: Duration = Duration::from_millis(20);

/// Makes a test of each function on the kernel's TCP.
macro_rules! on_tcp {
    ($($_group:ident: [$($name:ident),* $(,)?]),* $(,)?) => {
        mod tcp {
            $($(crate::harness::case!("tcp" $name);)*)*
        }
    };
}

/// Makes a test of each function on each provider. Devices take the second list only in a full run.
macro_rules! on_providers {
    (always: [$($always:ident),* $(,)?], others: [$($other:ident),* $(,)?] $(,)?) => {
        mod shm {
            $(crate::harness::case!("shm" $always);)*
            $(crate::harness::case!("shm" $other);)*
        }
        mod ibverbs_on_device_of_either_host {
            $(crate::harness::case!("ibverbs" $always "needs an RDMA device");)*
        }
        mod rxe_on_device_of_either_host {
            $(crate::harness::case!("rxe" $always "needs an RDMA device");)*
        }
        mod ibverbs_on_device_of_either_host_full_run {
            $(crate::harness::case!("ibverbs" $other "needs an RDMA device");)*
        }
        mod rxe_on_device_of_either_host_full_run {
            $(crate::harness::case!("rxe" $other "needs an RDMA device");)*
        }
    };
}

macro_rules! case {
    ($carrier:literal $name:ident $($reason:literal)?) => {
        #[test]
        $(#[ignore = $reason])?
        fn $name() {
            let path = concat!(module_path!(), "::", stringify!($name));
            crate::harness::run($carrier, path, || crate::drive(super::$name));
        }
    };
}

pub(crate) use case;
pub(crate) use on_providers;
pub(crate) use on_tcp;

pub fn run(carrier: &str, path: &str, body: fn()) {
    if env::var_os(CASE).is_some() {
        process::limit_time();
        return body();
    }
    let (_binary, name) = path.split_once("::").unwrap();
    let mut command = command_for(name);
    command.env(CARRIER, carrier);
    match carrier {
        "tcp" | "shm" => command.env_remove("RSOCKET_PROVIDERS"),
        device => command.env("RSOCKET_PROVIDERS", device),
    };
    let output = command.output().unwrap();
    let [said, complained] = [&output.stdout, &output.stderr].map(|t| String::from_utf8_lossy(t));
    assert!(
        output.status.success() && said.contains(" 1 passed"),
        "{} (SIGALRM is the time limit)\n{said}{complained}",
        output.status
    );
}

fn command_for(name: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", name, "--include-ignored", "--nocapture"]);
    command.env(CASE, name);
    command
}

/// `tcp`, or the provider that the case is to use.
pub fn carrier() -> String {
    env::var(CARRIER).unwrap()
}

pub fn is_on_device() -> bool {
    !["tcp", "shm"].contains(&carrier().as_str())
}

/// Checks the read that meets a killed peer. Only on one host is its stream known to be whole.
#[track_caller]
pub fn assert_killed(read: io::Result<usize>) {
    match is_on_device() {
        true => assert_eq!(kind(read), ErrorKind::ConnectionReset),
        false => assert_eq!(read.unwrap(), 0),
    }
}

/// A count for this host's own processor, or a smaller one for an emulated device.
pub fn scaled(on_host: usize, on_device: usize) -> usize {
    if is_on_device() { on_device } else { on_host }
}

fn address(variable: &str, loopback: &str) -> IpAddr {
    let text = is_on_device().then(|| env::var(variable).expect(variable));
    text.as_deref().unwrap_or(loopback).parse().unwrap()
}

pub fn host() -> IpAddr {
    address("TEST_ADDRESS", "127.0.0.1")
}

pub fn host6() -> IpAddr {
    address("TEST_ADDRESS6", "::1")
}

pub fn any_port() -> SocketAddr {
    SocketAddr::new(host(), 0)
}

/// An address for documentation, which no host has. It is for `bind`, which sends nothing.
pub const FOREIGN: &str = "203.0.113.77:0";

/// A label so long cannot be put in a query, so no name server is asked.
pub fn unresolvable() -> (String, u16) {
    ("x".repeat(300), 80)
}

/// A stream that can say what carries it.
pub trait Carried {
    fn carrier(&self) -> &'static str {
        "tcp"
    }

    #[track_caller]
    fn proven(self) -> Self
    where
        Self: Sized,
    {
        assert_eq!(self.carrier(), carrier());
        self
    }
}

impl Carried for std::net::TcpStream {}
impl Carried for tokio::net::TcpStream {}

impl Carried for rsocket::Stream {
    fn carrier(&self) -> &'static str {
        self.provider()
    }
}

impl Carried for rsocket::tokio::Stream {
    fn carrier(&self) -> &'static str {
        self.provider()
    }
}

#[track_caller]
pub fn kind<T: Debug>(result: io::Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

/// `None` for a call that would block.
#[track_caller]
pub fn unless_blocked<T>(result: io::Result<T>) -> Option<T> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => None,
        other => Some(other.unwrap()),
    }
}

/// Asks until `attempt` has an answer, or the case's time is up.
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        if let Some(answer) = attempt() {
            return answer;
        }
        thread::sleep(Duration::from_micros(200));
    }
}

pub fn until(mut condition: impl FnMut() -> bool) {
    eventually(|| condition().then_some(()));
}
