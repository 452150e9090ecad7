//! A few bytes that are attached to an open file, for every process that has it to read.
//!
//! They are the offsets of open-file-description locks, so they last exactly as long as the file,
//! and only a holder of the file can change them.

use std::ops::Range;
use std::os::fd::RawFd;

use rustix::io::Result;

use super::{errno, records};
use crate::runtime::real;

/// The bytes that one lock carries.
pub const WORD: usize = 6;
/// Twice a word's range, since the kernel would merge locks that touch.
const SLOT: i64 = 2 << (8 * WORD);
/// The last offsets that a file has, far beyond the holders' locks.
const OFFSETS: Range<i64> = i64::MAX - 32 * SLOT..i64::MAX;

fn slots(first: usize) -> impl Iterator<Item = i64> {
    OFFSETS.step_by(SLOT as usize).skip(first)
}

/// `bytes` are whole words.
pub fn write(fd: RawFd, first_slot: usize, bytes: &[u8]) -> Result<()> {
    let start = OFFSETS.start + first_slot as i64 * SLOT;
    let old = start..start + (bytes.len() / WORD) as i64 * SLOT;
    records::set_lock(fd, libc::F_OFD_SETLK, libc::F_UNLCK, old)?;
    for (slot, word) in slots(first_slot).zip(bytes.chunks(WORD)) {
        let mut value = [0; 8];
        value[..WORD].copy_from_slice(word);
        let offset = slot + i64::from_le_bytes(value);
        records::set_lock(fd, libc::F_OFD_SETLK, libc::F_RDLCK, offset..offset + 1)?;
    }
    Ok(())
}

/// Fills `bytes`, which are whole words, unless one of their slots is empty.
pub fn read(fd: RawFd, first_slot: usize, bytes: &mut [u8]) -> Option<()> {
    for (slot, word) in slots(first_slot).zip(bytes.chunks_mut(WORD)) {
        let mut lock = libc::flock {
            l_type: libc::F_WRLCK as _,
            l_whence: libc::SEEK_SET as _,
            l_start: slot,
            l_len: SLOT,
            l_pid: 0,
        };
        // SAFETY: the command takes a pointer to such a record.
        errno::from_c(unsafe { real::fcntl(fd, libc::F_GETLK, &raw mut lock as usize) }).ok()?;
        // An empty slot leaves the record's length as it was.
        let value = (lock.l_len == 1).then(|| lock.l_start - slot)?;
        word.copy_from_slice(&value.to_le_bytes()[..WORD]);
    }
    Some(())
}

pub fn erase(fd: RawFd) {
    // It fails only where locks do not work, and then nothing was written.
    let _ = records::set_lock(fd, libc::F_OFD_SETLK, libc::F_UNLCK, OFFSETS);
}
