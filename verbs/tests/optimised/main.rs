//! What only the optimiser can break, and so no debug build shows.

use std::process::Command;

#[test]
fn a_loop_that_watches_a_window_sees_a_write() {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/optimised/watcher.rs");
    let program = concat!(env!("CARGO_TARGET_TMPDIR"), "/window-watcher");
    let flags = ["--edition=2024", "-O", "-Awarnings", source, "-o", program];
    let built = Command::new("rustc").args(flags).status().unwrap();
    assert!(built.success());
    let ran = Command::new("timeout").args(["20", program]).status();
    assert!(ran.unwrap().success(), "the write was never seen");
}
