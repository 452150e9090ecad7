//! Under a sanitizer, valgrind or libfaketime, a program does what it does without the library.

use std::env::consts::ARCH;

use rsocket_tests::harness::{Job, Launcher, library};

use crate::programs::site::{SOURCES, Site};

const PRELOADING: [Launcher; 2] = [Launcher::LdPreload, Launcher::RsocketRun];
const MEMCHECK: &str = "valgrind --quiet --error-exitcode=99 --trace-children=yes \
    --leak-check=full --show-leak-kinds=all --errors-for-leak-kinds=all";
/// From the start of 2001, and a thousand times as fast.
const FAKE_CLOCK: &str = "@2001-01-01 00:00:00 x1000";

/// Leaves `checked` in a new site.
fn build(flags: &str) -> Site {
    let site = Site::reserve();
    let mut cc = Launcher::KernelTcp.command_line(&format!("gcc -O2 -pthread {flags}"));
    cc.arg(format!("{SOURCES}/checked.c")).arg("-o");
    Job::run(cc.arg(site.path("checked"))).assert_success();
    site
}

/// The exit status and both outputs.
fn run(site: &Site, launcher: Launcher, line: &str) -> (Option<i32>, String, String) {
    let words: Vec<_> = line.split_whitespace().collect();
    let finished = Job::run(&mut site.command(launcher, &words));
    (finished.status.code(), finished.stdout, finished.stderr)
}

#[track_caller]
fn assert_clean(site: &Site, line: &str) {
    let alone = run(site, Launcher::KernelTcp, line);
    assert!(alone.0 == Some(0) && alone.2.is_empty(), "{alone:?}");
    for launcher in PRELOADING {
        assert_eq!(run(site, launcher, line), alone, "{launcher:?}");
    }
}

#[track_caller]
fn assert_reports(site: &Site, line: &str, words: &str) {
    let (status, _, report) = run(site, Launcher::LdPreload, line);
    assert!(status != Some(0) && report.contains(words), "{report}");
}

fn runs_sanitized(flags: &str) -> Site {
    let site = build(flags);
    assert_clean(&site, "./checked child");
    assert_clean(&site, "./checked sleeper");
    site.assert_logged(&["on TCP", "inline"]);
    site
}

#[test]
fn address_sanitizer_starts_and_still_finds_an_overflow() {
    let site = runs_sanitized("-fsanitize=address");
    assert_reports(&site, "./checked overflow", "heap-buffer-overflow");
    assert_clean(&site, "env RSOCKET_MODE=off ./checked");
}

#[test]
fn a_static_address_sanitizer_reports_nothing() {
    runs_sanitized("-fsanitize=address -static-libasan");
}

#[test]
fn leak_sanitizer_finds_the_pointers_of_a_thread_in_read() {
    runs_sanitized("-fsanitize=leak");
}

#[test]
fn thread_sanitizer_reports_nothing() {
    runs_sanitized("-fsanitize=thread");
}

#[test]
fn undefined_behaviour_sanitizer_reports_nothing() {
    runs_sanitized("-fsanitize=undefined");
}

#[test]
fn memcheck_reports_only_the_programs_own_errors() {
    let site = build("");
    let line = format!("{MEMCHECK} ./checked");
    let clean = (Some(0), "conversed\n".into(), String::new());
    assert_eq!(run(&site, Launcher::LdPreload, &line), clean);
    site.assert_logged(&["on TCP", "valgrind"]);
    assert_reports(&site, &format!("{line} overflow"), "read(buf)");
}

#[test]
fn valgrinds_profilers_see_the_upgraded_program() {
    let site = build("");
    assert_clean(&site, "valgrind --quiet --tool=none ./checked");
    site.assert_logged(&["upgraded"]);
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn valgrinds_checkers_report_nothing_in_a_program_or_its_child() {
    let site = build("");
    assert_clean(&site, &format!("{MEMCHECK} ./checked child"));
    assert_clean(&site, "valgrind --quiet --tool=helgrind ./checked child");
}

#[test]
fn libfaketime_scales_the_waits_of_an_upgraded_connection() {
    let (site, ours) = (build(""), library().display().to_string());
    let theirs = format!("/usr/lib/{ARCH}-linux-gnu/faketime/libfaketime.so.1");
    let expected = "conversed\nthe year is 2001\npoll => 0, in full\nselect => 0, in full\n\
        epoll_wait => 0, in full\n";
    for (launcher, list) in [
        (Launcher::LdPreload, format!("{ours}:{theirs}")),
        (Launcher::LdPreload, format!("{theirs}:{ours}")),
        (Launcher::RsocketRun, theirs),
    ] {
        site.write("log", "");
        let mut checked = site.command(launcher, &["sh", "-c", "./checked waits; exit $?"]);
        checked.envs([("LD_PRELOAD", &list[..]), ("FAKETIME", FAKE_CLOCK)]);
        assert_eq!(Job::run(&mut checked).output(), expected, "{list}");
        site.assert_logged(&["upgraded, on shm"]);
    }
}
