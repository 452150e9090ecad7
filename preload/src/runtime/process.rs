//! Answers "what state is this process in?", together with [`sandbox`] for seccomp filters.
//!
//! The *owner* is the process that this memory belongs to. Only the owner may change the library's state. A
//! `vfork` child runs hooks in the owner's memory but has its own fds, and a child that was forked with no hook
//! or fork handler counts as one too. A pid alone cannot tell them apart, since pids repeat across PID
//! namespaces, so the fork generation (a count that changes in every forked child) is compared too.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};

use rsocket_sys::generation::generation;

use super::sandbox::probed_calls::ROBUST_LIST;
use super::{config, sandbox};
use crate::sys::{thread, tls};

/// What the calling thread was last found to be.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum ThreadRole {
    Owner = 0,
    /// The thread is in `fork` and holds every lock, so other libraries' fork handlers must go straight to libc.
    Forking,
    /// A `vfork` child used this thread's state last, and its parent may have resumed since.
    VforkChild,
}

struct ThreadState {
    role: Cell<ThreadRole>,
    /// The thread has called `vfork`, and has a robust futex list, which such a child lacks.
    has_vforked: Cell<bool>,
}

#[inline(always)]
fn thread_state() -> &'static ThreadState {
    // SAFETY: this is the slot's only use, and zeros are `Owner` and false.
    unsafe { tls::block().process.get() }
}

#[inline(always)]
pub fn role() -> ThreadRole {
    thread_state().role.get()
}

pub fn set_role(role: ThreadRole) {
    thread_state().role.set(role);
}

/// The owner's pid, or zero before start-up.
static OWNER: AtomicI32 = AtomicI32::new(0);
static OWNERS_GENERATION: AtomicU32 = AtomicU32::new(0);
/// Whether any thread has made a child that shares our memory. A forked child inherits it.
static HAS_HAD_VFORK_CHILD: AtomicBool = AtomicBool::new(false);

/// The caller's pid in its own PID namespace. A parent or child in another may have the same one.
pub fn current_pid() -> i32 {
    rustix::process::getpid().as_raw_pid()
}

/// As [`current_pid`], unless a filter could kill for asking and no `vfork` child can exist. The
/// generation alone then tells processes apart, and the owner's pid stands for all of them.
fn pid_to_compare() -> i32 {
    match sandbox::has_kill_filter() && !HAS_HAD_VFORK_CHILD.load(Relaxed) {
        true => owner_pid(),
        false => current_pid(),
    }
}

/// The process whose memory this is: the caller, or its `vfork` parent.
pub fn owner_pid() -> i32 {
    OWNER.load(Relaxed)
}

/// Makes the caller the owner, at start-up and after a fork. Returns whether the owner has changed.
pub fn take_ownership() -> bool {
    let (pid, generation) = (pid_to_compare(), generation());
    let old_pid = OWNER.swap(pid, Relaxed);
    let is_child = OWNERS_GENERATION.swap(generation, Relaxed) != generation || old_pid != pid;
    if is_child {
        // The child of a bare `clone` has no robust futex list.
        thread_state().has_vforked.set(false);
    }
    is_child
}

/// Call this before making a child that shares the caller's memory. It may probe an inherited seccomp filter.
pub fn prepare_for_vfork() {
    if sandbox::has_kill_filter() && !HAS_HAD_VFORK_CHILD.load(Relaxed) {
        OWNER.store(current_pid(), Relaxed);
    }
    HAS_HAD_VFORK_CHILD.store(true, Relaxed);
    let is_safe = !sandbox::may_have_kill_filter() && ROBUST_LIST.probe_is_safe();
    if is_safe && has_robust_list() == Some(true) {
        thread_state().has_vforked.set(true);
    }
}

fn has_robust_list() -> Option<bool> {
    let may_ask = !sandbox::may_have_kill_filter();
    may_ask.then(thread::has_robust_list)?.ok()
}

/// Whether the caller is a `vfork` child, or was forked unseen. The answer costs a system call.
pub fn is_vfork_child() -> bool {
    // A `vfork` child in another PID namespace can have its parent's pid.
    let has_vforked = thread_state().has_vforked.get();
    let is_owner = has_vforked.then(has_robust_list).flatten();
    !is_owner.unwrap_or_else(|| owner_pid() == pid_to_compare())
        || OWNERS_GENERATION.load(Relaxed) != generation()
}

/// Whether the caller may add to the library's fd table. A `vfork` child that has not been noticed yet may too:
/// its parent gets an entry for an fd that it does not use, which is harmless.
pub fn may_track_fds() -> bool {
    config::is_on() && is_fd_table_valid()
}

/// Whether the library is on and the caller may change its state. This makes a system call, and records the
/// answer as the thread's [`role`].
#[inline(never)]
pub fn check_is_owner() -> bool {
    if !config::is_on() || is_forking() {
        return false;
    }
    let is_owner = !is_vfork_child();
    set_role(match is_owner {
        true => ThreadRole::Owner,
        false => ThreadRole::VforkChild,
    });
    is_owner
}

/// Whether the library's fd table describes the caller's fds, which a `vfork` child may have changed. After such
/// a child, this calls [`check_is_owner`] to see whether the parent has resumed.
#[inline(always)]
pub fn is_fd_table_valid() -> bool {
    role() == ThreadRole::Owner || check_is_owner()
}

pub fn is_forking() -> bool {
    role() == ThreadRole::Forking
}
