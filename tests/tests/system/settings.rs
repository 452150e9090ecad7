//! The `RSOCKET_` variables, as a user meets them.

use std::io;
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rsocket_tests::harness::{Job, Launcher, Scratch, Turn};

const EXPECTING_RING: &str = "addresses::ipv4_upgrades";
const EXPECTING_TCP: &str = "--expect-tcp";

/// Requires the scenario to pass with one setting, and returns its standard error.
fn messages(scenario: &str, name: &str, value: &str) -> String {
    let _turn = Turn::shared();
    let mut command = Launcher::LdPreload.command(env!("CARGO_BIN_EXE_scenario"));
    let finished = Job::run(command.arg(scenario).env(name, value));
    finished.assert_success();
    finished.stderr
}

#[test]
fn a_bad_value_gives_one_message_and_tcp() {
    for (name, choices) in [
        ("RSOCKET_MODE", "auto native off"),
        ("RSOCKET_UPGRADE", "busy eager"),
        ("RSOCKET_PROVIDERS", "shm ibverbs rxe"),
        ("RSOCKET_LOG", "off error warn info debug"),
        ("RSOCKET_PORTS", "port range exclude"),
        ("RSOCKET_MAX_CONNECTIONS", "number"),
        ("RSOCKET_MAX_MEMORY", "bytes 256M"),
    ] {
        let message = messages(EXPECTING_TCP, name, "bogus");
        assert_eq!(message.lines().count(), 1, "{message}");
        assert!(message.starts_with("rsocket: "), "{message}");
        for word in choices.split(' ').chain([name, "bogus"]) {
            assert!(message.contains(word), "{word} is missing from: {message}");
        }
    }
}

#[test]
fn a_misspelt_name_gives_one_message_and_is_ignored() {
    for name in ["RSOCKET_MDOE", "rsocket_mode"] {
        let message = messages(EXPECTING_RING, name, "off");
        assert_eq!(message.lines().count(), 1, "{message}");
        assert!(
            message.contains(name) && message.contains("RSOCKET_MODE, "),
            "{message}"
        );
    }
}

#[test]
fn mode_off_stays_on_tcp_in_silence() {
    assert_eq!(messages(EXPECTING_TCP, "RSOCKET_MODE", "off"), "");
}

#[test]
fn naming_the_defaults_upgrades_in_silence() {
    for (name, value) in [
        ("RSOCKET_MODE", "auto"),
        ("RSOCKET_UPGRADE", "busy"),
        ("RSOCKET_PROVIDERS", "shm"),
        ("RSOCKET_LOG", "off"),
        ("RSOCKET_MAX_CONNECTIONS", "16384"),
        ("RSOCKET_MAX_MEMORY", "1G"),
    ] {
        assert_eq!(messages(EXPECTING_RING, name, value), "", "{name}");
    }
}

#[test]
fn the_log_tells_of_an_upgrade_on_standard_error() {
    let log = messages(EXPECTING_RING, "RSOCKET_LOG", "info");
    assert!(log.starts_with("rsocket"), "{log:?}");
}

#[test]
fn the_log_goes_to_a_named_file_instead() {
    let scratch = Scratch::create();
    let value = format!("info:{}/log", scratch.path().display());
    assert_eq!(messages(EXPECTING_RING, "RSOCKET_LOG", &value), "");
    assert_ne!(scratch.read("log"), "");
}

#[test]
fn a_message_that_cannot_be_written_raises_no_signal() {
    for script in [
        "ulimit -f 0; RSOCKET_MODE=bogus env true",
        "mkfifo pipe; exec 3<>pipe 2>pipe 3<&-; RSOCKET_MODE=bogus env true",
    ] {
        let scratch = Scratch::create();
        let mut shell = Launcher::LdPreload.command("sh");
        Job::run(shell.args(["-ec", script]).current_dir(scratch.path())).assert_success();
    }
}

#[test]
fn no_message_goes_to_a_connection_that_is_inherited_as_standard_error() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let status = (Launcher::LdPreload.command_line("sh -c"))
        .arg("printf reply >&2")
        .envs([("RSOCKET_MDOE", "off"), ("RSOCKET_LOG", "debug")])
        .stderr(OwnedFd::from(listener.accept().unwrap().0))
        .status();
    assert!(status.unwrap().success());
    peer.set_read_timeout(Some(Duration::from_secs(30)))
        .unwrap();
    assert_eq!(io::read_to_string(&mut peer).unwrap(), "reply");
}
