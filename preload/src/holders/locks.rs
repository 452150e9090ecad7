//! Record locks on a socket, at offsets that no program uses.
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

const BARRED: i64 = HELD + 1;
const BEQUEATHED: i64 = HELD + 2;
/// One for each process id.
const REGISTERED: Range<i64> = HELD + 3..HELD + (1 << 32);

#[derive(Clone, Copy)]
pub enum Mark {
    Barred,
    Bequeathed,
    RegisteredBy(i32),
}

impl Mark {
    fn place(self) -> Range<i64> {
        let start = match self {
            Self::Barred => BARRED,
            Self::Bequeathed => BEQUEATHED,
            Self::RegisteredBy(process) => REGISTERED.start + i64::from(process),
        };
        start..start + 1
    }
}

/// A number that was closed unseen may be a real file's by now, whose own locks must not be disturbed.
fn set_lock(fd: RawFd, command: c_int, kind: c_int, bytes: Range<i64>) -> Result<()> {
    inode(fd).ok_or(Errno::NOTSOCK)?;
    records::set_lock(fd, command, kind, bytes)
}

pub fn hold(fd: RawFd) -> Result<()> {
    set_lock(fd, F_SETLK, F_RDLCK, HELD..HELD + 1)
}

/// Whether another process shows itself as a holder.
pub fn is_held(fd: RawFd) -> bool {
    is_locked(fd, HELD..HELD + 1)
}

pub fn mark(fd: RawFd, mark: Mark) {
    // Where locks do not work, every question about them is answered with yes.
    let _ = set_lock(fd, F_OFD_SETLK, F_RDLCK, mark.place());
}

pub fn has(fd: RawFd, mark: Mark) -> bool {
    is_locked(fd, mark.place())
}

pub fn has_others_registration(fd: RawFd, process: i32) -> bool {
    let own = Mark::RegisteredBy(process).place();
    is_locked(fd, REGISTERED.start..own.start) || is_locked(fd, own.end..REGISTERED.end)
}

pub fn clear_marks(fd: RawFd) {
    // A mark that stays costs only a needless check.
    let _ = set_lock(fd, F_OFD_SETLK, F_UNLCK, BARRED..REGISTERED.end);
}
