//! The workloads whose two ends are this same executable.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use super::{Kind, Outcome, Parameters, Setup, Work, Workload};
use crate::endpoint::{Endpoint, Tally, ping_pong, requests, stream};
use crate::metric::Metric;
use crate::transport::Transport;

const SMALL: Parameters = Parameters {
    message_bytes: Some(64),
    connections: 1,
};
const LARGE: Parameters = Parameters {
    message_bytes: Some(128 << 10),
    connections: 1,
};
const MANY_SMALL: Parameters = Parameters {
    connections: 64,
    ..SMALL
};

pub static PING_PONG: Workload = Workload {
    name: "ping-pong",
    about: "64-byte messages, one at a time",
    parameters: SMALL,
    kind: Kind::Sockets,
    needs: &[],
    server: |setup| endpoint("ping-pong", SMALL, "server", setup),
    client: |setup| client("ping-pong", SMALL, setup),
    read_outcome: |output, _| read_ping_pong(output),
};

pub static STREAM: Workload = Workload {
    name: "stream",
    about: "128 KiB writes, one way",
    parameters: LARGE,
    kind: Kind::Sockets,
    needs: &[],
    server: |setup| endpoint("stream", LARGE, "server", setup),
    client: |setup| client("stream", LARGE, setup),
    read_outcome: |output, _| read_stream(output),
};

pub static TOKIO: Workload = Workload {
    name: "tokio",
    about: "64-byte requests and replies on 64 connections",
    parameters: MANY_SMALL,
    kind: Kind::Tokio,
    needs: &[],
    server: |setup| endpoint("tokio", MANY_SMALL, "server", setup),
    client: |setup| client("tokio", MANY_SMALL, setup),
    read_outcome: |output, _| read_requests(output),
};

pub static VERBS: Workload = Workload {
    name: "verbs",
    about: "64-byte RDMA writes with immediate data, one at a time",
    kind: Kind::Verbs,
    server: |setup| endpoint(verbs_or_baseline(setup), SMALL, "server", setup),
    client: |setup| client(verbs_or_baseline(setup), SMALL, setup),
    ..PING_PONG
};

fn verbs_or_baseline(setup: &Setup) -> &'static str {
    match setup.transport {
        Transport::Verbs => "verbs",
        _ => "ping-pong",
    }
}

fn endpoint(exchange: &str, parameters: Parameters, role: &str, setup: &Setup) -> Command {
    // Unlike the executable's path, this still works if the file is rebuilt during a run.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("rsocket");
    command.args([Endpoint::COMMAND, exchange]);
    command.args(parameters.message_bytes.map(|bytes| bytes.to_string()));
    command.arg(parameters.connections.to_string());
    command.args((setup.transport == Transport::Direct).then_some("--direct"));
    command.args([role, &setup.address.to_string()]);
    command
}

fn client(exchange: &str, parameters: Parameters, setup: &Setup) -> Command {
    let mut command = endpoint(exchange, parameters, "client", setup);
    command.arg(setup.duration.as_secs_f64().to_string());
    command.args(setup.settle.map(|limit| limit.as_millis().to_string()));
    command
}

/// It follows the client's announcements.
fn read_tally<Timing: DeserializeOwned>(output: &str) -> Result<Tally<Timing>> {
    let last_line = output.lines().last().unwrap_or_default();
    serde_json::from_str(last_line).context("cannot read the client's result")
}

fn outcome<Timing>(tally: Tally<Timing>, figures: Vec<(Metric, f64)>, work: Work) -> Outcome {
    Outcome {
        figures,
        work,
        payload_bytes: tally.payload_bytes,
        tcp_bytes: Some(tally.tcp_bytes),
        device: tally.device,
        providers: tally.providers,
    }
}

fn round_trips(timing: &ping_pong::Timing) -> Vec<(Metric, f64)> {
    vec![
        (Metric::RoundTripP50, timing.p50_ns as f64),
        (Metric::RoundTripP99, timing.p99_ns as f64),
        (Metric::RoundTripP999, timing.p999_ns as f64),
    ]
}

fn read_ping_pong(output: &str) -> Result<Outcome> {
    let tally: Tally<ping_pong::Timing> = read_tally(output)?;
    let (figures, work) = (round_trips(&tally.timing), Work::RoundTrips(tally.messages));
    Ok(outcome(tally, figures, work))
}

fn read_stream(output: &str) -> Result<Outcome> {
    let tally: Tally<stream::Timing> = read_tally(output)?;
    let bits = 8.0 * tally.timing.bytes as f64;
    let figures = vec![(Metric::Throughput, bits / tally.timing.seconds)];
    let work = Work::Bytes(tally.payload_bytes);
    Ok(outcome(tally, figures, work))
}

fn read_requests(output: &str) -> Result<Outcome> {
    let tally: Tally<requests::Timing> = read_tally(output)?;
    let mut figures = round_trips(&tally.timing.round_trip);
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
            r#"{"timing": {"bytes": 1000, "seconds": 0.5}, "#,
            r#""messages": 11, "payload_bytes": 1100, "tcp_bytes": 3}"#
        );
        let expected = Outcome {
            figures: vec![(Metric::Throughput, 16_000.0)],
            work: Work::Bytes(1100),
            payload_bytes: 1100,
            tcp_bytes: Some(3),
            device: None,
            providers: [].into(),
        };
        assert_eq!(read_stream(output).unwrap(), expected);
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
        assert_eq!(outcome.work, Work::Requests(11));
    }
}
