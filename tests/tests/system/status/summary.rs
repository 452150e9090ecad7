//! What `rsocket run --summary` reports when its program ends.

use std::os::unix::process::ExitStatusExt;

use rsocket_tests::harness::{Job, Launcher, Scratch, rsocket_command};
use rustix::process::{Pid, Signal, kill_process};

use crate::status::situation::{PYTHON, SCRIPT, Situation, rsocket};

fn summary(flags: &str, situation: &str) -> String {
    let ended = Job::run(&mut rsocket(&format!(
        "run --summary {flags} {PYTHON} {SCRIPT} {situation} exit"
    )));
    ended.assert_success();
    ended.stderr
}

#[track_caller]
fn assert_both_ends_were_accelerated(summary: &str) {
    assert!(
        summary.starts_with("rsocket: accelerated 2 of 2 connections, and "),
        "{summary}"
    );
    assert!(summary.contains(" KiB of 11.7 KiB ("), "{summary}");
    assert_eq!(summary.lines().count(), 1, "{summary}");
}

#[test]
fn it_counts_the_connections_and_bytes_that_were_accelerated() {
    assert_both_ends_were_accelerated(&summary("", "busy"));
    assert!(summary("--mode native", "busy").contains("11.7 KiB of 11.7 KiB (100.0%)"));
}

#[test]
fn it_says_why_the_rest_were_not() {
    assert_eq!(
        summary("", "quiet"),
        "rsocket: accelerated 0 of 2 connections, and 0 B of 40 B (0.0%)\n  \
         2 connections, 40 B, on TCP: it has not been busy [not-busy]\n"
    );
    assert!(
        summary("--ports 1", "busy").contains("2 connections, 11.7 KiB, on TCP: RSOCKET_PORTS")
    );
    assert!(summary("", "back_on_tcp").contains("mostly on TCP: the program uses SO_TIMESTAMP"));
    assert!(summary("", "received").contains("2 connections, 195.3 KiB, on TCP: it came from"));
    assert!(summary("--programs nginx", "busy").contains("RSOCKET_PROGRAMS"));
    assert!(summary("", "wholly_unseen").contains("[unseen-calls]"));
    assert!(summary("--mode off", "busy").contains("RSOCKET_MODE is off"));
    assert!(summary("", "listening").contains("saw none"));
}

#[test]
fn a_connection_that_several_processes_held_counts_once() {
    let summary = summary("", "barred");
    assert!(
        summary.contains("accelerated 0 of 2 connections"),
        "{summary}"
    );
    assert!(summary.contains("[barred]"), "{summary}");
}

#[test]
fn a_connection_that_is_passed_in_a_message_counts_once() {
    let summary = summary("", "passed_and_received");
    assert!(summary.contains(" of 2 connections"), "{summary}");
}

#[test]
fn a_program_that_stops_itself_gives_the_terminal_back_until_it_is_continued() {
    let script = "import os, pty, signal, sys
job, terminal = pty.fork()
if job == 0:
    os.execv(sys.argv[1], [sys.argv[1], 'run', '-s', 'sh', '-c', 'kill -STOP $$; exit 7'])
assert os.WIFSTOPPED(os.waitpid(job, os.WUNTRACED)[1])
os.killpg(job, signal.SIGCONT)
print(os.WEXITSTATUS(os.waitpid(job, 0)[1]))";
    let mut python = Launcher::KernelTcp.command(PYTHON);
    python.args(["-c", script]).arg(rsocket_command());
    assert_eq!(Job::run(&mut python).output(), "7\n");
}

#[test]
fn every_process_counts_and_so_do_more_connections_than_are_open_at_once() {
    let script = "import socket
server = socket.create_server(('127.0.0.1', 0))
for _ in range(1500):
    with socket.create_connection(server.getsockname()) as near, server.accept()[0] as far:
        near.send(b'x'), far.recv(1)";
    let line = format!("{PYTHON} -c \"$0\" & {PYTHON} {SCRIPT} busy exit; wait");
    let summary = Job::run(rsocket("run --summary sh -c").args([&line, script])).stderr;
    assert!(
        summary.contains("accelerated 2 of 3002 connections"),
        "{summary}"
    );
}

#[test]
fn a_signal_reaches_the_program_and_its_death_loses_nothing() {
    let situation = Situation::start(&mut rsocket(&format!(
        "run --summary {PYTHON} {SCRIPT} busy"
    )));
    let listed = Job::run(&mut rsocket("ss --json --accelerated")).output();
    assert!(listed.contains(&format!("\"inode\": {}", situation.inode)));
    kill_process(
        Pid::from_raw(situation.job.id() as i32).unwrap(),
        Signal::TERM,
    )
    .unwrap();
    let ended = situation.job.finish();
    assert_eq!(ended.status.signal(), Some(libc::SIGTERM));
    assert_both_ends_were_accelerated(&ended.stderr);
}

#[test]
fn the_exit_status_is_the_programs_and_one_that_never_ran_has_no_summary() {
    assert_eq!(
        Job::run(rsocket("run -s sh -c").arg("exit 42"))
            .status
            .code(),
        Some(42)
    );
    let ended = Job::run(&mut rsocket("run --summary no-such-program"));
    assert_eq!(ended.status.code(), Some(127));
    assert_eq!(
        ended.stderr,
        "rsocket: no-such-program: command not found\n"
    );
}

#[test]
fn a_pipe_closes_when_the_program_closes_it() {
    let line = r#"mkfifo pipe; "$0" run -s sh -c 'exec 3>&-; read -r x <pipe' 3>&1 >/dev/null | { cat; echo >pipe; }"#;
    let (folder, mut shell) = (Scratch::create(), Launcher::KernelTcp.command("sh"));
    shell
        .args(["-c", line])
        .arg(rsocket_command())
        .current_dir(folder.path());
    Job::run(&mut shell).assert_success();
}
