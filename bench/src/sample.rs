//! What one round measured. A built-in client prints its [`Sample`] as JSON; for any other
//! program, the sample is parsed from its output.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::metric::Metric;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub figures: Vec<(Metric, f64)>,
    pub work: Option<Work>,
    /// The bytes that the programs moved, both ways. `None` if no byte could leave TCP.
    pub payload_bytes: Option<u64>,
    pub tcp: Option<TcpCount>,
    /// The RDMA device, if the client chose one itself.
    pub device: Option<String>,
    /// The providers that carried the connections, if the client used the Rust API.
    pub providers: BTreeSet<String>,
}

/// All that the two processes did, warm-up included. Their CPU time is divided by this amount.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Work {
    RoundTrips(u64),
    Requests(u64),
    Messages(u64),
    Bytes(u64),
}

/// The kernel's count of the bytes that crossed TCP.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TcpCount {
    pub bytes: u64,
    pub source: CountSource,
}

/// Where a [`TcpCount`] comes from, the more exact first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CountSource {
    TcpInfo,
    /// An upper bound, which includes headers and other programs' traffic.
    LoopbackCounter,
}

impl Sample {
    pub fn new(figures: Vec<(Metric, f64)>, work: Work, payload_bytes: Option<u64>) -> Self {
        Self {
            work: Some(work),
            payload_bytes,
            ..Self::of_figures(figures)
        }
    }

    pub fn of_figures(figures: Vec<(Metric, f64)>) -> Self {
        Self {
            figures,
            ..Self::default()
        }
    }

    /// Adds a count that was read from `TCP_INFO`.
    pub fn with_tcp_bytes(mut self, bytes: u64) -> Self {
        let source = CountSource::TcpInfo;
        self.tcp = Some(TcpCount { bytes, source });
        self
    }
}

impl Work {
    /// The metric for CPU time, and the amount of work in that metric's unit.
    pub fn cpu_metric(self) -> (Metric, f64) {
        match self {
            Self::RoundTrips(count) => (Metric::CpuPerRoundTrip, count as f64),
            Self::Requests(count) => (Metric::CpuPerRequest, count as f64),
            Self::Messages(count) => (Metric::CpuPerMessage, count as f64),
            Self::Bytes(count) => (Metric::CpuPerGib, count as f64 / f64::from(1 << 30)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_counted_in_gib() {
        assert_eq!(Work::Bytes(3 << 29).cpu_metric(), (Metric::CpuPerGib, 1.5));
    }
}
