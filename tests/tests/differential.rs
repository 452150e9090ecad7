//! Every scenario gives the same transcript under the library as on kernel TCP.

use rsocket_tests::harness::{Turn, compare};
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

macro_rules! c_tests {
    ($($source:ident { $($name:ident: $scenario:ident,)* })*) => {$($(
        #[test]
        fn $name() {
            let _turn = Turn::shared();
            let program = concat!(env!("C_PROGRAMS"), "/", stringify!($source));
            compare(program, stringify!($scenario));
        }
    )*)*};
}

rsocket_tests::c_catalog!(c_tests);
