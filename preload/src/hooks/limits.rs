//! Changes to the process's resource limits, and locks on its memory.

use libc::{c_int, pid_t, rlimit};

use crate::lifecycle::{limits, memory_limits};
use crate::runtime::{kernel_poll, process, real, sandbox, stack};
use crate::sys::errno::to_c;

/// Runs a call that gives process `pid`, or the caller if that is zero, the limit at `new`, unless that is null.
pub unsafe fn set_limit<T>(
    pid: pid_t,
    resource: u32,
    new: *const rlimit,
    kernel: impl FnOnce() -> T,
) -> T {
    let is_own = || pid == 0 || !sandbox::may_have_kill_filter() && pid == process::current_pid();
    // SAFETY: the program gave this limit, if any.
    match unsafe { new.as_ref() } {
        Some(&new) if new.rlim_cur <= new.rlim_max && is_own() => changing(resource, new, kernel),
        _ => kernel(),
    }
}

/// Every change that the process makes to its own limits passes through here. The caller may be a
/// `vfork` child, and `change` may fail.
#[inline(never)]
fn changing<T>(resource: u32, new: rlimit, change: impl FnOnce() -> T) -> T {
    let result = limits::setting(resource, new, change);
    kernel_poll::forget_poll_limit();
    memory_limits::note_new_limit(resource);
    result
}

hooks! {
    fn mlockall(flags: c_int) -> c_int {
        to_c(|| stack::run(|| memory_limits::lock_all(flags)).map(|()| 0)) as c_int
    }

    fn setrlimit(resource: u32, new: *const rlimit) -> c_int {
        set_limit(0, resource, new, || real::setrlimit(resource, new))
    }

    fn prlimit(pid: pid_t, resource: u32, new: *const rlimit, old: *mut rlimit) -> c_int {
        set_limit(pid, resource, new, || real::prlimit(pid, resource, new, old))
    }
}
