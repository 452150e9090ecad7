//! The UCX transport: `ucx_perftest` on shared memory, in place of the built-in program that does
//! the same work.

use std::process::Command;

use anyhow::{Context, Result};

use super::definition::{Programs, Server, Setup};
use super::external::Executable;
use crate::metric::Metric;
use crate::sample::{Sample, Work};

const PERFTEST: Executable = Executable("ucx_perftest", "ucx-utils");

/// `ucx_perftest` runs for a count, not a time. These costs turn the time asked into a count.
const NANOS_PER_ROUND_TRIP: f64 = 1000.0;
const NANOS_PER_MESSAGE: f64 = 150.0;
const NANOS_PER_BYTE: f64 = 0.1;

pub const ROUND_TRIPS: Programs = Programs {
    needs: &[PERFTEST],
    prepare: None,
    server: Some(Server::new(|setup| {
        perftest(&format!("-p {}", setup.address.port()))
    })),
    client: |setup| client("stream_lat", setup, NANOS_PER_ROUND_TRIP),
    parse_output: |output, setup| {
        // `ucx_perftest` reports half of each round trip, in microseconds.
        let nanos = 2e3 * column(output, "50.0_percentile_lat")?;
        let work = Work::RoundTrips(with_warm_up(setup, NANOS_PER_ROUND_TRIP));
        Ok(Sample::new(vec![(Metric::RoundTripP50, nanos)], work, None))
    },
};

/// One way, UCX's tagged messages are faster than its streams, and large ones are copied only once.
pub const THROUGHPUT: Programs = Programs {
    client: |setup| client("tag_bw", setup, NANOS_PER_MESSAGE),
    parse_output: |output, setup| {
        let size = setup.parameters.size();
        let bits = 8.0 * size as f64 * column(output, "overall_mr")?;
        let work = Work::Bytes(size as u64 * with_warm_up(setup, NANOS_PER_MESSAGE));
        Ok(Sample::new(vec![(Metric::Throughput, bits)], work, None))
    },
    ..ROUND_TRIPS
};

pub const MESSAGE_RATE: Programs = Programs {
    parse_output: |output, setup| {
        let figures = vec![(Metric::MessageRate, column(output, "overall_mr")?)];
        let work = Work::Messages(with_warm_up(setup, NANOS_PER_MESSAGE));
        Ok(Sample::new(figures, work, None))
    },
    ..THROUGHPUT
};

fn perftest(words: &str) -> Command {
    let mut command = PERFTEST.command(words);
    command.env("UCX_TLS", "sm,self");
    command
}

/// The numbers of timed messages and of warm-up messages.
fn counts(setup: &Setup, nanos_each: f64) -> [u64; 2] {
    let nanos_each = nanos_each + setup.parameters.size() as f64 * NANOS_PER_BYTE;
    let timed = (setup.duration.as_nanos() as f64 / nanos_each).max(10.0) as u64;
    // The warm-up goes in runs of 1, 2, 4 and so on, for at most 0.1 s, so only 2^n - 1 is exact.
    [timed, (1 << (timed / 100).clamp(2, 1024).ilog2()) - 1]
}

fn with_warm_up(setup: &Setup, nanos_each: f64) -> u64 {
    counts(setup, nanos_each).iter().sum()
}

fn client(test: &str, setup: &Setup, nanos_each: f64) -> Command {
    let (port, size) = (setup.address.port(), setup.parameters.size());
    let [timed, warm_up] = counts(setup, nanos_each);
    perftest(&format!(
        "127.0.0.1 -p {port} -t {test} -s {size} -n {timed} -w {warm_up} -f -v"
    ))
}

/// A figure of the last row, by its title.
fn column(output: &str, title: &str) -> Result<f64> {
    let mut rows = output.lines().map(|row| row.split(',').map(str::trim));
    let index = rows.find_map(|mut titles| titles.position(|found| found == title));
    let figure = index.and_then(|index| rows.next_back()?.nth(index)?.parse().ok());
    figure.with_context(|| format!("ucx_perftest printed no {title}"))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::definition::{Parameters, Workload};
    use super::*;
    use crate::transport::Transport;

    const OUTPUT: &str = "\
iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr
1000,0.350,0.400,0.400,152.59,152.59,2400000,2500000
";

    #[test]
    fn its_half_trips_and_messages_become_our_figures() {
        static WORKLOAD: Workload = Workload::new("", "", ROUND_TRIPS);
        let setup = Setup {
            workload: &WORKLOAD,
            address: ([127, 0, 0, 1], 1).into(),
            transport: Transport::Ucx,
            parameters: Parameters::of_size(100),
            duration: Duration::from_millis(101),
            upgrade_wait: None,
            folder: Default::default(),
        };
        let read = |programs: Programs| (programs.parse_output)(OUTPUT, &setup).unwrap();
        assert_eq!(read(ROUND_TRIPS).figures, [(Metric::RoundTripP50, 700.0)]);
        assert_eq!(read(ROUND_TRIPS).work, Some(Work::RoundTrips(100_511)));
        assert_eq!(read(THROUGHPUT).figures, [(Metric::Throughput, 2e9)]);
        assert_eq!(read(MESSAGE_RATE).figures, [(Metric::MessageRate, 2.5e6)]);
        assert!(column("iterations\n5\n", "overall_mr").is_err());
    }
}
