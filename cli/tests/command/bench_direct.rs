//! The transport `direct` and the workload `tokio`, beside a preloaded library that does nothing.

use serde_json::{Value, json};

use crate::bench::{brief_bench, report};
use crate::install::{Install, finish};

#[test]
fn the_direct_api_needs_no_library_and_names_its_provider() {
    let arguments = [
        "ping-pong",
        "stream",
        "tokio",
        "--transports=direct,auto,tcp",
        "--json",
    ];
    let report = report(&finish(&mut brief_bench(&Install::new(), &arguments)));
    let results = report["results"].as_array().unwrap();
    assert_eq!(results.len(), 9, "{report}");
    for (sides, workload) in results.chunks(3).zip(arguments) {
        let of_each = |field| Value::from_iter(sides.iter().map(|side| side[field].clone()));
        assert_eq!(of_each("workload"), json!([workload, workload, workload]));
        assert_eq!(of_each("transport"), json!(["tcp", "rsocket", "direct"]));
        assert_eq!(of_each("path"), json!(["tcp", "tcp", "rsocket"]));
        assert_eq!(of_each("providers"), json!([null, null, ["shm"]]));
        assert_eq!(sides[2]["tcp_bytes"], 0);
        for figure in sides[2]["metrics"].as_object().unwrap().values() {
            assert!(figure["gain_over_tcp"].as_f64().unwrap() > 0.0, "{figure}");
            // The preloaded side stayed on TCP.
            assert_eq!(figure["gain_over_rsocket"], Value::Null);
        }
    }
}

#[test]
fn tokio_compares_its_own_types_with_ours_by_default() {
    let ended = finish(&mut brief_bench(&Install::new(), &["tokio", "--json"]));
    let report = report(&ended);
    let [tcp, direct] = &report["results"].as_array().unwrap()[..] else {
        panic!("{report}");
    };
    for (result, transport) in [(tcp, "tcp"), (direct, "direct")] {
        assert_eq!(result["transport"], transport);
        assert_eq!(
            result["parameters"],
            json!({"message_bytes": 64, "connections": 64})
        );
        assert_eq!(
            Vec::from_iter(result["metrics"].as_object().unwrap().keys()),
            [
                "cpu_ns_per_request",
                "requests_per_second",
                "round_trip_p50_ns",
                "round_trip_p999_ns",
                "round_trip_p99_ns"
            ]
        );
    }
    assert_eq!(tcp["tcp_bytes"], tcp["payload_bytes"]);
    let [theirs, ours] = [tcp, direct].map(|result| &result["metrics"]["requests_per_second"]);
    let number = |value: &Value| value.as_f64().unwrap();
    let gain = number(&ours["median"]) / number(&theirs["median"]);
    assert!((number(&ours["gain_over_tcp"]) / gain - 1.0).abs() < 1e-9);
}

/// No NIC has the address 127.0.0.1.
#[test]
fn without_a_provider_the_direct_api_fails_or_is_listed_as_skipped() {
    let install = Install::new();
    let without_shm = |arguments| {
        let mut command = brief_bench(&install, arguments);
        command.env("PATH", install.path(""));
        finish(command.env("RSOCKET_PROVIDERS", "ibverbs"))
    };
    without_shm(&["tokio"]).assert_failed(1, "tokio on direct, round 1 of 1");
    without_shm(&["stream", "--transports=direct"]).assert_failed(1, "cannot listen on 127.0.0.1");
    let skipped = &report(&without_shm(&["--all", "-P2", "--json"]))["skipped"];
    let skipped = skipped.as_array().unwrap().iter();
    let direct = skipped.filter(|entry| entry["transport"] == "direct");
    assert_eq!(
        Vec::from_iter(direct.map(|entry| &entry["workload"])),
        ["ping-pong", "stream", "messages", "tokio"]
    );
}

#[test]
fn a_workload_that_cannot_use_the_direct_api_says_so() {
    let install = Install::new();
    finish(&mut brief_bench(
        &install,
        &["redis", "--transports=direct"],
    ))
    .assert_failed(1, "cannot measure redis: it does not run on direct");
    let ended = finish(&mut brief_bench(
        &install,
        &["--all", "--transports=direct"],
    ));
    assert_eq!(ended.output().matches("; direct on shm\n").count(), 6);
    for words in [
        "verbs does not run on direct",
        "skipped sockperf",
        "skipped iperf3",
        "skipped redis",
    ] {
        assert!(ended.stderr.contains(words), "{}", ended.stderr);
    }
}
