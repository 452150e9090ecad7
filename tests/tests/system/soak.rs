//! A few seconds of `tests/soak`.

use rsocket_tests::harness::{Job, Launcher, Turn, library, profile};

#[test]
fn a_short_soak_is_level() {
    let (_built, _turn) = (library(), Turn::alone());
    let mut soak = Launcher::KernelTcp.command(env!("CARGO_BIN_EXE_soak"));
    soak.env("TEST_PROFILE", profile());
    print!(
        "{}",
        Job::run(soak.arg("8").env("TEST_PREBUILT", "1")).output()
    );
}
