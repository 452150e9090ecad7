//! `rsocket bench` with the real library: every transport runs, and its bytes keep off TCP.

use std::process::{Command, Stdio};
use std::time::Duration;

use rsocket_tests::harness::{Job, Launcher, rsocket_command};
use serde_json::Value;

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

/// Runs every built-in workload between two halves on `address`.
fn between_halves(providers: &str, address: &str, flags: &[&str]) -> Value {
    let server = Server::start(&mut rsocket(providers), address, &["--once"]);
    let mut client = rsocket(providers);
    client.args([
        "bench",
        "--all",
        "--rounds=1",
        "--json",
        "--client",
        address,
    ]);
    client.arg(format!("--port={}", server.port)).args(flags);
    let report = report_of(&mut client);
    server.wait().output();
    report
}

/// Checks that just these transports ran beside TCP, and `verbs` on `device`.
#[track_caller]
fn assert_off_tcp(report: &Value, transports: &[&str], device: &str) {
    assert_eq!(report["skipped"], Value::Null);
    let mut results = report["results"].as_array().unwrap().iter();
    for (workload, transports) in [
        ("ping-pong", transports),
        ("stream", transports),
        ("verbs", &["verbs"]),
    ] {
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
            assert_eq!(result["path"], path, "{result}");
            if !matches!(transport, "tcp" | "rsocket") {
                assert_eq!(result["tcp_bytes"], 0, "{result}");
            }
            assert_eq!(
                result["device"].as_str(),
                (transport == "verbs").then_some(device)
            );
            let is_rival =
                matches!(transport, "rsocket" | "native") && transports.contains(&"librdmacm");
            for figure in result["metrics"].as_object().unwrap().values() {
                assert!(figure["median"].as_f64().unwrap() > 0.0, "{result}");
                assert_eq!(figure["gain_over_librdmacm"].is_f64(), is_rival, "{result}");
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
            &["--seconds=0.2", "--transports=tcp,rsocket,native"],
        );
        assert_off_tcp(&report, &["rsocket", "native"], "shm0 (shm)");
    }
}

/// No device has the address 127.0.0.1, so librspreload either fails there or falls back.
#[test]
fn librdmacm_on_loopback_is_never_passed_off_as_rdma() {
    let report = between_halves("shm", "127.0.0.1", &["--seconds=0.02"]);
    let of_librdmacm = |list: &str| -> Vec<&Value> {
        let entries = report[list].as_array().into_iter().flatten();
        entries
            .filter(|entry| entry["transport"] == "librdmacm")
            .collect()
    };
    let (results, skipped) = (of_librdmacm("results"), of_librdmacm("skipped"));
    assert_eq!(results.len() + skipped.len(), 2, "{report}");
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
        let report = between_halves(provider, address, &["--seconds=1", "--upgrade-wait=60"]);
        let device = format!("{} ({provider})", variable("TEST_DEVICE"));
        assert_off_tcp(&report, &["rsocket", "native", "librdmacm"], &device);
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
