//! Prepares for calls that change a namespace, after which a relay could not be started or reached.
//!
//! A relay is the helper process that delivers unread ring bytes to a reader that no hook sees. One is
//! started before the change.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;

use libc::{CLONE_NEWNET, CLONE_NEWPID};

use super::all_sockets::relay_unread_bytes;
use crate::eligibility::namespaces::{
    self, CHANGES_UNDER_WAY, CHANGING_NAMESPACE, HAS_MOVED_THREAD,
};
use crate::registry::nic_service;
use crate::registry::table::each_connection;
use crate::runtime::{config, process, sandbox, service, stack};
use crate::stats::reason::Reason;
use crate::sys;

/// A change of namespace. No connection upgrades while it lasts.
pub struct NamespaceChange(());

impl NamespaceChange {
    /// `None` if these `clone` flags leave relays unharmed, or the caller is a `vfork` child.
    pub fn begin(flags: c_int) -> Option<Self> {
        if flags & (CLONE_NEWNET | CLONE_NEWPID) == 0 || !may_act() {
            return None;
        }
        stack::run(|| {
            let started = process::check_is_owner().then(Self::block_upgrades);
            relay_unread_bytes(CHANGING_NAMESPACE);
            started
        })
    }

    fn block_upgrades() -> Self {
        CHANGES_UNDER_WAY.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for NamespaceChange {
    fn drop(&mut self) {
        let _ = CHANGES_UNDER_WAY.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }
}

fn may_act() -> bool {
    config::is_on() && !config::is_native() && !sandbox::has_kill_filter() && !process::is_forking()
}

/// Runs `unshare` or `setns` for the namespaces that `flags` name.
pub fn changing<T: Copy + Into<i64>>(flags: c_int, call: impl FnOnce() -> T) -> T {
    let started = NamespaceChange::begin(flags);
    let result = call();
    if started.is_some() && flags & CLONE_NEWNET != 0 && result.into() == 0 {
        HAS_MOVED_THREAD.fetch_or(!sys::is_single_threaded(), SeqCst);
    }
    if started.is_some() && flags & CLONE_NEWPID != 0 && result.into() == 0 {
        stack::run(namespaces::note_new_pid_namespace);
    }
    result
}

/// Ends the service thread, before a call that the kernel refuses to a process with several threads.
pub fn end_service_thread() {
    stack::run(|| {
        if config::may_use_service() && may_act() && process::check_is_owner() {
            let _no_upgrades = NamespaceChange::block_upgrades();
            nic_service::leave_nics(CHANGING_NAMESPACE);
            service::await_end();
        }
    });
}

/// Makes a forked child fall back for good if it is in a newer PID namespace than its sockets.
pub fn leave_parent() {
    // A parent in another PID namespace has no id in this one.
    if namespaces::leave_parent() && may_act() && rustix::process::getppid().is_none() {
        each_connection(|connection| connection.fall_back(Reason::OlderThanNamespace));
    }
}
