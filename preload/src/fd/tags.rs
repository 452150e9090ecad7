//! One word for each descriptor: what it is, and how many threads are polling it in the kernel.
//!
//! `poll` and `select` look here alone, so that plain sockets cost them no lock. A socket starts
//! to be read from its ring only while no thread sleeps on it where a ring could not wake it.
//! Everything is atomic, and so safe under signals; a forked child clears the counts.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicI32, AtomicU32};

use rustix::io::Errno;
use rustix::thread::futex;

use super::pages::Pages;

pub const SOCKET: u32 = 1 << 31;
pub const EPOLL_SET: u32 = 1 << 30;
/// It is ours, and the program does not know of it.
pub const PRIVATE: u32 = 1 << 29;
/// The kernel alone cannot say whether it is readable.
pub const RING: u32 = 1 << 28;
/// It is an io_uring, whose submission queue we read.
pub const QUEUE: u32 = 1 << 27;
/// It is a socket in native mode, of which the kernel knows nothing.
pub const NATIVE: u32 = 1 << 26;
/// It is ours, and keeps a closed socket open for the calls that are waiting on it.
pub const GHOST: u32 = 1 << 25;
/// It is a doorbell whose rings are gone, and the last thread that sleeps on it closes it.
pub const CLOSING: u32 = 1 << 24;
/// It is a listening socket.
pub const LISTENER: u32 = 1 << 23;
/// It is a TCP socket that has had rings, and may have them still.
pub const UPGRADED: u32 = 1 << 22;
/// It has an entry in one of the table's indexers.
pub const TRACKED: u32 = SOCKET | LISTENER | EPOLL_SET | QUEUE;
const POLLERS: u32 = UPGRADED - 1;

static TAGS: Pages<AtomicU32> = Pages::new();
static HIGHEST_TRACKED: AtomicI32 = AtomicI32::new(-1);
static HIGHEST_PRIVATE: AtomicI32 = AtomicI32::new(-1);

#[inline(always)]
pub fn get(fd: RawFd) -> u32 {
    TAGS.get(fd).map_or(0, |word| word.load(Acquire))
}

pub fn set(fd: RawFd, tags: u32) {
    if let Some(word) = TAGS.get_or_make(fd) {
        let highest = if tags & PRIVATE == 0 {
            &HIGHEST_TRACKED
        } else {
            &HIGHEST_PRIVATE
        };
        highest.fetch_max(fd, Relaxed);
        word.fetch_or(tags, AcqRel);
    }
}

pub fn clear(fd: RawFd, tags: u32) {
    if let Some(word) = TAGS.get(fd) {
        word.fetch_and(!tags, AcqRel);
    }
}

/// The highest number that a socket or an epoll set has had.
pub fn highest_tracked() -> RawFd {
    HIGHEST_TRACKED.load(Relaxed)
}

/// The descriptors that have any of `tags`, in order.
pub fn having(tags: u32) -> impl Iterator<Item = RawFd> {
    let private = if tags & PRIVATE == 0 {
        -1
    } else {
        HIGHEST_PRIVATE.load(Relaxed)
    };
    let words = TAGS.iter(highest_tracked().max(private));
    words
        .filter(move |(_, word)| word.load(Acquire) & tags != 0)
        .map(|(fd, _)| fd)
}

/// Sets [`RING`], unless a thread is polling `fd` in the kernel.
pub fn try_set_ring(fd: RawFd) -> bool {
    let unpolled = |tags| (tags & POLLERS == 0).then_some(tags | RING);
    TAGS.get(fd)
        .is_some_and(|word| word.fetch_update(AcqRel, Acquire, unpolled).is_ok())
}

/// Counts the caller as polling `fd` in the kernel, unless it has [`RING`].
pub fn try_enter(fd: RawFd) -> bool {
    let plain = |tags| (tags & RING == 0).then(|| tags + 1);
    TAGS.get(fd)
        .is_some_and(|word| word.fetch_update(AcqRel, Acquire, plain).is_ok())
}

pub fn leave(fd: RawFd) {
    if let Some(word) = TAGS.get(fd) {
        // The count is zero already if a signal handler forked during the poll.
        let _ = word.fetch_update(AcqRel, Acquire, |tags| {
            (tags & POLLERS != 0).then(|| tags - 1)
        });
    }
}

/// For a forked child, which has none of the other threads.
pub fn forget_pollers() {
    having(POLLERS).for_each(|fd| clear(fd, POLLERS));
}

/// Waits until `fd` has lost [`CLOSING`]. It gives up on a thread that a debugger has stopped.
pub fn await_closing(fd: RawFd) {
    const PATIENCE: futex::Timespec = futex::Timespec {
        tv_sec: 1,
        tv_nsec: 0,
    };
    while let Some(word) = TAGS.get(fd)
        && let tags = word.load(Acquire)
        && tags & CLOSING != 0
    {
        if futex::wait(word, futex::Flags::PRIVATE, tags, Some(&PATIENCE)) == Err(Errno::TIMEDOUT) {
            end_closing(fd);
        }
    }
}

pub fn end_closing(fd: RawFd) {
    if let Some(word) = TAGS.get(fd)
        && word.fetch_and(!CLOSING, AcqRel) & CLOSING != 0
    {
        let _ = futex::wake(word, futex::Flags::PRIVATE, i32::MAX as u32);
    }
}

#[inline(always)]
pub fn highest_private() -> RawFd {
    HIGHEST_PRIVATE.load(Relaxed)
}

#[inline(always)]
pub fn has_had_private() -> bool {
    highest_private() >= 0
}
