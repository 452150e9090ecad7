//! Emulates `poll` with `select`, for more entries than `RLIMIT_NOFILE` lets `poll` take.
//!
//! A program may lower that limit to zero and go on using the fds that it has.
#![allow(unsafe_code)]

use std::ptr;

use libc::{
    POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, POLLRDHUP, POLLRDNORM, POLLWRNORM, c_int, c_ulong,
    fd_set, pollfd, sigset_t,
};
use rsocket_core::engine::wait::select::WORD_BITS;
use rsocket_sys::clock::{self, MILLISECOND, Nanos};
use rustix::io::{Errno, Result, fcntl_getfd, ioctl_fionread};

use super::{blocking, sandbox};
use crate::sys::syscall::syscall;
use crate::sys::{borrow, errno, tcp};

/// What each of the three sets stands for.
const EVENTS: [i16; 3] = [POLLIN | POLLRDNORM, POLLOUT | POLLWRNORM, POLLPRI];
/// How often a sleep ends, for the caller to check what `select` cannot wait for.
const RECHECK: Nanos = 10 * MILLISECOND;

struct Sets {
    count: c_int,
    words: [Vec<c_ulong>; 3],
}

impl Sets {
    fn new(fds: &[pollfd], interest: impl Fn(&pollfd) -> i16) -> Self {
        let is_wanted = |entry: &&pollfd| entry.fd >= 0 && interest(entry) != 0;
        let wanted = || fds.iter().filter(is_wanted);
        let highest = wanted().map(|entry| entry.fd).max();
        let count = highest.map_or(0, |fd| fd.saturating_add(1));
        let words = EVENTS.map(|events| {
            let mut words = vec![0; (count as usize).div_ceil(WORD_BITS)];
            for entry in wanted().filter(|entry| interest(entry) & events != 0) {
                words[entry.fd as usize / WORD_BITS] |= 1 << (entry.fd as usize % WORD_BITS);
            }
            words
        });
        Self { count, words }
    }

    fn events(&self, fd: usize) -> i16 {
        let has = |words: &[c_ulong]| {
            (words.get(fd / WORD_BITS)).is_some_and(|word| word >> (fd % WORD_BITS) & 1 != 0)
        };
        let sets = self.words.iter().zip(EVENTS);
        let sets = sets.filter(|(words, _)| has(words));
        sets.fold(0, |all, (_, events)| all | events)
    }

    fn pointers(&mut self) -> Result<[*mut fd_set; 3]> {
        if sandbox::may_have_kill_filter() {
            return Err(Errno::PERM);
        }
        Ok(self.words.each_mut().map(|words| words.as_mut_ptr().cast()))
    }

    /// This is no cancellation point.
    fn select(&mut self, timeout: Option<Nanos>) -> Result<usize> {
        let [read, write, except] = self.pointers()?;
        let mut timeout = timeout.map(clock::to_c_timespec);
        let timeout = timeout.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
        // SAFETY: each set has `count` bits, and the timeout is null or a local.
        unsafe { syscall!(libc::SYS_pselect6, self.count, read, write, except, timeout) }
    }
}

/// As `poll` with a zero timeout, except that an error shows only as the other events that come with it.
#[cold]
pub fn poll_nowait(fds: &mut [pollfd]) -> Result<usize> {
    let interest = |entry: &pollfd| match entry.revents {
        POLLNVAL => 0,
        _ if entry.events & POLLRDHUP != 0 => entry.events | POLLIN,
        _ => entry.events,
    };
    fds.iter_mut().for_each(|entry| entry.revents = 0);
    let sets = loop {
        let mut sets = Sets::new(fds, interest);
        match sets.select(Some(0)) {
            Ok(_) => break sets,
            // With no time to wait, this means that nothing was ready.
            Err(Errno::INTR) => break Sets::new(&[], interest),
            Err(Errno::BADF) => (fds.iter_mut())
                .filter(|entry| entry.fd >= 0 && fcntl_getfd(borrow(entry.fd)).is_err())
                .map(|entry| entry.revents = POLLNVAL)
                .last()
                .ok_or(Errno::BADF)?,
            Err(errno) => return Err(errno),
        }
    };
    for entry in fds.iter_mut().filter(|entry| entry.fd >= 0) {
        let events = sets.events(entry.fd as usize);
        entry.revents |= events & entry.events;
        if events & POLLIN != 0 && entry.events & POLLRDHUP != 0 {
            entry.revents |= hang_ups(entry.fd);
        }
    }
    Ok(fds.iter().filter(|entry| entry.revents != 0).count())
}

/// The hang-up events of a readable socket. A Unix socket shows its hang-up only once it has been drained.
fn hang_ups(fd: c_int) -> i16 {
    match tcp::info(fd).map(|info| info.state) {
        Ok(tcp::CLOSE_WAIT) => POLLRDHUP,
        Ok(tcp::CLOSED | tcp::LAST_ACK | tcp::CLOSING) => POLLRDHUP | POLLHUP,
        Err(_) if ioctl_fionread(borrow(fd)) == Ok(0) => POLLRDHUP | POLLHUP,
        _ => 0,
    }
}

fn until_recheck(timeout: Option<Nanos>) -> Option<Nanos> {
    Some(timeout.unwrap_or(RECHECK).min(RECHECK))
}

/// The sets and the timeout of a sleep on `fds`.
fn prepare(fds: &[pollfd], timeout: Option<Nanos>) -> (Sets, Option<Nanos>) {
    let is_unseen =
        |entry: &pollfd| entry.fd >= 0 && EVENTS.iter().all(|set| entry.events & set == 0);
    let timeout = match fds.iter().any(is_unseen) {
        true => until_recheck(timeout),
        false => timeout,
    };
    (Sets::new(fds, |entry| entry.events), timeout)
}

/// Sleeps as `ppoll` would in a guarded thread, but may end early, and reports no events.
#[cold]
pub fn wait(fds: &[pollfd], timeout: Option<Nanos>, mask: Option<&sigset_t>) -> Result<()> {
    let (mut sets, timeout) = prepare(fds, timeout);
    let mask = mask.map_or(ptr::null(), ptr::from_ref);
    let slept = sets.pointers().and_then(|pointers| {
        let timeout = timeout.map(clock::to_c_timespec);
        // SAFETY: each set has `count` bits, and the mask is null or a reference.
        errno::from_c(unsafe { blocking::select_in_wait(sets.count, pointers, timeout, mask) })
    });
    match slept {
        Ok(_) | Err(Errno::BADF) => Ok(()),
        Err(Errno::INTR) => Err(Errno::INTR),
        // A sandbox denies `select`.
        Err(_) => {
            let timeout = until_recheck(timeout).map(clock::to_c_timespec);
            // SAFETY: there are no entries, and the mask is null or a reference.
            errno::from_c(unsafe { blocking::ppoll(ptr::null_mut(), 0, timeout, mask) }).map(drop)
        }
    }
}

/// As [`wait`], for a caller that may hold a lock.
#[cold]
pub fn wait_uninterrupted(fds: &[pollfd], timeout: Option<Nanos>) {
    let (mut sets, timeout) = prepare(fds, timeout);
    if !matches!(sets.select(timeout), Ok(_) | Err(Errno::BADF)) {
        let timeout = until_recheck(timeout).map(clock::to_timespec);
        let _ = rustix::event::poll(&mut [], timeout.as_ref());
    }
}
