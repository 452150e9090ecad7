//! The `poll` and `select` hooks. A wait that includes a socket on a ring goes to [`crate::poll`], and any
//! other to libc.

use std::time::Duration;
use std::{ptr, slice};

use libc::{c_int, fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};
use rustix::io::Errno;

use crate::poll::classify::Classification;
use crate::poll::select::{Sets, count_to_read, may_overrun};
use crate::poll::{classify, wait};
use crate::runtime::clock::{Deadline, MICROSECOND, Nanos};
use crate::runtime::kernel_poll::poll_allows;
use crate::runtime::signals::SignalGuard;
use crate::runtime::signals::call::WaitMask;
use crate::runtime::{clock, real};
use crate::sys::errno::{from_c, to_c};

/// Calls `wait` with the timeout as C takes it, which is null for none.
#[inline]
pub fn with_timespec<T>(timeout: Option<Nanos>, wait: impl FnOnce(*const timespec) -> T) -> T {
    let timeout = timeout.map(clock::to_c_timespec);
    wait(timeout.as_ref().map_or(ptr::null(), ptr::from_ref))
}

/// `None` for an array that the kernel will refuse.
unsafe fn entries<'a>(fds: *mut pollfd, count: nfds_t) -> Option<&'a mut [pollfd]> {
    if count == 0 {
        return Some(&mut []);
    }
    // SAFETY: the program gave this array for the length of the call.
    (!fds.is_null() && poll_allows(count))
        .then(|| unsafe { slice::from_raw_parts_mut(fds, count as usize) })
}

#[inline]
unsafe fn poll_concerns_us(fds: *mut pollfd, count: nfds_t) -> bool {
    // SAFETY: the caller vouches for the array.
    classify::may_be_needed()
        && unsafe { entries(fds, count) }
            .is_some_and(|fds| classify::is_needed(fds.iter().map(|entry| entry.fd)))
}

/// `deadline` is `None` if the timeout is one that the kernel will refuse.
unsafe fn poll_with(
    (fds, count): (*mut pollfd, nfds_t),
    deadline: Option<Deadline>,
    mask: *const sigset_t,
    kernel: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the program gave this array, and this mask if any, for the length of the call.
    let (fds, mask) = unsafe { (entries(fds, count), mask.as_ref()) };
    let (mut classes, _mask) = (Classification::default(), WaitMask::apply(mask));
    let Some((fds, mut deadline)) = fds.zip(deadline) else {
        return kernel();
    };
    classes.add_all(fds);
    if !classes.has_rings {
        return kernel();
    }
    to_c(|| wait::poll(&classes, fds, &mut deadline, mask)) as c_int
}

#[inline]
unsafe fn select_concerns_us(count: c_int, sets: [*mut fd_set; 3]) -> bool {
    // SAFETY: the program gave these sets.
    classify::may_be_needed()
        && (may_overrun(count) || unsafe { Sets::new(count, sets) }.needs_classifying())
}

unsafe fn select_with(
    (count, sets): (c_int, [*mut fd_set; 3]),
    deadline: Option<&mut Deadline>,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: the program gave these sets, and this mask if any.
    to_c(|| unsafe {
        let deadline = deadline.ok_or(Errno::INVAL)?;
        let _mask = WaitMask::apply(mask.as_ref());
        let (count, [read, write, except]) = (count_to_read(count, sets), sets);
        let sets = Sets::new(count, sets);
        let classes = sets.classify();
        // Classifying can wait for a NIC. A signal that came meanwhile must end the call, and
        // `real::pselect` would restart it.
        if classes.has_rings || SignalGuard::new().is_signalled() {
            return sets.select(&classes, deadline, mask.as_ref());
        }
        let pselect = |left| real::pselect(count, read, write, except, left, mask);
        from_c(with_timespec(deadline.left(), pselect))
    }) as c_int
}

/// Microseconds beyond a second carry over, as in the kernel.
fn from_timeval(timeout: Option<&timeval>) -> Option<Deadline> {
    let Some(timeout) = timeout else {
        return Some(Deadline::Never);
    };
    let seconds = Duration::from_secs(timeout.tv_sec.try_into().ok()?);
    let rest = Duration::from_micros(timeout.tv_usec.try_into().ok()?);
    Some(Deadline::from_duration(seconds.checked_add(rest)))
}

system_calls!(
    #[hook(only_if(poll_concerns_us(fds, count)), cancels(true))]
    fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
        let deadline = Some(Deadline::from_millis(timeout));
        poll_with((fds, count), deadline, ptr::null(), || forward!())
    }

    #[hook(only_if(poll_concerns_us(fds, count)), cancels(true))]
    fn ppoll(
        fds: *mut pollfd,
        count: nfds_t,
        timeout: *const timespec,
        mask: *const sigset_t,
    ) -> c_int {
        let deadline = Deadline::from_timespec(timeout.as_ref());
        poll_with((fds, count), deadline, mask, || forward!())
    }

    #[hook(only_if(select_concerns_us(count, [read, write, except])), cancels(true))]
    fn select(
        count: c_int,
        read: *mut fd_set,
        write: *mut fd_set,
        except: *mut fd_set,
        timeout: *mut timeval,
    ) -> c_int {
        let mut deadline = from_timeval(timeout.as_ref());
        let sets = [read, write, except];
        let ready = select_with((count, sets), deadline.as_mut(), ptr::null());
        // Linux writes the remaining time back to the timeout.
        if let Some(left) = deadline.as_mut().and_then(Deadline::left) {
            let left = clock::to_timespec(left);
            let (tv_sec, tv_usec) = (left.tv_sec, left.tv_nsec / MICROSECOND as i64);
            *timeout = timeval { tv_sec, tv_usec };
        }
        ready
    }

    #[hook(only_if(select_concerns_us(count, [read, write, except])), cancels(true))]
    fn pselect(
        count: c_int,
        read: *mut fd_set,
        write: *mut fd_set,
        except: *mut fd_set,
        timeout: *const timespec,
        mask: *const sigset_t,
    ) -> c_int {
        let mut deadline = Deadline::from_timespec(timeout.as_ref());
        select_with((count, [read, write, except]), deadline.as_mut(), mask)
    }
);
