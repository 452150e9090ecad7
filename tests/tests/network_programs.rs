//! Unmodified servers and clients do verified work, and the kernel sees their bytes leave TCP.

use rsocket_tests::harness::{Job, Launcher, Loopback, Scratch, Turn, rsocket_command};
use rsocket_tests::wait_until;
use serde_json::Value;
use std::process::Command;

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
    iperf3_streams_in_each_direction,
    redis_serves_its_benchmark,
    redis_returns_the_values_it_was_given,
    redis_saves_in_the_background_under_load
);

/// A server on its own port, and the means to start its clients in the same way.
struct Service {
    launcher: Launcher,
    port: u16,
    server: Job,
    directory: Scratch,
    loopback: Loopback,
}

impl Service {
    /// In this and every other command line, `PORT` stands for the server's port.
    fn start(launcher: Launcher, line: &str) -> Self {
        let (loopback, directory) = (Loopback::reserve(), Scratch::create());
        let port = loopback.free_port();
        let mut server = launcher.command_line(&line.replace("PORT", &port.to_string()));
        let server = loopback.serve(server.current_dir(directory.path()), port);
        Self {
            launcher,
            port,
            server,
            directory,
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

const REDIS_CLI: &str = "redis-cli -h 127.0.0.1 -p PORT";
const REDIS_BENCHMARK: &str = "redis-benchmark -h 127.0.0.1 -p PORT -c 10 -q";

fn start_redis(launcher: Launcher) -> Service {
    Service::start(launcher, "redis-server --bind 127.0.0.1 --port PORT")
}

/// Sends one command for each line, on one connection, and returns one reply for each line.
fn ask(redis: &Service, commands: &str) -> String {
    Job::start_with_input(&mut redis.client(REDIS_CLI), commands)
        .finish()
        .output()
}

fn redis_serves_its_benchmark(launcher: Launcher) {
    const REQUESTS: u64 = 20_000;
    const VALUE_BYTES: u64 = 512;
    let redis = start_redis(launcher);
    redis.assert_lane(|| {
        redis.output_of(&format!(
            "{REDIS_BENCHMARK} -t set,get -n {REQUESTS} -d {VALUE_BYTES}"
        ));
        2 * REQUESTS * VALUE_BYTES
    });
    let statistics = ask(&redis, "INFO commandstats");
    for command in ["set", "get"] {
        assert_eq!(
            number_after(&format!("cmdstat_{command}:calls="), &statistics),
            REQUESTS
        );
    }
}

fn redis_returns_the_values_it_was_given(launcher: Launcher) {
    let redis = start_redis(launcher);
    let (mut commands, mut replies) = (String::new(), String::new());
    for key in 0..3000 {
        let value = format!("{key}-").repeat(1 + key % 400);
        commands += &format!("SET {key} {value}\nGET {key}\n");
        replies += &format!("OK\n{value}\n");
    }
    redis.assert_lane(|| {
        assert!(
            ask(&redis, &commands) == replies,
            "redis-cli printed other values"
        );
        (commands.len() + replies.len()) as u64
    });
}

fn redis_saves_in_the_background_under_load(launcher: Launcher) {
    let redis = start_redis(launcher);
    let counter = || ask(&redis, "GET counter").trim().parse().unwrap_or(0);
    let load = Job::start(&mut redis.client(&format!("{REDIS_BENCHMARK} -l INCR counter")));
    // One client counts for itself, so a lost or repeated request shows in its replies.
    let witness =
        Job::start(&mut redis.client(&format!("{REDIS_CLI} -r 5000 -i 0.0002 INCR witness")));
    for saves in 1..=3 {
        let busy = counter() + 2000;
        wait_until("the load is served", || counter() > busy);
        assert_eq!(ask(&redis, "BGSAVE"), "Background saving started\n");
        wait_until("the save ends", || {
            ask(&redis, "INFO").contains("rdb_bgsave_in_progress:0")
        });
        let state = ask(&redis, "INFO persistence");
        assert!(state.contains("rdb_last_bgsave_status:ok"), "{state}");
        assert_eq!(number_after("rdb_saves:", &state), saves);
    }
    let counted: String = (1..=5000).map(|count| format!("{count}\n")).collect();
    assert!(
        witness.finish().output() == counted,
        "the witness saw other counts"
    );
    assert!(load.is_running(), "the load failed: {}", load.describe());
    drop(load);
    let mut checker = Launcher::KernelTcp.command_line("redis-check-rdb dump.rdb");
    Job::run(checker.current_dir(redis.directory.path())).assert_success();

    // Connections made after a fork are accelerated as before.
    redis.assert_lane(|| {
        redis.output_of(&format!("{REDIS_BENCHMARK} -t set -n 20000 -d 1000"));
        20_000 * 1000
    });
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
