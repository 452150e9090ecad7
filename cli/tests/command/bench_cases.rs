//! The peers, sweeps and saved files of `rsocket bench`, beside a library that does nothing.

use std::fs;

use serde_json::{Value, json};

use crate::bench::{brief_bench, report};
use crate::install::{Install, compile_library, finish};

fn results(arguments: &[&str]) -> Vec<Value> {
    let ended = finish(brief_bench(&Install::new(), arguments).arg("--json"));
    report(&ended)["results"].as_array().unwrap().clone()
}

fn of_each(results: &[Value], field: &str) -> Value {
    results.iter().map(|result| result[field].clone()).collect()
}

fn median(result: &Value, metric: &str) -> f64 {
    let median = result["metrics"][metric]["median"].as_f64();
    median.unwrap_or_else(|| panic!("{result} has no {metric}"))
}

#[test]
fn the_rust_api_has_a_ratio_to_each_peer() {
    for (workload, metric) in [
        ("ping-pong", "round_trip_p50_ns"),
        ("stream", "throughput_bits_per_second"),
        ("messages", "messages_per_second"),
    ] {
        let sides = results(&[workload, "--transports=unix,direct,ucx,bare"]);
        assert_eq!(
            of_each(&sides, "path"),
            json!(["unix", "rsocket", null, "bare"])
        );
        for (peer, name) in [(0, "unix"), (2, "ucx"), (3, "bare")] {
            let ratio = median(&sides[1], metric) / median(&sides[peer], metric);
            let expected = if metric.ends_with("_ns") {
                1.0 / ratio
            } else {
                ratio
            };
            let gain = sides[1]["metrics"][metric][format!("gain_over_{name}")].as_f64();
            assert!((gain.unwrap() / expected - 1.0).abs() < 1e-9, "{sides:?}");
        }
    }
}

#[test]
fn parallel_streams_of_odd_sizes_arrive_whole_in_place() {
    let sides = results(&[
        "stream",
        "-P3",
        "--sizes=3,40001",
        "--transports=tcp,in-place",
    ]);
    let [small, large] = [3, 40_001].map(|size| json!({"message_bytes": size, "connections": 3}));
    assert_eq!(
        of_each(&sides, "parameters"),
        json!([small, small, large, large])
    );
    assert_eq!(
        of_each(&sides, "providers"),
        json!([null, ["shm"], null, ["shm"]])
    );
    assert_eq!(
        of_each(&sides, "path"),
        json!(["tcp", "rsocket", "tcp", "rsocket"])
    );
}

#[test]
fn real_servers_are_reached_through_their_unix_sockets() {
    let sides = results(&["redis", "pgbench", "-P2", "--transports=unix"]);
    assert_eq!(of_each(&sides, "path"), json!(["unix", "unix"]));
}

#[test]
fn idle_connections_that_stay_on_tcp_are_counted_so() {
    let sides = results(&["idle", "-P5"]);
    assert_eq!(of_each(&sides, "path"), json!(["tcp", "tcp"]));
    assert_eq!(median(&sides[1], "connections_off_tcp"), 0.0);
    assert_eq!(sides[1]["tcp_bytes"], 5 * 128);
}

#[test]
fn workloads_that_no_upgrade_can_touch_claim_no_path() {
    let sides = results(&["connect", "calls", "start-up"]);
    let metrics = ["requests_per_second", "pipe_call_ns", "start_up_ns"];
    assert_eq!(sides.len(), 6);
    let added = &sides[3]["metrics"]["file_call_added_ns"];
    assert!(added["median"].is_f64() && added["gain_over_tcp"].is_null());
    for (sides, metric) in sides.chunks(2).zip(metrics) {
        assert_eq!(of_each(sides, "path"), json!([null, null]));
        assert!(
            sides[1]["metrics"][metric]["gain_over_tcp"].is_f64(),
            "{sides:?}"
        );
    }
}

#[test]
fn one_end_can_have_the_library_alone_and_both_can_share_a_core() {
    let install = Install::new();
    let signer = r#"#define _GNU_SOURCE
        #include <sched.h>
        #include <stdio.h>
        #include <stdlib.h>
        __attribute__((constructor)) static void sign(int count, char **arguments) {
            FILE *book = fopen(getenv("GUEST_BOOK"), "a");
            fprintf(book, "%s on %d\n", arguments[6], sched_getcpu());
            fclose(book);
        }"#;
    compile_library(&install.library, signer);
    let book = install.path("book");
    let flags = [
        "ping-pong",
        "--one-core",
        "--transports=client-only,server-only",
        "--json",
    ];
    let ended = finish(brief_bench(&install, &flags).env("GUEST_BOOK", &book));
    let cpu = &report(&ended)["machine"]["server_cpu"];
    let expected = format!("client on {cpu}\nserver on {cpu}\n");
    assert_eq!(fs::read_to_string(book).unwrap(), expected);
    assert!(!ended.stderr.contains("ON TCP"), "{}", ended.stderr);
}

#[test]
fn a_run_is_saved_with_its_plots_and_never_over_another() {
    let install = Install::new();
    let folder = install.path("new/run");
    let mut command = brief_bench(
        &install,
        &["--sizes=64,1K,4K", "ping-pong", "calls", "--save"],
    );
    let ended = finish(command.arg(&folder));
    let saved = |name| fs::read_to_string(folder.join(name)).unwrap();
    assert_eq!(saved("results.txt"), ended.output());
    let json = saved("results.json");
    let report: Value = serde_json::from_str(&json).unwrap();
    assert_eq!(report["results"].as_array().unwrap().len(), 8);
    assert!(saved("ping-pong.svg").contains("CPU per round trip"));
    assert!(saved("calls.svg").contains("call on a pipe"));

    finish(&mut command).assert_failed(1, "the folder is not empty");
    assert_eq!(saved("results.json"), json);
}
