//! The files on which the program may hold a POSIX record lock.
//!
//! Closing any fd of a file drops the process's locks on it, so the scan for inline system calls must
//! not open those files.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys;

/// A bit for each descriptor through which a lock has been asked for. A lock lasts only as long as
/// that descriptor, so a bit that has gone stale costs no more than a look at another file.
static LOCKERS: [AtomicU64; 64] = [const { AtomicU64::new(0) }; _];

pub fn note_record_lock(fd: RawFd) {
    let word = LOCKERS.get(fd as usize / 64);
    word.inspect(|word| _ = word.fetch_or(1 << (fd % 64), Relaxed));
}

pub(super) fn is_locked(inode: u64) -> bool {
    let words = (0..).step_by(64).zip(&LOCKERS);
    let words = words.map(|(first, word)| (first, word.load(Relaxed)));
    words
        .filter(|&(_, bits)| bits != 0)
        .flat_map(|(first, bits)| (first..first + 64).filter(move |fd| bits >> (fd % 64) & 1 != 0))
        .any(|fd| rustix::fs::fstat(sys::borrow(fd)).is_ok_and(|file| file.st_ino == inode))
}
