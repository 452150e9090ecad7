//! No kind of call takes more than 2 KiB more of its caller's stack than it does without the library.

use rsocket_tests::harness::{Job, Launcher, Scratch, Turn};

const ALLOWANCE: usize = 2 << 10;

/// The name of each step of `c/stack_depth.c`, and the bytes of its stack that it wrote to.
fn depths(launcher: Launcher, place: &str) -> Vec<(String, usize)> {
    let scratch = Scratch::create();
    let log = format!("debug:{}", scratch.path().join("log").display());
    let mut program = launcher.command(concat!(env!("C_PROGRAMS"), "/stack_depth"));
    // Lazy binding goes deeper than the allowance, and would hide what the hooks take.
    program.envs([("LD_BIND_NOW", "1"), ("RSOCKET_LOG", &log)]);
    let output = Job::run(program.arg(place)).output();
    let depth = |line: &str| {
        let (step, bytes) = line.split_once(": ")?;
        Some((step.to_owned(), bytes.parse().ok()?))
    };
    output.lines().filter_map(depth).collect()
}

fn stays_within_the_allowance(place: &str) {
    let _turn = Turn::shared();
    let [alone, preloaded] =
        [Launcher::KernelTcp, Launcher::LdPreload].map(|launcher| depths(launcher, place));
    assert!(alone.len() > 30 && alone.len() == preloaded.len());
    for ((step, alone), (_, preloaded)) in alone.iter().zip(&preloaded) {
        println!("{step}: {preloaded} bytes, against {alone}");
        assert!(*preloaded <= alone + ALLOWANCE, "{step} goes too deep");
    }
}

#[test]
fn calls_in_a_coroutine_take_little_of_its_stack() {
    stays_within_the_allowance("coroutine");
}

#[test]
fn calls_and_thread_locals_take_little_of_a_threads_stack() {
    stays_within_the_allowance("thread");
}

#[test]
fn calls_in_a_handler_take_little_of_its_alternate_stack() {
    stays_within_the_allowance("handler");
}
