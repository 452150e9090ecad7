//! One case on one transport, over all its rounds: the figures, the gains, and the way that the
//! bytes really went.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::metric::{Metric, Summary};
use crate::round::{Sample, Traffic};
use crate::traffic::Source;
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
    /// What was asked for. The route is what happened.
    pub transport: Transport,
    /// `None` where no byte could leave TCP, or none could enter it.
    #[serde(flatten)]
    pub route: Option<Route>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    /// For the Rust API: every provider that carried a connection, in any round.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub providers: BTreeSet<String>,
    pub metrics: BTreeMap<Metric, Summary>,
}

#[derive(Serialize)]
pub struct Route {
    pub path: Path,
    pub payload_bytes: u64,
    pub tcp_bytes: u64,
    pub tcp_bytes_source: Source,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Path {
    Tcp,
    Rsocket,
    Mixed,
    Verbs,
    Unix,
    Bare,
}

impl Measurement {
    pub fn new(case: &Case, transport: Transport, samples: &[Sample]) -> Self {
        let mut rounds: BTreeMap<Metric, Vec<f64>> = BTreeMap::new();
        for (&metric, &value) in samples.iter().flat_map(|sample| &sample.figures) {
            rounds.entry(metric).or_default().push(value);
        }
        let traffic: Option<Vec<_>> = samples.iter().map(|sample| sample.traffic).collect();
        Self {
            workload: case.workload.name,
            about: case.workload.about,
            parameters: case.parameters,
            transport,
            route: traffic.map(|rounds| Route::of(transport, &rounds)),
            device: samples.first().and_then(|sample| sample.device.clone()),
            providers: samples
                .iter()
                .flat_map(|sample| sample.providers.clone())
                .collect(),
            metrics: rounds
                .into_iter()
                .filter_map(|(metric, values)| Some((metric, Summary::of(values)?)))
                .collect(),
        }
    }

    /// Works out the gains among the sides of one case.
    pub fn compare(sides: &mut [Self]) {
        let mut baselines = Vec::new();
        for side in &*sides {
            let medians = side
                .metrics
                .iter()
                .map(|(&metric, summary)| (metric, summary.median));
            baselines.push((side.transport, side.alarm(), BTreeMap::from_iter(medians)));
        }
        for side in sides {
            for (baseline, alarm, medians) in &baselines {
                // Where TCP is the faster, a fall-back on one side would decide any other ratio.
                let is_fair = *baseline == Transport::Tcp || alarm.or(side.alarm()).is_none();
                if !is_fair || !side.transport.is_compared_with(*baseline) {
                    continue;
                }
                for (metric, summary) in &mut side.metrics {
                    let gain = medians
                        .get(metric)
                        .and_then(|&theirs| metric.gain(summary.median, theirs));
                    summary.gains.extend(gain.map(|gain| (*baseline, gain)));
                }
            }
        }
    }

    /// What to shout if the bytes did not go the way that was asked for.
    pub fn alarm(&self) -> Option<&'static str> {
        let off_tcp = self.metrics.get(&Metric::ConnectionsOffTcp);
        let lacks_some =
            off_tcp.is_some_and(|count| count.min < self.parameters.connections as f64);
        match (self.transport, self.route.as_ref()?.path) {
            (_, Path::Rsocket) if lacks_some => Some("PARTLY ON TCP"),
            (transport, path) if path == Path::meant_by(transport) => None,
            (transport, _) if Path::meant_by(transport) == Path::Tcp => Some("NOT ON TCP"),
            (Transport::Librdmacm, Path::Tcp) => Some("FELL BACK TO TCP"),
            (_, Path::Tcp) => Some("STAYED ON TCP"),
            _ => Some("PARTLY ON TCP"),
        }
    }

    pub fn path_warning(&self) -> Option<String> {
        let (side, owner) = match self.transport {
            Transport::Rsocket => ("preloaded", "rsocket"),
            Transport::Librdmacm => ("librdmacm", "librdmacm"),
            other => (other.name(), "rsocket"),
        };
        let (name, alarm, route) = (self.workload, self.alarm()?, self.route.as_ref()?);
        let verb = if route.path == Path::Tcp { "" } else { "was " };
        Some(format!(
            "{name}: the {side} side {verb}{alarm} (TCP carried {} of its bytes), \
             so the gains are not {owner}'s{}",
            route.tcp_share(),
            self.parameters.in_brackets()
        ))
    }
}

impl Route {
    /// Judges each round alone: a slow round moves few bytes, and would hide in the totals.
    fn of(transport: Transport, rounds: &[Traffic]) -> Self {
        let shares = || {
            rounds
                .iter()
                .map(|round| share(round.tcp.bytes, round.payload_bytes))
        };
        let path = if shares().all(|on_tcp| on_tcp > DOMINANT_SHARE) {
            Path::Tcp
        } else if shares().any(|on_tcp| 1.0 - on_tcp <= DOMINANT_SHARE) {
            Path::Mixed
        } else if Path::meant_by(transport) == Path::Tcp {
            Path::Rsocket
        } else {
            Path::meant_by(transport)
        };
        let sources = rounds.iter().map(|round| round.tcp.source);
        Self {
            path,
            payload_bytes: rounds.iter().map(|round| round.payload_bytes).sum(),
            tcp_bytes: rounds.iter().map(|round| round.tcp.bytes).sum(),
            tcp_bytes_source: sources.max().unwrap_or(Source::TcpInfo),
        }
    }

    /// The share of the bytes that crossed TCP, in words.
    pub fn tcp_share(&self) -> String {
        // TCP also carries a little that the programs do not count, such as their set-up.
        let percent = 100.0 * share(self.tcp_bytes, self.payload_bytes).min(1.0);
        match (self.tcp_bytes_source, percent) {
            (_, ..0.01) => "under 0.01%".to_owned(),
            (Source::TcpInfo, 99.995..) => "100%".to_owned(),
            (Source::TcpInfo, _) => format!("{percent:.2}%"),
            (Source::LoopbackCounter, _) => format!("at most {percent:.2}%"),
        }
    }
}

impl Path {
    fn meant_by(transport: Transport) -> Self {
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
    use crate::traffic::TcpCount;
    use crate::workload::DEFAULT;

    /// Rounds of (median round trip, bytes on TCP out of 10,000).
    pub fn measurement(transport: Transport, rounds: &[(f64, u64)]) -> Measurement {
        let sample = |&(nanoseconds, bytes)| Sample {
            figures: [(Metric::RoundTripP50, nanoseconds)].into(),
            traffic: Some(Traffic {
                payload_bytes: 10_000,
                tcp: TcpCount {
                    bytes,
                    source: Source::TcpInfo,
                },
            }),
            device: None,
            providers: (transport == Transport::Direct)
                .then(|| "shm".to_owned())
                .into_iter()
                .collect(),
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
        let path = |rounds: &[_]| measurement(Transport::Rsocket, rounds).route.unwrap().path;
        let mut rounds = vec![(1.0, 0); 20];
        assert_eq!(path(&rounds), Path::Rsocket);
        rounds.push((1.0, 10_000));
        assert_eq!(path(&rounds), Path::Mixed);
    }

    #[test]
    fn a_library_at_one_end_is_meant_to_stay_on_tcp() {
        let alarm = |on_tcp| measurement(Transport::ServerOnly, &[(1.0, on_tcp)]).alarm();
        assert_eq!([alarm(10_000), alarm(0)], [None, Some("NOT ON TCP")]);
    }

    #[test]
    fn a_fall_back_on_either_side_leaves_no_ratio_to_librdmacm() {
        let gain = |ours_on_tcp, theirs_on_tcp| {
            let mut sides = [
                measurement(Transport::Native, &[(100.0, ours_on_tcp)]),
                measurement(Transport::Librdmacm, &[(150.0, theirs_on_tcp)]),
            ];
            Measurement::compare(&mut sides);
            sides[0].metrics[&Metric::RoundTripP50]
                .gains
                .get(&Transport::Librdmacm)
                .copied()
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
            Measurement::compare(&mut sides);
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
        let mut route = measurement(Transport::Rsocket, &[(1.0, 150)])
            .route
            .unwrap();
        route.tcp_bytes_source = Source::LoopbackCounter;
        assert_eq!(route.tcp_share(), "at most 1.50%");
    }
}
