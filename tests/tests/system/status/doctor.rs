//! `rsocket doctor` on one host. `two_hosts/cases/doctor.rs` has the devices.

use std::io::Write;
use std::net::TcpListener;
use std::process::Command;

use rsocket_tests::harness::{Job, Launcher, Turn, rsocket_command};
use rsocket_tests::wait_until;
use serde_json::Value;

use crate::status::situation::rsocket;

/// Runs it with no service in sight, and checks that its status goes with its findings.
pub fn findings(doctor: &mut Command) -> Vec<Value> {
    if !doctor
        .get_envs()
        .any(|(name, _)| name == "SYSTEMD_UNIT_PATH")
    {
        doctor.env("SYSTEMD_UNIT_PATH", "/absent");
    }
    let (_turn, ended) = (Turn::shared(), Job::run(doctor.arg("--json")));
    let report: Value = serde_json::from_str(&ended.stdout).expect(&ended.stderr);
    let findings = report["findings"].as_array().unwrap().clone();
    println!("{report:#}");
    let has_problem = findings
        .iter()
        .any(|finding| finding["verdict"] == "problem");
    assert_eq!(ended.status.code(), Some(has_problem.into()));
    assert!(
        findings
            .iter()
            .all(|finding| (finding["verdict"] == "ok") == finding["fix"].is_null())
    );
    findings
}

#[track_caller]
pub fn assert_finds(findings: &[Value], verdict: &str, check: &str, words: &[&str]) {
    let is_it = |finding: &Value| {
        let said = format!("{} {}", finding["text"], finding["fix"]);
        finding["verdict"] == verdict
            && finding["check"] == check
            && words.iter().all(|word| said.contains(word))
    };
    assert!(
        findings.iter().any(is_it),
        "no {verdict} about {check} has {words:?}"
    );
}

#[test]
fn a_sound_host_passes_and_a_real_transfer_leaves_tcp() {
    let found = findings(&mut rsocket(
        "doctor --providers shm --programs nginx --ports 1",
    ));
    for check in ["kernel", "libc", "settings", "permissions", "limits"] {
        assert_finds(&found, "ok", check, &[]);
    }
    assert_finds(&found, "ok", "transfer", &["1.0 MiB", "on shm"]);
    assert!(found.iter().all(|finding| finding["verdict"] != "problem"));
    let text = Job::run(&mut rsocket("doctor")).stdout;
    assert!(text.starts_with("ok       kernel       Linux "), "{text}");
}

#[test]
fn each_wrong_setting_is_a_problem_and_the_other_checks_go_on() {
    let settings = [
        ("RSOCKET_UPGRADE", "soon"),
        ("RSOCKET_PORT", "1"),
        ("RSOCKET_KEY_FILE", "/absent"),
        ("RSOCKET_LOG", "info:/absent/log"),
    ];
    let found = findings(rsocket("doctor").envs(settings));
    assert_finds(
        &found,
        "problem",
        "settings",
        &["RSOCKET_UPGRADE", "busy, eager"],
    );
    assert_finds(
        &found,
        "problem",
        "settings",
        &["RSOCKET_PORT is not", "RSOCKET_PORTS"],
    );
    assert_finds(
        &found,
        "problem",
        "settings",
        &["RSOCKET_LOG", "/absent/log"],
    );
    assert_finds(&found, "problem", "key", &["/absent", "rsocket keygen"]);
    assert_finds(&found, "ok", "transfer", &["shm"]);
}

#[test]
fn a_limit_that_stops_upgrades_is_named_and_the_transfer_fails() {
    for (limit, fix) in [
        ("--nofile=64", "ulimit -n"),
        ("--fsize=100000", "ulimit -f"),
    ] {
        let mut doctor = Launcher::KernelTcp.command("prlimit");
        let found = findings(doctor.arg(limit).arg(rsocket_command()).arg("doctor"));
        assert_finds(&found, "problem", "limits", &[fix]);
        assert_finds(&found, "problem", "transfer", &["stayed on TCP"]);
    }
}

#[test]
fn the_limit_that_binds_is_the_one_that_is_named() {
    let found = findings(&mut rsocket("doctor --max-connections 1"));
    assert_finds(
        &found,
        "note",
        "limits",
        &["RSOCKET_MAX_CONNECTIONS", " 1 connection\""],
    );
    assert_finds(&found, "ok", "transfer", &["on shm"]);
    let found = findings(&mut rsocket("doctor --max-memory 4k"));
    assert_finds(&found, "problem", "limits", &["RSOCKET_MAX_MEMORY"]);
}

#[test]
fn the_least_file_size_that_it_accepts_is_the_least_that_works() {
    for (kibibytes, problems) in [(532, [].as_slice()), (531, &["limits", "transfer"])] {
        let mut doctor =
            Launcher::KernelTcp.command_line(&format!("prlimit --fsize={}", kibibytes << 10));
        let found = findings(
            doctor
                .arg(rsocket_command())
                .args(["doctor", "--providers", "shm"]),
        );
        let found = found
            .iter()
            .filter(|finding| finding["verdict"] == "problem");
        assert_eq!(
            Vec::from_iter(found.map(|finding| &finding["check"])),
            problems
        );
    }
}

#[test]
fn an_old_kernel_is_a_problem() {
    let mut doctor = Launcher::KernelTcp.command("setarch");
    let found = findings(
        doctor
            .arg("--uname-2.6")
            .arg(rsocket_command())
            .arg("doctor"),
    );
    assert_finds(&found, "problem", "kernel", &["too old", "5.3"]);
}

fn listening(flags: &str) -> (Job, String) {
    let job = Job::start(
        rsocket(&format!("doctor --listen 127.0.0.1:0 {flags}"))
            .env("SYSTEMD_UNIT_PATH", "/absent"),
    );
    let address = || {
        Some(
            job.stderr()
                .split_once("waiting on ")?
                .1
                .split_once('\n')?
                .0
                .to_owned(),
        )
    };
    wait_until("it listens", || address().is_some());
    let address = address().unwrap();
    (job, address)
}

#[test]
fn two_doctors_test_the_path_between_them() {
    for mode in ["--mode auto", "--mode native"] {
        let (server, address) = listening(mode);
        assert_finds(
            &findings(&mut rsocket(&format!("doctor {address} {mode}"))),
            "ok",
            "peer",
            &["on shm"],
        );
        assert!(server.finish().stdout.contains("ok       peer"));
    }
}

#[test]
fn the_other_ends_reason_is_shown_at_both() {
    let (server, address) = listening("--max-connections 0");
    let found = findings(&mut rsocket(&format!("doctor {address}")));
    assert_finds(
        &found,
        "problem",
        "peer",
        &["at the other end", "RSOCKET_MAX_CONNECTIONS", "raise"],
    );
    assert!(
        server
            .finish()
            .stdout
            .contains("here, the process has used its budget")
    );
}

#[test]
fn a_peer_that_is_absent_or_no_doctor_is_explained() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let doctor = format!("doctor {}", listener.local_addr().unwrap());
    let impostor = std::thread::spawn(move || listener.accept().unwrap().0.write_all(&[b'?'; 64]));
    assert_finds(
        &findings(&mut rsocket(&doctor)),
        "problem",
        "peer",
        &["not an rsocket doctor"],
    );
    impostor.join().unwrap().unwrap();
    assert_finds(
        &findings(&mut rsocket(&doctor)),
        "problem",
        "peer",
        &["refused", "--listen"],
    );
    assert_finds(
        &findings(&mut rsocket("doctor 127.0.0.1:port")),
        "problem",
        "peer",
        &["cannot be resolved"],
    );
}
