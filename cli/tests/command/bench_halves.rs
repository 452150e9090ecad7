//! `rsocket bench --server` and `--client`, the two halves, on loopback: what they tell each other,
//! and what they refuse.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command};
use std::{fs, thread};

use rsocket_tests::wait_until;
use serde_json::{Value, json};

use crate::bench::{children_of, report};
use crate::install::{Ended, Install, TIMEOUT, compile_library, finish, wait};

const BRIEFLY: [&str; 4] = [
    "--rounds=1",
    "--seconds=0.02",
    "--upgrade-wait=0.01",
    "--json",
];

/// A server half, which is killed if the test does not wait for it.
pub struct Server {
    child: Option<Child>,
    pub port: u16,
}

impl Server {
    /// `command` is `rsocket`, with its output in pipes.
    pub fn start(command: &mut Command, address: &str, flags: &[&str]) -> Self {
        command.args(["bench", "--server", "--port=0", "--bind", address]);
        let mut child = command.args(flags).spawn().unwrap();
        let mut line = String::new();
        let mut output = BufReader::new(child.stdout.as_mut().unwrap());
        output.read_line(&mut line).unwrap();
        let Some((_, port)) = line.trim().rsplit_once(':') else {
            panic!("the server half did not listen: {}", wait(child).stderr);
        };
        Self {
            port: port.parse().unwrap(),
            child: Some(child),
        }
    }

    pub fn wait(mut self) -> Ended {
        wait(self.child.take().unwrap())
    }

    fn round_servers(&self) -> usize {
        children_of(self.child.as_ref().unwrap().id()).len()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// One end of a control connection, played by the test.
struct ControlPeer(BufReader<TcpStream>);

impl ControlPeer {
    fn new(socket: TcpStream) -> Self {
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(BufReader::new(socket))
    }

    fn to(server: &Server) -> Self {
        Self::new(TcpStream::connect(("127.0.0.1", server.port)).unwrap())
    }

    fn welcomed_by(server: &Server) -> Self {
        let mut peer = Self::to(server);
        assert_eq!(peer.ask(hello(2))["reply"], "welcome");
        peer
    }

    fn send(&mut self, message: impl ToString) {
        let line = message.to_string() + "\n";
        self.0.get_mut().write_all(line.as_bytes()).unwrap();
    }

    fn receive(&mut self) -> Value {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap()
    }

    fn ask(&mut self, message: impl ToString) -> Value {
        self.send(message);
        self.receive()
    }

    #[track_caller]
    fn assert_refused(mut self, message: impl ToString, words: &str) {
        let reply = self.ask(message);
        assert_eq!(reply["reply"], "refused", "{reply}");
        assert!(reply["reason"].as_str().unwrap().contains(words), "{reply}");
    }
}

fn hello(version: u32) -> Value {
    json!({"request": "hello", "version": version})
}

fn start(workload: &str, transport: &str, round_ms: u64) -> Value {
    json!({
        "request": "start", "workload": workload, "transport": transport, "round_ms": round_ms, "settle_ms": 0,
        "parameters": {"message_bytes": 64, "connections": 1}
    })
}

fn start_streams(bytes: u64, connections: u64) -> Value {
    let mut request = start("stream", "tcp", 1);
    request["parameters"] = json!({"message_bytes": bytes, "connections": connections});
    request
}

fn server(install: &Install, flags: &[&str]) -> Server {
    Server::start(&mut install.rsocket(&[]), "127.0.0.1", flags)
}

fn client(install: &Install, port: u16, arguments: &[&str]) -> Command {
    let mut command =
        install.rsocket(&["bench", "--client=127.0.0.1", "--port", &port.to_string()]);
    command.args(BRIEFLY).args(arguments);
    command
}

/// Runs a client against a server that gives these replies and then hangs up.
fn against_replies(replies: Vec<String>, arguments: &[&str]) -> Ended {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        let mut peer = ControlPeer::new(listener.accept().unwrap().0);
        for reply in replies {
            peer.receive();
            peer.send(reply);
        }
    });
    finish(&mut client(&Install::new(), port, arguments))
}

/// Compiles a library whose only effect is to run `statements` as a process starts.
fn compile_constructor(path: &std::path::Path, statements: &str) {
    let source = format!(
        "#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\n\
         __attribute__((constructor)) static void start(void) {{ {statements} }}"
    );
    compile_library(path, &source);
}

/// The flag that names a librdmacm which does nothing.
fn idle_librdmacm(install: &Install) -> String {
    let path = install.path("librspreload.so");
    compile_library(&path, "");
    format!("--librdmacm={}", path.display())
}

#[test]
fn libraries_that_do_nothing_are_all_reported_as_on_tcp() {
    let install = Install::new();
    let librdmacm = idle_librdmacm(&install);
    let server = server(&install, &["--once", &librdmacm]);
    let ended = finish(&mut client(&install, server.port, &[&librdmacm]));
    let report = report(&ended);
    server.wait().output();

    assert_eq!(report["format_version"], 1);
    assert_eq!(report["server"]["address"], "127.0.0.1");
    let results = report["results"].as_array().unwrap();
    let transports: Vec<_> = results.iter().map(|result| &result["transport"]).collect();
    assert_eq!(
        transports,
        ["tcp", "rsocket", "native", "direct", "librdmacm"].repeat(2)
    );
    for result in results {
        let needs_a_library = result["transport"] != "direct";
        assert_eq!(result["path"] == "tcp", needs_a_library, "{result}");
    }
    for baseline in ["rsocket", "native", "librdmacm"] {
        assert!(
            !ended.stdout.contains(&format!("gain_over_{baseline}")),
            "{report}"
        );
    }
    for words in [
        "preloaded side STAYED",
        "native side STAYED",
        "librdmacm side FELL BACK",
    ] {
        assert_eq!(ended.stderr.matches(words).count(), 2, "{}", ended.stderr);
    }
}

#[test]
fn each_end_has_its_own_half_s_settings_and_trusts_the_other() {
    let install = Install::new();
    compile_constructor(
        &install.library,
        r#"FILE *log = fopen(getenv("LOAD_LOG"), "a");
        fprintf(log, "%s %s %s\n", getenv("RSOCKET_MODE") ?: "-",
            getenv("RSOCKET_NETWORKS") ?: "-", getenv("RSOCKET_PROVIDERS") ?: "-");
        fclose(log);"#,
    );
    let logs = ["server", "client"].map(|name| install.path(name));
    let mut command = install.rsocket(&[]);
    command
        .env("LOAD_LOG", &logs[0])
        .env("RSOCKET_PROVIDERS", "shm");
    let server = Server::start(&mut command, "127.0.0.2", &[]);
    let mut command = install.rsocket(&[
        "bench",
        "--client=127.0.0.2",
        "stream",
        "--transports=native,auto",
    ]);
    command
        .args(BRIEFLY)
        .arg(format!("--port={}", server.port))
        .env("LOAD_LOG", &logs[1]);
    let report = report(&finish(&mut command));
    assert_eq!(
        report["server"]["settings"],
        json!({"RSOCKET_PROVIDERS": "shm"})
    );
    finish(command.env("RSOCKET_NETWORKS", "127.0.0.0/8")).output();

    let [on_server, on_client] = logs.map(|log| fs::read_to_string(log).unwrap());
    assert_eq!(on_server, "- 127.0.0.1/32 shm\nnative - shm\n".repeat(2));
    assert_eq!(
        on_client,
        "- 127.0.0.2/32 -\nnative - -\n- 127.0.0.0/8 -\nnative 127.0.0.0/8 -\n"
    );
}

#[test]
fn a_transport_that_cannot_connect_is_skipped_unless_it_was_named() {
    let install = Install::new();
    compile_constructor(
        &install.library,
        r#"if (!strcmp(getenv("RSOCKET_MODE") ?: "", "native")) {
            fputs("no device\n", stderr);
            exit(1);
        }"#,
    );
    let librdmacm = idle_librdmacm(&install);
    let server = server(&install, &[&librdmacm]);
    let ended = finish(&mut client(&install, server.port, &["stream", &librdmacm]));
    let reason = "the server ended before it listened\n  | no device";
    let skipped = json!([{"workload": "stream", "transport": "native", "reason": reason}]);
    assert_eq!(report(&ended)["skipped"], skipped);
    assert!(
        ended.stderr.contains("skipped stream on native"),
        "{}",
        ended.stderr
    );
    finish(&mut client(&install, server.port, &["--transports=native"])).assert_failed(1, reason);
}

#[test]
fn the_server_refuses_bad_clients_and_goes_on() {
    let install = Install::new();
    let server = server(&install, &[]);
    ControlPeer::to(&server).assert_refused("GET / HTTP/1.0", "not of the protocol");
    ControlPeer::to(&server).assert_refused(
        hello(1),
        "version 1 of the protocol, and the server version 2",
    );
    ControlPeer::to(&server).assert_refused(start("stream", "tcp", 1), "begin with hello");
    ControlPeer::to(&server).assert_refused("x".repeat(64 << 10), "longer than");
    for (request, words) in [
        (
            start("iperf3", "tcp", 1),
            "not a workload that runs between hosts",
        ),
        (
            start("/bin/true", "tcp", 1),
            "not a workload that runs between hosts",
        ),
        (start("stream", "verbs", 1), "does not run on verbs"),
        (start("idle", "tcp", 1), "not a workload that runs"),
        (start("stream", "ucx", 1), "does not run on UCX"),
        (start_streams(0, 1), "1 connections and 0 bytes"),
        (start_streams(u64::MAX, 2), "does not run between hosts"),
        (start_streams(1, 129), "129 connections"),
        (start_streams(16 << 20, 17), "17 connections"),
        (start("stream", "pigeon", 1), "unknown variant"),
        (start("stream", "tcp", 60_001), "at most 60"),
        (start("stream", "tcp", u64::MAX), "at most 60"),
        (
            json!({"request": "stop", "client_failed": false}),
            "out of turn",
        ),
    ] {
        ControlPeer::welcomed_by(&server).assert_refused(request, words);
    }
    let mut greedy = ControlPeer::welcomed_by(&server);
    assert_eq!(greedy.ask(start("stream", "tcp", 1))["reply"], "listening");
    greedy.assert_refused(start("stream", "tcp", 1), "out of turn");
    assert_eq!(server.round_servers(), 0);
    finish(&mut client(&install, server.port, &["--transports=tcp"])).output();
}

#[test]
fn a_client_that_vanishes_leaves_no_server_running() {
    let install = Install::new();
    let server = server(&install, &[]);
    let mut peer = ControlPeer::welcomed_by(&server);
    peer.ask(start("ping-pong", "tcp", 60_000));
    assert_eq!(server.round_servers(), 1);
    drop(peer);
    wait_until("the round's server is gone", || server.round_servers() == 0);
    ControlPeer::welcomed_by(&server);
}

#[test]
fn a_silent_caller_is_dropped_and_is_not_the_one_client() {
    let install = Install::new();
    let server = server(&install, &["--once"]);
    let mut silent = ControlPeer::to(&server);
    finish(&mut client(&install, server.port, &["--transports=tcp"])).output();
    assert_eq!(silent.receive()["reason"], "no message came in 5s");
    let ended = server.wait();
    ended.output();
    assert!(
        ended.stderr.contains("dropped 127.0.0.1"),
        "{}",
        ended.stderr
    );
}

#[test]
fn the_client_says_what_is_wrong_with_a_server() {
    let welcome = json!({
        "reply": "welcome", "rsocket_version": "0.1.0", "settings": {}, "has_librdmacm": false,
        "machine": {"kernel": "6.1.0", "cpu_model": null, "server_cpu": 0, "client_cpu": 0}
    });
    let refusal = json!({"reply": "refused", "reason": "too old"});
    for (reply, transports, words) in [
        ("SSH-2.0".to_owned(), "tcp", "not of the protocol"),
        (refusal.to_string(), "tcp", "it refused: too old"),
        (
            welcome.to_string(),
            "librdmacm",
            "on the server, librspreload.so was not found",
        ),
        (
            welcome.to_string(),
            "tcp",
            "round 1 of 1 (64 B): the server half at 127.0.0.1",
        ),
    ] {
        against_replies(vec![reply], &["--transports", transports]).assert_failed(1, words);
    }
}

#[test]
fn a_port_in_use_and_a_missing_server_are_named() {
    let install = Install::new();
    let server = server(&install, &[]);
    let port = server.port;
    let second = [
        "bench",
        "--server",
        "--bind=127.0.0.1",
        "--port",
        &port.to_string(),
    ];
    finish(&mut install.rsocket(&second))
        .assert_failed(1, &format!("cannot listen on 127.0.0.1:{port}"));
    // A connection of our own keeps the port from being given to anybody else.
    let _holder = ControlPeer::welcomed_by(&server);
    drop(server);
    finish(&mut client(&install, port, &[]))
        .assert_failed(1, "is `rsocket bench --server` running");
}
