//! The library's own calls to `poll` and the like, which ask the kernel about fds or sleep on them. They work
//! under any `RLIMIT_NOFILE`, which also limits the length of `poll`'s array.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::{pollfd, sigset_t};
use rsocket_sys::clock::{self, Nanos};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, Result};
use rustix::process::Resource;

use super::blocking::MASK_BYTES;
use super::signals::guard::SignalGuard;
use super::{blocking, poll_by_select, real};
use crate::sys::errno;
use crate::sys::rlimit::soft_limit;
use crate::sys::syscall::syscall;

/// An entry for `poll`, which skips it if `fd` is negative.
pub fn poll_entry(fd: RawFd, interest: PollFlags) -> pollfd {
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

/// Whether Linux takes an array of that length, or has taken one before.
#[inline]
pub fn poll_allows(count: libc::nfds_t) -> bool {
    let count = count as usize;
    count <= ALLOWED.load(Relaxed) || {
        let is_allowed = count <= (soft_limit(Resource::Nofile) as usize).min(i32::MAX as usize);
        ALLOWED.fetch_max(if is_allowed { count } else { 0 }, Relaxed);
        is_allowed
    }
}

/// Polls without waiting. This is no cancellation point, so a lock may be held.
pub fn poll_nowait(fds: &mut [pollfd]) -> Result<usize> {
    let no_time = Timespec::default();
    let once = |fds: &mut [pollfd]| match rustix::event::poll(for_rustix(fds), Some(&no_time)) {
        // With no time to wait, this means that nothing was ready.
        Err(Errno::INTR) => Ok(0),
        other => other,
    };
    match once(fds) {
        Err(Errno::INVAL) => {
            forget_poll_limit();
            match soft_limit(Resource::Nofile) as usize {
                0 => poll_by_select::poll_nowait(fds),
                most => fds.chunks_mut(most).map(once).sum(),
            }
        }
        other => other,
    }
}

/// As [`poll_nowait`], but waits up to `timeout`. A deferred signal does not end the wait.
pub fn poll_timeout(fds: &mut [pollfd], timeout: Option<Nanos>) {
    // The caller checks everything again, whatever ended the wait.
    let time = timeout.map(clock::to_timespec);
    if rustix::event::poll(for_rustix(fds), time.as_ref()) == Err(Errno::INVAL) {
        poll_by_select::wait_uninterrupted(fds, timeout);
        let _ = poll_nowait(fds);
    }
}

fn for_rustix(fds: &mut [pollfd]) -> &mut [PollFd<'static>] {
    // SAFETY: rustix's `PollFd` is the kernel's `pollfd`, and here goes only to the kernel.
    unsafe { &mut *(ptr::from_mut(fds) as *mut [PollFd<'_>]) }
}

/// Those of `interest` that a descriptor has, with the events that it reports unasked.
pub fn poll_one(fd: RawFd, interest: PollFlags) -> PollFlags {
    let mut fds = [poll_entry(fd, interest)];
    // A poll of one fd needs no memory, and cannot fail.
    let _ = poll_nowait(&mut fds);
    events_of(&fds[0])
}

/// Takes an epoll set's events without waiting. This is no cancellation point.
pub fn epoll_nowait(set: RawFd, events: *mut libc::epoll_event, room: usize) -> Result<usize> {
    // SAFETY: the kernel checks the array, and writes at most `room` events.
    unsafe { syscall!(libc::SYS_epoll_pwait, set, events, room, 0, 0, MASK_BYTES) }
}

/// `recv`, in which the caller may sleep as in the program's own call.
pub fn receive(fd: RawFd, into: &mut [u8], flags: libc::c_int) -> Result<usize> {
    // SAFETY: the kernel writes at most the slice.
    errno::from_c(unsafe { real::recv(fd, into.as_mut_ptr().cast(), into.len(), flags) })
}

/// Sleeps until a descriptor is ready, `timeout` passes or a signal comes, which the signal guard then
/// shows. Cancellation acts here if it would in the program's call.
pub fn sleep(
    _: &SignalGuard,
    fds: &mut [pollfd],
    timeout: Option<Nanos>,
    mask: Option<&sigset_t>,
) -> Result<usize> {
    let time = timeout.map(clock::to_c_timespec);
    let raw_mask = mask.map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the array has that length, and the mask is null or a reference.
    let returned = unsafe { blocking::ppoll(fds.as_mut_ptr(), fds.len() as _, time, raw_mask) };
    match errno::from_c(returned) {
        Err(Errno::INVAL) => {
            poll_by_select::wait(fds, timeout, mask).and_then(|()| poll_nowait(fds))
        }
        other => other,
    }
}
