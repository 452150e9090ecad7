//! Falls back to TCP when the program opens a *blind spot*: a way to its sockets that no hook sees.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::{all_sockets, fds};
use crate::runtime::{config, process, stack};
use crate::stats::board;
use crate::stats::coverage::{self, BlindSpot};
use crate::stats::reason::Reason;

/// Set once no connection is left on its rings. Until then, a second thread that finds a blind spot
/// must do the work too. A forked child inherits it.
static HAS_FALLEN_BACK: AtomicBool = AtomicBool::new(false);

pub fn has_fallen_back() -> bool {
    HAS_FALLEN_BACK.load(SeqCst)
}

/// False in native mode, whose sockets have no TCP connection to fall back to.
fn must_fall_back() -> bool {
    !config::is_native() && !has_fallen_back() && process::check_is_owner()
}

/// Puts every connection on TCP for good, before the caller opens this blind spot.
pub fn fall_back(blind_spot: BlindSpot) {
    if must_fall_back() {
        stack::run(|| {
            coverage::record(blind_spot);
            fall_back_for_recorded();
        });
    }
}

/// As [`fall_back`], for the blind spot that [`coverage::record`] has been given.
pub fn fall_back_for_recorded() {
    if let Err(reason) = Reason::check_coverage()
        && must_fall_back()
    {
        all_sockets::leave_hooks(&reason);
        HAS_FALLEN_BACK.store(true, SeqCst);
    }
}

/// As [`fall_back`], and then leaves every call to libc, for a process that our fd table or our
/// per-thread state would no longer describe.
pub fn switch_off(blind_spot: BlindSpot) {
    if !config::is_native() && process::check_is_owner() {
        stack::run(|| {
            fall_back(blind_spot);
            let _table = fds::forget_all();
            board::close();
            config::switch_off();
        });
    }
}
