//! Memory that a process shares with all its forked descendants, its *fork tree*.
//!
//! A process shows that it holds a socket by a record lock. In a *gap* it holds the socket but has no lock: from
//! a fork until the child runs, and after it closes one of several copies. Gaps are counted here, and block
//! upgrades while they are open. They never expire.
//!
//! To tell a process that was killed in a gap from one that is stopped there, a gap also has an eventfd with a
//! lock on it, which a child inherits and the kernel drops at death. All eventfds share one inode, so any
//! relative can test for that lock.
//!
//! The second half of the memory is a cache for the scan for inline system calls.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use libc::{F_OFD_SETLK, F_RDLCK};
use once_cell::race::OnceRef;
use rsocket_sys::Descriptor;
use rsocket_sys::generation::generation;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Result, fcntl_dupfd_cloexec};

use super::locks::random_offset;
use crate::fd::tags;
use crate::runtime::local::local;
use crate::runtime::{process, sandbox};
use crate::sys::record_lock::{is_locked, set_lock};
use crate::sys::{self, shared};

/// This and the next constants are indexes into [`WORDS`].
const GAPS_OPENED: usize = 0;
/// How many member ids have been given out.
const MEMBERS: usize = 1;
/// Where the tree's locks start in the eventfd inode, which the whole host shares.
const LOCK_BASE: usize = 2;
/// Open gaps that have a lock, and those that lost it at their process's death.
const LOCKED_GAPS: usize = 3;
/// Open gaps for which no lock could be had. A process that dies in one leaves it open.
const UNLOCKED_GAPS: usize = 4;
const FIRST_CLEAN_FILE: usize = 512;

/// The shared memory. Lock-free, so a process may die at any point.
static WORDS: OnceRef<'static, [AtomicU64; 1024]> = OnceRef::new();
/// The fork generation that last asked for a [`member_id`], and the id that it got.
static MEMBER: AtomicU64 = AtomicU64::new(0);

/// Makes the mapping, which must exist before a fork for the child to share it.
pub fn map_shared_page() -> Result<()> {
    // SAFETY: zeros are valid atomics, and the mapping is never unmapped.
    let words = WORDS.get_or_try_init(|| shared::map().map(|words| unsafe { words.as_ref() }))?;
    let base = &words[LOCK_BASE];
    if base.load(SeqCst) == 0 {
        let _ = base.compare_exchange(0, random_offset() as u64 / 2 + 1, SeqCst, SeqCst);
    }
    Ok(())
}

/// Where the mapping is, for a relay, which unmaps all other shared memory.
pub fn shared_page_address() -> usize {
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

/// A number that no relative has, in any PID namespace. Call [`map_shared_page`] first.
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
pub struct GapEventfd {
    file: Descriptor,
    is_tagged: bool,
}

impl GapEventfd {
    fn take(serial: u64, fd_tags: u32) -> Option<Self> {
        if sandbox::probe_for_kill_filter() {
            return None;
        }
        let mut file = new_eventfd().ok()?;
        if !sys::is_single_threaded() {
            // Other threads must get their usual fds, and a longer table would slow every fork.
            let table_len = (file.as_raw_fd() as u32 + 2).next_power_of_two().max(64);
            file = fcntl_dupfd_cloexec(&file, table_len as i32 - 1)
                .map_or(file, Descriptor::transient);
        }
        let fd = file.as_raw_fd();
        set_lock(fd, F_OFD_SETLK, F_RDLCK, lock_range(serial, serial)).ok()?;
        let is_tagged = fd_tags != 0 && tags::get(fd) == 0;
        if is_tagged {
            tags::set(fd, fd_tags);
        }
        Some(Self { file, is_tagged })
    }
}

impl Drop for GapEventfd {
    fn drop(&mut self) {
        if self.is_tagged {
            tags::clear(self.file.as_raw_fd(), tags::PRIVATE | tags::KEEPALIVE);
        }
    }
}

/// Returns the index of the counter that the new gap is in, and its eventfd, which gets `fd_tags`.
fn open_gap(fd_tags: u32) -> (usize, Option<GapEventfd>) {
    let lock = GapEventfd::take(count(GAPS_OPENED), fd_tags);
    let counter = lock.as_ref().map_or(UNLOCKED_GAPS, |_| LOCKED_GAPS);
    add(counter, 1);
    add(GAPS_OPENED, 1);
    (counter, lock)
}

/// An open gap. Until it is dropped, no process of the tree takes itself for a socket's only holder. Open and
/// drop it under a socket's lock, which keeps forks out.
pub struct LockGap(Option<(usize, Option<GapEventfd>)>);

impl LockGap {
    pub fn open() -> Self {
        // A `vfork` child must not change the tags. Another thread's forked child closes a keepalive fd.
        let fd_tags = || match process::is_vfork_child() {
            true => 0,
            false => tags::PRIVATE | tags::KEEPALIVE,
        };
        Self(WORDS.get().map(|_| open_gap(fd_tags())))
    }
}

impl Drop for LockGap {
    fn drop(&mut self) {
        self.0.iter().for_each(|&(counter, _)| _ = add(counter, -1));
    }
}

/// Call this before a fork. The parent drops the result as soon as it has forked, and the child after
/// [`close_fork_gap`].
pub fn open_fork_gap() -> Option<GapEventfd> {
    // Only another thread could meet the descriptor.
    let is_alone = sys::is_single_threaded();
    let (counter, lock) = open_gap(if is_alone { 0 } else { tags::PRIVATE });
    local().fork_gap.set(counter);
    lock
}

/// Call this in the child, once it has taken its holder locks.
pub fn close_fork_gap() {
    if let counter @ 1.. = local().fork_gap.take() {
        add(counter, -1);
    }
}

/// Call this in the parent, with what `fork` returned. If that failed, it closes the gap.
pub fn note_fork_result(child: i64) {
    if child < 0 {
        close_fork_gap();
    }
    local().fork_gap.set(0);
}

/// A position in the sequence of gaps. No earlier gap can hide a holder of a socket that was first shared then.
#[derive(Clone, Copy)]
pub struct GapCursor(u64);

impl GapCursor {
    /// The position for a socket of any age.
    pub const START: Self = Self(0);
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

    /// The result of `check`, if no gap was open at any time while it ran.
    pub fn without_gaps<T>(self, check: impl FnOnce() -> T) -> Option<T> {
        let before = count(GAPS_OPENED);
        let result = (!self.has_open_gap()).then(check);
        result.filter(|_| count(GAPS_OPENED) == before)
    }
}
