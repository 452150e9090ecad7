//! No input is known to make a call panic, so the boundary is compiled here with a body that does.

use std::env;
use std::os::unix::process::ExitStatusExt;

use rsocket_tests::harness::Job;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::support::command;

#[path = "../../src/boundary.rs"]
#[allow(unsafe_code, reason = "as in the library")]
mod boundary;

#[test]
fn a_panic_never_reaches_the_caller() {
    if env::var_os("CASE_PANICS").is_some() {
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        boundary::waiting_call::<i32>("rread", || panic!("a planted fault"));
    }
    let mut child = command(env::current_exe().unwrap());
    child.args(["--nocapture", "a_panic_never_reaches_the_caller"]);
    let run = Job::run(child.env("CASE_PANICS", "1"));
    assert_eq!(run.status.signal(), Some(libc::SIGABRT));
    assert!(run.stderr.contains("a planted fault"), "{}", run.stderr);
}
