//! The workloads whose server and client are this same executable, started as an [`Endpoint`].

use std::ops::RangeInclusive;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Context;
use clap::ValueEnum;
use rsocket_core::config::settings::INLINE_CALLS;

use super::definition::{Parameters, Programs, Server, Setup, Workload};
use super::ucx;
use crate::endpoint::Endpoint;
use crate::transport::Transport::{
    Bare, ClientOnly, Direct, InPlace, Librdmacm, Native, Rsocket, ServerOnly, Tcp, Ucx, Unix,
    Verbs,
};

const SMALL: Parameters = Parameters::of_size(64);
const LARGE: Parameters = Parameters::of_size(128 << 10);
const SIZES: Option<RangeInclusive<usize>> = Some(1..=16 << 20);
/// A request and its reply must each fit in a socket's buffer.
const REQUEST_SIZES: Option<RangeInclusive<usize>> = Some(1..=1 << 20);

const PROGRAMS: Programs = Programs {
    needs: &[],
    prepare: None,
    server: Some(Server::new(|setup| endpoint("server", setup))),
    client,
    parse_output: |output, _| {
        // The sample follows the client's progress lines.
        let last_line = output.lines().last().unwrap_or_default();
        serde_json::from_str(last_line).context("cannot read the client's result")
    },
};

const fn built_in(name: &'static str, about: &'static str) -> Workload {
    Workload {
        cases: &[SMALL],
        transports: &[Tcp, Rsocket],
        ..Workload::new(name, about, PROGRAMS)
    }
}

const fn without_server(name: &'static str, about: &'static str) -> Workload {
    let mut workload = built_in(name, about);
    workload.cases = &[Parameters::ONE_CONNECTION];
    workload.programs.server = None;
    workload
}

pub static PING_PONG: Workload = Workload {
    cases: &[SMALL, SMALL.on_one_core()],
    sizes: SIZES,
    transports: &[
        Tcp, Rsocket, Unix, ClientOnly, ServerOnly, Native, Direct, Librdmacm, Ucx, Bare,
    ],
    crosses_hosts: true,
    ucx: Some(ucx::ROUND_TRIPS),
    ..built_in("ping-pong", "messages there and back, one at a time")
};

pub static STREAM: Workload = Workload {
    cases: &[LARGE, LARGE.on_one_core()],
    sizes: SIZES,
    connections: Some(1..=128),
    transports: &[
        Tcp, Rsocket, Unix, ClientOnly, ServerOnly, Native, Direct, InPlace, Librdmacm, Ucx, Bare,
    ],
    crosses_hosts: true,
    ucx: Some(ucx::THROUGHPUT),
    ..built_in("stream", "large writes, one way")
};

pub static MESSAGES: Workload = Workload {
    sizes: SIZES,
    connections: Some(1..=128),
    transports: &[Tcp, Rsocket, Unix, Native, Direct, Librdmacm, Ucx, Bare],
    crosses_hosts: true,
    ucx: Some(ucx::MESSAGE_RATE),
    ..built_in("messages", "small writes, one way, each read by itself")
};

pub static TOKIO: Workload = Workload {
    cases: &[SMALL.times(64)],
    sizes: REQUEST_SIZES,
    connections: Some(1..=1024),
    transports: &[Tcp, Direct, Rsocket, Native, Librdmacm],
    crosses_hosts: true,
    ..built_in("tokio", "requests and replies, a task for each connection")
};

pub static VERBS: Workload = Workload {
    sizes: REQUEST_SIZES,
    transports: &[Tcp, Verbs],
    crosses_hosts: true,
    ..built_in("verbs", "RDMA writes with immediate data, one at a time")
};

pub static CONNECT: Workload = Workload {
    sizes: REQUEST_SIZES,
    transports: &[Tcp, Rsocket, Unix],
    ..built_in("connect", "one request on each new connection")
};

pub static IDLE: Workload = Workload {
    cases: &[SMALL.times(1000), SMALL.times(100), SMALL.times(8000)],
    connections: Some(1..=16_000),
    ..built_in(
        "idle",
        "connections in two epoll sets that were busy and now rest",
    )
};

pub static SLOW_READERS: Workload = Workload {
    cases: &[Parameters::of_size(1 << 20).times(32)],
    sizes: SIZES,
    connections: Some(1..=1024),
    ..built_in(
        "slow-readers",
        "a prompt client of an event loop that also sends to slow ones",
    )
};

pub static CALLS: Workload = without_server("calls", "one-byte calls on a file and on a pipe");

pub static START_UP: Workload = without_server(
    "start-up",
    "starting a program that does nothing, and waiting for it",
);

fn endpoint(role: &str, setup: &Setup) -> Command {
    let workload = match (setup.workload.name, setup.transport) {
        ("verbs", Tcp) => "ping-pong",
        (name, _) => name,
    };
    // `Verbs` has no name on a command line, and its workload makes its own socket.
    let transport = setup.transport.to_possible_value();
    let transport = transport.as_ref().map_or("tcp", |value| value.get_name());
    // Unlike the executable's path, this link still works if the file is rebuilt during a run.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("rsocket");
    // The executable's inline system calls never touch the sockets that it makes through libc, so
    // the preloaded library need not keep those on TCP.
    command.env(INLINE_CALLS, "trust");
    command.args([Endpoint::COMMAND, workload, transport]);
    let counts = [setup.parameters.size(), setup.parameters.connections];
    command.args(counts.map(|count| count.to_string()));
    command.args([role, &setup.address.to_string()]);
    command
}

fn client(setup: &Setup) -> Command {
    let mut command = endpoint("client", setup);
    let times = [Some(setup.duration), setup.upgrade_wait].into_iter();
    command.args(times.flatten().map(|time| time.as_nanos().to_string()));
    command
}
