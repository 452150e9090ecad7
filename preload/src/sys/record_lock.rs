//! `fcntl` record locks on byte ranges.

use std::ops::Range;
use std::os::fd::RawFd;

use libc::c_int;
use rustix::io::Result;

use super::{direct, errno};

fn control(fd: RawFd, command: c_int, kind: c_int, bytes: Range<i64>) -> Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: bytes.start,
        l_len: bytes.end - bytes.start,
        l_pid: 0,
    };
    // SAFETY: each lock command takes a pointer to such a record.
    errno::from_c(unsafe { direct::fcntl(fd, command, &raw mut lock as usize) })?;
    Ok(lock)
}

/// `command` is `F_SETLK` or `F_OFD_SETLK`.
pub fn set_lock(fd: RawFd, command: c_int, kind: c_int, bytes: Range<i64>) -> Result<()> {
    control(fd, command, kind, bytes).map(drop)
}

/// A lock in that range which the open file, or another process, has.
pub fn find_lock(fd: RawFd, bytes: Range<i64>) -> Result<Option<libc::flock>> {
    let lock = control(fd, libc::F_GETLK, libc::F_WRLCK, bytes)?;
    Ok((c_int::from(lock.l_type) != libc::F_UNLCK).then_some(lock))
}

/// Whether [`find_lock`] finds one. The answer is yes if the kernel will not say.
pub fn is_locked(fd: RawFd, bytes: Range<i64>) -> bool {
    !matches!(find_lock(fd, bytes), Ok(None))
}
