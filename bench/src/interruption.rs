//! Catches `SIGINT`, `SIGTERM` and `SIGHUP`, so that an interrupted run can stop its servers,
//! remove its folders and print the results that it has.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use libc::c_int;

static SIGNAL: AtomicI32 = AtomicI32::new(0);

extern "C" fn record_signal(signal: c_int) {
    SIGNAL.store(signal, Relaxed);
    // SAFETY: `signal` is async-signal-safe. A second signal then ends a run that is stuck.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

pub fn install_handlers() {
    let handler = record_signal as *const () as libc::sighandler_t;
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the handler is async-signal-safe. A signal that was ignored stays so.
        unsafe {
            if libc::signal(signal, handler) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}

/// Fails once a signal has been caught.
pub fn check() -> Result<()> {
    ensure!(SIGNAL.load(Relaxed) == 0, "interrupted");
    Ok(())
}

/// Ends the process by the signal that it has caught, if any, as its parent expects.
pub fn reraise_caught_signal() {
    if let signal @ 1.. = SIGNAL.load(Relaxed) {
        // SAFETY: `raise` has no preconditions.
        unsafe { libc::raise(signal) };
    }
}
