//! Keeps the library's *private* fds at the top of the allowed range, so that the program's own files get the
//! fds that they would get without the library. Some *headroom* stays free between the two.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_sys::Descriptor;
use rsocket_sys::descriptor::FdPlacement;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::process::Resource;

use super::{open, tags};
use crate::sys::rlimit::soft_limit;

/// Private fds stay below this: the kernel's table grows to the highest fd in use, and `fork` copies it.
const HIGHEST_TOP: u64 = 1 << 16;
/// The range of private fds grows downwards by this many at a time.
pub const STEP: RawFd = 16;
/// How many fds stay free below the private ones.
pub const HEADROOM: RawFd = 32;
/// How many must be free there before a new private fd is made. It is more than the headroom, or a program whose
/// count of files wavers would cost a connection its rings at each turn.
const MARGIN: RawFd = HEADROOM + STEP;

/// How far below the top the search for a free fd starts. All these statics are hints, so races and forks do
/// them no harm.
static DEPTH: AtomicI32 = AtomicI32::new(STEP);
/// No private fd is below this. `LOWEST_FLOOR` is the lowest that it has ever been.
static FLOOR: AtomicI32 = AtomicI32::new(RawFd::MAX);
static LOWEST_FLOOR: AtomicI32 = AtomicI32::new(RawFd::MAX);
/// The highest fd below the private ones that the hooks have seen the program get.
static HIGHEST_SEEN: AtomicI32 = AtomicI32::new(0);

/// The highest fd that the program has had. Every fd that a plain `fd_set` holds is counted.
static HIGHEST_IN_PROGRAM_TABLE: AtomicI32 = AtomicI32::new(libc::FD_SETSIZE as RawFd - 1);

/// Tells the other crates' `Descriptor` how to make and close a private fd.
pub static PLACEMENT: FdPlacement = FdPlacement {
    relocate,
    pin: |fd| {
        tags::set(fd, tags::PRIVATE);
        // A peer sent this fd and decides when it is closed, so nobody may wait for that.
        tags::end_closing(fd);
    },
    close,
};

fn close(fd: Descriptor) {
    let raw = fd.as_raw_fd();
    tags::clear(raw, tags::PRIVATE);
    drop(fd);
    tags::end_closing(raw);
}

/// Closes a socket with `SO_LINGER` on the program's behalf: its signals and cancellation end the sleep.
pub fn close_lingering(socket: Descriptor) {
    let raw = std::mem::ManuallyDrop::new(socket).as_raw_fd();
    tags::clear(raw, tags::PRIVATE);
    tags::end_closing(raw);
    // SAFETY: we owned it, and nothing else will close it.
    unsafe { crate::runtime::blocking::close(raw) };
}

/// For a forked child: closes a private fd whose owner was another thread, and so is never dropped.
pub fn close_orphan(fd: RawFd) {
    tags::clear(fd, tags::PRIVATE | tags::KEEPALIVE);
    // SAFETY: nothing uses or closes it again.
    unsafe { rustix::io::close(fd) }
}

/// One more than the highest fd that may be private.
pub fn top() -> RawFd {
    soft_limit(Resource::Nofile).min(HIGHEST_TOP) as RawFd
}

/// Copies `fd` into the private range, which is at most the upper half. `fd` is new, and so the lowest free.
fn relocate(fd: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let top = top();
    let lowest = (top / 2).max(fd.as_raw_fd().saturating_add(1 + MARGIN));
    let mut floor = (top - DEPTH.load(Relaxed)).max(lowest);
    while floor < top {
        let has_room = floor >= self::floor() || count_free(floor - MARGIN..floor) == MARGIN;
        match has_room.then(|| rustix::io::fcntl_dupfd_cloexec(fd, floor)) {
            Some(Ok(kept)) if kept.as_raw_fd() < top => {
                DEPTH.store(top - floor, Relaxed);
                FLOOR.fetch_min(floor, Relaxed);
                LOWEST_FLOOR.fetch_min(floor, Relaxed);
                tags::set(kept.as_raw_fd(), tags::PRIVATE);
                return Ok(kept);
            }
            // SAFETY: we own it. Dropping it would go through our `close` hook.
            Some(Ok(beyond)) => unsafe { rustix::io::close(beyond.into_raw_fd()) },
            None | Some(Err(Errno::MFILE)) => {}
            Some(Err(errno)) => return Err(errno.into()),
        }
        if floor == lowest {
            break;
        }
        floor = (floor - STEP).max(lowest);
    }
    Err(Errno::MFILE.into())
}

/// Whether `count` more private fds could be made. Near the limit it finds out by opening that many.
pub fn probe_spare(count: RawFd) -> bool {
    let top = top();
    let lowest = (top / 2).max(HIGHEST_SEEN.load(Relaxed) + 1 + MARGIN);
    floor().min(top) - count >= lowest
        || eventfd(0, EventfdFlags::CLOEXEC).is_ok_and(|trial| {
            let trial = Descriptor::transient(trial);
            let copies: io::Result<Vec<_>> = (0..count).map(|_| trial.long_lived_copy()).collect();
            copies.is_ok()
        })
}

fn count_free(range: Range<RawFd>) -> RawFd {
    (range.len() - open::within(range).count()) as RawFd
}

/// How many of the `count` fds below `end` are free. If all are, it lowers the record of the program's highest.
pub fn count_free_below(end: RawFd, count: RawFd) -> RawFd {
    let start = (end - count).max(0);
    let free = count_free(start..end);
    if free == end - start {
        HIGHEST_SEEN.fetch_min(start - 1, Relaxed);
    }
    free
}

#[inline(always)]
pub fn floor() -> RawFd {
    FLOOR.load(Relaxed)
}

/// Records that the program has been given `fd`. Returns whether that has eaten into the headroom.
#[inline(always)]
pub fn note_new_program_fd(fd: RawFd) -> bool {
    if fd > HIGHEST_SEEN.load(Relaxed) {
        HIGHEST_SEEN.store(fd, Relaxed);
    }
    fd >= floor() - HEADROOM
}

/// Whether `count` more fds could bring the program up to the private ones.
#[inline]
pub fn is_near(count: RawFd) -> bool {
    floor() - count <= HIGHEST_SEEN.load(Relaxed)
}

#[inline]
pub fn may_have_been_ours(fd: RawFd) -> bool {
    (LOWEST_FLOOR.load(Relaxed)..=tags::highest_private()).contains(&fd)
        || tags::get(fd) & tags::PRIVATE != 0
}

fn tagged(range: Range<RawFd>, is_wanted: fn(u32) -> bool) -> impl Iterator<Item = RawFd> {
    let start = range.start.max(LOWEST_FLOOR.load(Relaxed));
    (start..range.end.min(tags::highest_private() + 1)).filter(move |&fd| is_wanted(tags::get(fd)))
}

/// The private fds in `range`, in order.
pub fn within(range: Range<RawFd>) -> impl Iterator<Item = RawFd> {
    tagged(range, |tags| tags & tags::PRIVATE != 0)
}

/// The private fds in `range` whose owner could be asked to close them.
pub fn releasable_within(range: Range<RawFd>) -> impl Iterator<Item = RawFd> {
    const RELEVANT: u32 = tags::PRIVATE | tags::KEEPALIVE | tags::CLOSING;
    tagged(range, |tags| tags & RELEVANT == tags::PRIVATE)
}

/// Waits for the threads that have been woken to close any fd in `range`. Like a lock, that takes only until
/// they are scheduled.
pub fn await_closing(range: Range<RawFd>) {
    tagged(range, |tags| tags & tags::CLOSING != 0).for_each(tags::await_closing);
}

/// Raises the floor, once every private fd in `range` that can be closed has been, or is about to be.
pub fn note_released(range: Range<RawFd>) {
    // New private fds go as high as they can, so that those which every connection needs are the last to go.
    DEPTH.store(STEP, Relaxed);
    let floor = floor();
    if range.contains(&floor) {
        let closing = tagged(floor..range.end, |tags| tags & tags::CLOSING != 0);
        let lowest = closing.chain(within(range.end..RawFd::MAX)).next();
        let _ = FLOOR.compare_exchange(floor, lowest.unwrap_or(RawFd::MAX), Relaxed, Relaxed);
    }
}

/// How long the kernel's fd table would be without the private fds, as far as the hooks have seen.
pub fn program_table_length() -> RawFd {
    let highest = tags::highest_tracked().max(HIGHEST_IN_PROGRAM_TABLE.load(Relaxed));
    let length = (highest as u32 + 1).next_power_of_two();
    length.min(RawFd::MAX as u32) as RawFd
}

#[inline(always)]
pub fn is_beyond_program_table(fd: RawFd) -> bool {
    fd > HIGHEST_IN_PROGRAM_TABLE.load(Relaxed)
}

/// Records that the program has had a file at `fd`, for [`program_table_length`].
pub fn extend_program_table(fd: RawFd) {
    if is_beyond_program_table(fd) {
        HIGHEST_IN_PROGRAM_TABLE.fetch_max(fd, Relaxed);
    }
}
