//! Runs a scenario on native sockets and shared memory: in native mode, and through the C library.

use libtest_mimic::Trial;
use rsocket_tests::harness::{Setting, Turn, compare_with};
use rsocket_tests::scenario::Scenario;

pub fn tests(scenario: &Scenario) -> Vec<Trial> {
    let test = |way: &str, setting: Setting| {
        let owned = scenario.clone();
        let test = Trial::test(format!("{way}::{}", scenario.test), move || {
            let _turn = Turn::shared();
            compare_with(&[setting], &owned.program, &owned.argument);
            Ok(())
        });
        test.with_ignored_flag(scenario.is_long)
    };
    let native = (scenario.runs_in_native_mode).then(|| test("native_mode", Setting::Native));
    let c_api = (scenario.runs_on_c_api).then(|| test("c_api", Setting::CApi));
    native.into_iter().chain(c_api).collect()
}
