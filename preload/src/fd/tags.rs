//! One word for each fd: *tag* bits that say what it is, and a count of threads polling it in the kernel.
//!
//! `poll` and `select` read only this word, so that plain sockets cost them no lock. A ring cannot wake a thread
//! that polls in the kernel, so a socket starts to read from its ring only while the count is zero. Everything
//! is atomic, and so safe under signals; a forked child clears the counts.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicI32, AtomicU32};

use rsocket_sys::clock;
use rustix::io::Errno;
use rustix::thread::futex;

use super::pages::PagedArray;

pub const SOCKET: u32 = 1 << 31;
pub const EPOLL_SET: u32 = 1 << 30;
/// The library's own fd, which the program does not know of.
pub const PRIVATE: u32 = 1 << 29;
/// A socket that may have bytes on a ring, so the kernel alone cannot say whether it is readable.
pub const RING: u32 = 1 << 28;
/// An io_uring, whose submission queue the hooks read.
pub const IO_URING: u32 = 1 << 27;
/// A socket in native mode, whose connection the kernel knows nothing of.
pub const NATIVE: u32 = 1 << 26;
/// A private fd that keeps a closed socket open for the calls that are still waiting on it.
pub const KEEPALIVE: u32 = 1 << 25;
/// A doorbell (the fd by which a peer wakes us) whose rings are gone. The last thread asleep on it closes it.
pub const CLOSING: u32 = 1 << 24;
/// A listening socket.
pub const LISTENER: u32 = 1 << 23;
/// A TCP socket that has had rings, and may have them still.
pub const UPGRADED: u32 = 1 << 22;
/// The fd has an object in one of the [`FdMap`](crate::fd::FdMap)s.
pub const TRACKED: u32 = SOCKET | LISTENER | EPOLL_SET | IO_URING;
const POLLERS: u32 = UPGRADED - 1;

static TAGS: PagedArray<AtomicU32> = PagedArray::new();
static HIGHEST_TRACKED: AtomicI32 = AtomicI32::new(-1);
static HIGHEST_PRIVATE: AtomicI32 = AtomicI32::new(-1);

#[inline(always)]
pub fn get(fd: RawFd) -> u32 {
    TAGS.get(fd).map_or(0, |word| word.load(Acquire))
}

pub fn set(fd: RawFd, tags: u32) {
    if let Some(word) = TAGS.get_or_make(fd) {
        match tags & PRIVATE {
            0 => HIGHEST_TRACKED.fetch_max(fd, Relaxed),
            _ => HIGHEST_PRIVATE.fetch_max(fd, Relaxed),
        };
        word.fetch_or(tags, AcqRel);
    }
}

pub fn clear(fd: RawFd, tags: u32) {
    if let Some(word) = TAGS.get(fd) {
        word.fetch_and(!tags, AcqRel);
    }
}

/// The highest fd that has had a tag and was not private.
pub fn highest_tracked() -> RawFd {
    HIGHEST_TRACKED.load(Relaxed)
}

/// The descriptors that have any of `tags`, in order.
pub fn fds_with(tags: u32) -> impl Iterator<Item = RawFd> {
    let words = TAGS.iter(match tags & PRIVATE {
        0 => highest_tracked(),
        _ => highest_tracked().max(highest_private()),
    });
    words.filter_map(move |(fd, word)| (word.load(Acquire) & tags != 0).then_some(fd))
}

/// Replaces the fd's word unless `change` gives `None`, and returns whether it did.
fn update(fd: RawFd, change: impl FnMut(u32) -> Option<u32>) -> bool {
    let word = TAGS.get(fd);
    word.is_some_and(|word| word.fetch_update(AcqRel, Acquire, change).is_ok())
}

/// Sets [`RING`], unless a thread is polling `fd` in the kernel.
pub fn try_set_ring(fd: RawFd) -> bool {
    update(fd, |tags| (tags & POLLERS == 0).then_some(tags | RING))
}

/// Counts the caller as polling `fd` in the kernel, unless it has [`RING`].
pub fn try_add_poller(fd: RawFd) -> bool {
    update(fd, |tags| (tags & RING == 0).then(|| tags + 1))
}

pub fn remove_poller(fd: RawFd) {
    // The count is zero already if a signal handler forked during the poll.
    update(fd, |tags| (tags & POLLERS != 0).then(|| tags - 1));
}

/// For a forked child, which has none of the other threads.
pub fn forget_pollers() {
    fds_with(POLLERS).for_each(|fd| clear(fd, POLLERS));
}

/// Waits until `fd` has lost [`CLOSING`]. After a second it clears the tag itself, since a debugger may have
/// stopped the closing thread.
pub fn await_closing(fd: RawFd) {
    let timeout = clock::to_timespec(clock::SECOND);
    while let Some(word) = TAGS.get(fd)
        && let tags = word.load(Acquire)
        && tags & CLOSING != 0
    {
        if futex::wait(word, futex::Flags::PRIVATE, tags, Some(&timeout)) == Err(Errno::TIMEDOUT) {
            end_closing(fd);
        }
    }
}

/// Clears [`CLOSING`], and wakes the threads in [`await_closing`].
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
