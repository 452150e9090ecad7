//! The flags of `rsocket bench`. Each is kept for good.

use std::time::Duration;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use crate::workload::{self, Workload};

#[derive(clap::Args)]
pub struct Options {
    /// What to measure [default: ping-pong stream]
    #[arg(value_name = "WORKLOAD", value_parser = workload_parser())]
    pub(crate) workloads: Vec<&'static Workload>,

    /// Run every workload whose programs are installed
    #[arg(long, conflicts_with = "workloads")]
    pub(crate) all: bool,

    /// Rounds of each workload on each transport
    #[arg(long, value_name = "N", default_value_t = 5)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub(crate) rounds: u32,

    /// Length of one round; sockperf and iperf3 round it up to whole seconds
    #[arg(long = "seconds", value_name = "SECONDS", default_value = "0.7")]
    #[arg(value_parser = parse_seconds, allow_negative_numbers = true)]
    pub(crate) duration: Duration,

    /// Print JSON in place of the table
    #[arg(long)]
    pub(crate) json: bool,
}

fn workload_parser() -> impl TypedValueParser<Value = &'static Workload> {
    let choices = workload::ALL.map(|known| PossibleValue::new(known.name).help(known.about));
    PossibleValuesParser::new(choices).try_map(|name| {
        let found = workload::ALL.into_iter().find(|known| known.name == name);
        found.ok_or("no such workload")
    })
}

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|seconds| (0.01..=3600.0).contains(seconds))
        .map(Duration::from_secs_f64)
        .ok_or("give a number of seconds from 0.01 to 3600")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seconds_may_be_fractions() {
        assert_eq!(parse_seconds("0.25"), Ok(Duration::from_millis(250)));
        assert_eq!(parse_seconds("3"), Ok(Duration::from_secs(3)));
    }

    #[test]
    fn seconds_outside_the_range_are_refused() {
        for text in ["", "0", "-1", "3601", "NaN", "inf", "1s"] {
            assert!(parse_seconds(text).is_err(), "{text:?}");
        }
    }
}
