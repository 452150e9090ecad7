//! Lets a run that is told to stop end its servers, remove its folders and print what it has.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use libc::c_int;

static SIGNAL: AtomicI32 = AtomicI32::new(0);

extern "C" fn note(signal: c_int) {
    SIGNAL.store(signal, Relaxed);
    // SAFETY: it is safe in a handler. A second signal then ends a run that is stuck.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

pub fn catch() {
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the handler is safe at any point. A signal that was ignored stays so.
        unsafe {
            if libc::signal(signal, note as *const () as libc::sighandler_t) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}

pub fn check() -> Result<()> {
    ensure!(SIGNAL.load(Relaxed) == 0, "interrupted");
    Ok(())
}

/// Ends the process by the signal that it has caught, if any, as its parent expects.
pub fn obey_any_signal() {
    if let signal @ 1.. = SIGNAL.load(Relaxed) {
        // SAFETY: it has no preconditions.
        unsafe { libc::raise(signal) };
    }
}
