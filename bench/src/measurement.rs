//! The result of one case on one transport, over all its rounds: the figures, the gains over
//! other transports, and the path that the bytes really took.

use std::collections::{BTreeMap, BTreeSet};

use itertools::{Itertools, iproduct};
use serde::Serialize;

use crate::metric::{Metric, Summary};
use crate::sample::{CountSource, Sample};
use crate::transport::Transport;
use crate::workload::{Case, Parameters};

/// A path that carries more than this share of the bytes is the one that they took.
const DOMINANT_SHARE: f64 = 0.9;

#[derive(Serialize)]
pub struct Measurement {
    pub workload: &'static str,
    #[serde(skip)]
    pub about: &'static str,
    pub parameters: Parameters,
    /// The transport that was requested. `traffic` says which path the bytes took.
    pub transport: Transport,
    /// `None` where no byte could leave TCP, or none could enter it.
    #[serde(flatten)]
    pub traffic: Option<Traffic>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    /// For the Rust API: every provider that carried a connection, in any round.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub providers: BTreeSet<String>,
    pub metrics: BTreeMap<Metric, Summary>,
}

/// The path that the bytes took, and the counts that show it.
#[derive(Serialize)]
pub struct Traffic {
    pub path: DataPath,
    pub payload_bytes: u64,
    pub tcp_bytes: u64,
    pub tcp_bytes_source: CountSource,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DataPath {
    Tcp,
    Rsocket,
    Mixed,
    Verbs,
    Unix,
    Bare,
}

impl Measurement {
    pub fn new(case: &Case, transport: Transport, samples: &[Sample]) -> Self {
        let figures = samples.iter().flat_map(|sample| sample.figures.clone());
        let summarize = |(metric, rounds)| Some((metric, Summary::of(rounds)?));
        let rounds = figures.into_group_map().into_iter();
        let providers = samples.iter().flat_map(|sample| sample.providers.clone());
        Self {
            workload: case.workload.name,
            about: case.workload.about,
            parameters: case.parameters,
            transport,
            traffic: Traffic::of(transport, samples),
            device: samples.first().and_then(|sample| sample.device.clone()),
            providers: providers.collect(),
            metrics: rounds.filter_map(summarize).collect(),
        }
    }

    /// Fills in the gains among the measurements of one case.
    pub fn add_gains(results: &mut [Self]) {
        for pair in iproduct!(0..results.len(), 0..results.len()) {
            let Ok([ours, baseline]) = results.get_disjoint_mut(pair.into()) else {
                continue;
            };
            // Where TCP is the faster, a fallback in one of the two would decide any other ratio.
            let is_fair = baseline.transport == Transport::Tcp
                || baseline.wrong_path().or(ours.wrong_path()).is_none();
            if !is_fair || !ours.transport.is_compared_with(baseline.transport) {
                continue;
            }
            for (metric, summary) in &mut ours.metrics {
                if let Some(theirs) = baseline.metrics.get(metric)
                    && let Some(gain) = metric.gain(summary.median, theirs.median)
                {
                    summary.gains.insert(baseline.transport, gain);
                }
            }
        }
    }

    /// A label for the table and the plots, if the bytes did not take the requested path.
    pub fn wrong_path(&self) -> Option<&'static str> {
        let off_tcp = self.metrics.get(&Metric::ConnectionsOffTcp);
        let connections = self.parameters.connections as f64;
        let some_stayed = off_tcp.is_some_and(|count| count.min < connections);
        let expected = DataPath::expected_of(self.transport);
        match self.traffic.as_ref()?.path {
            DataPath::Rsocket if some_stayed => Some("PARTLY ON TCP"),
            path if path == expected => None,
            _ if expected == DataPath::Tcp => Some("NOT ON TCP"),
            DataPath::Tcp if self.transport == Transport::Librdmacm => Some("FELL BACK TO TCP"),
            DataPath::Tcp => Some("STAYED ON TCP"),
            _ => Some("PARTLY ON TCP"),
        }
    }

    pub fn path_warning(&self) -> Option<String> {
        let (side, owner) = match self.transport {
            Transport::Rsocket => ("preloaded", "rsocket"),
            Transport::Librdmacm => ("librdmacm", "librdmacm"),
            other => (other.name(), "rsocket"),
        };
        let (name, label, traffic) = (self.workload, self.wrong_path()?, self.traffic.as_ref()?);
        let is_on_tcp = traffic.path == DataPath::Tcp;
        let verb = if is_on_tcp { "" } else { "was " };
        Some(format!(
            "{name}: the {side} side {verb}{label} (TCP carried {} of its bytes), \
             so the gains are not {owner}'s{}",
            traffic.tcp_share(),
            self.parameters.in_brackets()
        ))
    }
}

/// Every metric that any of `results` has, in the table's order.
pub fn metrics_of(results: &[Measurement]) -> BTreeSet<Metric> {
    let metrics = results.iter().flat_map(|result| result.metrics.keys());
    metrics.copied().collect()
}

impl Traffic {
    /// Judges each round alone: a slow round moves few bytes, and would hide in the totals.
    fn of(transport: Transport, samples: &[Sample]) -> Option<Self> {
        let counts = |sample: &Sample| sample.tcp.zip(sample.payload_bytes);
        let rounds: Vec<_> = samples.iter().map(counts).collect::<Option<_>>()?;
        let mut shares = rounds.iter().map(|&(tcp, all)| share(tcp.bytes, all));
        let path = match DataPath::expected_of(transport) {
            _ if shares.clone().all(|on_tcp| on_tcp > DOMINANT_SHARE) => DataPath::Tcp,
            _ if shares.any(|on_tcp| 1.0 - on_tcp <= DOMINANT_SHARE) => DataPath::Mixed,
            DataPath::Tcp => DataPath::Rsocket,
            expected => expected,
        };
        Some(Self {
            path,
            payload_bytes: rounds.iter().map(|(_, payload)| payload).sum(),
            tcp_bytes: rounds.iter().map(|(tcp, _)| tcp.bytes).sum(),
            tcp_bytes_source: rounds.iter().map(|(tcp, _)| tcp.source).max()?,
        })
    }

    /// The share of the bytes that crossed TCP, in words.
    pub fn tcp_share(&self) -> String {
        // TCP also carries a little that the programs do not count, such as their set-up.
        let percent = 100.0 * share(self.tcp_bytes, self.payload_bytes).min(1.0);
        match (self.tcp_bytes_source, percent) {
            (_, ..0.01) => "under 0.01%".to_owned(),
            (CountSource::TcpInfo, 99.995..) => "100%".to_owned(),
            (CountSource::TcpInfo, _) => format!("{percent:.2}%"),
            (CountSource::LoopbackCounter, _) => format!("at most {percent:.2}%"),
        }
    }
}

impl DataPath {
    fn expected_of(transport: Transport) -> Self {
        match transport {
            Transport::Tcp | Transport::ClientOnly | Transport::ServerOnly => Self::Tcp,
            Transport::Unix => Self::Unix,
            Transport::Bare => Self::Bare,
            Transport::Verbs => Self::Verbs,
            _ => Self::Rsocket,
        }
    }
}

fn share(part: u64, whole: u64) -> f64 {
    part as f64 / whole as f64
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;
    use crate::workload::DEFAULT;

    /// Rounds of (median round trip, bytes on TCP out of 10,000).
    pub fn measurement(transport: Transport, rounds: &[(f64, u64)]) -> Measurement {
        let provider = (transport == Transport::Direct).then(|| "shm".to_owned());
        let sample = |&(nanoseconds, bytes)| Sample {
            payload_bytes: Some(10_000),
            providers: provider.iter().cloned().collect(),
            ..Sample::of_figures(vec![(Metric::RoundTripP50, nanoseconds)]).with_tcp_bytes(bytes)
        };
        let samples: Vec<_> = rounds.iter().map(sample).collect();
        let case = Case {
            workload: DEFAULT[0],
            parameters: DEFAULT[0].cases[0],
        };
        Measurement::new(&case, transport, &samples)
    }

    #[test]
    fn one_round_on_tcp_makes_the_path_mixed() {
        let traffic = |rounds: &[_]| measurement(Transport::Rsocket, rounds).traffic.unwrap();
        let mut rounds = vec![(1.0, 0); 20];
        assert_eq!(traffic(&rounds).path, DataPath::Rsocket);
        rounds.push((1.0, 10_000));
        assert_eq!(traffic(&rounds).path, DataPath::Mixed);
    }

    #[test]
    fn a_library_at_one_end_is_meant_to_stay_on_tcp() {
        let label = |on_tcp| measurement(Transport::ServerOnly, &[(1.0, on_tcp)]).wrong_path();
        assert_eq!([label(10_000), label(0)], [None, Some("NOT ON TCP")]);
    }

    #[test]
    fn a_fall_back_on_either_side_leaves_no_ratio_to_librdmacm() {
        let gain = |ours_on_tcp, theirs_on_tcp| {
            let mut sides = [
                measurement(Transport::Native, &[(100.0, ours_on_tcp)]),
                measurement(Transport::Librdmacm, &[(150.0, theirs_on_tcp)]),
            ];
            Measurement::add_gains(&mut sides);
            let gains = &sides[0].metrics[&Metric::RoundTripP50].gains;
            gains.get(&Transport::Librdmacm).copied()
        };
        assert_eq!(gain(0, 0), Some(1.5));
        assert_eq!([gain(0, 10_000), gain(10_000, 0), gain(2000, 0)], [None; 3]);
    }

    #[test]
    fn the_direct_api_is_compared_with_a_preload_that_left_tcp() {
        let results = |auto_on_tcp| {
            let mut sides = [
                measurement(Transport::Rsocket, &[(200.0, auto_on_tcp)]),
                measurement(Transport::Native, &[(150.0, 0)]),
                measurement(Transport::Direct, &[(100.0, 0)]),
            ];
            Measurement::add_gains(&mut sides);
            serde_json::to_value(sides).unwrap()
        };
        let mut expected = json!({"round_trip_p50_ns": {
            "median": 100.0, "min": 100.0, "max": 100.0, "rounds": [100.0],
            "gain_over_native": 1.5
        }});
        assert_eq!(results(10_000)[2]["metrics"], expected);
        expected["round_trip_p50_ns"]["gain_over_rsocket"] = json!(2.0);
        assert_eq!(results(0)[2]["metrics"], expected);
        assert!(!results(0)[1].to_string().contains("gain"));
    }

    #[test]
    fn an_upper_bound_is_called_one() {
        let result = measurement(Transport::Rsocket, &[(1.0, 150)]);
        let mut traffic = result.traffic.unwrap();
        traffic.tcp_bytes_source = CountSource::LoopbackCounter;
        assert_eq!(traffic.tcp_share(), "at most 1.50%");
    }
}
