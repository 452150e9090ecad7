//! Every scenario gives the same transcript under the library as on kernel TCP.

use rsocket_tests::harness::{Job, Launcher, Scratch, Turn, compare};
use rsocket_tests::sys::family::is_root;
use std::io::{self, Write};

/// Writes past the test runner's capture, which would hide the warning of a test that passes.
fn warn_if_weakened(scenario: &str) {
    if scenario.contains("privileges") && !is_root() {
        let warning = format!("WARNING: {scenario} did not change its user: that needs root\n");
        io::stderr().write_all(warning.as_bytes()).expect("stderr");
    }
}

macro_rules! tests {
    ($($group:ident { $($(#[$attribute:meta])* $turn:ident $name:ident,)* })*) => {$(
        mod $group {$(
            #[test]
            $(#[$attribute])*
            fn $name() {
                let _turn = super::Turn::$turn();
                let scenario = concat!(stringify!($group), "::", stringify!($name));
                super::compare(env!("CARGO_BIN_EXE_scenario"), scenario);
                super::warn_if_weakened(scenario);
            }
        )*}
    )*};
}

rsocket_tests::catalog!(tests);
rsocket_tests::waiting_catalog!(tests);

fn compare_in_c(source: &str, scenario: &str) {
    let (_turn, scratch) = (Turn::shared(), Scratch::create());
    let program = scratch.path().join("scenario");
    let mut compiler = Launcher::KernelTcp
        .command_line("cc -O2 -Wall -Wextra -Werror -D_FORTIFY_SOURCE=2 -pthread");
    compiler.arg(format!("{}/c/{source}.c", env!("CARGO_MANIFEST_DIR")));
    Job::run(compiler.arg("-o").arg(&program)).assert_success();
    compare(program, scenario);
}

macro_rules! c_tests {
    ($($source:ident { $($name:ident: $scenario:ident,)* })*) => {$($(
        #[test]
        fn $name() {
            compare_in_c(stringify!($source), stringify!($scenario));
        }
    )*)*};
}

rsocket_tests::c_catalog!(c_tests);
