//! The scenarios that are written for native mode alone: `c/native.c`, on shared memory and on a device,
//! and `c/privileged_ports.c`.

use std::path::Path;

use libtest_mimic::Trial;
use rsocket_tests::LANE_PROOF;
use rsocket_tests::harness::{Finished, Job, Launcher, Turn, compare_transcripts};
use rsocket_tests::scenario::Scenario;
use rsocket_tests::sys::family::has_root_for;
use rsocket_tests::sys::process::enter_private_network;

/// `tests/run-on-device` chooses tests by the words in these names.
pub fn tests() -> Vec<Trial> {
    let no_provider = "an_address_that_no_chosen_provider_reaches_is_a_clear_error";
    let mut tests = vec![trial(no_provider, fail_without_a_provider)];
    for scenario in Scenario::list(Path::new(env!("NATIVE_SCENARIOS")), true) {
        let test = |group: &str, provider: &'static str, address: fn() -> String| {
            let argument = scenario.argument.clone();
            let run = move || compare(&argument, &address(), provider);
            trial(&format!("{group}::{}", scenario.test), run).with_ignored_flag(provider != "shm")
        };
        tests.push(test("shm", "shm", || "127.0.0.1".into()));
        for provider in ["rxe", "ibverbs"] {
            let group = format!("{provider}_on_device_of_either_host_full_run");
            tests.push(test(&group, provider, own_address));
        }
        if scenario.is_nic_sample {
            tests.push(test("rxe_on_device_of_either_host", "rxe", own_address));
        }
    }
    for scenario in Scenario::list(Path::new(env!("PRIVILEGED_PORTS")), true) {
        let name = format!("privileged_ports::{}", scenario.test);
        tests.push(trial(&name, move || {
            // The test's thread runs other tests later, and so must stay in its network namespace.
            let thread = std::thread::spawn(move || compare_privileges(&scenario.argument));
            thread.join().expect("the comparison");
        }));
    }
    tests
}

fn trial(name: &str, run: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(format!("native::{name}"), move || {
        run();
        Ok(())
    })
}

fn run(launcher: Launcher, scenario: &str, address: &str, settings: &[(&str, &str)]) -> Finished {
    let _turn = Turn::shared();
    let mut command = launcher.command(env!("NATIVE_SCENARIOS"));
    Job::run(
        command
            .args([scenario, address])
            .envs(settings.iter().copied()),
    )
}

fn compare(scenario: &str, address: &str, provider: &str) {
    let oracle = run(Launcher::KernelTcp, scenario, address, &[]).output();
    assert!(oracle.contains(LANE_PROOF));
    let settings = [
        ("RSOCKET_MODE", "native"),
        ("RSOCKET_PROVIDERS", provider),
        ("RSOCKET_LOG", "info"),
    ];
    let native = run(Launcher::LdPreload, scenario, address, &settings);
    let connected = format!("connected, on {provider}");
    assert!(native.stderr.contains(&connected), "{}", native.stderr);
    compare_transcripts(&oracle, &native.output());
}

fn own_address() -> String {
    std::env::var("TEST_ADDRESS").expect("TEST_ADDRESS names this host on its device")
}

fn fail_without_a_provider() {
    let settings = [
        ("RSOCKET_MODE", "native"),
        ("RSOCKET_PROVIDERS", "ibverbs"),
        ("RSOCKET_LOG", "warn"),
    ];
    let failed = run(Launcher::LdPreload, "addresses", "127.0.0.1", &settings);
    assert_eq!(failed.status.code(), Some(1));
    for words in ["bind failed: no device reaches 127.0.0.1", "No such device"] {
        assert!(failed.stderr.contains(words), "{}", failed.stderr);
    }
}

fn compare_privileges(scenario: &str) {
    if !has_root_for("privileged ports") {
        return;
    }
    let [oracle, native] = [Launcher::KernelTcp, Launcher::LdPreload].map(|launcher| {
        enter_private_network().unwrap();
        let mut command = launcher.command(env!("PRIVILEGED_PORTS"));
        command.envs([("RSOCKET_MODE", "native"), ("RSOCKET_LOG", "info")]);
        Job::run(command.arg(scenario))
    });
    let (oracle, log) = (oracle.output(), native.stderr.clone());
    assert_eq!(
        oracle.contains("a call"),
        log.contains("connected, on shm"),
        "{log}"
    );
    compare_transcripts(&oracle, &native.output());
}
