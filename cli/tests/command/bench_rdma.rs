//! `rsocket bench` with the real library: every transport runs, and its bytes keep off TCP.

use std::process::{Command, Stdio};
use std::time::Duration;

use rsocket_tests::harness::{Job, Launcher, rsocket_command};
use serde_json::{Value, json};

use crate::bench_halves::Server;

/// An emulated host takes minutes over all the transports.
const TIME_LIMIT: Duration = Duration::from_secs(600);

fn rsocket(providers: &str) -> Command {
    let mut command = Launcher::KernelTcp.command(rsocket_command());
    command.env("RSOCKET_PROVIDERS", providers);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn report_of(command: &mut Command) -> Value {
    serde_json::from_str(&Job::start(command).finish_within(TIME_LIMIT).output()).unwrap()
}

/// Runs the built-in workloads that `flags` choose between two halves on `address`.
fn between_halves(providers: &str, address: &str, flags: &[&str]) -> Value {
    let server = Server::start(&mut rsocket(providers), address, &["--once"]);
    let mut client = rsocket(providers);
    client.args(["bench", "--rounds=1", "--json", "--client", address]);
    client.arg(format!("--port={}", server.port)).args(flags);
    let report = report_of(&mut client);
    server.wait().output();
    report
}

/// Checks that just these transports ran beside TCP, on this device of this provider.
#[track_caller]
fn assert_off_tcp(
    report: &Value,
    workloads: &[&str],
    transports: &[&str],
    [device, provider]: [&str; 2],
) {
    assert_eq!(report["skipped"], Value::Null);
    let mut results = report["results"].as_array().unwrap().iter();
    for &workload in workloads {
        let transports = match workload {
            "verbs" => &["verbs"],
            _ => transports,
        };
        for &transport in ["tcp"].iter().chain(transports) {
            let result = results.next().unwrap();
            assert_eq!(
                [&result["workload"], &result["transport"]],
                [workload, transport]
            );
            let path = match transport {
                "tcp" | "verbs" => transport,
                _ => "rsocket",
            };
            if transport == "rsocket" && result["path"] == "mixed" {
                // A writer spills to TCP when a busy machine leaves its reader waiting.
                let [on_tcp, all] =
                    ["tcp_bytes", "payload_bytes"].map(|name| result[name].as_u64().unwrap());
                assert!(on_tcp < all / 2, "{result}");
            } else {
                assert_eq!(result["path"], path, "{result}");
            }
            if !matches!(transport, "tcp" | "rsocket") {
                assert_eq!(result["tcp_bytes"], 0, "{result}");
            }
            let is_direct = transport == "direct";
            let device = (transport == "verbs").then(|| format!("{device} ({provider})"));
            assert_eq!(result["device"], json!(device));
            assert_eq!(result["providers"], json!(is_direct.then_some([provider])));
            let is_ours = is_direct || matches!(transport, "rsocket" | "native");
            for figure in result["metrics"].as_object().unwrap().values() {
                assert!(figure["median"].as_f64().unwrap() > 0.0, "{result}");
                for (baseline, applies) in [
                    ("librdmacm", is_ours),
                    ("rsocket", is_direct),
                    ("native", is_direct),
                ] {
                    let is_given = figure[format!("gain_over_{baseline}")].is_f64();
                    assert_eq!(
                        is_given,
                        applies && transports.contains(&baseline),
                        "{result}"
                    );
                }
            }
        }
    }
    assert_eq!(results.next(), None);
}

#[test]
fn the_halves_use_shared_memory_on_one_host() {
    for address in ["127.0.0.1", "::1"] {
        let report = between_halves(
            "shm",
            address,
            &[
                "--all",
                "--seconds=0.2",
                "--transports=tcp,rsocket,native,direct",
            ],
        );
        let workloads = ["ping-pong", "stream", "messages", "tokio", "verbs"];
        assert_off_tcp(
            &report,
            &workloads,
            &["rsocket", "native", "direct"],
            ["shm0", "shm"],
        );
    }
}

/// No device has the address 127.0.0.1, so librspreload either fails there or falls back.
#[test]
fn librdmacm_on_loopback_is_never_passed_off_as_rdma() {
    let report = between_halves("shm", "127.0.0.1", &["--all", "--seconds=0.02"]);
    let of_librdmacm = |list: &str| -> Vec<&Value> {
        let entries = report[list].as_array().into_iter().flatten();
        entries
            .filter(|entry| entry["transport"] == "librdmacm")
            .collect()
    };
    let (results, skipped) = (of_librdmacm("results"), of_librdmacm("skipped"));
    assert_eq!(results.len() + skipped.len(), 4, "{report}");
    assert!(
        results.iter().all(|result| result["path"] == "tcp"),
        "{report}"
    );
}

mod on_device {
    use std::env;

    use super::*;

    fn variable(name: &str) -> String {
        env::var(name).unwrap_or_else(|_| panic!("{name} is not set"))
    }

    fn assert_every_transport_leaves_tcp(provider: &str, address: &str) {
        let device = variable("TEST_DEVICE");
        let check = |workloads: &[&str], transports: &[&str]| {
            let list = format!("--transports=tcp,{}", transports.join(","));
            let flags = [workloads, &[&list, "--seconds=1", "--upgrade-wait=60"]].concat();
            let report = between_halves(provider, address, &flags);
            assert_off_tcp(&report, workloads, transports, [&device, provider]);
        };
        check(
            &["ping-pong", "stream", "verbs"],
            &["rsocket", "native", "direct", "librdmacm"],
        );
        // librspreload leaves tokio's sockets on TCP.
        check(&["tokio"], &["native", "direct"]);
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn every_transport_leaves_tcp_with_ibverbs_full_run() {
        assert_every_transport_leaves_tcp("ibverbs", &variable("TEST_ADDRESS"));
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn every_transport_leaves_tcp_with_rxe_over_ipv6_full_run() {
        assert_every_transport_leaves_tcp("rxe", &variable("TEST_ADDRESS6"));
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn verbs_runs_on_the_device_without_halves() {
        let mut command = rsocket("ibverbs");
        command.args([
            "bench",
            "verbs",
            "--rounds=1",
            "--json",
            "--bind",
            &variable("TEST_ADDRESS"),
        ]);
        let verbs = &report_of(&mut command)["results"][1];
        assert_eq!(
            verbs["device"],
            format!("{} (ibverbs)", variable("TEST_DEVICE"))
        );
    }
}
