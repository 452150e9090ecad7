//! Every scenario gives the same transcript under the library as on kernel TCP.
//!
//! Each entry of `WAYS` is one way to run the scenarios, and makes a scenario's tests for that way.

mod native;
mod native_programs;
mod nic;
mod one_host;

use std::path::Path;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use rsocket_tests::scenario::Scenario;

const WAYS: [fn(&Scenario) -> Vec<Trial>; 3] = [one_host::tests, nic::tests, native::tests];

/// The options of libtest that take the next word as their value.
const OPTIONS_WITH_VALUES: [&str; 6] = [
    "--color",
    "--format",
    "--logfile",
    "--skip",
    "--test-threads",
    "-Z",
];

/// Takes the filters out of the command line, since `libtest_mimic` accepts only one.
fn options_and_filters() -> (Arguments, Vec<String>) {
    let mut words = std::env::args();
    let (mut options, mut filters) = (Vec::from_iter(words.next()), Vec::new());
    while let Some(word) = words.next() {
        if OPTIONS_WITH_VALUES.contains(&word.as_str()) {
            options.push(word);
            options.extend(words.next());
        } else if word.starts_with('-') {
            options.push(word);
        } else {
            filters.push(word);
        }
    }
    (Arguments::from_iter(options), filters)
}

fn main() -> ExitCode {
    let (options, filters) = options_and_filters();
    let scenarios = Scenario::all(Path::new(env!("CARGO_BIN_EXE_scenario")));
    let mut tests: Vec<_> = WAYS
        .iter()
        .flat_map(|way| scenarios.iter().flat_map(way))
        .chain(native_programs::tests())
        .collect();
    tests.sort_by(|one, other| one.name().cmp(other.name()));
    if let Some(twins) = tests
        .windows(2)
        .find(|pair| pair[0].name() == pair[1].name())
    {
        panic!("two scenarios have the name {}", twins[0].name());
    }
    let matches =
        |name: &str, filter: &str| name == filter || !options.exact && name.contains(filter);
    tests.retain(|test| {
        filters.is_empty() || filters.iter().any(|filter| matches(test.name(), filter))
    });
    libtest_mimic::run(&options, tests).exit_code()
}
