//! The workloads whose two ends are this same executable.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use super::{Outcome, Parameters, Setup, Work, Workload};
use crate::endpoint::{Endpoint, Tally, ping_pong, stream};
use crate::metric::Metric;

const MESSAGE_BYTES: usize = 64;
const BLOCK_BYTES: usize = 128 << 10;

pub static PING_PONG: Workload = Workload {
    name: "ping-pong",
    about: "64-byte messages, one at a time",
    parameters: Parameters {
        message_bytes: Some(MESSAGE_BYTES),
        connections: 1,
    },
    needs: &[],
    server: |_| endpoint("ping-pong", MESSAGE_BYTES, "server"),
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
    needs: &[],
    server: |_| endpoint("stream", BLOCK_BYTES, "server"),
    client: |setup| client("stream", BLOCK_BYTES, setup),
    read_outcome: |output, _| read_stream(output),
};

fn endpoint(exchange: &str, message_bytes: usize, role: &str) -> Command {
    // Unlike the executable's path, this still works if the file is rebuilt during a run.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("rsocket");
    command.args([
        Endpoint::COMMAND,
        exchange,
        &message_bytes.to_string(),
        role,
    ]);
    command
}

fn client(exchange: &str, message_bytes: usize, setup: &Setup) -> Command {
    let mut command = endpoint(exchange, message_bytes, "client");
    command.arg(format!("127.0.0.1:{}", setup.port));
    command.arg(setup.duration.as_secs_f64().to_string());
    command
}

fn read_ping_pong(output: &str) -> Result<Outcome> {
    let tally: Tally<ping_pong::Timing> =
        serde_json::from_str(output).context("cannot read the client's result")?;
    Ok(Outcome {
        figures: vec![
            (Metric::RoundTripP50, tally.timing.p50_ns as f64),
            (Metric::RoundTripP99, tally.timing.p99_ns as f64),
            (Metric::RoundTripP999, tally.timing.p999_ns as f64),
        ],
        work: Work::RoundTrips(tally.messages),
        payload_bytes: tally.payload_bytes,
        tcp_bytes: Some(tally.tcp_bytes),
    })
}

fn read_stream(output: &str) -> Result<Outcome> {
    let tally: Tally<stream::Timing> =
        serde_json::from_str(output).context("cannot read the client's result")?;
    let bits = 8.0 * tally.timing.bytes as f64;
    Ok(Outcome {
        figures: vec![(Metric::Throughput, bits / tally.timing.seconds)],
        work: Work::Bytes(tally.payload_bytes),
        payload_bytes: tally.payload_bytes,
        tcp_bytes: Some(tally.tcp_bytes),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn throughput_leaves_the_warm_up_out_and_processor_time_keeps_it_in() {
        let output = r#"{"timing": {"bytes": 1000, "seconds": 0.5},
            "messages": 11, "payload_bytes": 1100, "tcp_bytes": 3}"#;
        let expected = Outcome {
            figures: vec![(Metric::Throughput, 16_000.0)],
            work: Work::Bytes(1100),
            payload_bytes: 1100,
            tcp_bytes: Some(3),
        };
        assert_eq!(read_stream(output).unwrap(), expected);
    }
}
