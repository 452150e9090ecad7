//! One end of a connection is killed or stopped: at each marked step, and at random moments.

mod duel;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Instant;

use duel::Duel;
use rsocket_tests::harness::census::Census;
use rsocket_tests::harness::{Launcher, Turn, library_with_fault_points};
use rsocket_tests::sys::process::kill_group;
use rsocket_tests::sys::signal::send_to_process;
use rsocket_tests::{Random, seeds, wait_until};

/// The names in the source, so that no point can be added and left untested.
fn points_in(folder: &Path, points: &mut BTreeSet<String>) {
    for path in fs::read_dir(folder)
        .unwrap()
        .flatten()
        .map(|entry| entry.path())
    {
        if path.is_dir() {
            points_in(&path, points);
        } else {
            let source = fs::read_to_string(path).unwrap();
            let names = source.split("fault_point!(\"").skip(1);
            points.extend(
                names
                    .flat_map(|rest| rest.split('"').next())
                    .map(str::to_owned),
            );
        }
    }
}

/// Gives the duel once its `nth` pass of `point` has struck a process, or once it is over.
fn strike(point: &str, action: &str, end: usize, nth: usize) -> (Duel, Option<Census>) {
    println!("{action} end {end} at pass {nth} of {point}");
    let library = library_with_fault_points();
    let duel = Duel::start(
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
        let hits = fs::read(duel.folder.path().join("hits")).unwrap();
        hits.as_chunks()
            .0
            .get(nth - 1)
            .map(|&id| Census(u32::from_ne_bytes(id)))
    };
    wait_until("it is struck, or has finished", || {
        !duel.is_running() || struck().is_some()
    });
    let struck = struck();
    (duel, struck)
}

/// Runs `judge` on a strike at every point, at each end that comes to it.
fn at_every_point(action: &str, judge: impl Fn(&Duel, usize, Census)) {
    let (_turn, mut points) = (Turn::shared(), BTreeSet::new());
    for folder in ["providers", "cm", "rsocket", "preload"] {
        points_in(
            &Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../{folder}/src")),
            &mut points,
        );
    }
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
                    (duel, Some(struck)) => {
                        strikes += 1;
                        judge(&duel, end, struck);
                    }
                    (duel, None) => _ = duel.assert_completes(),
                }
            }
        }
    }
}

#[test]
fn a_kill_at_any_step_leaves_the_survivor_a_prefix_and_nothing_else() {
    let owed = Cell::new(0);
    at_every_point("kill", |duel, end, struck| {
        let killed = (struck.0 == duel.ends[end].id()).then_some(end);
        owed.set(owed.get() + u32::from(duel.assert_survives(killed)));
    });
    assert!(owed.get() >= 10, "only {owed:?} had nothing unread");
}

#[test]
fn a_stop_at_any_step_lets_the_peer_rest_and_fork_and_loses_nothing() {
    at_every_point("stop", |duel, end, struck| {
        wait_until("it has stopped", || struck.is_stopped());
        wait_until("its peer rests", || {
            Census(duel.ends[1 - end].id()).is_at_rest()
        });
        duel.assert_can_fork(1 - end);
        send_to_process(struck.0, libc::SIGCONT);
        duel.assert_completes();
    });
}

/// Returns how many of the survivors had upgraded, and how many were owed every byte.
fn kill_at_random(launcher: Launcher, kills: u64) -> [u64; 2] {
    let _turn = Turn::shared();
    let duel = Duel::start(launcher, false, |_, _, _| {});
    let start = Instant::now();
    assert_eq!(
        duel.assert_completes() == 0,
        launcher == Launcher::LdPreload
    );
    let (mut span, mut random) = (start.elapsed(), Random(kills));
    let (mut killed, mut upgraded, mut owed) = (0, 0, 0);
    while killed < kills {
        let (duel, end) = (
            Duel::start(launcher, killed % 4 == 0, |_, _, _| {}),
            random.below(2),
        );
        std::thread::sleep(span * random.below(1000) as u32 / 1000);
        kill_group(duel.ends[end].id());
        owed += u64::from(duel.assert_survives(Some(end)) && duel.was_killed(end));
        if duel.was_killed(end) {
            killed += 1;
            upgraded += u64::from(duel.has_upgraded(1 - end));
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
            let duel = Duel::start(Launcher::LdPreload, false, |end, command, _| {
                if end == newer {
                    command
                        .env("LD_PRELOAD", &library)
                        .env("FAULT_VERSION", part);
                }
            });
            assert_eq!(duel.assert_completes(), 200 * 64);
            for (end, job) in duel.ends.iter().enumerate() {
                let log = job.stderr();
                assert!(!duel.has_upgraded(end));
                assert!(log.lines().next().unwrap().contains(words), "{part}: {log}");
            }
        }
    }
}
