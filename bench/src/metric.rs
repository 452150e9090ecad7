//! The quantities that a round can measure, and their summary over the rounds.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};

use crate::transport::Transport;

/// Defines [`Metric`] from rows of JSON key, label, displayed unit, scale and category.
macro_rules! metrics {
    ($($name:ident: $key:literal, $label:literal, $unit:literal, $scale:literal, $is:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Metric {
            $(#[serde(rename = $key)] $name,)*
        }

        const METRICS: &[MetricInfo] = &[
            $(MetricInfo { label: $label, unit: $unit, scale: $scale, category: Category::$is },)*
        ];
    };
}

// The JSON keys never change. The order is that of the printed table's rows.
metrics! {
    RoundTripP50: "round_trip_p50_ns", "round trip p50", "us", 1e3, Time;
    RoundTripP99: "round_trip_p99_ns", "round trip p99", "us", 1e3, Time;
    RoundTripP999: "round_trip_p999_ns", "round trip p99.9", "us", 1e3, Time;
    Throughput: "throughput_bits_per_second", "throughput", "Gbit/s", 1e9, Rate;
    RequestRate: "requests_per_second", "requests", "k/s", 1e3, Rate;
    MessageRate: "messages_per_second", "messages", "M/s", 1e6, Rate;
    FileCall: "file_call_ns", "call on a file", "ns", 1.0, NoisyTime;
    AddedToFileCall: "file_call_added_ns", "added on a file", "ns", 1.0, Amount;
    PipeCall: "pipe_call_ns", "call on a pipe", "ns", 1.0, NoisyTime;
    AddedToPipeCall: "pipe_call_added_ns", "added on a pipe", "ns", 1.0, Amount;
    StartUp: "start_up_ns", "start-up", "us", 1e3, Time;
    EmptyEpollWait: "empty_epoll_wait_ns", "empty epoll_wait", "ns", 1.0, Time;
    ConnectionsOffTcp: "connections_off_tcp", "off TCP", "connections", 1.0, Amount;
    ResidentPerConnection:
        "resident_bytes_per_connection", "resident per connection", "KiB", 1024.0, Amount;
    IdleCpu: "idle_cpu_share", "CPU at rest", "% of a core", 0.01, Amount;
    CpuPerMessage: "cpu_ns_per_message", "CPU per message", "ns", 1.0, Time;
    CpuPerRoundTrip: "cpu_ns_per_round_trip", "CPU per round trip", "us", 1e3, Time;
    CpuPerRequest: "cpu_ns_per_request", "CPU per request", "us", 1e3, Time;
    CpuPerGib: "cpu_ns_per_gib", "CPU per GiB", "ms", 1e6, Time;
}

pub struct MetricInfo {
    pub label: &'static str,
    pub unit: &'static str,
    /// How many of the JSON's units make one displayed `unit`.
    pub scale: f64,
    pub category: Category,
}

/// How two values of a metric are compared.
#[derive(PartialEq)]
pub enum Category {
    /// Higher is better.
    Rate,
    /// Lower is better.
    Time,
    /// Has no ratio: it differs more between two processes than between two transports.
    NoisyTime,
    /// Has no ratio: it is near zero on TCP.
    Amount,
}

impl Metric {
    pub fn info(self) -> &'static MetricInfo {
        &METRICS[self as usize]
    }

    /// How many times better `value` is than `baseline`: above 1 is a gain for every metric.
    pub fn gain(self, value: f64, baseline: f64) -> Option<f64> {
        match self.info().category {
            Category::Rate => Some(value / baseline),
            Category::Time => Some(baseline / value),
            Category::NoisyTime | Category::Amount => None,
        }
    }
}

/// One metric of one transport, over all rounds.
#[derive(Debug, PartialEq, Serialize)]
pub struct Summary {
    pub median: f64,
    pub min: f64,
    pub max: f64,
    /// In the order that they ran.
    pub rounds: Vec<f64>,
    /// Ratios of the medians, by baseline.
    #[serde(flatten, serialize_with = "as_fields")]
    pub gains: BTreeMap<Transport, f64>,
}

fn as_fields<S: Serializer>(gains: &BTreeMap<Transport, f64>, into: S) -> Result<S::Ok, S::Error> {
    let field = |baseline: &Transport| format!("gain_over_{}", baseline.name().to_lowercase());
    into.collect_map(gains.iter().map(|(baseline, gain)| (field(baseline), gain)))
}

impl Summary {
    /// `None` when there are no rounds.
    pub fn of(rounds: Vec<f64>) -> Option<Self> {
        let mut sorted = rounds.clone();
        sorted.sort_by(f64::total_cmp);
        let (&min, &max) = (sorted.first()?, sorted.last()?);
        let count = sorted.len();
        Some(Self {
            median: sorted[(count - 1) / 2].midpoint(sorted[count / 2]),
            min,
            max,
            rounds,
            gains: BTreeMap::new(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_has_the_median_the_extremes_and_the_order() {
        let summary = Summary::of(vec![9.0, 1.0, 2.0]).unwrap();
        assert_eq!((summary.median, summary.min, summary.max), (2.0, 1.0, 9.0));
        assert_eq!(summary.rounds, [9.0, 1.0, 2.0]);
    }

    #[test]
    fn the_median_of_an_even_count_lies_between_the_middle_two() {
        assert_eq!(Summary::of(vec![8.0, 1.0, 4.0, 2.0]).unwrap().median, 3.0);
    }

    #[test]
    fn one_round_is_its_own_median_and_none_has_no_summary() {
        assert_eq!(Summary::of(vec![7.0]).unwrap().median, 7.0);
        assert_eq!(Summary::of(vec![]), None);
    }

    #[test]
    fn less_time_and_more_speed_are_both_gains() {
        assert_eq!(Metric::RoundTripP50.gain(2.0, 20.0), Some(10.0));
        assert_eq!(Metric::Throughput.gain(60.0, 20.0), Some(3.0));
        assert_eq!(Metric::CpuPerGib.gain(40.0, 20.0), Some(0.5));
        assert_eq!(Metric::IdleCpu.gain(1.0, 0.0), None);
    }
}
