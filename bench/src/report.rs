//! The results of a run, in the shape of its JSON.
//!
//! Saved results must open in every later release. Add fields, metrics, workloads and transports
//! freely; never rename or remove one, or change its meaning or unit.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::net::IpAddr;

use serde::Serialize;

use crate::machine::Machine;
use crate::metric::{Metric, Summary};
use crate::options::Options;
use crate::remote::Host;
use crate::round::Sample;
use crate::traffic::Source;
use crate::transport::Transport;
use crate::workload::{Parameters, Workload};

const FORMAT_VERSION: u32 = 1;

/// A path that carries more than this share of the bytes is the one that they took.
const DOMINANT_SHARE: f64 = 0.9;

#[derive(Serialize)]
pub struct Report {
    pub format_version: u32,
    pub rsocket_version: &'static str,
    /// Between two halves it is the client's, but for `server_cpu`.
    pub machine: Machine,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<ServerHalf>,
    /// The `RSOCKET_` variables that the preloaded side ran with.
    pub settings: BTreeMap<String, String>,
    pub rounds: u32,
    pub seconds_per_round: f64,
    pub results: Vec<Measurement>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<Skipped>,
}

#[derive(Serialize)]
pub struct ServerHalf {
    pub address: IpAddr,
    pub same_host: bool,
    pub rsocket_version: String,
    pub kernel: String,
    pub cpu_model: Option<String>,
    pub settings: BTreeMap<String, String>,
}

/// A transport that nobody asked for by name, and that could not run.
#[derive(Serialize)]
pub struct Skipped {
    pub workload: &'static str,
    pub transport: Transport,
    pub reason: String,
}

/// One workload, with one set of parameters, on one transport.
#[derive(Serialize)]
pub struct Measurement {
    pub workload: &'static str,
    #[serde(skip)]
    pub about: &'static str,
    pub parameters: Parameters,
    /// What was asked for. `path` is what happened.
    pub transport: Transport,
    pub path: Path,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    /// For the direct API: every provider that carried a connection, in any round.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub providers: BTreeSet<String>,
    pub payload_bytes: u64,
    pub tcp_bytes: u64,
    pub tcp_bytes_source: Source,
    pub metrics: BTreeMap<Metric, Summary>,
}

/// The way that the bytes really went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Path {
    Tcp,
    Rsocket,
    Mixed,
    Verbs,
}

/// This process's `RSOCKET_` variables.
pub fn settings() -> BTreeMap<String, String> {
    env::vars_os()
        .map(|(name, value)| (name.display().to_string(), value.display().to_string()))
        .filter(|(name, _)| name.starts_with("RSOCKET_"))
        .collect()
}

impl Report {
    pub fn new(machine: Machine, options: &Options) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            rsocket_version: env!("CARGO_PKG_VERSION"),
            machine,
            server: None,
            settings: settings(),
            rounds: options.rounds,
            seconds_per_round: options.duration.as_secs_f64(),
            results: Vec::new(),
            skipped: Vec::new(),
        }
    }

    pub fn describe_server(&mut self, host: &Host, address: IpAddr, same_host: bool) {
        self.machine.server_cpu = host.machine.server_cpu;
        self.server = Some(ServerHalf {
            address,
            same_host,
            rsocket_version: host.rsocket_version.clone(),
            kernel: host.machine.kernel.clone(),
            cpu_model: host.machine.cpu_model.clone(),
            settings: host.settings.clone(),
        });
    }

    pub fn ends_share_a_cpu(&self) -> bool {
        self.server.as_ref().is_none_or(|server| server.same_host)
            && self.machine.server_cpu == self.machine.client_cpu
    }

    /// Whatever makes the figures mean less than they seem to.
    pub fn warnings(&self) -> Vec<String> {
        let skipped = self.skipped.iter().map(|skipped| {
            let (name, way) = (skipped.workload, skipped.transport.name());
            format!("skipped {name} on {way}: {}", skipped.reason)
        });
        let paths = self.results.iter().filter_map(Measurement::path_warning);
        let mut warnings: Vec<_> = skipped.chain(paths).collect();
        if self.ends_share_a_cpu() {
            warnings.push("only one CPU is available, so both ends shared it".to_owned());
        }
        warnings
    }
}

impl Measurement {
    pub fn new(workload: &Workload, transport: Transport, samples: &[Sample]) -> Self {
        let mut rounds: BTreeMap<Metric, Vec<f64>> = BTreeMap::new();
        for (&metric, &value) in samples.iter().flat_map(|sample| &sample.figures) {
            rounds.entry(metric).or_default().push(value);
        }
        let sources = samples.iter().map(|sample| sample.tcp.source);
        Self {
            workload: workload.name,
            about: workload.about,
            parameters: workload.parameters,
            transport,
            path: match Path::taken_in(samples) {
                Path::Rsocket if transport == Transport::Verbs => Path::Verbs,
                path => path,
            },
            device: samples.first().and_then(|sample| sample.device.clone()),
            providers: samples
                .iter()
                .flat_map(|sample| sample.providers.clone())
                .collect(),
            payload_bytes: samples.iter().map(|sample| sample.payload_bytes).sum(),
            tcp_bytes: samples.iter().map(|sample| sample.tcp.bytes).sum(),
            tcp_bytes_source: sources.max().unwrap_or(Source::TcpInfo),
            metrics: rounds
                .into_iter()
                .filter_map(|(metric, values)| Some((metric, Summary::of(values)?)))
                .collect(),
        }
    }

    /// Works out the gains among the sides of one workload.
    pub fn compare(sides: &mut [Self]) {
        let medians = |transport, path: Option<Path>| -> BTreeMap<Metric, f64> {
            let found = sides.iter().filter(|side| {
                side.transport == transport && path.is_none_or(|path| side.path == path)
            });
            let metrics = found.flat_map(|side| &side.metrics);
            metrics
                .map(|(&metric, summary)| (metric, summary.median))
                .collect()
        };
        let tcp = medians(Transport::Tcp, None);
        // Where TCP is the faster, a fall-back on one side would decide these ratios.
        let [librdmacm, auto, native] =
            [Transport::Librdmacm, Transport::Rsocket, Transport::Native]
                .map(|transport| medians(transport, Some(Path::Rsocket)));
        for side in sides
            .iter_mut()
            .filter(|side| side.transport != Transport::Tcp)
        {
            let is_rival = side.transport != Transport::Librdmacm && side.path == Path::Rsocket;
            let is_direct = is_rival && side.transport == Transport::Direct;
            for (metric, summary) in &mut side.metrics {
                let median = summary.median;
                let gain = |baseline: &f64| metric.gain(median, *baseline);
                summary.gain_over_tcp = tcp.get(metric).map(gain);
                summary.gain_over_librdmacm = librdmacm.get(metric).filter(|_| is_rival).map(gain);
                summary.gain_over_rsocket = auto.get(metric).filter(|_| is_direct).map(gain);
                summary.gain_over_native = native.get(metric).filter(|_| is_direct).map(gain);
            }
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

    /// What to shout if the bytes did not go the way that was asked for.
    pub fn alarm(&self) -> Option<&'static str> {
        match (self.transport, self.path) {
            (Transport::Tcp, Path::Tcp) => None,
            (Transport::Tcp, _) => Some("NOT ON TCP"),
            (_, Path::Rsocket | Path::Verbs) => None,
            (Transport::Librdmacm, Path::Tcp) => Some("FELL BACK TO TCP"),
            (_, Path::Tcp) => Some("STAYED ON TCP"),
            (_, Path::Mixed) => Some("PARTLY ON TCP"),
        }
    }

    fn path_warning(&self) -> Option<String> {
        let (side, owner) = match self.transport {
            Transport::Rsocket => ("preloaded", "rsocket"),
            Transport::Librdmacm => ("librdmacm", "librdmacm"),
            other => (other.name(), "rsocket"),
        };
        let (name, alarm, share) = (self.workload, self.alarm()?, self.tcp_share());
        let verb = if self.path == Path::Tcp { "" } else { "was " };
        Some(format!(
            "{name}: the {side} side {verb}{alarm} (TCP carried {share} of its bytes), \
             so the gains are not {owner}'s"
        ))
    }
}

impl Path {
    /// Judges each round alone: a slow round moves few bytes, and would hide in the totals.
    fn taken_in(samples: &[Sample]) -> Self {
        let shares = || {
            let samples = samples.iter();
            samples.map(|sample| share(sample.tcp.bytes, sample.payload_bytes))
        };
        if shares().all(|on_tcp| on_tcp > DOMINANT_SHARE) {
            Self::Tcp
        } else if shares().all(|on_tcp| 1.0 - on_tcp > DOMINANT_SHARE) {
            Self::Rsocket
        } else {
            Self::Mixed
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
            payload_bytes: 10_000,
            device: None,
            providers: (transport == Transport::Direct)
                .then(|| "shm".to_owned())
                .into_iter()
                .collect(),
            tcp: TcpCount {
                bytes,
                source: Source::TcpInfo,
            },
        };
        let samples: Vec<_> = rounds.iter().map(sample).collect();
        Measurement::new(DEFAULT[0], transport, &samples)
    }

    /// Two rounds, in each of which the preloaded side put `tcp_bytes` of 10,000 on TCP.
    pub fn example(tcp_bytes: u64) -> Report {
        let tcp = measurement(Transport::Tcp, &[(22e3, 10_000), (18e3, 10_001)]);
        let rsocket = measurement(
            Transport::Rsocket,
            &[(700.0, tcp_bytes), (900.0, tcp_bytes)],
        );
        let mut results = vec![tcp, rsocket];
        Measurement::compare(&mut results);
        Report {
            format_version: FORMAT_VERSION,
            rsocket_version: "0.1.0",
            machine: Machine {
                kernel: "6.1.0".to_owned(),
                cpu_model: Some("Some CPU".to_owned()),
                server_cpu: 0,
                client_cpu: 1,
            },
            settings: [("RSOCKET_UPGRADE".to_owned(), "eager".to_owned())].into(),
            rounds: 2,
            seconds_per_round: 0.5,
            results,
            server: None,
            skipped: Vec::new(),
        }
    }

    #[test]
    fn the_json_keeps_its_first_shape() {
        let mut report = example(25);
        report.results.remove(0);
        let expected = json!({
            "format_version": 1,
            "rsocket_version": "0.1.0",
            "machine": {
                "kernel": "6.1.0", "cpu_model": "Some CPU", "server_cpu": 0, "client_cpu": 1
            },
            "settings": {"RSOCKET_UPGRADE": "eager"},
            "rounds": 2,
            "seconds_per_round": 0.5,
            "results": [{
                "workload": "ping-pong",
                "parameters": {"message_bytes": 64, "connections": 1},
                "transport": "rsocket",
                "path": "rsocket",
                "payload_bytes": 20_000,
                "tcp_bytes": 50,
                "tcp_bytes_source": "tcp_info",
                "metrics": {"round_trip_p50_ns": {
                    "median": 800.0, "min": 700.0, "max": 900.0, "rounds": [700.0, 900.0],
                    "gain_over_tcp": 25.0
                }}
            }]
        });
        assert_eq!(serde_json::to_value(&report).unwrap(), expected);
    }

    #[test]
    fn one_round_on_tcp_makes_the_path_mixed() {
        let mut rounds = vec![(1.0, 0); 20];
        assert_eq!(measurement(Transport::Rsocket, &rounds).path, Path::Rsocket);
        rounds.push((1.0, 10_000));
        assert_eq!(measurement(Transport::Rsocket, &rounds).path, Path::Mixed);
    }

    #[test]
    fn only_the_wrong_path_draws_a_warning() {
        assert_eq!(example(999).warnings(), [""; 0]);
        assert!(example(1001).warnings()[0].contains("PARTLY ON TCP (TCP carried 10.01% "));
        assert!(example(10_002).warnings()[0].contains("STAYED ON TCP (TCP carried 100% "));
        let baseline = measurement(Transport::Tcp, &[(1.0, 0)]);
        assert!(baseline.path_warning().unwrap().contains("NOT ON TCP"));
    }

    #[test]
    fn a_fall_back_on_either_side_leaves_no_ratio_to_librdmacm() {
        let gain = |ours_on_tcp, theirs_on_tcp| {
            let mut sides = [
                measurement(Transport::Native, &[(100.0, ours_on_tcp)]),
                measurement(Transport::Librdmacm, &[(150.0, theirs_on_tcp)]),
            ];
            Measurement::compare(&mut sides);
            sides[0].metrics[&Metric::RoundTripP50].gain_over_librdmacm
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
        let mut measurement = measurement(Transport::Rsocket, &[(1.0, 150)]);
        measurement.tcp_bytes_source = Source::LoopbackCounter;
        assert_eq!(measurement.tcp_share(), "at most 1.50%");
    }
}
