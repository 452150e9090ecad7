//! Hides the library's private fds from the process's own `fd` and `fdinfo` directories in `/proc`, since to
//! the program those fds are not open.

use std::ffi::CStr;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use rustix::fs::{AtFlags, Mode, OFlags, fstat, openat, statat};
use rustix::io::fcntl_getfd;

use super::fd_room;
use super::fds::is_private;
use crate::fd::private;
use crate::runtime::{sandbox, stack};
use crate::sys;

/// The fd that an entry is named after, if that may be one of ours.
#[inline]
fn candidate_fd(name: &CStr, kind: u8) -> Option<RawFd> {
    // A thread's directory in `task` has a numeric name too.
    let is_number = name.to_bytes().first()?.is_ascii_digit() && kind != libc::DT_DIR;
    let fd = is_number.then(|| name.to_str().ok()?.parse().ok())??;
    (private::may_have_been_ours(fd) && !sandbox::has_kill_filter()).then_some(fd)
}

/// Whether `directory` lists the caller's own fd table, by whatever path it was opened. Only there does the
/// entry for the directory's own fd lead back to it.
fn is_own_table(directory: BorrowedFd<'_>) -> bool {
    let mut path = [0u8; 24];
    let _ = write!(&mut path[..], "../fd/{}", directory.as_raw_fd());
    let path = CStr::from_bytes_until_nul(&path).unwrap_or_default();
    let found = statat(directory, path, AtFlags::empty()).ok();
    (found.zip(fstat(directory).ok()))
        .is_some_and(|(found, own)| (found.st_dev, found.st_ino) == (own.st_dev, own.st_ino))
}

/// A closed fd counts too: it may have been a private one when libc read its entry.
#[cold]
fn is_not_the_programs(fd: RawFd) -> bool {
    is_private(fd) || fcntl_getfd(sys::borrow(fd)).is_err()
}

/// Whether the program must not see this entry of an open directory.
#[inline]
pub fn is_hidden(directory: RawFd, name: &CStr, kind: u8) -> bool {
    let is_hidden = |fd| is_not_the_programs(fd) && is_own_table(sys::borrow(directory));
    candidate_fd(name, kind).is_some_and(|fd| stack::run(|| is_hidden(fd)))
}

/// As [`is_hidden`], for the directory at `path`.
pub fn is_hidden_at(start: BorrowedFd<'_>, path: &CStr, name: &CStr, kind: u8) -> bool {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let is_hidden = |fd| {
        is_not_the_programs(fd)
            && openat(start, path, flags, Mode::empty())
                .map(rsocket_sys::Descriptor::transient)
                .is_ok_and(|directory| is_own_table(directory.as_fd()))
    };
    candidate_fd(name, kind).is_some_and(|fd| stack::run(|| is_hidden(fd)))
}

/// Closes all private fds if `path` is an fd directory that libc is about to walk by itself, where no hook
/// can hide them.
pub fn before_walk(path: &CStr) {
    let mut parts = path.to_bytes().split(|&byte| byte == b'/');
    if matches!(parts.find(|part| !part.is_empty()), Some(b"proc" | b"dev"))
        && parts.any(|part| part == b"fd" || part == b"fdinfo")
    {
        fd_room::release_all();
    }
}
