//! `iperf3`: streams, as their receiver measures them.

use std::process::Command;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::programs::Program;
use super::{Outcome, Parameters, Programs, Server, Setup, Work, Workload};
use crate::metric::Metric;
use crate::transport::Transport::{ClientOnly, Rsocket, ServerOnly, Tcp};

const IPERF3: Program = Program {
    name: "iperf3",
    debian_package: "iperf3",
};

pub static WORKLOAD: Workload = Workload {
    name: "iperf3",
    about: "iperf3, one way",
    // Its default size, and its limits.
    cases: &[Parameters::of_size(128 << 10)],
    sizes: Some(1..=1 << 20),
    connections: Some(1..=128),
    transports: &[Tcp, Rsocket, ClientOnly, ServerOnly],
    on_request: &[ClientOnly, ServerOnly],
    crosses_hosts: false,
    programs: Programs {
        needs: &[IPERF3],
        prepare: None,
        server: Server::new(|setup| {
            IPERF3.command(&format!("-s -1 -B 127.0.0.1 -p {}", setup.address.port()))
        }),
        client,
        read_outcome: |output, _| read_outcome(output),
    },
    ucx: None,
};

fn client(setup: &Setup) -> Command {
    let (port, seconds) = (setup.address.port(), setup.whole_seconds());
    let (size, streams) = (setup.parameters.size(), setup.parameters.connections);
    IPERF3.command(&format!(
        "-c 127.0.0.1 -p {port} -t {seconds} -l {size} -P {streams} --json"
    ))
}

fn read_outcome(output: &str) -> Result<Outcome> {
    let report: Value = serde_json::from_str(output).context("iperf3 printed no JSON")?;
    // With `--json`, some versions exit with 0 after an error.
    if let Some(error) = report["error"].as_str() {
        bail!("iperf3 failed: {error}");
    }
    let received = &report["end"]["sum_received"];
    let (bytes, rate) = (received["bytes"].as_u64())
        .zip(received["bits_per_second"].as_f64())
        .context("iperf3 did not say what was received")?;
    let figures = vec![(Metric::Throughput, rate)];
    Ok(Outcome::new(figures, Work::Bytes(bytes), Some(bytes)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_receiver_is_believed() {
        let output = r#"{"end": {
            "sum_sent": {"bytes": 2000, "bits_per_second": 16000.5},
            "sum_received": {"bytes": 1000, "bits_per_second": 8000.5}}}"#;
        let figures = vec![(Metric::Throughput, 8000.5)];
        let expected = Outcome::new(figures, Work::Bytes(1000), Some(1000));
        assert_eq!(read_outcome(output).unwrap(), expected);
    }

    #[test]
    fn its_own_error_is_passed_on() {
        let error = read_outcome(r#"{"end": {}, "error": "unable to connect"}"#).unwrap_err();
        assert_eq!(error.to_string(), "iperf3 failed: unable to connect");
    }
}
