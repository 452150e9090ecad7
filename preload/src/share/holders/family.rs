//! Memory that a process shares with its forked descendants, for the *gaps* in which a holder has
//! no lock: from a fork until the child runs, and after it closes one of several copies.
//! Its end is lent to the scan for inline calls.
//!
//! A gap is counted here, and never expires. To tell a process that was killed in a gap from one
//! that is stopped there, the gap also has an eventfd with a lock on it, which a child inherits and
//! the kernel drops at death. All eventfds share one inode, so any relative can look for that lock.

use std::cell::Cell;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use libc::{F_OFD_SETLK, F_RDLCK};
use rsocket_sys::Descriptor;
use rsocket_sys::generation::generation;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Result, fcntl_dupfd_cloexec};

use crate::fd::tags;
use crate::runtime::local::local;
use crate::runtime::process;
use crate::sys::records::{is_locked, random_offset, set_lock};
use crate::sys::shared::SharedWords;
use crate::sys::{self, sandbox};

const GAPS_OPENED: usize = 0;
const MEMBERS: usize = 2;
/// Where the family's locks start in the inode that the whole host shares.
const LOCK_BASE: usize = 3;
/// Open gaps that have a lock, and those that lost it at their process's death.
const LOCKED_GAPS: usize = 4;
/// Open gaps for which no lock could be had. A death in one leaves it open.
const UNLOCKED_GAPS: usize = 5;
const FIRST_CLEAN_FILE: usize = 512;

/// The counts, and the files that are clean. Lock-free, so a member may die at any point.
static WORDS: SharedWords = SharedWords::new();
/// The generation that last asked for a [`member_id`], and the id that it got.
static MEMBER: AtomicU64 = AtomicU64::new(0);

/// Makes the mapping, which must exist before a fork for the child to share it.
pub fn found() -> Result<()> {
    let base = &WORDS.get_or_make()?[LOCK_BASE];
    if base.load(SeqCst) == 0 {
        let _ = base.compare_exchange(0, random_offset() as u64 / 2 + 1, SeqCst, SeqCst);
    }
    Ok(())
}

/// Where the mapping is, for a process that is letting go of its other memory.
pub fn address() -> usize {
    WORDS.get().map_or(0, |words| words.as_ptr().addr())
}

/// The files that a relative has scanned, so that a server with a process for each connection scans once.
pub fn clean_files() -> &'static [AtomicU64] {
    WORDS.get().map_or(&[], |words| &words[FIRST_CLEAN_FILE..])
}

fn count(which: usize) -> u64 {
    WORDS.get().map_or(0, |words| words[which].load(SeqCst))
}

/// Returns the count as it was before.
fn add(which: usize, step: i64) -> u64 {
    let add = |words: &[AtomicU64; _]| words[which].fetch_add(step as u64, SeqCst);
    WORDS.get().map_or(0, add)
}

/// A number that no relative has, in any PID namespace. Call [`found`] first.
pub fn member_id() -> u32 {
    let own = u64::from(generation());
    let renew = |known| (known >> 32 != own).then(|| own << 32 | add(MEMBERS, 1) & 0xffff_ffff);
    let _ = MEMBER.fetch_update(SeqCst, SeqCst, renew);
    MEMBER.load(SeqCst) as u32
}

fn new_eventfd() -> Result<Descriptor> {
    eventfd(0, EventfdFlags::CLOEXEC).map(Descriptor::transient)
}

fn lock_range(first: u64, last: u64) -> Range<i64> {
    let base = count(LOCK_BASE);
    (base + first) as i64..(base + last) as i64 + 1
}

/// An eventfd that holds a gap's lock.
pub struct GapLock {
    file: Descriptor,
    is_tagged: bool,
}

impl GapLock {
    fn take(serial: u64, tagged: u32) -> Option<Self> {
        if sandbox::may_kill() {
            return None;
        }
        let mut file = new_eventfd().ok()?;
        if !sys::is_single_threaded() {
            // Other threads must get their usual numbers, and a longer table would slow every fork.
            let table_len = (file.as_raw_fd() as u32 + 2).next_power_of_two().max(64);
            file = fcntl_dupfd_cloexec(&file, table_len as i32 - 1)
                .map_or(file, Descriptor::transient);
        }
        let fd = file.as_raw_fd();
        set_lock(fd, F_OFD_SETLK, F_RDLCK, lock_range(serial, serial)).ok()?;
        let is_tagged = tagged != 0 && tags::get(fd) == 0;
        if is_tagged {
            tags::set(fd, tagged);
        }
        Some(Self { file, is_tagged })
    }
}

impl Drop for GapLock {
    fn drop(&mut self) {
        if self.is_tagged {
            tags::clear(self.file.as_raw_fd(), tags::PRIVATE | tags::GHOST);
        }
    }
}

/// Returns the count that the new gap is in, and its lock.
fn open_gap(tagged: u32) -> (usize, Option<GapLock>) {
    let lock = GapLock::take(count(GAPS_OPENED), tagged);
    let counter = if lock.is_some() {
        LOCKED_GAPS
    } else {
        UNLOCKED_GAPS
    };
    add(counter, 1);
    add(GAPS_OPENED, 1);
    (counter, lock)
}

/// While one is open, no member of the family takes itself for a socket's only holder. Open and
/// close it under a socket's lock, which keeps forks out.
pub struct Gap(Option<(usize, Option<GapLock>)>);

impl Gap {
    pub fn open() -> Self {
        // The tags are not a `vfork` child's to change. Another thread's forked child closes a ghost.
        let tagged = || {
            if process::is_guest() {
                0
            } else {
                tags::PRIVATE | tags::GHOST
            }
        };
        Self(WORDS.get().map(|_| open_gap(tagged())))
    }
}

impl Drop for Gap {
    fn drop(&mut self) {
        self.0.iter().for_each(|&(counter, _)| _ = add(counter, -1));
    }
}

/// The count that the gap of the calling thread's fork is in, or zero.
pub type Birth = Cell<usize>;

/// The parent drops the result as soon as it has forked, and the child after [`note_start`].
pub fn expect_child() -> Option<GapLock> {
    // Only another thread could meet the descriptor.
    let tagged = if sys::is_single_threaded() {
        0
    } else {
        tags::PRIVATE
    };
    let (counter, lock) = open_gap(tagged);
    local().birth.set(counter);
    lock
}

/// In the child, once it holds its locks.
pub fn note_start() {
    if let counter @ 1.. = local().birth.take() {
        add(counter, -1);
    }
}

/// In the parent, with what `fork` returned.
pub fn note_child(child: i64) {
    if child < 0 {
        note_start();
    }
    local().birth.set(0);
}

/// A point in the family's history. No gap that opened earlier can hide a holder of a socket that was first shared then.
#[derive(Clone, Copy)]
pub struct Epoch(u64);

impl Epoch {
    pub fn now() -> Self {
        Self(count(GAPS_OPENED))
    }

    /// Whether a live process may be in a gap that opened since.
    pub fn has_open_gap(self) -> bool {
        let has_lock = || -> Result<bool> {
            let (probe, witness) = (new_eventfd()?, new_eventfd()?);
            // A kernel that gave each eventfd its own inode would hide every lock.
            set_lock(witness.as_raw_fd(), F_OFD_SETLK, F_RDLCK, 0..1)?;
            let gaps = lock_range(self.0, count(GAPS_OPENED));
            Ok(!is_locked(probe.as_raw_fd(), 0..1) || is_locked(probe.as_raw_fd(), gaps))
        };
        count(UNLOCKED_GAPS) != 0 || count(LOCKED_GAPS) != 0 && has_lock() != Ok(false)
    }

    /// The answer of `look`, if every holder had its lock for the whole time that it took.
    pub fn while_settled<T>(self, look: impl FnOnce() -> T) -> Option<T> {
        let before = count(GAPS_OPENED);
        (!self.has_open_gap())
            .then(look)
            .filter(|_| count(GAPS_OPENED) == before)
    }
}

/// As [`Epoch::while_settled`], for a socket of any age.
pub fn while_settled<T>(look: impl FnOnce() -> T) -> Option<T> {
    Epoch(0).while_settled(look)
}
