//! `sockperf pp`: round trips as another program measures them.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Context, Result};

use super::{Kind, Outcome, Parameters, Program, Setup, Work, Workload};
use crate::metric::Metric;

const SOCKPERF: Program = Program {
    name: "sockperf",
    debian_package: "sockperf",
};
const MESSAGE_BYTES: usize = 64;

/// sockperf sizes its table of times for 600,000 round trips a second, and fails when the table
/// is full. Naming a rate that no transport reaches enlarges the table and paces nothing.
const RATE_CEILING: u32 = 4_000_000;
/// That table takes 64 MB for each second.
const LONGEST_SECONDS: u64 = 10;

pub static WORKLOAD: Workload = Workload {
    name: "sockperf",
    about: "sockperf pp --tcp -m 64, full round trips",
    parameters: Parameters {
        message_bytes: Some(MESSAGE_BYTES),
        connections: 1,
    },
    kind: Kind::External,
    needs: &[SOCKPERF],
    server: |setup| {
        SOCKPERF.command(&format!(
            "sr --tcp -i 127.0.0.1 -p {}",
            setup.address.port()
        ))
    },
    client,
    read_outcome: |output, _| read_outcome(output),
};

fn client(setup: &Setup) -> Command {
    let (port, seconds) = (
        setup.address.port(),
        setup.whole_seconds().min(LONGEST_SECONDS),
    );
    SOCKPERF.command(&format!(
        "pp --tcp -i 127.0.0.1 -p {port} -m {MESSAGE_BYTES} -t {seconds} \
         --full-rtt --mps {RATE_CEILING}"
    ))
}

fn read_outcome(output: &str) -> Result<Outcome> {
    let nanoseconds = |percentile| -> Result<f64> {
        let microseconds: f64 = number_after(output, &format!("percentile {percentile} ="))?;
        Ok((microseconds * 1e3).round())
    };
    // The first counts are those of the whole run.
    let sent: u64 = number_after(output, "SentMessages=")?;
    let received: u64 = number_after(output, "ReceivedMessages=")?;
    Ok(Outcome {
        figures: vec![
            (Metric::RoundTripP50, nanoseconds("50.000")?),
            (Metric::RoundTripP99, nanoseconds("99.000")?),
            (Metric::RoundTripP999, nanoseconds("99.900")?),
        ],
        work: Work::RoundTrips(received),
        payload_bytes: (sent + received) * MESSAGE_BYTES as u64,
        tcp_bytes: None,
        device: None,
        providers: BTreeSet::new(),
    })
}

fn number_after<T: std::str::FromStr>(output: &str, label: &str) -> Result<T> {
    output
        .split_once(label)
        .and_then(|(_, rest)| rest.trim_start().split([';', '\n']).next()?.parse().ok())
        .with_context(|| format!("sockperf printed no number after {label:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const OUTPUT: &str = "\
sockperf: [Total Run] RunTime=1.000 sec; Warm up time=400 msec; SentMessages=33090; ReceivedMessages=33089
sockperf: [Valid Duration] RunTime=0.549 sec; SentMessages=18579; ReceivedMessages=18579
sockperf: ---> percentile 99.990 =  282.689
sockperf: ---> percentile 99.900 =   72.686
sockperf: ---> percentile 99.000 =   58.048
sockperf: ---> percentile 50.000 =   28.212
";

    #[test]
    fn percentiles_and_the_whole_run_are_read() {
        let expected = Outcome {
            figures: vec![
                (Metric::RoundTripP50, 28_212.0),
                (Metric::RoundTripP99, 58_048.0),
                (Metric::RoundTripP999, 72_686.0),
            ],
            work: Work::RoundTrips(33_089),
            payload_bytes: 4_235_456,
            tcp_bytes: None,
            device: None,
            providers: BTreeSet::new(),
        };
        assert_eq!(read_outcome(OUTPUT).unwrap(), expected);
    }

    #[test]
    fn a_missing_figure_is_named() {
        let error = read_outcome(&OUTPUT.replace("50.000", "25.000")).unwrap_err();
        assert!(error.to_string().contains("percentile 50.000"), "{error}");
    }
}
