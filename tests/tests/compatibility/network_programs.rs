//! Network benchmarks do verified work, and the kernel sees their bytes leave TCP.

use std::process::Command;

use rsocket_tests::harness::{Job, Launcher, Loopback, Turn, rsocket_command};
use serde_json::Value;

/// The run on kernel TCP shows that the checks hold there, and that the counter counts.
macro_rules! under_every_launcher {
    ($($name:ident),*) => {$(
        mod $name {
            use super::Launcher;

            #[test]
            fn on_kernel_tcp() {
                super::$name(Launcher::KernelTcp);
            }

            #[test]
            fn with_ld_preload() {
                super::$name(Launcher::LdPreload);
            }

            #[test]
            fn with_rsocket_run() {
                super::$name(Launcher::RsocketRun);
            }
        }
    )*};
}

under_every_launcher!(
    sockperf_gets_its_messages_back,
    iperf3_streams_in_each_direction
);

/// A server on its own port, and the means to start its clients in the same way.
struct Service {
    launcher: Launcher,
    port: u16,
    server: Job,
    loopback: Loopback,
}

impl Service {
    /// In this and every other command line, `PORT` stands for the server's port.
    fn start(launcher: Launcher, line: &str) -> Self {
        let loopback = Loopback::reserve();
        let port = loopback.free_port();
        let mut server = launcher.command_line(&line.replace("PORT", &port.to_string()));
        let server = loopback.serve(&mut server, port);
        Self {
            launcher,
            port,
            server,
            loopback,
        }
    }

    fn client(&self, line: &str) -> Command {
        self.launcher
            .command_line(&line.replace("PORT", &self.port.to_string()))
    }

    fn output_of(&self, line: &str) -> String {
        Job::run(&mut self.client(line)).output()
    }

    #[track_caller]
    fn assert_lane(&self, work: impl FnOnce() -> u64) {
        self.loopback.assert_lane(self.launcher, work);
        assert!(
            self.server.is_running(),
            "the server ended: {}",
            self.server.describe()
        );
    }
}

#[track_caller]
fn number_after(label: &str, text: &str) -> u64 {
    let (_, rest) = text
        .split_once(label)
        .unwrap_or_else(|| panic!("no {label} in:\n{text}"));
    let digits = rest
        .split(|character: char| !character.is_ascii_digit())
        .next();
    digits
        .and_then(|digits| digits.parse().ok())
        .expect("a number")
}

fn sockperf_gets_its_messages_back(launcher: Launcher) {
    let service = Service::start(launcher, "sockperf sr --tcp -i 127.0.0.1 -p PORT");
    service.assert_lane(|| {
        // Without a rate, sockperf makes room for only 600,000 round trips a second.
        let report = service.output_of(
            "sockperf pp --tcp -i 127.0.0.1 -p PORT -m 64 -t 1 --mps 100000 --data-integrity",
        );
        for fault in ["dropped", "duplicated", "out-of-order"] {
            assert_eq!(
                number_after(&format!("# {fault} messages = "), &report),
                0,
                "{report}"
            );
        }
        assert!(!report.contains("ERROR"), "{report}");
        2 * 64 * number_after("ReceivedMessages=", &report)
    });
}

fn iperf3_streams_in_each_direction(launcher: Launcher) {
    for direction in ["", "--reverse"] {
        let service = Service::start(launcher, "iperf3 --server --bind 127.0.0.1 --port PORT");
        service.assert_lane(|| {
            let line =
                format!("iperf3 --client 127.0.0.1 --port PORT --bytes 1G --json {direction}");
            let report: Value = serde_json::from_str(&service.output_of(&line)).expect("JSON");
            // The receiver stops counting when the sender is done, with some bytes still in flight.
            let received = report["end"]["sum_received"]["bytes"].as_u64();
            assert!(received > Some(900 << 20), "{report}");
            received.expect("a byte count")
        });
    }
}

#[test]
fn rsocket_bench_reports_the_path_that_each_side_took() {
    let _turn = Turn::alone();
    let mut bench = Launcher::KernelTcp.command(rsocket_command());
    bench.args(["bench", "--json", "--rounds", "1", "--seconds", "1"]);
    let report: Value = serde_json::from_str(&Job::run(&mut bench).output()).expect("JSON");
    let results = report["results"].as_array().expect("results").iter();
    let paths: Vec<_> = results
        .map(|result| ["workload", "transport", "path"].map(|key| &result[key]))
        .collect();
    let expected = [
        ["ping-pong", "tcp", "tcp"],
        ["ping-pong", "rsocket", "rsocket"],
        ["stream", "tcp", "tcp"],
        ["stream", "rsocket", "rsocket"],
    ];
    assert_eq!(paths, expected, "{report:#}");
}

#[test]
fn small_connections_all_upgrade_and_each_end_keeps_at_most_32_kib() {
    let _turn = Turn::alone();
    let mut bench = Launcher::KernelTcp.command(rsocket_command());
    bench.args(["bench", "idle", "-P1000", "--transports=rsocket", "--json"]);
    bench.args(["--rounds=1", "--seconds=0.05"]);
    let report: Value = serde_json::from_str(&Job::run(&mut bench).output()).expect("JSON");
    let median = |metric| report["results"][0]["metrics"][metric]["median"].as_f64();
    assert_eq!(median("connections_off_tcp"), Some(1000.0), "{report:#}");
    let kib = median("resident_bytes_per_connection").expect("a figure") / 1024.0;
    assert!((20.0..=32.0).contains(&kib), "{kib}");
}
