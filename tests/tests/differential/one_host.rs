//! Runs a scenario on loopback and shared memory, with the default and the eager upgrade.

use libtest_mimic::Trial;
use rsocket_tests::harness::{Turn, compare};
use rsocket_tests::scenario::Scenario;
use rsocket_tests::sys::family::is_root;

pub fn tests(scenario: &Scenario) -> Vec<Trial> {
    let owned = scenario.clone();
    let test = Trial::test(&scenario.test, move || {
        run(&owned);
        Ok(())
    });
    vec![test.with_ignored_flag(scenario.is_long)]
}

fn run(scenario: &Scenario) {
    let _turn = if scenario.runs_alone {
        Turn::alone()
    } else {
        Turn::shared()
    };
    compare(&scenario.program, &scenario.argument);
    if !scenario.is_in_c && scenario.test.contains("privileges") && !is_root() {
        eprintln!(
            "WARNING: {} did not change its user: that needs root",
            scenario.test
        );
    }
}
