//! Whether the caller is the process that this memory belongs to.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};

use rsocket_sys::generation::generation;

use crate::runtime::config;
use crate::runtime::local::local;
use crate::sys::{inherited_filter, proc, sandbox};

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
static OWNERS_GENERATION: AtomicU32 = AtomicU32::new(0);
/// Whether any thread has made a child that shares our memory. A forked child inherits it.
static HAS_HAD_GUEST: AtomicBool = AtomicBool::new(false);

/// The caller's pid in its own PID namespace. A parent or child in another may have the same one.
pub fn this_process() -> i32 {
    rustix::process::getpid().as_raw_pid()
}

/// As [`this_process`], unless a filter could kill for asking and no `vfork` child can exist. The
/// generation alone then tells processes apart, and the owner's pid stands for all of them.
fn pid_to_compare() -> i32 {
    match sandbox::is_deadly() && !HAS_HAD_GUEST.load(Relaxed) {
        true => owner(),
        false => this_process(),
    }
}

/// The process whose memory this is: the caller, or its `vfork` parent.
pub fn owner() -> i32 {
    OWNER.load(Relaxed)
}

/// At start-up and after a fork. Returns whether the caller is the child.
pub fn take_ownership() -> bool {
    let (pid, generation) = (pid_to_compare(), generation());
    let before = (
        OWNER.swap(pid, Relaxed),
        OWNERS_GENERATION.swap(generation, Relaxed),
    );
    let is_child = before != (pid, generation);
    if is_child {
        // The child of a bare `clone` has no robust futex list.
        local().has_vforked.set(false);
    }
    is_child
}

/// The calling thread is about to make a child that shares its memory.
pub fn expect_guest() {
    if sandbox::is_deadly() && !HAS_HAD_GUEST.load(Relaxed) {
        OWNER.store(this_process(), Relaxed);
    }
    HAS_HAD_GUEST.store(true, Relaxed);
    let is_safe = !sandbox::has_met_deadly_filter() && inherited_filter::ROBUST_LIST.passes();
    if is_safe && has_robust_list() == Some(true) {
        local().has_vforked.set(true);
    }
}

fn has_robust_list() -> Option<bool> {
    (!sandbox::has_met_deadly_filter())
        .then(proc::has_robust_list)?
        .ok()
}

/// Whether the caller is a `vfork` child, or was forked unseen. It costs a system call.
pub fn is_guest() -> bool {
    // A `vfork` child in another PID namespace can have its parent's pid.
    let is_owner = local().has_vforked.get().then(has_robust_list).flatten();
    !is_owner.unwrap_or_else(|| owner() == pid_to_compare())
        || OWNERS_GENERATION.load(Relaxed) != generation()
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
    let owns = !is_guest();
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
