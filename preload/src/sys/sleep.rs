//! Asking the kernel about descriptors, and sleeping on them.

use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use libc::{c_int, c_long, pollfd, sigset_t};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, Result};

use super::errno;
use crate::runtime::clock::{self, Nanos};
use crate::runtime::local::local;
use crate::runtime::real;
use crate::runtime::signals::Shield;

/// The size of the kernel's signal set, which is the start of libc's.
const MASK_BYTES: usize = 8;

/// A negative `fd` is skipped.
pub fn watch(fd: RawFd, interest: PollFlags) -> pollfd {
    pollfd {
        fd,
        events: interest.bits() as i16,
        revents: 0,
    }
}

pub fn events_of(watched: &pollfd) -> PollFlags {
    PollFlags::from_bits_retain(watched.revents as u16)
}

/// Polls without waiting. It is no cancellation point, so a lock may be held.
pub fn glance(fds: &mut [pollfd]) -> Result<usize> {
    match rustix::event::poll(for_rustix(fds), Some(&Timespec::default())) {
        // With no time to wait, this means that nothing was ready.
        Err(Errno::INTR) => Ok(0),
        other => other,
    }
}

/// As [`glance`], but waits.
pub fn doze(fds: &mut [pollfd], timeout: Option<Nanos>) {
    // The caller looks at everything again, whatever ended the wait.
    let _ = rustix::event::poll(for_rustix(fds), timeout.map(clock::to_timespec).as_ref());
}

fn for_rustix(fds: &mut [pollfd]) -> &mut [PollFd<'static>] {
    // SAFETY: rustix's `PollFd` is the kernel's `pollfd`, and here goes only to the kernel.
    unsafe { &mut *(ptr::from_mut(fds) as *mut [PollFd<'_>]) }
}

/// Those of `interest` that a descriptor has, with the events that it reports unasked.
pub fn glance_at(fd: RawFd, interest: PollFlags) -> PollFlags {
    let mut fds = [watch(fd, interest)];
    // With one descriptor it needs no memory, and cannot fail.
    let _ = glance(&mut fds);
    events_of(&fds[0])
}

/// Takes an epoll set's events without waiting. It is no cancellation point either.
pub fn epoll_glance(set: RawFd, events: &mut [libc::epoll_event]) -> Result<usize> {
    let (set, start, room) = (set as usize, events.as_mut_ptr() as usize, events.len());
    // SAFETY: the kernel writes at most `room` events.
    errno::from_c(unsafe {
        real::syscall(libc::SYS_epoll_pwait, set, start, room, 0, 0, MASK_BYTES)
    })
}

/// Sleeps until a descriptor is ready, `timeout` passes or a signal comes, which the shield then
/// shows. It is a cancellation point.
pub fn sleep(
    shield: &Shield,
    fds: &mut [pollfd],
    timeout: Option<Nanos>,
    mask: Option<&sigset_t>,
) -> Result<usize> {
    let place = local().signals.timeout.get();
    let forever = Timespec {
        tv_sec: i64::MAX,
        tv_nsec: 0,
    };
    // SAFETY: the place is this thread's, and no reference to it is ever held. `ppoll` gets valid
    // pointers, with the length of `fds`.
    errno::from_c(unsafe {
        place.write_volatile(timeout.map_or(forever, clock::to_timespec));
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        // A mask decides for itself: the kernel delivers again whatever it lets in.
        if shield.is_signalled() && mask.is_none() {
            place.write_volatile(Timespec::default());
        }
        cancellable_ppoll(
            fds.as_mut_ptr(),
            fds.len(),
            place,
            mask.map_or(ptr::null(), ptr::from_ref),
        )
    })
}

/// libc's `ppoll` would copy the time-out, and miss the trampoline's change to it. Cancellation can
/// unwind from any instruction here, so this frame must have nothing to drop.
#[inline(never)]
unsafe fn cancellable_ppoll(
    fds: *mut pollfd,
    count: usize,
    timeout: *mut Timespec,
    mask: *const sigset_t,
) -> c_long {
    const ASYNCHRONOUS: c_int = 1;
    unsafe extern "C-unwind" {
        fn pthread_setcanceltype(kind: c_int, previous: *mut c_int) -> c_int;
    }
    let (fds, timeout, mask) = (fds as usize, timeout as usize, mask as usize);
    let mut previous = 0;
    // SAFETY: the caller vouches for the pointers. Only the system call can be cancelled.
    unsafe {
        pthread_setcanceltype(ASYNCHRONOUS, &mut previous);
        let ready = real::syscall(libc::SYS_ppoll, fds, count, timeout, mask, MASK_BYTES, 0);
        pthread_setcanceltype(previous, &mut previous);
        ready
    }
}

/// Runs a wait that takes a signal mask behind a shield, and then the handlers that it was owed.
#[inline]
pub fn shielded(
    mask: Option<&sigset_t>,
    wait: impl FnOnce(&Shield) -> Result<usize>,
) -> Result<usize> {
    let defers_to_mask = &local().signals.defers_to_mask;
    defers_to_mask.store(mask.is_some(), Relaxed);
    let shield = Shield::raise();
    let result = wait(&shield);
    defers_to_mask.store(false, Relaxed);
    drop(shield);
    if let (Err(Errno::INTR), Some(mask)) = (result, mask) {
        // Some may be blocked outside the wait.
        let no_time = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: there are no descriptors, and the other two pointers are references.
        unsafe { real::ppoll(ptr::null_mut(), 0, &no_time, mask) };
    }
    result
}
