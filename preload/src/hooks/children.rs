//! The `wait` and `sigwait` families. The library's helper processes, its
//! [relays](crate::share::relay::reaper), may be children of the program, which must not see them end.
//!
//! These hooks own nothing, so a handler or a cancellation can leave them while they sleep in libc.

use std::{mem, ptr};

use libc::{
    __WALL, __WCLONE, __WNOTHREAD, EAGAIN, EINTR, P_ALL, P_PID, WCONTINUED, WEXITED, WNOHANG,
    WNOWAIT, WUNTRACED, c_int, id_t, idtype_t, pid_t, rusage, siginfo_t, sigset_t, timespec,
};

use super::polling::with_timespec;
use crate::budget::has_large_rings;
use crate::runtime::clock::Deadline;
use crate::runtime::{process, real};
use crate::share::relay::reaper;
use crate::socket::sweep::before_wait;
use crate::sys::errno;

const WAIT4_OPTIONS: c_int = WNOHANG | WUNTRACED | WCONTINUED | __WNOTHREAD;

/// Waits until `take` has collected a state change of one of the program's own children. Returns that child's
/// pid, or else 0 or -1 as `wait4` does. `options` are `waitid`'s.
fn wait_for_any(options: c_int, mut take: impl FnMut(pid_t) -> pid_t) -> pid_t {
    let errno_before = errno::get();
    loop {
        match reaper::next_child(options) {
            // Another thread or a signal handler may have collected this child first.
            Ok(Some(child)) => match take(child) {
                -1 if errno::get() != libc::ECHILD => return -1,
                -1 | 0 => {}
                _ => return child,
            },
            Ok(None) if options & WNOHANG != 0 => return 0,
            Ok(None) => {
                let (kind, id) = reaper::children_to_await(options);
                // SAFETY: zeros are a valid record.
                let mut info = unsafe { mem::zeroed() };
                // SAFETY: libc only fills that record.
                let slept = unsafe { real::waitid(kind, id as id_t, &mut info, options | WNOWAIT) };
                if slept < 0 && (kind == P_ALL || errno::get() != libc::ECHILD) {
                    return -1;
                }
            }
            Err(error) => return errno::to_c(|| Err(error)) as pid_t,
        }
        errno::set(errno_before);
    }
}

/// Runs `wait4` with the relays hidden. `kernel` makes the real call with a pid and options.
pub fn wait4_by(pid: pid_t, options: c_int, kernel: impl Fn(pid_t, c_int) -> pid_t) -> pid_t {
    if !reaper::may_have_relays() {
        kernel(pid, options)
    } else if pid == -1 && options & !WAIT4_OPTIONS == 0 {
        wait_for_any(options | WEXITED, |child| kernel(child, options | WNOHANG))
    } else {
        let child = kernel(pid, options);
        if child > 0 && options & (__WALL | __WCLONE) == 0 {
            reaper::reap_ended();
        }
        child
    }
}

/// Runs `waitid` with the relays hidden. `kernel` makes the real call with an id type, an id and options, and
/// fills `info` unless that is null.
pub unsafe fn waitid_by(
    (kind, id): (idtype_t, id_t),
    info: *mut siginfo_t,
    options: c_int,
    kernel: impl Fn(idtype_t, id_t, c_int) -> c_int,
) -> c_int {
    if !reaper::may_have_relays() || options & (__WALL | __WCLONE) != 0 {
        return kernel(kind, id, options);
    } else if kind != P_ALL {
        let result = kernel(kind, id, options);
        if result == 0 && options & WNOHANG == 0 {
            reaper::reap_ended();
        }
        return result;
    }
    let take = |child| match kernel(P_PID, child as id_t, options | WNOHANG) {
        // SAFETY: the kernel has just filled `info`, unless it is null.
        0 => unsafe { info.as_ref() }.map_or(child, reaper::pid_in),
        failure => failure,
    };
    let child = wait_for_any(options, take);
    if child <= 0 {
        // Linux clears `info` when no child has changed state. A wait for our own pid fails, and clears it too.
        errno::kept(|| kernel(P_PID, process::current_pid() as id_t, WEXITED));
    }
    child.min(0)
}

hooks!(
    fn wait4(pid: pid_t, status: *mut c_int, options: c_int, usage: *mut rusage) -> pid_t {
        let kernel = |pid, options| real::wait4(pid, status, options, usage);
        wait4_by(pid, options, kernel)
    }

    fn wait3(status: *mut c_int, options: c_int, usage: *mut rusage) -> pid_t {
        wait4(-1, status, options, usage)
    }

    fn waitpid(pid: pid_t, status: *mut c_int, options: c_int) -> pid_t {
        wait4(pid, status, options, ptr::null_mut())
    }

    fn wait(status: *mut c_int) -> pid_t {
        wait4(-1, status, 0, ptr::null_mut())
    }

    fn waitid(kind: idtype_t, id: id_t, info: *mut siginfo_t, options: c_int) -> c_int {
        let kernel = |kind, id, options| real::waitid(kind, id, info, options);
        waitid_by((kind, id), info, options, kernel)
    }

    /// Goes on waiting after a `SIGCHLD` that only relays have caused.
    fn sigtimedwait(set: *const sigset_t, info: *mut siginfo_t, timeout: *const timespec) -> c_int {
        let deadline = reaper::may_have_relays().then(|| Deadline::from_timespec(timeout.as_ref()));
        let Some(mut deadline) = deadline.flatten() else {
            return forward!();
        };
        let mut own = mem::zeroed();
        let info = info.as_mut().unwrap_or(&mut own);
        loop {
            let signal = with_timespec(deadline.left(), |left| real::sigtimedwait(set, info, left));
            if signal < 0 || !reaper::filter_sigchld(info) {
                return signal;
            }
        }
    }

    fn sigwaitinfo(set: *const sigset_t, info: *mut siginfo_t) -> c_int {
        sigtimedwait(set, info, ptr::null())
    }

    fn sigwait(set: *const sigset_t, signal: *mut c_int) -> c_int {
        let errno_before = errno::get();
        loop {
            // The wait wakes now and then, so that idle connections can free their rings.
            let timeout = has_large_rings().then(|| before_wait(None)).flatten();
            match with_timespec(timeout, |left| sigtimedwait(set, ptr::null_mut(), left)) {
                -1 if matches!(errno::get(), EINTR | EAGAIN) => errno::set(errno_before),
                -1 => return errno::get(),
                received => break *signal = received,
            }
        }
        0
    }
);
