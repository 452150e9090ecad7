//! One end of a connection is killed or stopped: at each `fault_point!` in the product, and at random moments.

mod pair;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Instant;

use pair::PeerPair;
use rsocket_tests::harness::process_info::ProcessInfo;
use rsocket_tests::harness::{Launcher, Turn, library_with_fault_points};
use rsocket_tests::sys::process::kill_group;
use rsocket_tests::sys::signal::send_to_process;
use rsocket_tests::{Random, seeds, wait_until};

/// Collects the fault points under `folder`, so that no point can be added and left untested.
fn points_in(folder: &Path, points: &mut BTreeSet<String>) {
    for entry in fs::read_dir(folder).unwrap().flatten() {
        let (path, name) = (entry.path(), entry.file_name());
        if entry.file_type().unwrap().is_dir() {
            // Cargo puts this tag in its target directory, whatever that is called.
            let is_build = name == "target" || path.join("CACHEDIR.TAG").exists();
            if !is_build && name != "tests" && !name.as_encoded_bytes().starts_with(b".") {
                points_in(&path, points);
            }
        } else if path.extension() == Some("rs".as_ref()) {
            let source = fs::read_to_string(path).unwrap();
            let code = source
                .lines()
                .filter(|line| !line.trim_start().starts_with("//"));
            let names = code.flat_map(|line| line.split("fault_point!(\"").skip(1));
            points.extend(
                names
                    .flat_map(|rest| rest.split('"').next())
                    .map(str::to_owned),
            );
        }
    }
}

/// Starts a pair, and returns once the `nth` pass of `point` has hit a process or the pair has finished.
fn strike(point: &str, action: &str, end: usize, nth: usize) -> (PeerPair, Option<ProcessInfo>) {
    println!("{action} end {end} at pass {nth} of {point}");
    let library = library_with_fault_points();
    let pair = PeerPair::start(
        Launcher::LdPreload,
        point.starts_with("exec") || point.starts_with("relay") && nth > 1,
        |this, command, folder| {
            let hits = folder.path().join("hits");
            if this == end {
                fs::write(&hits, []).unwrap();
                let plan = format!("{point}:{action}:{nth}:{}", hits.display());
                command.env("LD_PRELOAD", &library).env("FAULT_POINT", plan);
            }
        },
    );
    let struck = || {
        let hits = fs::read(pair.folder.path().join("hits")).unwrap();
        hits.as_chunks()
            .0
            .get(nth - 1)
            .map(|&id| ProcessInfo(u32::from_ne_bytes(id)))
    };
    wait_until("it is struck, or has finished", || {
        !pair.is_running() || struck().is_some()
    });
    let struck = struck();
    (pair, struck)
}

/// Runs `judge` on a strike at every point, at each end that comes to it.
fn at_every_point(action: &str, judge: impl Fn(&PeerPair, usize, ProcessInfo)) {
    let (_turn, mut points) = (Turn::shared(), BTreeSet::new());
    points_in(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join(".."),
        &mut points,
    );
    assert!(points.len() > 50, "{points:?}");
    let passes = [1, 2, 3, 40, 700]
        .into_iter()
        .take(seeds().div_ceil(2) as usize);
    for point in &points {
        let (mut strikes, mut tries) = (0, 0);
        // Which end calls the other, and which one sleeps, is up to the scheduler.
        while strikes == 0 {
            tries += 1;
            assert!(tries <= 20, "no run comes to {point}");
            for (end, nth) in passes.clone().flat_map(|nth| [(0, nth), (1, nth)]) {
                match strike(point, action, end, nth) {
                    (pair, Some(struck)) => {
                        strikes += 1;
                        judge(&pair, end, struck);
                    }
                    (pair, None) => _ = pair.assert_completes(),
                }
            }
        }
    }
}

#[test]
fn a_kill_at_any_step_leaves_the_survivor_a_prefix_and_nothing_else() {
    let owed = Cell::new(0);
    at_every_point("kill", |pair, end, struck| {
        let killed = (struck.0 == pair.ends[end].id()).then_some(end);
        owed.set(owed.get() + u32::from(pair.assert_survives(killed)));
    });
    assert!(owed.get() >= 10, "only {owed:?} had nothing unread");
}

#[test]
fn a_stop_at_any_step_lets_the_peer_rest_and_fork_and_loses_nothing() {
    at_every_point("stop", |pair, end, struck| {
        wait_until("it has stopped", || struck.is_stopped());
        wait_until("its peer rests", || {
            ProcessInfo(pair.ends[1 - end].id()).is_at_rest()
        });
        pair.assert_can_fork(1 - end);
        send_to_process(struck.0, libc::SIGCONT);
        pair.assert_completes();
    });
}

/// Returns how many of the survivors had upgraded, and how many were owed every byte.
fn kill_at_random(launcher: Launcher, kills: u64) -> [u64; 2] {
    let _turn = Turn::shared();
    let pair = PeerPair::start(launcher, false, |_, _, _| {});
    let start = Instant::now();
    assert_eq!(
        pair.assert_completes() == 0,
        launcher == Launcher::LdPreload
    );
    let (mut span, mut random) = (start.elapsed(), Random(kills));
    let (mut killed, mut upgraded, mut owed) = (0, 0, 0);
    while killed < kills {
        let (pair, end) = (
            PeerPair::start(launcher, killed % 4 == 0, |_, _, _| {}),
            random.below(2),
        );
        std::thread::sleep(span * random.below(1000) as u32 / 1000);
        kill_group(pair.ends[end].id());
        owed += u64::from(pair.assert_survives(Some(end)) && pair.was_killed(end));
        if pair.was_killed(end) {
            killed += 1;
            upgraded += u64::from(pair.has_upgraded(1 - end));
            span = span * 201 / 200;
        } else {
            span = span * 19 / 20;
        }
    }
    println!("{kills} kills: {upgraded} after an upgrade, and {owed} with nothing unread");
    [upgraded, owed]
}

#[test]
fn a_kill_at_a_random_moment_leaves_the_survivor_a_prefix_and_nothing_else() {
    let kills = 40 * seeds();
    let [upgraded, owed] = kill_at_random(Launcher::LdPreload, kills);
    assert!(upgraded > kills / 2 && owed > 0);
}

#[test]
fn linux_itself_promises_as_much() {
    assert_eq!(kill_at_random(Launcher::KernelTcp, 8 * seeds())[0], 0);
}

#[test]
fn builds_that_differ_in_a_version_stay_on_tcp_and_say_why() {
    let (_turn, library) = (Turn::shared(), library_with_fault_points());
    for (part, words) in [
        ("layout", "the peer's layout has version"),
        ("handshake", "the peer's handshake has version"),
        ("greeting", "of the protocol, and we speak"),
    ] {
        for newer in 0..2 {
            let pair = PeerPair::start(Launcher::LdPreload, false, |end, command, _| {
                if end == newer {
                    command
                        .env("LD_PRELOAD", &library)
                        .env("FAULT_VERSION", part);
                }
            });
            assert_eq!(pair.assert_completes(), 200 * 64);
            for (end, job) in pair.ends.iter().enumerate() {
                let log = job.stderr();
                assert!(!pair.has_upgraded(end));
                assert!(log.lines().next().unwrap().contains(words), "{part}: {log}");
            }
        }
    }
}
