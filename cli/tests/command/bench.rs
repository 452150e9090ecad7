//! `rsocket bench` tells the truth about a library that does nothing, and cleans up after itself.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};
use rustix::thread::sched_getcpu;
use serde_json::Value;

use crate::install::{Ended, Install, TIMEOUT, compile_library, finish, wait};

const BRIEFLY: [&str; 5] = ["bench", "--rounds", "1", "--seconds", "0.02"];

pub fn brief_bench(install: &Install, arguments: &[&str]) -> Command {
    let mut command = install.rsocket(&BRIEFLY);
    command.args(arguments);
    command
}

pub fn report(ended: &Ended) -> Value {
    serde_json::from_str(ended.output()).unwrap()
}

/// Checks the names of a workload's metrics, and that both sides are reported as on TCP.
#[track_caller]
fn assert_measured_on_tcp(workload: &str, metrics: &[&str]) {
    let ended = finish(&mut brief_bench(&Install::new(), &[workload, "--json"]));
    let report = report(&ended);
    let [tcp, rsocket] = &report["results"].as_array().unwrap()[..] else {
        panic!("{report}");
    };
    for (result, transport) in [(tcp, "tcp"), (rsocket, "rsocket")] {
        assert_eq!(result["workload"], workload);
        assert_eq!(result["transport"], transport);
        assert_eq!(result["path"], "tcp", "{result}");
        let figures = result["metrics"].as_object().unwrap();
        assert_eq!(figures.keys().collect::<Vec<_>>(), metrics);
        for figure in figures.values() {
            assert!(figure["median"].as_f64().unwrap() > 0.0, "{result}");
            assert_eq!(figure["gain_over_tcp"].is_f64(), transport == "rsocket");
        }
    }
    let warning = format!("{workload}: the preloaded side STAYED ON TCP");
    assert!(ended.stderr.contains(&warning), "{}", ended.stderr);
}

#[test]
fn round_trips_that_stay_on_tcp_are_reported_so() {
    let metrics = [
        "cpu_ns_per_round_trip",
        "round_trip_p50_ns",
        "round_trip_p999_ns",
        "round_trip_p99_ns",
    ];
    assert_measured_on_tcp("ping-pong", &metrics);
    assert_measured_on_tcp("sockperf", &metrics);
}

#[test]
fn streams_that_stay_on_tcp_are_reported_so() {
    let metrics = ["cpu_ns_per_gib", "throughput_bits_per_second"];
    assert_measured_on_tcp("stream", &metrics);
    assert_measured_on_tcp("iperf3", &metrics);
}

#[test]
fn requests_that_stay_on_tcp_are_reported_so() {
    for workload in ["redis", "nginx", "pgbench"] {
        assert_measured_on_tcp(workload, &["cpu_ns_per_request", "requests_per_second"]);
    }
}

#[test]
fn messages_that_stay_on_tcp_are_reported_so() {
    assert_measured_on_tcp("messages", &["cpu_ns_per_message", "messages_per_second"]);
}

#[test]
fn the_default_table_has_both_workloads_and_no_progress_in_a_pipe() {
    let ended = finish(&mut brief_bench(&Install::new(), &[]));
    let table = ended.output();
    for words in ["ping-pong:", "round trip p99.9", "stream:", "CPU per GiB"] {
        assert!(table.contains(words), "{table}");
    }
    assert_eq!(table.matches("STAYED ON TCP").count(), 2, "{table}");
    let is_warning = |line: &str| line.starts_with("rsocket: warning: ");
    assert!(ended.stderr.lines().all(is_warning), "{}", ended.stderr);
}

#[test]
fn rounds_alternate_and_only_one_side_has_the_library_even_under_it() {
    let install = Install::new();
    let logger = |letter| {
        format!(
            r#"#include <stdio.h>
            #include <stdlib.h>
            __attribute__((constructor)) static void sign(void) {{
                FILE *log = fopen(getenv("LOAD_LOG"), "a");
                fputs("{letter}", log);
                fclose(log);
            }}"#
        )
    };
    let (other, log) = (install.path("other.so"), install.path("log"));
    compile_library(&other, &logger('o'));
    compile_library(&install.library, &logger('R'));
    let preload = format!("{}:{}", other.display(), install.library.display());
    let mut command = install.rsocket(&["bench", "ping-pong", "--rounds=2", "--seconds=0.02"]);
    finish(command.env("LD_PRELOAD", preload).env("LOAD_LOG", &log)).output();

    // The loader may run a process's two constructors in either order.
    let loads = fs::read_to_string(log).unwrap();
    let round = |both| format!("oo{both}{both}");
    let expected = ["Ro", "oR"].map(|both| format!("{both}{}", round(both).repeat(2)));
    assert!(expected.contains(&loads), "{loads}");
}

#[test]
fn a_library_that_damages_data_fails_the_run() {
    let install = Install::new();
    let source = r#"#include <sys/socket.h>
        ssize_t recv(int fd, void *buffer, size_t size, int flags) {
            ssize_t got = recvfrom(fd, buffer, size, flags, 0, 0);
            if (got > 0) ++*(char *)buffer;
            return got;
        }"#;
    compile_library(&install.library, source);
    for (workload, words) in [("ping-pong", "came back"), ("stream", "arrived")] {
        let ended = finish(&mut brief_bench(&install, &[workload]));
        ended.assert_failed(1, &format!("{workload} on rsocket, round 1 of 1"));
        ended.assert_failed(1, &format!("0 {words} damaged"));
    }
    finish(&mut brief_bench(
        &install,
        &["tokio", "--transports=rsocket"],
    ))
    .assert_failed(1, "came back damaged");
}

#[test]
fn a_single_cpu_is_shared_and_mentioned() {
    let install = Install::new();
    let cpu = sched_getcpu();
    let mut command = install.command("taskset");
    command.args(["-c", &cpu.to_string()]).arg(&install.program);
    let ended = finish(command.args(BRIEFLY).args(["ping-pong", "--json"]));
    let machine = &report(&ended)["machine"];
    assert_eq!(machine["server_cpu"], cpu);
    assert_eq!(machine["client_cpu"], cpu);
    assert!(ended.stderr.contains("only one CPU"), "{}", ended.stderr);
}

#[test]
fn an_ignored_sigchld_does_not_hide_the_children() {
    let install = Install::new();
    let mut command = install.command("env");
    command.arg("--ignore-signal=CHLD").arg(&install.program);
    let ended = finish(command.args(BRIEFLY).arg("ping-pong"));
    assert!(ended.output().contains("CPU per round trip"));
}

#[test]
fn a_missing_program_is_named_with_its_package() {
    let install = Install::new();
    install.script("redis-server", "");
    let only_the_server = install.path("");
    let mut named = brief_bench(&install, &["redis"]);
    finish(named.env("PATH", &only_the_server)).assert_failed(1, "package redis-tools");

    let ended =
        finish(brief_bench(&install, &["--all", "-P2", "--json"]).env("PATH", &only_the_server));
    let report = report(&ended);
    let results = report["results"].as_array().unwrap().iter();
    let mut workloads: Vec<_> = results.map(|result| &result["workload"]).collect();
    workloads.dedup();
    assert_eq!(workloads.len(), 10, "{workloads:?}");
    assert_eq!(ended.stderr.matches("is not installed").count(), 5 + 1);
    assert!(
        ended.stderr.contains("package ucx-utils"),
        "{}",
        ended.stderr
    );
}

#[test]
fn a_server_that_fails_is_quoted() {
    let install = Install::new();
    install.script("iperf3", "#!/bin/sh\necho out of order >&2\nexit 1\n");
    let ended = finish(brief_bench(&install, &["iperf3"]).env("PATH", install.path("")));
    ended.assert_failed(1, "the server ended before it listened\n  | out of order");
}

#[test]
fn bad_flags_and_settings_are_refused() {
    let install = Install::new();
    for (arguments, words) in [
        (["--rounds", "0"], "--rounds"),
        (["--seconds", "-1"], "from 0.01 to 3600"),
        (["stream", "pong"], "ping-pong, stream"),
        (["stream", "--all"], "--all"),
        (
            ["--transports", "tcp,verbs"],
            "tcp, unix, rsocket, client-only, server-only, native, direct,",
        ),
        (["--sizes", "1X"], "whole number of bytes"),
        (["--sizes=1", "--sweep"], "cannot be used with"),
        (["--client=a", "--one-core"], "cannot be used with"),
        (["--server", "--client=a"], "cannot be used with"),
        (["--server", "--rounds=2"], "cannot be used with"),
        (["--client=a", "--once"], "cannot be used with"),
        (["--client=a", "--bind=::1"], "cannot be used with"),
        (["--port", "1"], "--server"),
        (["--server", "--bind=here"], "invalid IP address"),
    ] {
        finish(install.rsocket(&["bench"]).args(arguments)).assert_failed(2, words);
    }
    let mut command = brief_bench(&install, &[]);
    finish(command.env("RSOCKET_MODE", "fast")).assert_failed(1, "RSOCKET_MODE");
    finish(command.env("RSOCKET_MODE", "native")).assert_failed(1, "--transports native");
    for (arguments, words) in [
        (
            ["redis", "--client=127.0.0.1"],
            "redis: it does not run with --client",
        ),
        (
            ["iperf3", "--transports=native"],
            "iperf3: it does not run on native",
        ),
        (["--librdmacm", "/missing.so"], "/missing.so is not a file"),
    ] {
        finish(&mut brief_bench(&install, &arguments)).assert_failed(1, words);
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly_and_a_full_disk_does_not() {
    let install = Install::new();
    let mut command = brief_bench(&install, &["ping-pong"]);
    let (_, closed) = io::pipe().unwrap();
    let ended = finish(command.stdout(closed));
    assert_eq!(ended.status.signal(), Some(libc::SIGPIPE));
    assert_eq!(ended.stderr, "");

    let full = fs::File::options().write(true).open("/dev/full").unwrap();
    finish(command.stdout(full)).assert_failed(1, "cannot write the results");
}

#[test]
fn its_children_die_with_it() {
    let install = Install::new();
    let mut command = install.rsocket(&["bench", "ping-pong", "--seconds", "300"]);
    let bench = command.spawn().unwrap();
    let started = Instant::now();
    let children = loop {
        let children = children_of(bench.id());
        if children.len() == 2 || started.elapsed() > TIMEOUT {
            break children;
        }
        thread::sleep(Duration::from_millis(10));
    };
    let open = |pid| pidfd_open(pid, PidfdFlags::empty());
    let watched: Vec<_> = children.into_iter().flat_map(open).collect();

    kill_process(Pid::from_child(&bench), Signal::KILL).unwrap();
    wait(bench);
    assert_eq!(watched.len(), 2);
    for child in watched {
        let mut ending = [PollFd::new(&child, PollFlags::IN)];
        let ended = poll(&mut ending, Some(&TIMEOUT.try_into().unwrap()));
        assert_eq!(ended, Ok(1));
    }
}

pub fn children_of(parent: u32) -> Vec<Pid> {
    let parent_line = format!("\nPPid:\t{parent}\n");
    let as_child = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let status = fs::read_to_string(entry.path().join("status")).ok()?;
        status.contains(&parent_line).then_some(pid)
    };
    let processes = fs::read_dir("/proc").unwrap().flatten();
    processes.filter_map(as_child).collect()
}
