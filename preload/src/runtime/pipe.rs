//! Reads and writes the program's pipes without waiting, whatever their flags, for `splice` and `sendfile`.
#![allow(unsafe_code)]

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::RawFd;

use rustix::event::PollFlags;
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, ReadWriteFlags, Result, pwritev2, write};

use super::kernel_poll::poll_one;
use crate::sys::borrow;
use crate::sys::syscall::syscall;

pub fn is_writer(pipe: RawFd) -> bool {
    fcntl_getfl(borrow(pipe)).is_ok_and(|flags| flags.intersects(OFlags::WRONLY | OFlags::RDWR))
}

pub fn write_now(pipe: RawFd, bytes: &[u8]) -> Result<usize> {
    if bytes.is_empty() {
        return Ok(0);
    }
    let parts = [IoSlice::new(bytes)];
    match pwritev2(borrow(pipe), &parts, u64::MAX, ReadWriteFlags::NOWAIT) {
        // Named pipes, and all before Linux 6.4, lack `RWF_NOWAIT`. A writable one has room for `PIPE_BUF`.
        Err(Errno::OPNOTSUPP) if poll_one(pipe, PollFlags::OUT).is_empty() => Err(Errno::AGAIN),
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
    let (mut part, flags) = (IoSliceMut::new(into), libc::SPLICE_F_NONBLOCK);
    // SAFETY: an `IoSliceMut` is an `iovec`, and the kernel writes at most its slice.
    unsafe { syscall!(libc::SYS_vmsplice, pipe, &raw mut part, 1, flags) }
}
