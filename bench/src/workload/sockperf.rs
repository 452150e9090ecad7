//! The `sockperf` workload: round trips, as an independent program measures them.

use std::process::Command;

use anyhow::Result;

use super::definition::{Parameters, Programs, Server, Setup, Workload};
use super::external::{Executable, number_after, whole_seconds};
use crate::metric::Metric;
use crate::sample::{Sample, Work};

const SOCKPERF: Executable = Executable("sockperf", "sockperf");

/// sockperf sizes its table of times for 600,000 round trips a second, and fails when the table
/// is full. Naming a rate that no transport reaches enlarges the table and paces nothing.
const RATE_CEILING: u32 = 4_000_000;
/// sockperf's enlarged table takes 64 MB for each second.
const LONGEST_SECONDS: u64 = 10;

pub static WORKLOAD: Workload = Workload {
    cases: &[Parameters::of_size(64)],
    // From the size of sockperf's header to its largest message.
    sizes: Some(14..=65_507),
    ..Workload::new("sockperf", "sockperf pp --tcp, full round trips", PROGRAMS)
};

const PROGRAMS: Programs = Programs {
    needs: &[SOCKPERF],
    prepare: None,
    server: Some(Server::new(|setup| {
        let port = setup.address.port();
        SOCKPERF.command(&format!("sr --tcp -i 127.0.0.1 -p {port}"))
    })),
    client,
    parse_output: |output, setup| parse_output(output, setup.parameters.size()),
};

fn client(setup: &Setup) -> Command {
    let (port, size) = (setup.address.port(), setup.parameters.size());
    let seconds = whole_seconds(setup.duration).min(LONGEST_SECONDS);
    SOCKPERF.command(&format!(
        "pp --tcp -i 127.0.0.1 -p {port} -m {size} -t {seconds} \
         --full-rtt --mps {RATE_CEILING}"
    ))
}

fn parse_output(output: &str, size: usize) -> Result<Sample> {
    let nanoseconds = |percentile| -> Result<f64> {
        let microseconds: f64 = number_after(output, &format!("percentile {percentile} ="))?;
        Ok((microseconds * 1e3).round())
    };
    // The first counts are those of the whole run.
    let sent: u64 = number_after(output, "SentMessages=")?;
    let received: u64 = number_after(output, "ReceivedMessages=")?;
    let figures = vec![
        (Metric::RoundTripP50, nanoseconds("50.000")?),
        (Metric::RoundTripP99, nanoseconds("99.000")?),
        (Metric::RoundTripP999, nanoseconds("99.900")?),
    ];
    let bytes = (sent + received) * size as u64;
    let work = Work::RoundTrips(received);
    Ok(Sample::new(figures, work, Some(bytes)))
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
        let figures = vec![
            (Metric::RoundTripP50, 28_212.0),
            (Metric::RoundTripP99, 58_048.0),
            (Metric::RoundTripP999, 72_686.0),
        ];
        let expected = Sample::new(figures, Work::RoundTrips(33_089), Some(4_235_456));
        assert_eq!(parse_output(OUTPUT, 64).unwrap(), expected);
    }

    #[test]
    fn a_missing_figure_is_named() {
        let error = parse_output(&OUTPUT.replace("50.000", "25.000"), 64).unwrap_err();
        assert!(error.to_string().contains("percentile 50.000"), "{error}");
    }
}
