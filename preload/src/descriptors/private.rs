//! Keeps our own descriptors at the top of the allowed range, so that the program gets the numbers
//! that it would get without us.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_verbs::descriptor::Keeper;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::tags;

/// The kernel's table grows to the highest number in use, and `fork` copies it.
const HIGHEST_TOP: u64 = 1 << 16;
const STEP: RawFd = 16;
/// How far above the program's next number ours stay.
const MARGIN: RawFd = 64;

/// How far below the top ours reach, and the lowest number that gives. Both are hints, so races
/// and forks do them no harm.
static DEPTH: AtomicI32 = AtomicI32::new(STEP);
static FLOOR: AtomicI32 = AtomicI32::new(RawFd::MAX);

/// The program is taken to have had every number that a plain `fd_set` holds.
static HIGHEST_PROGRAMS: AtomicI32 = AtomicI32::new(libc::FD_SETSIZE as RawFd - 1);

pub static KEEPER: Keeper = Keeper {
    keep,
    keep_in_place: |fd| tags::set(fd, tags::PRIVATE),
    release: |fd| tags::clear(fd, tags::PRIVATE),
};

fn top() -> RawFd {
    getrlimit(Resource::Nofile)
        .current
        .map_or(HIGHEST_TOP, |limit| limit.min(HIGHEST_TOP)) as RawFd
}

/// We take at most the upper half of the range. `fd` is new, so it is the lowest number free.
fn keep(fd: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let top = top();
    let lowest = (top / 2).max(fd.as_raw_fd().saturating_add(MARGIN));
    let mut floor = (top - DEPTH.load(Relaxed)).max(lowest);
    while floor < top {
        match rustix::io::fcntl_dupfd_cloexec(fd, floor) {
            Ok(kept) if kept.as_raw_fd() < top => {
                DEPTH.store(top - floor, Relaxed);
                FLOOR.fetch_min(floor, Relaxed);
                tags::set(kept.as_raw_fd(), tags::PRIVATE);
                return Ok(kept);
            }
            // SAFETY: we own it. Dropping it would go through our `close` hook.
            Ok(beyond) => unsafe { rustix::io::close(beyond.into_raw_fd()) },
            Err(Errno::MFILE) => {}
            Err(errno) => return Err(errno.into()),
        }
        if floor == lowest {
            break;
        }
        floor = (floor - STEP).max(lowest);
    }
    Err(Errno::MFILE.into())
}

/// Whether the program, which has just been given `fd`, is about to run into ours.
pub fn is_crowded_by(fd: RawFd) -> bool {
    (0..=MARGIN / 2).contains(&FLOOR.load(Relaxed).saturating_sub(fd))
}

/// All of ours have been closed.
pub fn note_vacated() {
    DEPTH.store(STEP, Relaxed);
    FLOOR.store(RawFd::MAX, Relaxed);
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
