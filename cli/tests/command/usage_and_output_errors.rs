//! What every subcommand does about a bad flag, a closed pipe and a full disk.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;

use crate::install::{Install, finish};

const PRINTERS: [&[&str]; 7] = [
    &["ss"],
    &["ss", "--watch", "0.01"],
    &["doctor", "--providers", "rxe"],
    &["devices"],
    &["keygen", "-"],
    &["library"],
    &["completions", "bash"],
];

fn closed_pipe() -> std::io::PipeWriter {
    let (reader, writer) = std::io::pipe().unwrap();
    // Another test's child may hold the reader between its fork and its exec.
    drop(reader);
    rsocket_tests::wait_until("the pipe is closed", || {
        rustix::io::write(&writer, b"x").is_err()
    });
    writer
}

#[test]
fn a_bad_flag_is_named_and_gives_status_2() {
    let install = Install::new();
    for action in [
        "run",
        "ss",
        "doctor",
        "devices",
        "keygen",
        "bench",
        "library",
        "completions",
    ] {
        finish(&mut install.rsocket(&[action, "--fast"])).assert_failed(2, "'--fast'");
    }
    finish(&mut install.rsocket(&["docter"])).assert_failed(2, "doctor");
}

#[test]
fn a_closed_pipe_ends_it_by_the_signal_or_else_with_a_message() {
    let install = Install::new();
    for words in PRINTERS {
        let ended = finish(install.rsocket(words).stdout(closed_pipe()));
        assert_eq!(
            (ended.status.signal(), &*ended.stderr),
            (Some(libc::SIGPIPE), ""),
            "{words:?}"
        );

        let mut ignoring = install.command("env");
        ignoring
            .arg("--ignore-signal=PIPE")
            .arg(&install.program)
            .args(words);
        finish(ignoring.stdout(closed_pipe()))
            .assert_failed(1, "cannot write the results: Broken pipe");
    }
}

#[test]
fn a_full_disk_is_an_error() {
    let install = Install::new();
    for words in PRINTERS {
        let full = File::create("/dev/full").unwrap();
        finish(install.rsocket(words).stdout(full)).assert_failed(1, "No space left");
    }
}
