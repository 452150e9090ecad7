//! Calls by which a process gives something up: its credentials, or system calls.
#![allow(unsafe_code)]

use crate::descriptors::each_socket;
use crate::process::owns_memory;
use crate::reason::Reason;
use crate::runtime::{config, log};
use crate::socket::{self, Native};
use crate::sys::{errno, sandbox};
use crate::{board, service};
use libc::c_long;

/// Runs a call after which the kernel refuses commands for the cards that are open.
pub fn changing_credentials<T>(change: impl FnOnce() -> T) -> T {
    if !errno::kept(|| config::may_use_service() && owns_memory()) {
        return change();
    }
    errno::kept(|| {
        each_socket(|state| state.leave_card(Reason::Interrupted("changed its credentials")))
    });
    let result = change();
    errno::kept(|| {
        service::replace_thread();
        each_socket(|state| _ = state.with_native(Native::renew_ids));
    });
    result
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
    if can_kill {
        sandbox::note_deadly_filter();
    }
    if config::is_native() || sandbox::is_deadly() || !errno::kept(owns_memory) {
        return enter();
    }
    let warn = |denial| {
        let message = format_args!("new connections stay on TCP, because {denial}");
        log::log(log::Level::Warn, message);
    };
    if can_kill {
        return sandbox::expect_deadly(|| {
            errno::kept(socket::leave_for_sandbox);
            errno::kept(board::close);
            errno::kept(|| warn(sandbox::Denial::Deadly));
            log::silence_by(enter)
        });
    }
    errno::kept(socket::leave_for_sandbox);
    let result = enter();
    if let Some(denial) = sandbox::probe() {
        errno::kept(|| {
            warn(denial);
            each_socket(|state| state.hand_back(Reason::Sandbox(denial)));
        });
    }
    result
}
