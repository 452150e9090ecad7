//! The workloads whose two ends are this same executable.

use std::ops::RangeInclusive;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use rsocket_core::config::settings::INLINE_CALLS;
use serde::de::DeserializeOwned;

use super::{Outcome, Parameters, Programs, Server, Setup, Work, Workload, ucx};
use crate::endpoint::{Endpoint, Readings, Tally, ping_pong, requests, stream};
use crate::metric::Metric;
use crate::transport::Transport::{
    self, Bare, ClientOnly, Direct, InPlace, Librdmacm, Native, Rsocket, ServerOnly, Tcp, Ucx,
    Unix, Verbs,
};

const SMALL: Parameters = Parameters::of_size(64);
const SIZES: Option<RangeInclusive<usize>> = Some(1..=16 << 20);
/// A request and its reply must each fit in a socket's buffer.
const REQUEST_SIZES: Option<RangeInclusive<usize>> = Some(1..=1 << 20);

const fn two_ends(
    server: fn(&Setup) -> Command,
    client: fn(&Setup) -> Command,
    read_outcome: fn(&str, &Setup) -> Result<Outcome>,
) -> Programs {
    Programs {
        needs: &[],
        prepare: None,
        server: Server::new(server),
        client,
        read_outcome,
    }
}

/// The programs that run this exchange of [`Endpoint`].
macro_rules! exchange {
    ($name:literal, $read:expr) => {
        two_ends(
            |setup| endpoint($name, "server", setup),
            |setup| client($name, setup),
            |output, _| $read(output),
        )
    };
}

pub static PING_PONG: Workload = Workload {
    name: "ping-pong",
    about: "messages there and back, one at a time",
    cases: &[
        SMALL,
        Parameters {
            one_core: true,
            ..SMALL
        },
    ],
    sizes: SIZES,
    connections: None,
    transports: &[
        Tcp, Rsocket, Unix, ClientOnly, ServerOnly, Native, Direct, Librdmacm, Ucx, Bare,
    ],
    on_request: &[Native, Librdmacm],
    crosses_hosts: true,
    programs: exchange!("ping-pong", read_ping_pong),
    ucx: Some(ucx::ROUND_TRIPS),
};

pub static STREAM: Workload = Workload {
    name: "stream",
    about: "large writes, one way",
    cases: &[
        Parameters::of_size(128 << 10),
        Parameters {
            one_core: true,
            ..Parameters::of_size(128 << 10)
        },
    ],
    sizes: SIZES,
    connections: Some(1..=128),
    transports: &[
        Tcp, Rsocket, Unix, ClientOnly, ServerOnly, Native, Direct, InPlace, Librdmacm, Ucx, Bare,
    ],
    on_request: &[Native, Librdmacm],
    crosses_hosts: true,
    programs: exchange!("stream", read_stream),
    ucx: Some(ucx::THROUGHPUT),
};

pub static MESSAGES: Workload = Workload {
    name: "messages",
    about: "small writes, one way, each read by itself",
    cases: &[SMALL],
    sizes: SIZES,
    connections: Some(1..=128),
    transports: &[Tcp, Rsocket, Unix, Native, Direct, Librdmacm, Ucx, Bare],
    on_request: &[Native, Librdmacm],
    crosses_hosts: true,
    programs: exchange!("stream", read_messages),
    ucx: Some(ucx::MESSAGE_RATE),
};

pub static TOKIO: Workload = Workload {
    name: "tokio",
    about: "requests and replies, a task for each connection",
    cases: &[SMALL.times(64)],
    sizes: REQUEST_SIZES,
    connections: Some(1..=1024),
    transports: &[Tcp, Direct, Rsocket, Native, Librdmacm],
    on_request: &[Native, Librdmacm],
    crosses_hosts: true,
    programs: exchange!("tokio", read_requests),
    ucx: None,
};

pub static VERBS: Workload = Workload {
    name: "verbs",
    about: "RDMA writes with immediate data, one at a time",
    cases: &[SMALL],
    sizes: REQUEST_SIZES,
    connections: None,
    transports: &[Tcp, Verbs],
    on_request: &[],
    crosses_hosts: true,
    programs: two_ends(
        |setup| endpoint(verbs_or_baseline(setup), "server", setup),
        |setup| client(verbs_or_baseline(setup), setup),
        |output, _| read_ping_pong(output),
    ),
    ucx: None,
};

const LOCAL: Workload = Workload {
    name: "connect",
    about: "one request on each new connection",
    cases: &[Parameters::ONE_CONNECTION],
    sizes: None,
    connections: None,
    transports: &[Tcp, Rsocket],
    on_request: &[],
    crosses_hosts: false,
    programs: exchange!("connect", read_readings),
    ucx: None,
};

pub static CONNECT: Workload = Workload {
    cases: &[SMALL],
    sizes: REQUEST_SIZES,
    transports: &[Tcp, Rsocket, Unix],
    ..LOCAL
};

pub static IDLE: Workload = Workload {
    name: "idle",
    about: "connections in two epoll sets that were busy and now rest",
    cases: &[SMALL.times(1000), SMALL.times(100), SMALL.times(8000)],
    connections: Some(1..=16_000),
    programs: exchange!("idle", read_readings),
    ..LOCAL
};

pub static SLOW_READERS: Workload = Workload {
    name: "slow-readers",
    about: "a prompt client of an event loop that also sends to slow ones",
    cases: &[Parameters::of_size(1 << 20).times(32)],
    sizes: SIZES,
    connections: Some(1..=1024),
    programs: exchange!("slow-readers", read_readings),
    ..LOCAL
};

pub static CALLS: Workload = Workload {
    name: "calls",
    about: "one-byte calls on a file and on a pipe",
    programs: Programs {
        server: None,
        ..exchange!("calls", read_readings)
    },
    ..LOCAL
};

pub static START_UP: Workload = Workload {
    name: "start-up",
    about: "starting a program that does nothing, and waiting for it",
    programs: Programs {
        server: None,
        ..exchange!("start-up", read_readings)
    },
    ..LOCAL
};

fn verbs_or_baseline(setup: &Setup) -> &'static str {
    match setup.transport {
        Verbs => "verbs",
        _ => "ping-pong",
    }
}

fn sockets_for(transport: Transport) -> &'static str {
    match transport {
        Direct => "direct",
        InPlace => "in-place",
        Unix => "unix",
        Bare => "bare",
        _ => "tcp",
    }
}

fn endpoint(exchange: &str, role: &str, setup: &Setup) -> Command {
    // Unlike the executable's path, this still works if the file is rebuilt during a run.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("rsocket");
    // Its inline calls are the linked API's, and never touch the sockets that it makes through libc.
    command.env(INLINE_CALLS, "trust");
    command.args([Endpoint::COMMAND, exchange, sockets_for(setup.transport)]);
    let counts = [setup.parameters.size(), setup.parameters.connections];
    command.args(counts.map(|count| count.to_string()));
    command.args([role, &setup.address.to_string()]);
    command
}

fn client(exchange: &str, setup: &Setup) -> Command {
    let mut command = endpoint(exchange, "client", setup);
    command.arg(setup.duration.as_secs_f64().to_string());
    command.args(setup.settle.map(|limit| limit.as_millis().to_string()));
    command
}

/// It follows the client's announcements.
fn read_last_line<Line: DeserializeOwned>(output: &str) -> Result<Line> {
    let last_line = output.lines().last().unwrap_or_default();
    serde_json::from_str(last_line).context("cannot read the client's result")
}

fn outcome<Timing>(tally: Tally<Timing>, figures: Vec<(Metric, f64)>, work: Work) -> Outcome {
    Outcome {
        figures,
        work: Some(work),
        payload_bytes: Some(tally.payload_bytes),
        tcp_bytes: Some(tally.tcp_bytes),
        device: tally.device,
        providers: tally.providers,
    }
}

fn read_ping_pong(output: &str) -> Result<Outcome> {
    let tally: Tally<ping_pong::Timing> = read_last_line(output)?;
    let (figures, work) = (tally.timing.figures(), Work::RoundTrips(tally.messages));
    Ok(outcome(tally, figures, work))
}

fn read_stream(output: &str) -> Result<Outcome> {
    let tally: Tally<stream::Timing> = read_last_line(output)?;
    let bits = 8.0 * tally.timing.bytes as f64;
    let figures = vec![(Metric::Throughput, bits / tally.timing.seconds)];
    let work = Work::Bytes(tally.payload_bytes);
    Ok(outcome(tally, figures, work))
}

fn read_messages(output: &str) -> Result<Outcome> {
    let tally: Tally<stream::Timing> = read_last_line(output)?;
    let rate = tally.timing.blocks as f64 / tally.timing.seconds;
    let work = Work::Messages(tally.messages);
    Ok(outcome(tally, vec![(Metric::MessageRate, rate)], work))
}

fn read_readings(output: &str) -> Result<Outcome> {
    let readings: Readings = read_last_line(output)?;
    Ok(Outcome {
        figures: readings.figures,
        work: readings.requests.map(Work::Requests),
        payload_bytes: readings.payload_bytes,
        tcp_bytes: readings.tcp_bytes,
        ..Outcome::default()
    })
}

fn read_requests(output: &str) -> Result<Outcome> {
    let tally: Tally<requests::Timing> = read_last_line(output)?;
    let mut figures = tally.timing.round_trip.figures();
    let rate = tally.timing.requests as f64 / tally.timing.seconds;
    figures.push((Metric::RequestRate, rate));
    let work = Work::Requests(tally.messages);
    Ok(outcome(tally, figures, work))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn throughput_leaves_the_warm_up_out_and_processor_time_keeps_it_in() {
        let output = concat!(
            "connected\n",
            r#"{"timing": {"bytes": 1000, "blocks": 10, "seconds": 0.5}, "#,
            r#""messages": 11, "payload_bytes": 1100, "tcp_bytes": 3}"#
        );
        let expected = Outcome {
            figures: vec![(Metric::Throughput, 16_000.0)],
            work: Some(Work::Bytes(1100)),
            payload_bytes: Some(1100),
            tcp_bytes: Some(3),
            device: None,
            providers: [].into(),
        };
        assert_eq!(read_stream(output).unwrap(), expected);
        let counted = read_messages(output).unwrap();
        assert_eq!(counted.figures, [(Metric::MessageRate, 20.0)]);
        assert_eq!(counted.work, Some(Work::Messages(11)));
    }

    #[test]
    fn the_request_rate_leaves_the_warm_up_out() {
        let output = concat!(
            r#"{"timing": {"requests": 10, "seconds": 0.5, "#,
            r#""round_trip": {"p50_ns": 1, "p99_ns": 2, "p999_ns": 3}}, "#,
            r#""messages": 11, "payload_bytes": 1408, "tcp_bytes": 0}"#
        );
        let outcome = read_requests(output).unwrap();
        assert!(outcome.figures.contains(&(Metric::RequestRate, 20.0)));
        assert_eq!(outcome.work, Some(Work::Requests(11)));
    }
}
