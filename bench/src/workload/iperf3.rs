//! `iperf3`: one stream, as its receiver measures it.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::{Kind, Outcome, Parameters, Program, Work, Workload};
use crate::metric::Metric;

const IPERF3: Program = Program {
    name: "iperf3",
    debian_package: "iperf3",
};

pub static WORKLOAD: Workload = Workload {
    name: "iperf3",
    about: "iperf3, one stream",
    parameters: Parameters {
        // Its default.
        message_bytes: Some(128 << 10),
        connections: 1,
    },
    kind: Kind::External,
    needs: &[IPERF3],
    server: |setup| IPERF3.command(&format!("-s -1 -B 127.0.0.1 -p {}", setup.address.port())),
    client: |setup| {
        let (port, seconds) = (setup.address.port(), setup.whole_seconds());
        IPERF3.command(&format!("-c 127.0.0.1 -p {port} -t {seconds} --json"))
    },
    read_outcome: |output, _| read_outcome(output),
};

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
    Ok(Outcome {
        figures: vec![(Metric::Throughput, rate)],
        work: Work::Bytes(bytes),
        payload_bytes: bytes,
        tcp_bytes: None,
        device: None,
        providers: BTreeSet::new(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_receiver_is_believed() {
        let output = r#"{"end": {
            "sum_sent": {"bytes": 2000, "bits_per_second": 16000.5},
            "sum_received": {"bytes": 1000, "bits_per_second": 8000.5}}}"#;
        let expected = Outcome {
            figures: vec![(Metric::Throughput, 8000.5)],
            work: Work::Bytes(1000),
            payload_bytes: 1000,
            tcp_bytes: None,
            device: None,
            providers: BTreeSet::new(),
        };
        assert_eq!(read_outcome(output).unwrap(), expected);
    }

    #[test]
    fn its_own_error_is_passed_on() {
        let error = read_outcome(r#"{"end": {}, "error": "unable to connect"}"#).unwrap_err();
        assert_eq!(error.to_string(), "iperf3 failed: unable to connect");
    }
}
