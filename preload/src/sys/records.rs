//! Record locks on byte ranges.

use std::ops::Range;
use std::os::fd::RawFd;

use libc::c_int;
use rustix::io::Result;
use rustix::rand::{GetRandomFlags, getrandom};

use super::{errno, sandbox};
use crate::runtime::{clock, real};

fn control(fd: RawFd, command: c_int, kind: c_int, bytes: Range<i64>) -> Result<c_int> {
    let mut lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: bytes.start,
        l_len: bytes.end - bytes.start,
        l_pid: 0,
    };
    // SAFETY: each lock command takes a pointer to such a record.
    errno::from_c(unsafe { real::fcntl(fd, command, &raw mut lock as usize) })?;
    Ok(lock.l_type.into())
}

/// An offset below 2^62, for locks on an inode that unrelated processes use too.
pub fn random_offset() -> i64 {
    // The time, spread over all the bits, serves if there is no randomness to be had.
    let mut bytes = clock::now()
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .to_le_bytes();
    if !sandbox::has_met_deadly_filter() {
        let _ = getrandom(&mut bytes[..], GetRandomFlags::NONBLOCK);
    }
    (u64::from_le_bytes(bytes) >> 2) as i64
}

/// `command` is `F_SETLK` or `F_OFD_SETLK`.
pub fn set_lock(fd: RawFd, command: c_int, kind: c_int, bytes: Range<i64>) -> Result<()> {
    control(fd, command, kind, bytes).map(drop)
}

/// Whether the file, or another process, has a lock there. It is true if the kernel will not say.
pub fn is_locked(fd: RawFd, bytes: Range<i64>) -> bool {
    control(fd, libc::F_GETLK, libc::F_WRLCK, bytes) != Ok(libc::F_UNLCK)
}
