//! Prepares for calls by which a process gives up credentials, or installs a seccomp filter. Afterwards it
//! may be unable to move its connections off their rings, so it does that first.
#![allow(unsafe_code)]

use libc::c_long;

use super::all_sockets::relay_unread_bytes;
use super::limits;
use crate::registry::nic_service;
use crate::registry::table::each_connection;
use crate::runtime::process::{check_is_owner, is_forking};
use crate::runtime::{config, log, sandbox, service, stack};
use crate::share::relay::addresses;
use crate::stats::board;
use crate::stats::reason::Reason;
use crate::sys::errno;

/// Runs a call after which the kernel refuses commands for the NICs that are open.
pub fn changing_credentials<T>(change: impl FnOnce() -> T) -> T {
    if !errno::kept(|| config::may_use_service() && check_is_owner()) {
        return change();
    }
    stack::run(|| nic_service::leave_nics(Reason::Interrupted("changed its credentials")));
    let result = change();
    stack::run(|| {
        service::replace_thread();
        nic_service::each_native(|native| native.update(|native| native.socket.renew_ids()));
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
    // SAFETY: the caller vouches for the filter.
    let can_kill = unsafe { sandbox::is_kill_filter(filter) };
    let may_act =
        config::is_on() && !config::is_native() && !is_forking() && !sandbox::has_kill_filter();
    let leave_rings = || relay_unread_bytes(Reason::Interrupted("entered a sandbox"));
    let is_vfork_child = may_act && !stack::run(check_is_owner);
    // The program that a `vfork` child is about to start may need a relay.
    if is_vfork_child && !sandbox::may_have_kill_filter() {
        stack::run(leave_rings);
    }
    if can_kill {
        sandbox::note_kill_filter();
    }
    if !may_act || is_vfork_child {
        return enter();
    }
    let warn = |denial| {
        let message = format_args!("new connections stay on TCP, because {denial}");
        log::log(log::Level::Warn, message);
    };
    if can_kill {
        return sandbox::install_kill_filter(|| {
            stack::run(leave_rings);
            stack::run(addresses::read_all_labels);
            stack::run(board::close);
            stack::run(|| warn(sandbox::Denial::KillFilter));
            log::silence_after(enter)
        });
    }
    stack::run(leave_rings);
    // The new filter cannot kill, but may deny the helper process that tests whether an older filter can.
    stack::run(sandbox::probe_for_kill_filter);
    let result = enter();
    if let Some(denial) = stack::run(sandbox::probe_denial) {
        stack::run(|| {
            warn(denial);
            each_connection(|connection| connection.fall_back(Reason::Sandbox(denial)));
        });
    }
    result
}
