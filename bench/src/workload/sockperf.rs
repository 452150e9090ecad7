//! `sockperf pp`: round trips as another program measures them.

use std::process::Command;

use anyhow::Result;

use super::programs::{Program, number_after};
use super::{Outcome, Parameters, Programs, Server, Setup, Work, Workload};
use crate::metric::Metric;
use crate::transport::Transport::{ClientOnly, Rsocket, ServerOnly, Tcp};

const SOCKPERF: Program = Program {
    name: "sockperf",
    debian_package: "sockperf",
};

/// sockperf sizes its table of times for 600,000 round trips a second, and fails when the table
/// is full. Naming a rate that no transport reaches enlarges the table and paces nothing.
const RATE_CEILING: u32 = 4_000_000;
/// That table takes 64 MB for each second.
const LONGEST_SECONDS: u64 = 10;

pub static WORKLOAD: Workload = Workload {
    name: "sockperf",
    about: "sockperf pp --tcp, full round trips",
    cases: &[Parameters::of_size(64)],
    // Its header, and the most that it takes.
    sizes: Some(14..=65_507),
    connections: None,
    transports: &[Tcp, Rsocket, ClientOnly, ServerOnly],
    on_request: &[ClientOnly, ServerOnly],
    crosses_hosts: false,
    programs: Programs {
        needs: &[SOCKPERF],
        prepare: None,
        server: Server::new(|setup| {
            let port = setup.address.port();
            SOCKPERF.command(&format!("sr --tcp -i 127.0.0.1 -p {port}"))
        }),
        client,
        read_outcome: |output, setup| read_outcome(output, setup.parameters.size()),
    },
    ucx: None,
};

fn client(setup: &Setup) -> Command {
    let (port, seconds) = (
        setup.address.port(),
        setup.whole_seconds().min(LONGEST_SECONDS),
    );
    let size = setup.parameters.size();
    SOCKPERF.command(&format!(
        "pp --tcp -i 127.0.0.1 -p {port} -m {size} -t {seconds} \
         --full-rtt --mps {RATE_CEILING}"
    ))
}

fn read_outcome(output: &str, size: usize) -> Result<Outcome> {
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
    Ok(Outcome::new(
        figures,
        Work::RoundTrips(received),
        Some(bytes),
    ))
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
        let expected = Outcome::new(figures, Work::RoundTrips(33_089), Some(4_235_456));
        assert_eq!(read_outcome(OUTPUT, 64).unwrap(), expected);
    }

    #[test]
    fn a_missing_figure_is_named() {
        let error = read_outcome(&OUTPUT.replace("50.000", "25.000"), 64).unwrap_err();
        assert!(error.to_string().contains("percentile 50.000"), "{error}");
    }
}
