//! A *label*: a few bytes that are attached to an open file, which every process that has the file can read.
//!
//! The bytes are stored as the offsets of open-file-description locks, so they last exactly as long as the file,
//! and only a process that has the file can change them. Each *slot* is a range of offsets that stores one word.

use std::ops::Range;
use std::os::fd::RawFd;

use rustix::io::Result;

use super::record_lock;

/// The bytes that one lock carries.
pub const WORD: usize = 6;
/// Twice a word's range, since the kernel would merge locks that touch.
const SLOT: i64 = 2 << (8 * WORD);
/// The last offsets that a file has, far beyond the holders' locks.
const OFFSETS: Range<i64> = i64::MAX - 32 * SLOT..i64::MAX;

fn slots(first: usize) -> impl Iterator<Item = i64> {
    OFFSETS.step_by(SLOT as usize).skip(first)
}

/// Stores `bytes`, which are whole words, from `first_slot` on.
pub fn write(fd: RawFd, first_slot: usize, bytes: &[u8]) -> Result<()> {
    let start = OFFSETS.start + first_slot as i64 * SLOT;
    let old = start..start + (bytes.len() / WORD) as i64 * SLOT;
    record_lock::set_lock(fd, libc::F_OFD_SETLK, libc::F_UNLCK, old)?;
    for (slot, word) in slots(first_slot).zip(bytes.chunks(WORD)) {
        let mut value = [0; 8];
        value[..WORD].copy_from_slice(word);
        let offset = slot + i64::from_le_bytes(value);
        record_lock::set_lock(fd, libc::F_OFD_SETLK, libc::F_RDLCK, offset..offset + 1)?;
    }
    Ok(())
}

/// Fills `bytes`, which are whole words, unless one of their slots is empty.
pub fn read(fd: RawFd, first_slot: usize, bytes: &mut [u8]) -> Option<()> {
    for (slot, word) in slots(first_slot).zip(bytes.chunks_mut(WORD)) {
        let lock = record_lock::find_lock(fd, slot..slot + SLOT).ok()??;
        let value = (lock.l_len == 1).then(|| lock.l_start - slot)?;
        word.copy_from_slice(&value.to_le_bytes()[..WORD]);
    }
    Some(())
}

pub fn erase(fd: RawFd) {
    // This fails only where locks do not work, and then nothing was written.
    let _ = record_lock::set_lock(fd, libc::F_OFD_SETLK, libc::F_UNLCK, OFFSETS);
}
