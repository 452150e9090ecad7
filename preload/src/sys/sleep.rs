//! Asking the kernel about descriptors, and sleeping on them.

use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::{pollfd, sigset_t};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, Result};
use rustix::process::Resource;

use super::{errno, select};
use crate::runtime::clock::{self, Nanos};
use crate::runtime::real;
use crate::runtime::signals::Shield;
use crate::runtime::sleeping::{self, MASK_BYTES};
use crate::sys::getrlimit;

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

/// A length of array that `poll` has been seen to take. It is only a hint, so a fork cannot spoil it.
static ALLOWED: AtomicUsize = AtomicUsize::new(0);

/// Call this when `RLIMIT_NOFILE` may have been lowered.
pub fn forget_poll_limit() {
    ALLOWED.store(0, Relaxed);
}

fn most_entries() -> usize {
    getrlimit(Resource::Nofile)
        .current
        .map_or(usize::MAX, |limit| limit as usize)
}

/// Whether Linux takes an array of that length, or has taken one before.
#[inline]
pub fn poll_allows(count: libc::nfds_t) -> bool {
    let count = count as usize;
    count <= ALLOWED.load(Relaxed) || {
        let is_allowed = count <= most_entries().min(i32::MAX as usize);
        ALLOWED.fetch_max(if is_allowed { count } else { 0 }, Relaxed);
        is_allowed
    }
}

/// Polls without waiting. It is no cancellation point, so a lock may be held.
pub fn glance(fds: &mut [pollfd]) -> Result<usize> {
    let once =
        |fds: &mut [pollfd]| match rustix::event::poll(for_rustix(fds), Some(&Timespec::default()))
        {
            // With no time to wait, this means that nothing was ready.
            Err(Errno::INTR) => Ok(0),
            other => other,
        };
    match once(fds) {
        Err(Errno::INVAL) => {
            forget_poll_limit();
            match most_entries() {
                0 => select::poll_nowait(fds),
                most => fds.chunks_mut(most).map(once).sum(),
            }
        }
        other => other,
    }
}

/// As [`glance`], but waits.
pub fn doze(fds: &mut [pollfd], timeout: Option<Nanos>) {
    // The caller looks at everything again, whatever ended the wait.
    let time = timeout.map(clock::to_timespec);
    if rustix::event::poll(for_rustix(fds), time.as_ref()) == Err(Errno::INVAL) {
        select::wait_uninterrupted(fds, timeout);
        let _ = glance(fds);
    }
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
pub fn epoll_glance(set: RawFd, events: *mut libc::epoll_event, room: usize) -> Result<usize> {
    let (set, start) = (set as usize, events as usize);
    // SAFETY: the kernel checks the array, and writes at most `room` events.
    errno::from_c(unsafe {
        real::syscall(libc::SYS_epoll_pwait, set, start, room, 0, 0, MASK_BYTES)
    })
}

/// `recv`, in which the caller may sleep as in the program's own call.
pub fn receive(fd: RawFd, into: &mut [u8], flags: libc::c_int) -> Result<usize> {
    // SAFETY: the kernel writes at most the slice.
    errno::from_c(unsafe { real::recv(fd, into.as_mut_ptr().cast(), into.len(), flags) })
}

/// Sleeps until a descriptor is ready, `timeout` passes or a signal comes, which the shield then
/// shows. Cancellation acts here if it would in the program's call.
pub fn sleep(
    _: &Shield,
    fds: &mut [pollfd],
    timeout: Option<Nanos>,
    mask: Option<&sigset_t>,
) -> Result<usize> {
    match ppoll(fds, timeout, mask) {
        Err(Errno::INVAL) => select::wait(fds, timeout, mask).and_then(|()| glance(fds)),
        other => other,
    }
}

fn ppoll(fds: &mut [pollfd], timeout: Option<Nanos>, mask: Option<&sigset_t>) -> Result<usize> {
    let (timeout, mask) = (
        timeout.map(clock::to_c_timespec),
        mask.map_or(ptr::null(), ptr::from_ref),
    );
    // SAFETY: the array has that length, and the mask is a reference.
    errno::from_c(unsafe { sleeping::ppoll(fds.as_mut_ptr(), fds.len() as _, timeout, mask) })
}
