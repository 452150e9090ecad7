//! The system calls behind libc's blocking functions, as a hook that defers signals must make them. libc's own
//! would sleep on while a deferred signal waits.
//!
//! Each makes the same system call as libc, which a seccomp filter may insist on, and returns as libc does.
#![allow(unsafe_code)]

use std::ptr;

use libc::{c_int, c_long, fd_set, nfds_t, pollfd, sigset_t, timespec};

use super::signals::call::{self, request_restart, unless_signalled};
use crate::sys::syscall::words;
use crate::sys::{self, direct, errno};

/// The size of the kernel's signal set, which is the start of libc's.
pub const MASK_BYTES: usize = 8;
#[cfg(target_arch = "x86_64")]
pub const EPOLL_WAIT: c_long = libc::SYS_epoll_wait;
#[cfg(not(target_arch = "x86_64"))]
pub const EPOLL_WAIT: c_long = libc::SYS_epoll_pwait;

const NO_TIME: timespec = timespec {
    tv_sec: 0,
    tv_nsec: 0,
};

unsafe fn uninterrupted(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> c_long {
    // SAFETY: the caller vouches for the arguments.
    unsafe { direct::syscall(number, a, b, c, d, e, f) }
}

fn ask_for_restart() -> c_long {
    errno::set(request_restart().raw_os_error());
    -1
}

/// Makes the call, or, if a signal is waiting, has the hook restarted after its handler.
pub unsafe fn or_restart(number: c_long, words: [usize; 6]) -> c_long {
    // SAFETY: the caller vouches for the arguments.
    unsafe { unless_signalled(number, words) }.unwrap_or_else(ask_for_restart)
}

/// As [`or_restart`], for a call on the socket in its first argument. One that cannot sleep is always made,
/// since the hook may have moved bytes already, and a short count would then pass for a full or empty socket.
#[inline]
pub unsafe fn restartable(number: c_long, words: [usize; 6], has_no_wait_flag: bool) -> c_long {
    // SAFETY: the caller vouches for the arguments.
    unsafe {
        unless_signalled(number, words).unwrap_or_else(|| {
            match has_no_wait_flag || sys::is_nonblocking(words[0] as c_int) {
                true => uninterrupted(number, words),
                false => ask_for_restart(),
            }
        })
    }
}

/// The program's own `close`, which sleeps if the socket lingers. A signal never skips or restarts it.
pub unsafe fn close(fd: c_int) -> c_long {
    // SAFETY: the caller vouches for the fd.
    let result = unsafe {
        let made = call::may_sleep().then(|| unless_signalled(libc::SYS_close, words![fd]));
        (made.flatten()).unwrap_or_else(|| uninterrupted(libc::SYS_close, words![fd]))
    };
    call::note_cut_short();
    result
}

pub unsafe fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_long {
    // SAFETY: the caller vouches for the argument.
    unsafe {
        match command {
            libc::F_SETLKW | libc::F_OFD_SETLKW => {
                or_restart(libc::SYS_fcntl, words![fd, command, argument])
            }
            _ => direct::fcntl(fd, command, argument).into(),
        }
    }
}

/// A `poll` or the like, which is never restarted: with a signal waiting, Linux reports what is ready or else
/// `EINTR`. `nowait` is the same call with a zero timeout and no mask.
#[inline]
unsafe fn wait(number: c_long, words: [usize; 6], nowait: (c_long, [usize; 6])) -> c_long {
    // SAFETY: the caller vouches for the arguments.
    unsafe {
        unless_signalled(number, words).unwrap_or_else(|| match uninterrupted(nowait.0, nowait.1) {
            0 => {
                errno::set(libc::EINTR);
                -1
            }
            ready => ready,
        })
    }
}

fn address_of(timeout: &mut Option<timespec>) -> *mut timespec {
    timeout.as_mut().map_or(ptr::null_mut(), ptr::from_mut)
}

pub unsafe fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_long {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller vouches for the array.
    unsafe {
        let nowait = (libc::SYS_poll, words![fds, count]);
        wait(libc::SYS_poll, words![fds, count, timeout], nowait)
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: as above.
    unsafe {
        use rsocket_sys::clock::{Deadline, to_c_timespec};
        let timeout = Deadline::from_millis(timeout).left();
        ppoll(fds, count, timeout.map(to_c_timespec), ptr::null())
    }
}

pub unsafe fn ppoll(
    fds: *mut pollfd,
    count: nfds_t,
    mut timeout: Option<timespec>,
    mask: *const sigset_t,
) -> c_long {
    let (number, mut no_time) = (libc::SYS_ppoll, NO_TIME);
    let words = words![fds, count, address_of(&mut timeout), mask, MASK_BYTES];
    let nowait = (number, words![fds, count, &raw mut no_time]);
    // SAFETY: the caller vouches for the array and the mask.
    unsafe { wait(number, words, nowait) }
}

/// `pselect`. A try with a zero timeout would clear the sets, so a signal that is waiting has the hook restarted instead.
pub unsafe fn pselect(
    count: c_int,
    [read, write, except]: [*mut fd_set; 3],
    mut timeout: Option<timespec>,
    mask: *const sigset_t,
) -> c_long {
    let (timeout, mask) = (address_of(&mut timeout), [mask as usize, MASK_BYTES]);
    let words = words![count, read, write, except, timeout, &raw const mask];
    // SAFETY: the caller vouches for the sets and the mask.
    unsafe { or_restart(libc::SYS_pselect6, words) }
}

/// As [`pselect`], in place of a `ppoll`: a signal that is waiting gives `EINTR`, and no restart.
pub unsafe fn select_in_wait(
    count: c_int,
    [read, write, except]: [*mut fd_set; 3],
    mut timeout: Option<timespec>,
    mask: *const sigset_t,
) -> c_long {
    let (mask, mut no_time) = ([mask as usize, MASK_BYTES], NO_TIME);
    let with =
        |timeout: *mut timespec, mask: usize| words![count, read, write, except, timeout, mask];
    let words = with(address_of(&mut timeout), &raw const mask as usize);
    let number = libc::SYS_pselect6;
    // SAFETY: the caller vouches for the sets and the mask.
    unsafe { wait(number, words, (number, with(&raw mut no_time, 0))) }
}

/// Returns false if a signal ended the sleep.
pub fn sleep_for(span: timespec) -> bool {
    let words = words![libc::CLOCK_MONOTONIC, 0, &raw const span];
    // SAFETY: the kernel only reads the span.
    unsafe { unless_signalled(libc::SYS_clock_nanosleep, words) == Some(0) }
}

/// `words` are those of any form of `epoll_wait`.
#[inline]
pub unsafe fn epoll(number: c_long, words: [usize; 6]) -> c_long {
    let plain = match number {
        libc::SYS_epoll_pwait2 => libc::SYS_epoll_pwait,
        other => other,
    };
    // SAFETY: the caller vouches for the array, the timeout and the mask.
    unsafe { wait(number, words, (plain, words![words[0], words[1], words[2]])) }
}
