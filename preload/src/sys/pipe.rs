//! Reads and writes the program's pipes without waiting, whatever their flags.

use std::io::IoSlice;
use std::os::fd::RawFd;

use rustix::event::PollFlags;
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, ReadWriteFlags, Result, pwritev2, write};

use super::sleep::glance_at;
use super::{borrow, errno};
use crate::runtime::real;

pub fn is_writer(pipe: RawFd) -> bool {
    fcntl_getfl(borrow(pipe)).is_ok_and(|flags| flags.intersects(OFlags::WRONLY | OFlags::RDWR))
}

pub fn write_now(pipe: RawFd, bytes: &[u8]) -> Result<usize> {
    if bytes.is_empty() {
        return Ok(0);
    }
    match pwritev2(
        borrow(pipe),
        &[IoSlice::new(bytes)],
        u64::MAX,
        ReadWriteFlags::NOWAIT,
    ) {
        // A named pipe, or any before Linux 6.4. One that is writable has room for this much.
        Err(Errno::OPNOTSUPP) if glance_at(pipe, PollFlags::OUT).is_empty() => Err(Errno::AGAIN),
        Err(Errno::OPNOTSUPP) => write(borrow(pipe), &bytes[..bytes.len().min(libc::PIPE_BUF)]),
        written => written,
    }
}

/// Fails unless `pipe` is a pipe, and open for reading alone.
pub fn read_now(pipe: RawFd, into: &mut [u8]) -> Result<usize> {
    if is_writer(pipe) {
        // `vmsplice` would write.
        return Err(Errno::BADF);
    }
    let part = libc::iovec {
        iov_base: into.as_mut_ptr().cast(),
        iov_len: into.len(),
    };
    let (part, flags) = (&raw const part as usize, libc::SPLICE_F_NONBLOCK as usize);
    // SAFETY: the kernel writes at most the slice.
    errno::from_c(unsafe { real::syscall(libc::SYS_vmsplice, pipe as usize, part, 1, flags, 0, 0) })
}
