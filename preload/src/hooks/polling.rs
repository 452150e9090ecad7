//! `poll` and `select`.

use std::cell::Cell;
use std::slice;

use libc::{c_int, fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};

use crate::descriptors::{private, tags};
use crate::runtime::clock::{self, Deadline, MICROSECOND};
use crate::runtime::real;
use crate::sys::errno::{self, to_c};
use crate::wait::census::Census;
use crate::wait::poll;
use crate::wait::select::{Sets, WORD_BITS};

/// `deadline` is `None` if the time-out is one that the kernel will refuse.
unsafe fn poll_with(
    fds: *mut pollfd,
    count: nfds_t,
    deadline: Option<Deadline>,
    mask: *const sigset_t,
    kernel: impl FnOnce() -> c_int,
) -> c_int {
    let is_usable = !fds.is_null() && count <= c_int::MAX as nfds_t && tags::highest_tracked() >= 0;
    let Some(mut deadline) = deadline.filter(|_| is_usable) else {
        return kernel();
    };
    // SAFETY: the program gave this array, and this mask if any, for the length of the call.
    let (fds, mask) = unsafe {
        (
            slice::from_raw_parts_mut(fds, count as usize),
            mask.as_ref(),
        )
    };
    let mut census = Census::default();
    errno::kept(|| {
        fds.iter()
            .for_each(|entry| census.add(entry.fd, poll::wants_input(entry)))
    });
    if !census.has_rings {
        return kernel();
    }
    to_c(|| poll::poll(&census, fds, &mut deadline, mask)) as c_int
}

/// `kernel` takes the count. Returns the result, and whether it was the kernel's.
unsafe fn select_with(
    count: c_int,
    sets: [*mut fd_set; 3],
    deadline: Option<&mut Deadline>,
    mask: *const sigset_t,
    kernel: impl FnOnce(c_int) -> c_int,
) -> (c_int, bool) {
    let count = private::select_count(count);
    let Some(deadline) = deadline.filter(|_| count > 0) else {
        return (kernel(count), true);
    };
    let words = |set: *mut fd_set| match set.is_null() {
        true => &[][..],
        // SAFETY: the program gave a set that reaches to `count`.
        false => unsafe {
            slice::from_raw_parts(set.cast::<Cell<_>>(), (count as usize).div_ceil(WORD_BITS))
        },
    };
    let sets = Sets {
        sets: sets.map(words),
        count,
    };
    let census = errno::kept(|| sets.census());
    if !census.has_rings {
        return (kernel(count), true);
    }
    // SAFETY: the program gave this mask, if any.
    (
        to_c(|| sets.select(&census, deadline, unsafe { mask.as_ref() })) as c_int,
        false,
    )
}

/// Microseconds beyond a second carry over, as in the kernel.
fn from_timeval(timeout: Option<&timeval>) -> Option<Deadline> {
    let Some(timeout) = timeout else {
        return Some(Deadline::Never);
    };
    let seconds = std::time::Duration::from_secs(timeout.tv_sec.try_into().ok()?);
    let rest = std::time::Duration::from_micros(timeout.tv_usec.try_into().ok()?);
    Some(Deadline::from_duration(seconds.checked_add(rest)))
}

hooks! {
    fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
        let deadline = Some(Deadline::from_millis(timeout));
        poll_with(fds, count, deadline, std::ptr::null(), || real::poll(fds, count, timeout))
    }

    fn ppoll(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int {
        let deadline = Deadline::from_timespec(timeout.as_ref());
        poll_with(fds, count, deadline, mask, || real::ppoll(fds, count, timeout, mask))
    }

    fn select(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int {
        let mut deadline = from_timeval(timeout.as_ref());
        let kernel = |count| real::select(count, read, write, except, timeout);
        let (ready, used_kernel) = select_with(count, [read, write, except], deadline.as_mut(), std::ptr::null(), kernel);
        // Linux leaves the time that was left in the time-out.
        if !used_kernel && let Some(left) = deadline.as_mut().and_then(Deadline::left) {
            let left = clock::to_timespec(left);
            *timeout = timeval { tv_sec: left.tv_sec, tv_usec: left.tv_nsec / MICROSECOND as i64 };
        }
        ready
    }

    fn pselect(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int {
        let mut deadline = Deadline::from_timespec(timeout.as_ref());
        let kernel = |count| real::pselect(count, read, write, except, timeout, mask);
        select_with(count, [read, write, except], deadline.as_mut(), mask, kernel).0
    }
}
