//! The peers, sweeps and saved files of `rsocket bench`, beside a library that does nothing.

use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::bench::{brief_bench, report};
use crate::install::{Install, TIMEOUT, compile_library, finish, wait};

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
    assert_eq!(sides[1]["tcp_bytes"], sides[1]["payload_bytes"]);
    assert_eq!(sides[1]["tcp_bytes"], 5 * 3 * 128);
}

#[test]
fn the_prompt_client_is_timed_beside_slow_readers() {
    let sides = results(&["slow-readers", "-P3"]);
    assert_eq!(of_each(&sides, "path"), json!(["tcp", "tcp"]));
    assert!(median(&sides[0], "round_trip_p99_ns") > 0.0);
    assert!(sides[0]["payload_bytes"].as_u64() > Some(32 << 10));
}

#[test]
fn workloads_that_no_upgrade_can_touch_claim_no_path() {
    let sides = results(&["connect", "calls", "start-up"]);
    assert_eq!(of_each(&sides, "path"), json!(vec![Value::Null; 6]));
    for (side, metric, has_gain) in [
        (1, "requests_per_second", true),
        (3, "pipe_call_ns", false),
        (3, "file_call_added_ns", false),
        (5, "start_up_ns", true),
    ] {
        let figure = &sides[side]["metrics"][metric];
        assert!(figure["median"].is_f64(), "{metric}: {sides:?}");
        assert_eq!(figure["gain_over_tcp"].is_f64(), has_gain, "{metric}");
    }
}

#[test]
fn one_end_can_have_the_library_alone_and_both_can_share_a_core() {
    let install = Install::new();
    let logger = r#"#define _GNU_SOURCE
        #include <sched.h>
        #include <stdio.h>
        #include <stdlib.h>
        __attribute__((constructor)) static void sign(int count, char **arguments) {
            FILE *log = fopen(getenv("LOAD_LOG"), "a");
            fprintf(log, "%s on %d\n", arguments[6], sched_getcpu());
            fclose(log);
        }"#;
    compile_library(&install.library, logger);
    let log = install.path("log");
    let flags = [
        "ping-pong",
        "--one-core",
        "--transports=client-only,server-only",
        "--json",
    ];
    let ended = finish(brief_bench(&install, &flags).env("LOAD_LOG", &log));
    let machine = &report(&ended)["machine"];
    let cpu = &machine["server_cpu"];
    assert_eq!(&machine["client_cpu"], cpu);
    let expected = format!("client on {cpu}\nserver on {cpu}\n");
    assert_eq!(fs::read_to_string(log).unwrap(), expected);
    for words in ["ON TCP", "only one CPU"] {
        assert!(!ended.stderr.contains(words), "{}", ended.stderr);
    }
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
    assert!(saved("calls.svg").contains("added on a pipe"));

    finish(&mut command).assert_failed(1, "the folder is not empty");
    assert_eq!(saved("results.json"), json);
}

#[test]
fn the_cases_before_one_that_fails_are_still_reported() {
    let install = Install::new();
    let failing = r#"#include <string.h>
        #include <unistd.h>
        __attribute__((constructor)) static void fail(int count, char **arguments) {
            if (count > 4 && !strcmp(arguments[4], "100"))
                _exit(3);
        }"#;
    compile_library(&install.library, failing);
    let flags = ["ping-pong", "--sizes=64,100", "--save"];
    let ended = finish(brief_bench(&install, &flags).arg(install.path("run")));
    assert_eq!(ended.status.code(), Some(1));
    let step = "ping-pong on rsocket, round 1 of 1 (100 B)";
    assert!(ended.stderr.contains(step), "{}", ended.stderr);
    let table = fs::read_to_string(install.path("run/results.txt")).unwrap();
    assert!(table.contains("(64 B)") && !table.contains("(100 B)"));
    assert_eq!(ended.stdout, table);
}

#[test]
fn an_interrupted_run_leaves_no_folder_behind() {
    let install = Install::new();
    let temporary = install.path("tmp");
    fs::create_dir(&temporary).unwrap();
    let folders = || fs::read_dir(&temporary).unwrap().count();
    let mut command = install.rsocket(&["bench", "nginx", "-P1", "--seconds=100"]);
    let bench = command.env("TMPDIR", &temporary).spawn().unwrap();
    let started = Instant::now();
    while folders() == 0 && started.elapsed() < TIMEOUT {
        thread::sleep(Duration::from_millis(5));
    }
    let had_folder = folders() == 1;
    kill_process(Pid::from_child(&bench), Signal::TERM).unwrap();
    assert_eq!(wait(bench).status.signal(), Some(libc::SIGTERM));
    assert!(had_folder && folders() == 0);
}
