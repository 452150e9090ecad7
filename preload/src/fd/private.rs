//! Keeps our own descriptors at the top of the allowed range, so that the program gets the numbers
//! that it would get without us.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_sys::Descriptor;
use rsocket_sys::descriptor::Keeper;
use rustix::event::{EventfdFlags, PollFlags, eventfd};
use rustix::io::Errno;
use rustix::process::Resource;

use super::tags;
use crate::sys::getrlimit;
use crate::sys::sleep::{events_of, glance, watch};

/// The kernel's table grows to the highest number in use, and `fork` copies it.
const HIGHEST_TOP: u64 = 1 << 16;
pub const STEP: RawFd = 16;
/// How many numbers stay free below ours.
pub const HEADROOM: RawFd = 32;
/// How many must be free there for a new one of ours. The difference keeps a program whose count
/// of files wavers from costing a connection its rings at each turn.
const MARGIN: RawFd = HEADROOM + STEP;

/// How far below the top the search for a number starts, the lowest number that we may have, and
/// the lowest that we ever had. These and the next are hints, so races and forks do them no harm.
static DEPTH: AtomicI32 = AtomicI32::new(STEP);
static FLOOR: AtomicI32 = AtomicI32::new(RawFd::MAX);
static LOWEST_FLOOR: AtomicI32 = AtomicI32::new(RawFd::MAX);
/// The highest number below ours that the hooks have seen the program get.
static HIGHEST_GIVEN: AtomicI32 = AtomicI32::new(0);

/// The program is taken to have had every number that a plain `fd_set` holds.
static HIGHEST_PROGRAMS: AtomicI32 = AtomicI32::new(libc::FD_SETSIZE as RawFd - 1);

pub static KEEPER: Keeper = Keeper {
    keep,
    keep_in_place: |fd| {
        tags::set(fd, tags::PRIVATE);
        // Its sender decides when it is closed, so nobody may wait for that.
        tags::end_closing(fd);
    },
    close,
};

fn close(fd: Descriptor) {
    let number = fd.as_raw_fd();
    tags::clear(number, tags::PRIVATE);
    drop(fd);
    tags::end_closing(number);
}

/// Closes a socket that lingers for the program, whose signals and cancellation end that sleep.
pub fn close_as_the_programs(socket: Descriptor) {
    let number = std::mem::ManuallyDrop::new(socket).as_raw_fd();
    tags::clear(number, tags::PRIVATE);
    tags::end_closing(number);
    // SAFETY: we owned it, and nothing else will close it.
    unsafe { crate::runtime::sleeping::close(number) };
}

/// The first number that we may not have.
pub fn top() -> RawFd {
    getrlimit(Resource::Nofile)
        .current
        .map_or(HIGHEST_TOP, |limit| limit.min(HIGHEST_TOP)) as RawFd
}

/// We take at most the upper half of the range. `fd` is new, so it is the lowest number free.
fn keep(fd: BorrowedFd<'_>) -> io::Result<OwnedFd> {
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

/// Whether we could keep `count` more descriptors. Near the limit it finds out by trying.
pub fn has_spare(count: RawFd) -> bool {
    let top = top();
    let lowest = (top / 2).max(HIGHEST_GIVEN.load(Relaxed) + 1 + MARGIN);
    floor().min(top) - count >= lowest
        || eventfd(0, EventfdFlags::CLOEXEC).is_ok_and(|trial| {
            let trial = Descriptor::transient(trial);
            let copies: io::Result<Vec<_>> = (0..count).map(|_| trial.kept_copy()).collect();
            copies.is_ok()
        })
}

/// How many of these numbers are not open.
fn count_free(numbers: Range<RawFd>) -> RawFd {
    let mut fds: Vec<_> = numbers.map(|fd| watch(fd, PollFlags::empty())).collect();
    let _ = glance(&mut fds);
    let is_free = |fd: &&libc::pollfd| events_of(fd).contains(PollFlags::NVAL);
    fds.iter().filter(is_free).count() as RawFd
}

/// How many of the `count` numbers below `end` are not open.
pub fn count_free_below(end: RawFd, count: RawFd) -> RawFd {
    let start = (end - count).max(0);
    let free = count_free(start..end);
    if free == end - start {
        HIGHEST_GIVEN.fetch_min(start - 1, Relaxed);
    }
    free
}

#[inline(always)]
pub fn floor() -> RawFd {
    FLOOR.load(Relaxed)
}

/// Records that the program has been given `fd`. Returns whether that has eaten into the headroom.
#[inline(always)]
pub fn note_given(fd: RawFd) -> bool {
    if fd > HIGHEST_GIVEN.load(Relaxed) {
        HIGHEST_GIVEN.store(fd, Relaxed);
    }
    fd >= floor() - HEADROOM
}

/// Whether `count` more descriptors could bring the program to ours.
#[inline]
pub fn is_near(count: RawFd) -> bool {
    floor() - count <= HIGHEST_GIVEN.load(Relaxed)
}

#[inline]
pub fn may_have_been_ours(fd: RawFd) -> bool {
    (LOWEST_FLOOR.load(Relaxed)..=tags::highest_private()).contains(&fd)
        || tags::get(fd) & tags::PRIVATE != 0
}

fn tagged(numbers: Range<RawFd>, is_wanted: fn(u32) -> bool) -> impl Iterator<Item = RawFd> {
    let start = numbers.start.max(LOWEST_FLOOR.load(Relaxed));
    (start..numbers.end.min(tags::highest_private() + 1))
        .filter(move |&fd| is_wanted(tags::get(fd)))
}

/// Ours among `numbers`, in order.
pub fn within(numbers: Range<RawFd>) -> impl Iterator<Item = RawFd> {
    tagged(numbers, |tags| tags & tags::PRIVATE != 0)
}

/// Those that still have an owner which could be asked for them.
pub fn held_within(numbers: Range<RawFd>) -> impl Iterator<Item = RawFd> {
    tagged(numbers, |tags| {
        tags & (tags::PRIVATE | tags::GHOST | tags::CLOSING) == tags::PRIVATE
    })
}

/// Waits for the threads that have been woken to close any of these numbers. That takes only their
/// turn on a processor, as a lock does.
pub fn await_closing(numbers: Range<RawFd>) {
    tagged(numbers, |tags| tags & tags::CLOSING != 0).for_each(tags::await_closing);
}

/// All that can be closed among `numbers` has been, or is about to be.
pub fn note_released(numbers: Range<RawFd>) {
    // New ones go as high as they can, so that those which every connection needs are the last to go.
    DEPTH.store(STEP, Relaxed);
    let floor = floor();
    if numbers.contains(&floor) {
        let closing = tagged(floor..numbers.end, |tags| tags & tags::CLOSING != 0);
        let lowest = closing.chain(within(numbers.end..RawFd::MAX)).next();
        let _ = FLOOR.compare_exchange(floor, lowest.unwrap_or(RawFd::MAX), Relaxed, Relaxed);
    }
}

/// No descriptor is at this number or above, unless the program has lowered its limit since.
pub fn hard_limit() -> RawFd {
    let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    limit.min(RawFd::MAX as u64) as RawFd
}

/// How long the kernel's table of descriptors would be without ours, as far as we have seen.
pub fn programs_table_length() -> RawFd {
    let highest = tags::highest_tracked().max(HIGHEST_PROGRAMS.load(Relaxed));
    (highest as u32 + 1)
        .next_power_of_two()
        .min(RawFd::MAX as u32) as RawFd
}

#[inline(always)]
pub fn is_unseen_height(fd: RawFd) -> bool {
    fd > HIGHEST_PROGRAMS.load(Relaxed)
}

/// The program has had a file at this number.
pub fn note_programs(fd: RawFd) {
    if is_unseen_height(fd) {
        HIGHEST_PROGRAMS.fetch_max(fd, Relaxed);
    }
}
