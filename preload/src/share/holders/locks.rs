//! Record locks on a socket or an epoll set, at offsets that no program uses.
//!
//! A holder's lock is its process's own. A mark belongs to the open file, and so outlasts its maker.

use std::ops::Range;
use std::os::fd::RawFd;

use libc::{F_OFD_SETLK, F_RDLCK, F_SETLK, F_UNLCK, c_int};
use rustix::io::{Errno, Result};

use crate::sys::inode;
use crate::sys::records::{self, is_locked};

/// The program's own locks end here.
pub const FIRST_OFFSET: i64 = 1 << 62;
/// A lock that touched the program's would be merged with it.
const HELD: i64 = FIRST_OFFSET + 1;
/// Each kind of mark has this many offsets, one for each value.
const KIND_LEN: i64 = 1 << 32;
const MARKS_LEN: i64 = 4 * KIND_LEN;

#[derive(Clone, Copy)]
pub enum Mark {
    /// It has gone where its holders cannot be known.
    Barred = 1,
    /// A new program may have got it.
    Bequeathed,
    /// Its epoll registrations have been changed. The value is the id of the family's member that did it.
    Registered,
}

/// Where one open file's marks are.
#[derive(Clone, Copy)]
pub struct Marks {
    fd: RawFd,
    base: i64,
}

/// All epoll sets share one inode, so each has its marks at a base of its own, which also names it.
pub fn new_set_base() -> i64 {
    base_of(FIRST_OFFSET + records::random_offset())
        .clamp(FIRST_OFFSET + MARKS_LEN, i64::MAX - 2 * MARKS_LEN + 1)
}

/// The base of the mark at `offset`.
pub fn base_of(offset: i64) -> i64 {
    offset & !(MARKS_LEN - 1)
}

pub fn hold(fd: RawFd) -> Result<()> {
    Marks::of_socket(fd).set_lock(F_SETLK, F_RDLCK, HELD..HELD + 1)
}

/// Whether another process shows itself as a holder.
pub fn is_held(fd: RawFd) -> bool {
    is_locked(fd, HELD..HELD + 1)
}

impl Marks {
    pub fn of_socket(fd: RawFd) -> Self {
        Self {
            fd,
            base: FIRST_OFFSET,
        }
    }

    pub fn of_set(fd: RawFd, base: i64) -> Self {
        Self { fd, base }
    }

    fn set_lock(self, command: c_int, kind: c_int, bytes: Range<i64>) -> Result<()> {
        // A socket's number that was closed unseen may be a real file's by now, whose own locks must not be disturbed.
        if self.base == FIRST_OFFSET {
            inode(self.fd).ok_or(Errno::NOTSOCK)?;
        }
        records::set_lock(self.fd, command, kind, bytes)
    }

    fn range(self, mark: Mark) -> Range<i64> {
        let start = self.base + mark as i64 * KIND_LEN;
        start..start + KIND_LEN
    }

    /// Where locks do not work this does nothing, and every question about them is answered with yes.
    pub fn add(self, mark: Mark, value: u32) {
        let offset = self.range(mark).start + i64::from(value);
        let _ = self.set_lock(F_OFD_SETLK, F_RDLCK, offset..offset + 1);
    }

    pub fn has(self, mark: Mark) -> bool {
        is_locked(self.fd, self.range(mark))
    }

    /// Whether it has that mark with any value but this one.
    pub fn has_other(self, mark: Mark, value: u32) -> bool {
        let all = self.range(mark);
        let own = all.start + i64::from(value);
        [all.start..own, own + 1..all.end]
            .into_iter()
            .any(|bytes| !bytes.is_empty() && is_locked(self.fd, bytes))
    }

    pub fn clear(self) {
        // A mark that stays costs only a needless check.
        let _ = self.set_lock(
            F_OFD_SETLK,
            F_UNLCK,
            self.base + KIND_LEN..self.base + MARKS_LEN,
        );
    }
}
