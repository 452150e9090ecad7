//! Calls by which a process gives something up: its credentials, or system calls.
#![allow(unsafe_code)]

use libc::c_long;

use crate::descriptors::each_socket;
use crate::runtime::process::{is_forking, owns_memory};
use crate::runtime::{config, log, stack};
use crate::share::relay::addresses;
use crate::socket::{self, Native};
use crate::stats::board;
use crate::stats::reason::Reason;
use crate::sys::{errno, sandbox};
use crate::{limits, service};

/// Runs a call after which the kernel refuses commands for the cards that are open.
pub fn changing_credentials<T>(change: impl FnOnce() -> T) -> T {
    if !errno::kept(|| config::may_use_service() && owns_memory()) {
        return change();
    }
    stack::run(|| socket::leave_cards(Reason::Interrupted("changed its credentials")));
    let result = change();
    stack::run(|| {
        service::replace_thread();
        each_socket(|state| _ = state.with_native(Native::renew_ids));
    });
    result
}

/// As [`changing_credentials`], for a call that can change the real user.
pub fn changing_user<T>(change: impl FnOnce() -> T) -> T {
    limits::changing_user(|| changing_credentials(change))
}

/// Runs a call that installs a seccomp filter, which may deny what leaving the rings needs. With no
/// filter, it enters strict mode.
///
/// # Safety
/// `filter` must be as `seccomp` takes it.
pub unsafe fn entering_sandbox(
    filter: Option<&libc::sock_fprog>,
    enter: impl FnOnce() -> c_long,
) -> c_long {
    // SAFETY: the caller vouches for it.
    let can_kill = unsafe { sandbox::can_kill(filter) };
    let may_act = config::is_on() && !config::is_native() && !is_forking() && !sandbox::is_deadly();
    let leave_rings = || socket::relay_unread_bytes(Reason::Interrupted("entered a sandbox"));
    let is_guest = may_act && !stack::run(owns_memory);
    // The program that a `vfork` child is about to start may need a relay.
    if is_guest && !sandbox::has_met_deadly_filter() {
        stack::run(leave_rings);
    }
    if can_kill {
        sandbox::note_deadly_filter();
    }
    if !may_act || is_guest {
        return enter();
    }
    let warn = |denial| {
        let message = format_args!("new connections stay on TCP, because {denial}");
        log::log(log::Level::Warn, message);
    };
    if can_kill {
        return sandbox::expect_deadly(|| {
            stack::run(leave_rings);
            stack::run(addresses::read_all_labels);
            stack::run(board::close);
            stack::run(|| warn(sandbox::Denial::Deadly));
            log::silence_by(enter)
        });
    }
    stack::run(leave_rings);
    // The new filter cannot kill, but may deny the helper that would show that of older ones.
    stack::run(sandbox::may_kill);
    let result = enter();
    if let Some(denial) = stack::run(sandbox::probe) {
        stack::run(|| {
            warn(denial);
            each_socket(|state| state.hand_back(Reason::Sandbox(denial)));
        });
    }
    result
}
