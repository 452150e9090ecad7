//! The `iperf3` workload: the throughput of one-way streams, as their receiver measures it.

use std::process::Command;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::definition::{Parameters, Programs, Server, Setup, Workload};
use super::external::{Executable, whole_seconds};
use crate::metric::Metric;
use crate::sample::{Sample, Work};

const IPERF3: Executable = Executable("iperf3", "iperf3");

pub static WORKLOAD: Workload = Workload {
    // These are iperf3's own default size and limits.
    cases: &[Parameters::of_size(128 << 10)],
    sizes: Some(1..=1 << 20),
    connections: Some(1..=128),
    ..Workload::new("iperf3", "iperf3, one way", PROGRAMS)
};

const PROGRAMS: Programs = Programs {
    needs: &[IPERF3],
    prepare: None,
    server: Some(Server::new(|setup| {
        IPERF3.command(&format!("-s -1 -B 127.0.0.1 -p {}", setup.address.port()))
    })),
    client,
    parse_output: |output, _| parse_output(output),
};

fn client(setup: &Setup) -> Command {
    let (port, seconds) = (setup.address.port(), whole_seconds(setup.duration));
    let (size, streams) = (setup.parameters.size(), setup.parameters.connections);
    IPERF3.command(&format!(
        "-c 127.0.0.1 -p {port} -t {seconds} -l {size} -P {streams} --json"
    ))
}

fn parse_output(output: &str) -> Result<Sample> {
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
    Ok(Sample::new(figures, Work::Bytes(bytes), Some(bytes)))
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
        let expected = Sample::new(figures, Work::Bytes(1000), Some(1000));
        assert_eq!(parse_output(output).unwrap(), expected);
    }

    #[test]
    fn its_own_error_is_passed_on() {
        let error = parse_output(r#"{"end": {}, "error": "unable to connect"}"#).unwrap_err();
        assert_eq!(error.to_string(), "iperf3 failed: unable to connect");
    }
}
