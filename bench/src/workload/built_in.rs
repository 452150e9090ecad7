//! The workloads whose two ends are this same executable.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use super::{Kind, Outcome, Parameters, Setup, Work, Workload};
use crate::endpoint::{Endpoint, Tally, ping_pong, stream};
use crate::metric::Metric;
use crate::transport::Transport;

const MESSAGE_BYTES: usize = 64;
const BLOCK_BYTES: usize = 128 << 10;

pub static PING_PONG: Workload = Workload {
    name: "ping-pong",
    about: "64-byte messages, one at a time",
    parameters: Parameters {
        message_bytes: Some(MESSAGE_BYTES),
        connections: 1,
    },
    kind: Kind::Sockets,
    needs: &[],
    server: |setup| endpoint("ping-pong", MESSAGE_BYTES, "server", setup),
    client: |setup| client("ping-pong", MESSAGE_BYTES, setup),
    read_outcome: |output, _| read_ping_pong(output),
};

pub static STREAM: Workload = Workload {
    name: "stream",
    about: "128 KiB writes, one way",
    parameters: Parameters {
        message_bytes: Some(BLOCK_BYTES),
        connections: 1,
    },
    kind: Kind::Sockets,
    needs: &[],
    server: |setup| endpoint("stream", BLOCK_BYTES, "server", setup),
    client: |setup| client("stream", BLOCK_BYTES, setup),
    read_outcome: |output, _| read_stream(output),
};

pub static VERBS: Workload = Workload {
    name: "verbs",
    about: "64-byte RDMA writes with immediate data, one at a time",
    kind: Kind::Verbs,
    server: |setup| endpoint(verbs_or_baseline(setup), MESSAGE_BYTES, "server", setup),
    client: |setup| client(verbs_or_baseline(setup), MESSAGE_BYTES, setup),
    ..PING_PONG
};

fn verbs_or_baseline(setup: &Setup) -> &'static str {
    match setup.transport {
        Transport::Verbs => "verbs",
        _ => "ping-pong",
    }
}

fn endpoint(exchange: &str, message_bytes: usize, role: &str, setup: &Setup) -> Command {
    // Unlike the executable's path, this still works if the file is rebuilt during a run.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("rsocket");
    command.args([
        Endpoint::COMMAND,
        exchange,
        &message_bytes.to_string(),
        role,
        &setup.address.to_string(),
    ]);
    command
}

fn client(exchange: &str, message_bytes: usize, setup: &Setup) -> Command {
    let mut command = endpoint(exchange, message_bytes, "client", setup);
    command.arg(setup.duration.as_secs_f64().to_string());
    command.args(setup.settle.map(|limit| limit.as_millis().to_string()));
    command
}

/// It follows the client's announcements.
fn read_tally<Timing: DeserializeOwned>(output: &str) -> Result<Tally<Timing>> {
    let last_line = output.lines().last().unwrap_or_default();
    serde_json::from_str(last_line).context("cannot read the client's result")
}

fn read_ping_pong(output: &str) -> Result<Outcome> {
    let tally: Tally<ping_pong::Timing> = read_tally(output)?;
    Ok(Outcome {
        figures: vec![
            (Metric::RoundTripP50, tally.timing.p50_ns as f64),
            (Metric::RoundTripP99, tally.timing.p99_ns as f64),
            (Metric::RoundTripP999, tally.timing.p999_ns as f64),
        ],
        work: Work::RoundTrips(tally.messages),
        payload_bytes: tally.payload_bytes,
        tcp_bytes: Some(tally.tcp_bytes),
        device: tally.device,
    })
}

fn read_stream(output: &str) -> Result<Outcome> {
    let tally: Tally<stream::Timing> = read_tally(output)?;
    let bits = 8.0 * tally.timing.bytes as f64;
    Ok(Outcome {
        figures: vec![(Metric::Throughput, bits / tally.timing.seconds)],
        work: Work::Bytes(tally.payload_bytes),
        payload_bytes: tally.payload_bytes,
        tcp_bytes: Some(tally.tcp_bytes),
        device: tally.device,
    })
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
        };
        assert_eq!(read_stream(output).unwrap(), expected);
    }
}
