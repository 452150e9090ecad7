//! The results of a run, in the shape of its JSON.
//!
//! Saved results must open in every later release. Add fields, metrics, workloads and transports
//! freely; never rename or remove one, or change its meaning or unit.

use std::collections::BTreeMap;
use std::env;
use std::net::IpAddr;

use anyhow::Result;
use serde::Serialize;

use crate::environment::Machine;
use crate::measurement::Measurement;
use crate::options::Options;
use crate::remote::protocol::ServerHost;
use crate::transport::Transport;

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    pub format_version: u32,
    pub rsocket_version: &'static str,
    /// With `--client`, every field but `server_cpu` describes the client's host.
    pub machine: Machine,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<ServerHalf>,
    /// The `RSOCKET_` variables that the preloaded programs ran with.
    pub settings: BTreeMap<String, String>,
    pub rounds: u32,
    pub seconds_per_round: f64,
    pub results: Vec<Measurement>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<Skipped>,
}

/// The host of `rsocket bench --server`.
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
#[derive(PartialEq, Serialize)]
pub struct Skipped {
    pub workload: &'static str,
    pub transport: Transport,
    pub reason: String,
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

    pub fn describe_server(&mut self, host: &ServerHost, address: IpAddr, same_host: bool) {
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

    pub fn to_json(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }

    pub fn ends_share_a_cpu(&self) -> bool {
        self.server.as_ref().is_none_or(|server| server.same_host)
            && self.machine.server_cpu == self.machine.client_cpu
    }

    /// Warns of skipped transports and wrong paths, which both weaken the figures.
    pub fn warnings(&self) -> Vec<String> {
        let skipped = self.skipped.iter().map(|skipped| {
            let (name, transport) = (skipped.workload, skipped.transport.name());
            format!("skipped {name} on {transport}: {}", skipped.reason)
        });
        let paths = self.results.iter().filter_map(Measurement::path_warning);
        skipped.chain(paths).collect()
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;
    use crate::measurement::tests::measurement;

    /// Two rounds, in each of which the preloaded side put `tcp_bytes` of 10,000 on TCP.
    pub fn example(tcp_bytes: u64) -> Report {
        let tcp = measurement(Transport::Tcp, &[(22e3, 10_000), (18e3, 10_001)]);
        let rsocket = measurement(
            Transport::Rsocket,
            &[(700.0, tcp_bytes), (900.0, tcp_bytes)],
        );
        let mut results = vec![tcp, rsocket];
        Measurement::add_gains(&mut results);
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
    fn only_the_wrong_path_draws_a_warning() {
        assert_eq!(example(999).warnings(), [""; 0]);
        assert!(example(1001).warnings()[0].contains("PARTLY ON TCP (TCP carried 10.01% "));
        assert!(example(10_002).warnings()[0].contains("STAYED ON TCP (TCP carried 100% "));
        let baseline = measurement(Transport::Tcp, &[(1.0, 0)]);
        assert!(baseline.path_warning().unwrap().contains("NOT ON TCP"));
    }
}
