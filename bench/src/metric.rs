//! The figures that a round can yield, and their summary over the rounds.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};

use crate::transport::Transport;

/// The names are JSON keys, kept for good. The order is that of the table's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Metric {
    #[serde(rename = "round_trip_p50_ns")]
    RoundTripP50,
    #[serde(rename = "round_trip_p99_ns")]
    RoundTripP99,
    #[serde(rename = "round_trip_p999_ns")]
    RoundTripP999,
    #[serde(rename = "throughput_bits_per_second")]
    Throughput,
    #[serde(rename = "requests_per_second")]
    RequestRate,
    #[serde(rename = "messages_per_second")]
    MessageRate,
    #[serde(rename = "file_call_ns")]
    FileCall,
    #[serde(rename = "file_call_added_ns")]
    AddedToFileCall,
    #[serde(rename = "pipe_call_ns")]
    PipeCall,
    #[serde(rename = "pipe_call_added_ns")]
    AddedToPipeCall,
    #[serde(rename = "start_up_ns")]
    StartUp,
    #[serde(rename = "empty_epoll_wait_ns")]
    EmptyEpollWait,
    #[serde(rename = "connections_off_tcp")]
    ConnectionsOffTcp,
    #[serde(rename = "resident_bytes_per_connection")]
    ResidentPerConnection,
    #[serde(rename = "idle_cpu_share")]
    IdleCpu,
    #[serde(rename = "cpu_ns_per_message")]
    CpuPerMessage,
    #[serde(rename = "cpu_ns_per_round_trip")]
    CpuPerRoundTrip,
    #[serde(rename = "cpu_ns_per_request")]
    CpuPerRequest,
    #[serde(rename = "cpu_ns_per_gib")]
    CpuPerGib,
}

/// How the table shows a metric.
pub struct Presentation {
    pub label: &'static str,
    pub unit: &'static str,
    /// How many of the metric's own units make one `unit`.
    pub scale: f64,
}

impl Metric {
    pub fn presentation(self) -> Presentation {
        let (label, unit, scale) = match self {
            Self::RoundTripP50 => ("round trip p50", "us", 1e3),
            Self::RoundTripP99 => ("round trip p99", "us", 1e3),
            Self::RoundTripP999 => ("round trip p99.9", "us", 1e3),
            Self::Throughput => ("throughput", "Gbit/s", 1e9),
            Self::RequestRate => ("requests", "k/s", 1e3),
            Self::MessageRate => ("messages", "M/s", 1e6),
            Self::FileCall => ("call on a file", "ns", 1.0),
            Self::AddedToFileCall => ("added on a file", "ns", 1.0),
            Self::AddedToPipeCall => ("added on a pipe", "ns", 1.0),
            Self::PipeCall => ("call on a pipe", "ns", 1.0),
            Self::StartUp => ("start-up", "us", 1e3),
            Self::EmptyEpollWait => ("empty epoll_wait", "ns", 1.0),
            Self::ConnectionsOffTcp => ("off TCP", "connections", 1.0),
            Self::ResidentPerConnection => ("resident per connection", "KiB", 1024.0),
            Self::IdleCpu => ("CPU at rest", "% of a core", 0.01),
            Self::CpuPerMessage => ("CPU per message", "ns", 1.0),
            Self::CpuPerRoundTrip => ("CPU per round trip", "us", 1e3),
            Self::CpuPerRequest => ("CPU per request", "us", 1e3),
            Self::CpuPerGib => ("CPU per GiB", "ms", 1e6),
        };
        Presentation { label, unit, scale }
    }

    /// Whether more is better.
    pub fn is_speed(self) -> bool {
        matches!(
            self,
            Self::Throughput | Self::RequestRate | Self::MessageRate
        )
    }

    /// Whether it is an amount that is near zero on TCP, so that a ratio would say nothing.
    pub fn is_amount(self) -> bool {
        matches!(
            self,
            Self::AddedToFileCall
                | Self::AddedToPipeCall
                | Self::ConnectionsOffTcp
                | Self::ResidentPerConnection
                | Self::IdleCpu
        )
    }

    /// How many times better `value` is than `baseline`: above 1 is a gain for every metric.
    pub fn gain(self, value: f64, baseline: f64) -> Option<f64> {
        let gain = if self.is_speed() {
            value / baseline
        } else {
            baseline / value
        };
        // Two processes differ by more than a hook adds to a call.
        let is_noise = matches!(self, Self::FileCall | Self::PipeCall);
        (!self.is_amount() && !is_noise).then_some(gain)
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
