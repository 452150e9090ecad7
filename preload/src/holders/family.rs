//! Memory that a process shares with its forked descendants, for the moments at which a holder
//! has no lock: from a fork until the child runs, and after it closes one of several copies.
//! Its end is lent to the scan for inline calls.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use rustix::process::{Pid, WaitId, WaitIdOptions, test_kill_process, waitid};

use crate::runtime::clock::{self, MILLISECOND};
use crate::runtime::local::local;
use crate::sys::shared::SharedWords;

/// A process that has not closed its gap in this many milliseconds is taken to have died.
const LONGEST_GAP: u32 = 10_000;
const GAPS_OPENED: usize = 0;
const BEQUESTS: usize = 1;
const FIRST_SLOT: usize = 2;
const SLOTS: Range<usize> = FIRST_SLOT..512;
const PID_BITS: u32 = 22;
const PID: u64 = (1 << PID_BITS) - 1;

/// The two counts, the open gaps, and the files that are clean. Lock-free, so a member may die at any point.
static WORDS: SharedWords = SharedWords::new();

/// While one is open, no member of the family takes itself for a socket's only holder.
#[derive(Clone, Copy)]
pub struct Gap {
    slot: usize,
    /// The time, a serial number, and the process that will close it, if known. Zero is no gap.
    word: u64,
}

/// The gap of the calling thread's last fork.
pub type Birth = Cell<Gap>;

fn milliseconds() -> u32 {
    (clock::now() / MILLISECOND) as u32
}

/// Makes the mapping, which must exist before a fork for the child to share it.
pub fn found() -> rustix::io::Result<()> {
    WORDS.get_or_make().map(drop)
}

/// Where the mapping is, for a process that is letting go of its other memory.
pub fn address() -> usize {
    WORDS.get().map_or(0, |words| words.as_ptr().addr())
}

/// The files that a relative has scanned, so that a server with a process for each connection scans once.
pub fn clean_files() -> &'static [AtomicU64] {
    WORDS.get().map_or(&[], |words| &words[SLOTS.end..])
}

fn count(which: usize) -> u64 {
    WORDS.get().map_or(0, |words| words[which].load(SeqCst))
}

/// Grows whenever a new program may have got a socket.
pub fn bequests() -> u64 {
    count(BEQUESTS)
}

pub fn note_bequest() {
    WORDS
        .get()
        .inspect(|words| _ = words[BEQUESTS].fetch_add(1, SeqCst));
}

impl Gap {
    const NONE: Self = Self { slot: 0, word: 0 };
    pub fn open() -> Self {
        let Some(words) = WORDS.get() else {
            return Self::NONE;
        };
        let serial = (count(GAPS_OPENED) << PID_BITS | 1 << 31) as u32;
        let word = u64::from(milliseconds()) << 32 | u64::from(serial);
        let take = |&slot: &usize| {
            words[slot]
                .compare_exchange(0, word, SeqCst, SeqCst)
                .is_ok()
        };
        let slot = SLOTS.into_iter().find(take).unwrap_or_else(|| {
            // The new gap stands in for the oldest, which it will very likely outlast.
            let oldest = SLOTS.min_by_key(|&slot| words[slot].load(SeqCst));
            oldest
                .inspect(|&slot| words[slot].store(word, SeqCst))
                .unwrap_or(FIRST_SLOT)
        });
        words[GAPS_OPENED].fetch_add(1, SeqCst);
        Self { slot, word }
    }

    pub fn close(self) {
        self.change(0);
    }

    fn change(self, to: u64) {
        if let Some(words) = WORDS.get().filter(|_| self.word != 0) {
            let own = |word| (word & !PID == self.word).then_some(to);
            let _ = words[self.slot].fetch_update(SeqCst, SeqCst, own);
        }
    }
}

pub fn expect_child() {
    local().birth.set(Gap::open());
}

/// In the child, once it holds its locks.
pub fn note_start() {
    local().birth.get().close();
}

/// In the parent, with what `fork` returned. A child that is killed at once can then be ruled out.
pub fn note_child(child: i64) {
    let gap = local().birth.replace(Gap::NONE);
    match child {
        ..0 => gap.close(),
        0 => {}
        1.. => gap.change(gap.word | child as u64 & PID),
    }
}

fn has_ended(process: Pid) -> bool {
    let unreaped = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    test_kill_process(process) == Err(Errno::SRCH)
        || matches!(waitid(WaitId::Pid(process), unreaped), Ok(Some(_)))
}

fn is_open(slot: &AtomicU64) -> bool {
    let word = slot.load(SeqCst);
    let is_stale = || {
        milliseconds().wrapping_sub((word >> 32) as u32) > LONGEST_GAP
            || Pid::from_raw((word & PID) as i32).is_some_and(has_ended)
    };
    word != 0 && !(is_stale() && slot.compare_exchange(word, 0, SeqCst, SeqCst).is_ok())
}

/// The answer of `look`, if every holder had its lock for the whole time that it took.
pub fn while_settled<T>(look: impl FnOnce() -> T) -> Option<T> {
    let changes = || count(GAPS_OPENED) + bequests();
    let before = changes();
    if WORDS
        .get()
        .is_some_and(|words| words[SLOTS].iter().any(is_open))
    {
        return None;
    }
    Some(look()).filter(|_| changes() == before)
}
