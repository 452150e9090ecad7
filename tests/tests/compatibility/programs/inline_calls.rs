//! A process with inline system calls that can reach a socket works on TCP, and says which object
//! has them. Code that is harmless, or never used, does not cost a process its acceleration.

use std::fs;

use rsocket_tests::harness::{Job, Launcher, library, rsocket_command};
use rsocket_tests::wait_until;
use serde_json::Value;

use crate::programs::mirror::Runtime::{self, Liburing, Numpy, Smol, Tokio};
use crate::programs::mirror::converse;
use crate::programs::site::{ACCELERATED_EACH_WAY, ON_TCP, SOURCES, Site};

/// The reason that `rsocket ss` gives for the server's only connection, or null.
fn reason_in_ss(server: &Job) -> Value {
    let mut ss = Launcher::KernelTcp.command(rsocket_command());
    ss.args(["ss", "--json", "--connected", "--pid"]);
    let report = Job::run(ss.arg(server.id().to_string())).output();
    let report: Value = serde_json::from_str(&report).expect("JSON");
    report["sockets"][0]["reason"].clone()
}

fn serves_on_tcp_and_names(runtime: Runtime, object: &str) {
    let (client, server, site) = (Tokio.build(), runtime.build(), Site::reserve());
    let port = site.free_port();
    let mut server = server.command(&site, "server", "echo", port);
    let log = format!("info:{}", site.path("log").display());
    let server = site.serve(server.env("RSOCKET_LOG", log), port);
    site.assert_carried(&format!("echo from Tokio to {runtime:?}"), ON_TCP, || {
        client.call(&site, "echo", port)
    });

    let script = format!("{SOURCES}/busy_client.py");
    let words = ["/usr/bin/python3", &script, &port.to_string()];
    let busy_client = Job::start(&mut site.command(Launcher::LdPreload, &words));
    let mut last = Value::Null;
    wait_until("the reason is inline-calls", || {
        assert!(busy_client.is_running(), "{}", busy_client.describe());
        let reason = reason_in_ss(&server);
        if reason != last {
            println!("{reason}");
        }
        last = reason;
        last["code"] == "inline-calls"
    });
    let text = last["text"].as_str().expect("the reason's text");
    assert!(text.contains(object) && text.contains("inline"), "{text}");
    site.assert_logged(&[object, "inline"]);
}

#[test]
fn a_smol_server_works_on_tcp_and_is_named_in_the_reason() {
    serves_on_tcp_and_names(Smol, "/smol_mirror");
}

#[test]
fn a_liburing_server_works_on_tcp_and_the_reason_names_liburing() {
    serves_on_tcp_and_names(Liburing, "/liburing.so");
}

/// The client is the same executable as the server above.
#[test]
#[ignore = "long: tests/run --full runs it"]
fn a_program_that_links_liburing_and_sets_up_no_ring_is_accelerated() {
    let (client, server) = (Liburing.build(), Tokio.build());
    converse(client, server, "echo", ACCELERATED_EACH_WAY);
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn python_with_numpy_is_accelerated() {
    converse(Numpy.build(), Numpy.build(), "echo", ACCELERATED_EACH_WAY);
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn tokio_with_tempfile_is_accelerated() {
    converse(Tokio.build(), Tokio.build(), "echo", ACCELERATED_EACH_WAY);
}

/// The scan's reads of files, and the ends of connections that upgraded.
fn reads_and_upgrades(workers: usize, round_trips: usize) -> (usize, usize) {
    let (site, library) = (Site::reserve(), library());
    let (trace, log) = (site.path("trace"), site.path("log"));
    let mut strace = Launcher::KernelTcp.command_line("strace -f --seccomp-bpf -e preadv2 -o");
    strace.arg(&trace).arg("env");
    strace.arg(format!("LD_PRELOAD={}", library.display()));
    strace.arg(format!("RSOCKET_LOG=info:{}", log.display()));
    strace.args(["/usr/bin/python3", &format!("{SOURCES}/workers.py")]);
    Job::run(strace.args([workers, round_trips].map(|count| count.to_string()))).assert_success();
    let count =
        |path: &_, words| fs::read_to_string(path).map_or(0, |text| text.matches(words).count());
    // strace's filter is an inherited one, which the library tries with calls on no file.
    let reads = count(&trace, "preadv2(") - count(&trace, "preadv2(-1");
    (reads, count(&log, "upgraded, on shm"))
}

#[test]
fn short_connections_start_no_scan() {
    assert_eq!(reads_and_upgrades(3, 30), (0, 0));
}

#[test]
fn workers_that_are_forked_in_turn_scan_only_once() {
    let ((once, 2), (in_all, 8)) = (reads_and_upgrades(1, 1000), reads_and_upgrades(4, 1000))
    else {
        panic!("not every connection upgraded");
    };
    assert!(
        once > 0 && in_all < 2 * once,
        "{in_all} reads, against {once} for one"
    );
}
