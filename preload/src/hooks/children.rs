//! Waiting for children and for `SIGCHLD`, in a process that may have [relays](crate::share::relay::reaper) among them.
//!
//! These hooks own nothing, so a handler or a cancellation can leave them while they sleep in libc.

use std::{mem, ptr};

use libc::{
    __WALL, __WCLONE, __WNOTHREAD, P_ALL, P_PID, WCONTINUED, WEXITED, WNOHANG, WNOWAIT, WUNTRACED,
    c_int, id_t, idtype_t, pid_t, rusage, siginfo_t, sigset_t, timespec,
};
use rustix::io::Errno;

use crate::budget::has_large_rings;
use crate::runtime::clock::Deadline;
use crate::runtime::{clock, real};
use crate::share::relay::reaper;
use crate::socket::sweep::before_wait;
use crate::sys::errno;

const WAIT4_OPTIONS: c_int = WNOHANG | WUNTRACED | WCONTINUED | __WNOTHREAD;

/// Waits until `take` has got the news of one of the program's children. Returns that child's pid,
/// or else 0 or -1 as `wait4` does. `options` are `waitid`'s.
fn wait_for_any(options: c_int, mut take: impl FnMut(pid_t) -> pid_t) -> pid_t {
    let errno_before = errno::get();
    loop {
        match reaper::next_child(options) {
            // Another thread or a handler may have been quicker.
            Ok(Some(child)) => match take(child) {
                -1 if errno::get() != libc::ECHILD => return -1,
                -1 | 0 => {}
                _ => return child,
            },
            Ok(None) if options & WNOHANG != 0 => return 0,
            Ok(None) => {
                let (kind, id) = reaper::children_to_await(options);
                // SAFETY: zeros are a valid record, which libc fills.
                let slept = unsafe {
                    real::waitid(kind, id as id_t, &mut mem::zeroed(), options | WNOWAIT)
                };
                if slept < 0 && (kind == P_ALL || errno::get() != libc::ECHILD) {
                    return -1;
                }
            }
            Err(error) => {
                errno::set(Errno::raw_os_error(error));
                return -1;
            }
        }
        errno::set(errno_before);
    }
}

/// `kernel` is `wait4`, given its pid and options.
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

/// `kernel` is `waitid`, given its first two arguments and its options. It fills `info`, if that is there.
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
        // SAFETY: the kernel has just filled it.
        0 => unsafe { info.as_ref() }.map_or(child, reaper::pid_in),
        failure => failure,
    };
    let child = wait_for_any(options, take);
    if child <= 0 {
        // Linux clears the record when there is no news, as it does for a wait that fails. No process is its own child.
        errno::kept(|| {
            kernel(
                P_PID,
                crate::runtime::process::current_pid() as id_t,
                WEXITED,
            )
        });
    }
    child.min(0)
}

/// `sigtimedwait`, which goes on waiting after a signal that tells of relays alone.
unsafe fn wait_for_signal(
    set: *const sigset_t,
    info: *mut siginfo_t,
    timeout: *const timespec,
) -> c_int {
    // SAFETY: the program gave these, and zeros are a valid record.
    unsafe {
        let deadline = reaper::may_have_relays().then(|| Deadline::from_timespec(timeout.as_ref()));
        let Some(mut deadline) = deadline.flatten() else {
            return real::sigtimedwait(set, info, timeout);
        };
        let mut own = mem::zeroed();
        let info = info.as_mut().unwrap_or(&mut own);
        loop {
            let left = deadline.left().map(clock::to_c_timespec);
            let signal =
                real::sigtimedwait(set, info, left.as_ref().map_or(ptr::null(), ptr::from_ref));
            if signal < 0 || !reaper::filter_sigchld(info) {
                return signal;
            }
        }
    }
}

hooks! {
    fn wait4(pid: pid_t, status: *mut c_int, options: c_int, usage: *mut rusage) -> pid_t {
        wait4_by(pid, options, |pid, options| real::wait4(pid, status, options, usage))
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
        waitid_by((kind, id), info, options, |kind, id, options| real::waitid(kind, id, info, options))
    }

    fn sigtimedwait(set: *const sigset_t, info: *mut siginfo_t, timeout: *const timespec) -> c_int {
        wait_for_signal(set, info, timeout)
    }

    fn sigwaitinfo(set: *const sigset_t, info: *mut siginfo_t) -> c_int {
        wait_for_signal(set, info, ptr::null())
    }

    fn sigwait(set: *const sigset_t, signal: *mut c_int) -> c_int {
        let errno_before = errno::get();
        loop {
            // It wakes to shed idle connections.
            let timeout = has_large_rings().then(|| before_wait(None)).flatten().map(clock::to_c_timespec);
            match wait_for_signal(set, ptr::null_mut(), timeout.as_ref().map_or(ptr::null(), ptr::from_ref)) {
                -1 if matches!(errno::get(), libc::EINTR | libc::EAGAIN) => errno::set(errno_before),
                -1 => return errno::get(),
                received => break *signal = received,
            }
        }
        0
    }
}
