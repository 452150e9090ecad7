//! Debian's own `rstream`, `riostream` and `rcopy`, with the library preloaded at one end or both.

use std::fs;
use std::process::Command;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rsocket_tests::TIMEOUT;
use rsocket_tests::harness::{Job, Scratch};

use self::End::{Librdmacm, Ours};
use crate::support::{command, library, variable};

/// Iterations, messages in each, and bytes in each message.
type Load = (u64, u64, u64);

#[derive(Clone, Copy, PartialEq)]
enum End {
    /// With the provider that must carry it.
    Ours(&'static str),
    Librdmacm,
}

/// The server runs here. Unless they share memory, the client runs on the other host.
#[derive(Clone, Copy)]
struct Ends {
    server: End,
    client: End,
}

const SHM: Ends = Ends {
    server: Ours("shm"),
    client: Ours("shm"),
};

/// Below the ephemeral range, and apart from those of the test processes just before this one.
fn fresh_port() -> u32 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    20_000 + (std::process::id() * 100 + TAKEN.fetch_add(1, Relaxed)) % 12_000
}

impl End {
    fn command(self, shell: &str, line: &str) -> Command {
        let mut command = command("env");
        // The limit ends a program on the other host, which the end of its test would not.
        command.args(shell.split_whitespace());
        command.args(["timeout", "--foreground", "300", "env"]);
        if let Ours(provider) = self {
            command.arg(format!("LD_PRELOAD={}", library().display()));
            command.arg("RSOCKET_LOG=info");
            command.args((provider != "shm").then(|| format!("RSOCKET_PROVIDERS={provider}")));
        }
        command.args(line.split_whitespace());
        command
    }

    /// The library's own account shows that it, and not librdmacm, has carried the bytes.
    #[track_caller]
    fn assert_carried(self, log: &str, traffic: &str) {
        if let Ours(provider) = self {
            let account = format!("over {provider}: {traffic}");
            assert!(log.contains(&account), "no {account:?} in:\n{log}");
        }
    }
}

impl Ends {
    fn is_on_one_host(self) -> bool {
        self.server == Ours("shm")
    }

    fn address(self) -> String {
        match self.is_on_one_host() {
            true => "127.0.0.1".into(),
            false => variable("TEST_ADDRESS"),
        }
    }

    fn is_listening(self, port: u32) -> bool {
        let (listing, mark) = match self.is_on_one_host() {
            true => (
                String::from_utf8_lossy(&fs::read("/proc/net/unix").unwrap()).into_owned(),
                " 00010000 ",
            ),
            false => (
                Job::run(command("rdma").args(["resource", "show", "cm_id"])).output(),
                "state LISTEN ",
            ),
        };
        let has_port = |word: &str| word.ends_with(&format!(":{port}"));
        (listing.lines()).any(|line| line.contains(mark) && line.split(' ').any(has_port))
    }

    fn serve(self, port: u32, line: &str) -> Job {
        let server = Job::start(&mut self.server.command("", &format!("{line} -p {port}")));
        let start = Instant::now();
        while !self.is_listening(port) {
            let may_yet = server.is_running() && start.elapsed() < 3 * TIMEOUT;
            assert!(may_yet, "it never listened: {}", server.describe());
            std::thread::sleep(Duration::from_millis(20));
        }
        server
    }

    /// Returns all that the client has said.
    fn call(self, server: &Job, port: u32, line: &str) -> String {
        let shell = (!self.is_on_one_host()).then(|| variable("TEST_PEER_SHELL"));
        let line = format!("{line} -p {port}");
        let client = Job::run(&mut self.client.command(&shell.unwrap_or_default(), &line));
        println!("the server so far: {}", server.describe());
        client.assert_success();
        client.stdout + &client.stderr
    }

    /// Runs `rstream` or `riostream`. Each end's verification is part of its exit status.
    fn stream(self, program: &str, options: &str, load: Load, traffic: &str) {
        let (port, address) = (fresh_port(), self.address());
        let line = |end| {
            // librdmacm's poll reports a hang-up while bytes are unread, and `-T async` then fails.
            let options = match end {
                Ours(_) => options.into(),
                Librdmacm => options.replace("async", "blocking"),
            };
            format!(
                "{program} {options} -I {} -C {} -S {}",
                load.0, load.1, load.2
            )
        };
        let server = self.serve(port, &format!("{} -b {address}", line(self.server)));
        let said = self.call(
            &server,
            port,
            &format!("{} -s {address}", line(self.client)),
        );
        self.client.assert_carried(&said, traffic);
        let server = server.finish();
        server.assert_success();
        self.server.assert_carried(&server.stderr, traffic);
    }

    /// Both programs open with 16 bytes each way.
    fn rstream(self, options: &str, load: Load) {
        let bytes = 16 + load.0 * load.1 * load.2;
        let traffic = format!("{bytes} bytes sent, {bytes} received, 0 written");
        self.stream("rstream", options, load, &traffic);
    }

    /// It verifies the last message of each iteration.
    fn riostream(self, options: &str, load: Load) {
        let bytes = load.0 * load.1 * load.2;
        let traffic = format!("16 bytes sent, 16 received, {bytes} written");
        self.stream("riostream", &format!("-T verify {options}"), load, &traffic);
    }

    /// The file is one that both hosts have, and larger than the rings.
    fn rcopy(self) {
        let (port, folder, original) = (fresh_port(), Scratch::create(), "/usr/bin/bash");
        let (server, copy) = (self.serve(port, "rcopy"), folder.path().join("copy"));
        let line = format!("rcopy {original} {}:{}", self.address(), copy.display());
        self.client
            .assert_carried(&self.call(&server, port, &line), "");
        assert!(fs::read(copy).unwrap() == fs::read(original).unwrap());
        if self.server != Librdmacm {
            let has_closed = || server.describe().contains("closing the connection");
            rsocket_tests::wait_until("the server closes the connection", has_closed);
            self.server.assert_carried(&server.describe(), "");
        }
    }
}

/// Both wrap the rings, which `rstream` makes 1 MiB long.
const SMALL: Load = (150, 40, 201);
const LARGE: Load = (2, 2, 1_000_003);

#[test]
fn rstream_runs_blocking() {
    SHM.rstream("-T blocking", SMALL);
    SHM.rstream("-T blocking -T verify", SMALL);
    SHM.rstream("-T blocking -T verify", LARGE);
}

#[test]
fn rstream_runs_nonblocking() {
    SHM.rstream("-T nonblocking -T verify", SMALL);
    SHM.rstream("-T nonblocking -T verify", LARGE);
}

#[test]
fn rstream_runs_async() {
    SHM.rstream("-T async -T verify", SMALL);
    SHM.rstream("-T async -T blocking -T verify", LARGE);
}

#[test]
fn rstream_runs_with_small_buffers_and_keep_alive() {
    SHM.rstream("-T blocking -T verify -B 1000 -k 5", (2, 2, 100_003));
}

#[test]
fn riostream_runs_in_every_mode() {
    for mode in ["-T blocking", "-T nonblocking", "-T async"] {
        SHM.riostream(mode, (100, 1, 201));
        SHM.riostream(mode, (2, 3, 1_000_003));
    }
    // More messages at once than there are credits.
    SHM.riostream("-T blocking", (2, 2000, 64));
}

#[test]
fn rcopy_copies_a_file() {
    SHM.rcopy();
}

/// With no sizes given, each program goes through its own, on two connections in turn.
#[test]
#[ignore = "long"]
fn rstream_and_riostream_run_their_whole_tables() {
    for program in ["rstream", "riostream"] {
        let port = fresh_port();
        let server = SHM.serve(port, &format!("{program} -b 127.0.0.1"));
        let said = SHM.call(&server, port, &format!("{program} -s 127.0.0.1"));
        let rows = |kind| said.lines().filter(|line| line.contains(kind)).count();
        assert_eq!((rows("_lat "), rows("_bw ")), (4, 4), "{said}");
        server.finish().assert_success();
    }
}

mod on_device_with_two_hosts {
    use super::*;

    fn every_rstream(ends: Ends) {
        ends.rstream("-T blocking -T verify", LARGE);
        ends.rstream("-T nonblocking -T verify", (3, 400, 201));
        ends.rstream("-T async -T verify", (3, 4, 70_001));
    }

    fn every_riostream(ends: Ends) {
        ends.riostream("-T blocking", (2, 2, 1_000_003));
        ends.riostream("-T nonblocking", (10, 1, 201));
        ends.riostream("-T async", (2, 600, 64));
    }

    macro_rules! cases {
        ($($name:ident: $server:expr, $client:expr, $case:expr;)*) => {$(
            #[test]
            #[ignore = "needs an RDMA device"]
            fn $name() {
                let case: fn(Ends) = $case;
                case(Ends { server: $server, client: $client });
            }
        )*};
    }

    const IBVERBS: End = Ours("ibverbs");
    const RXE: End = Ours("rxe");

    cases! {
        rstream_calls_librdmacm: Librdmacm, IBVERBS, |ends| ends.rstream("-T async -T verify", (3, 4, 70_001));
        riostream_serves_librdmacm: IBVERBS, Librdmacm, |ends| ends.riostream("-T blocking", (3, 2, 70_001));
        rcopy_calls_librdmacm_full_run: Librdmacm, IBVERBS, Ends::rcopy;

        rstream_calls_librdmacm_full_run: Librdmacm, IBVERBS, every_rstream;
        rstream_serves_librdmacm_full_run: IBVERBS, Librdmacm, every_rstream;
        riostream_calls_librdmacm_full_run: Librdmacm, IBVERBS, every_riostream;
        riostream_serves_librdmacm_full_run: IBVERBS, Librdmacm, every_riostream;
        rcopy_serves_librdmacm_full_run: IBVERBS, Librdmacm, Ends::rcopy;

        rstream_on_rxe_serves_librdmacm_full_run: RXE, Librdmacm, every_rstream;
        riostream_on_rxe_calls_librdmacm_full_run: Librdmacm, RXE, every_riostream;
        riostream_between_ibverbs_and_rxe_full_run: IBVERBS, RXE, every_riostream;
    }
}
