//! Whether the hooks see every way in which this process can touch a socket.
//!
//! No connection upgrades until every loaded object has been scanned for inline system calls. The
//! scan starts when a connection first qualifies, and from then on the loader reports each new object.
//! One [`BlindSpot`] keeps the process, and the children that it forks, on TCP for good.

mod blind_spot;
mod record_locks;
mod scan;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

pub use blind_spot::BlindSpot;
use once_cell::race::OnceBox;
pub use record_locks::note_record_lock;
pub use scan::{CallsSinceSlice, check, is_complete, lock_for_fork, note_wait, prepare};

use crate::descriptors::{self, TABLE};
use crate::runtime::log::{Level, log};
use crate::runtime::{config, process, stack};
use crate::socket;
use crate::stats::board;
use crate::stats::reason::Reason;

/// The first that was found. It is set once, and a forked child inherits it.
static BLIND_SPOT: OnceBox<BlindSpot> = OnceBox::new();
/// Set after that, once no connection is left on its rings. Until then a second finder must wait too.
static HAS_FALLEN_BACK: AtomicBool = AtomicBool::new(false);

/// Why no connection of this process may upgrade, if that is so.
#[inline]
pub fn reason() -> Option<Reason> {
    BLIND_SPOT.get().map(Reason::BlindSpot)
}

/// Stops further upgrades. It takes no lock, and leaves alone the connections that have upgraded.
pub fn record(blind_spot: BlindSpot) -> Reason {
    let is_first = BLIND_SPOT.set(Box::new(blind_spot)).is_ok();
    let first = BLIND_SPOT.get().expect("it has just been set");
    if is_first {
        std::mem::forget(first.flag().raise());
        log(Level::Info, format_args!("on TCP, because {first}"));
    }
    Reason::BlindSpot(first)
}

/// Puts every connection on TCP, before the caller opens a way to them that no hook sees.
pub fn fall_back(blind_spot: BlindSpot) {
    // A native socket has no TCP to go back to.
    if !config::is_native() && !has_fallen_back() && process::owns_memory() {
        stack::run(|| expose_sockets(&record(blind_spot)));
    }
}

fn expose_sockets(reason: &Reason) {
    if !has_fallen_back() && process::owns_memory() {
        socket::expose_all(reason);
        HAS_FALLEN_BACK.store(true, SeqCst);
    }
}

pub fn has_fallen_back() -> bool {
    HAS_FALLEN_BACK.load(SeqCst)
}

/// As [`fall_back`], and then leaves every call to libc, for a process that our table of
/// descriptors or our per-thread state would no longer describe.
pub fn switch_off(blind_spot: BlindSpot) {
    if !config::is_native() && process::owns_memory() {
        stack::run(|| {
            fall_back(blind_spot);
            let _table = TABLE.lock();
            descriptors::forget_all();
            board::close();
            config::switch_off();
        });
    }
}
