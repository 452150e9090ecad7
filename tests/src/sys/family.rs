//! Orphans, daemons and changes of user.

use super::{Errno, Result, status};
use crate::wait_until;

const NOBODY: libc::uid_t = 65534;

/// Makes this process the parent of every descendant that loses its own.
pub fn adopt_orphans() {
    // SAFETY: takes no pointers.
    status(unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1) }).expect("prctl");
}

/// Reaps a child of any kind, if one has ended, and returns its raw status.
pub fn reap_any() -> Result<Option<libc::c_int>> {
    let mut raw = 0;
    // SAFETY: the status is a local.
    let child = unsafe { libc::waitpid(-1, &mut raw, libc::WNOHANG | libc::__WALL) };
    status(child).map(|()| (child != 0).then_some(raw))
}

/// Waits until no child is left, and requires that each of them succeeded.
#[track_caller]
pub fn outlive_all_children() {
    wait_until("every descendant has ended", || match reap_any() {
        Ok(ended) => {
            assert_eq!(ended.unwrap_or(0), 0, "a descendant's status");
            false
        }
        Err(errno) => errno == Errno(libc::ECHILD),
    });
}

/// Returns in a child, and ends the caller. The caller must have no other threads.
pub fn daemon() {
    // SAFETY: with one thread, the child inherits no lock that another holds.
    status(unsafe { libc::daemon(1, 1) }).expect("daemon");
}

pub fn is_root() -> bool {
    // SAFETY: takes no arguments.
    unsafe { libc::geteuid() == 0 }
}

/// Whether a test that needs root can run. If not, it says so past the test runner's capture.
pub fn has_root_for(what: &str) -> bool {
    if !is_root() {
        let warning = format!("WARNING: not tested, since it needs root: {what}\n");
        let _ = std::io::Write::write_all(&mut std::io::stderr(), warning.as_bytes());
    }
    is_root()
}

/// Makes root into `nobody`. Any other user makes the same calls, and stays who it is.
pub fn drop_privileges() {
    // SAFETY: the only pointer is an empty list.
    unsafe {
        let (user, group) = if is_root() {
            status(libc::setgroups(0, std::ptr::null())).expect("setgroups");
            (NOBODY, NOBODY)
        } else {
            (libc::getuid(), libc::getgid())
        };
        status(libc::setgid(group)).expect("setgid");
        status(libc::setuid(user)).expect("setuid");
    }
}
