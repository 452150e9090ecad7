//! Whether the caller is the process that this memory belongs to, and what that process does at exit.

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use crate::descriptors::{each_socket, tags};
use crate::runtime::config;
use crate::runtime::local::local;
use crate::runtime::signals::Shield;
use crate::socket::State;

/// What the descriptor table is to the calling thread.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Standing {
    Owner = 0,
    /// It holds every lock, so other libraries' fork handlers must go straight to libc.
    Forking,
    /// It was last seen as a `vfork` child, which shares our memory but not our descriptors.
    Guest,
}

/// The process that this memory belongs to, or zero before start-up.
static OWNER: AtomicI32 = AtomicI32::new(0);

pub fn this_process() -> i32 {
    rustix::process::getpid().as_raw_pid()
}

/// The process whose memory this is: the caller, or its `vfork` parent.
pub fn owner() -> i32 {
    OWNER.load(Relaxed)
}

/// At start-up and after a fork. Returns whether the caller is the child.
pub fn take_ownership() -> bool {
    OWNER.swap(this_process(), Relaxed) != this_process()
}

/// Whether the caller is a `vfork` child. It costs a system call.
pub fn is_guest() -> bool {
    owner() != this_process()
}

/// Whether the caller may add to the table. A `vfork` child that has not shown itself by closing
/// anything may too: its parent gets an entry for a number that it does not use, which is harmless.
pub fn may_track() -> bool {
    config::is_on() && trusts_table()
}

/// Whether the library is on and the caller may change its state. It costs a system call.
#[inline(never)]
pub fn owns_memory() -> bool {
    if !config::is_on() || is_forking() {
        return false;
    }
    let owns = OWNER.load(Relaxed) == this_process();
    local().standing.set(if owns {
        Standing::Owner
    } else {
        Standing::Guest
    });
    owns
}

/// Whether the table describes the caller's descriptors. A `vfork` child's may have changed.
#[inline(always)]
pub fn trusts_table() -> bool {
    local().standing.get() == Standing::Owner || owns_memory()
}

pub fn is_forking() -> bool {
    local().standing.get() == Standing::Forking
}

/// Leaves the rings as `close` would, so that peers need not find out that we have gone.
pub fn before_exit() {
    // The handler of a fault in one of our own hooks may be calling, with a lock held.
    if tags::has_had_private() && !Shield::is_raised() && owns_memory() {
        if config::may_use_service() {
            each_socket(State::start_leaving);
        }
        each_socket(State::prepare_to_exit);
        crate::inherited::before_exit();
    }
}
