//! Operations on an fd that may be the program's, and short-lived sockets for the library's own use.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use rsocket_sys::Descriptor;
use rustix::fs::{FileType, OFlags};
use rustix::io::{FdFlags, Result, fcntl_getfd};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::{direct, errno};

/// Borrows one of the program's fds. If the program has closed it, calls on it merely fail.
#[inline]
pub fn borrow(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: the fd goes to the kernel and nowhere else, and is never -1.
    unsafe { BorrowedFd::borrow_raw(if fd < 0 { RawFd::MAX } else { fd }) }
}

pub fn is_nonblocking(fd: RawFd) -> bool {
    has_flag(fd, OFlags::NONBLOCK)
}

pub fn has_flag(fd: RawFd, flag: OFlags) -> bool {
    rustix::fs::fcntl_getfl(borrow(fd)).is_ok_and(|flags| flags.contains(flag))
}

/// The inode, which tells open sockets apart. `None` if `fd` is not a socket.
pub fn inode(fd: RawFd) -> Option<u64> {
    let file = rustix::fs::fstat(borrow(fd)).ok()?;
    (FileType::from_raw_mode(file.st_mode) == FileType::Socket).then_some(file.st_ino)
}

pub fn duplicate(fd: RawFd) -> Result<Descriptor> {
    rustix::io::fcntl_dupfd_cloexec(borrow(fd), 0).map(Descriptor::transient)
}

pub fn open_socket(family: AddressFamily, kind: SocketType) -> Result<Descriptor> {
    net::socket_with(family, kind, SocketFlags::CLOEXEC, None).map(Descriptor::transient)
}

pub fn open_socket_pair(kind: SocketType) -> Result<(Descriptor, Descriptor)> {
    let (one, other) = net::socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)?;
    Ok((Descriptor::transient(one), Descriptor::transient(other)))
}

/// Makes `target` another fd for `file`, and leaves its close-on-exec flag as it is.
pub fn replace(target: RawFd, file: impl AsFd) {
    let closes = fcntl_getfd(borrow(target)).is_ok_and(|flags| flags.contains(FdFlags::CLOEXEC));
    let flags = if closes { libc::O_CLOEXEC } else { 0 };
    // SAFETY: `target` is the program's, and stays open.
    errno::kept(|| unsafe { direct::dup3(file.as_fd().as_raw_fd(), target, flags) });
}
