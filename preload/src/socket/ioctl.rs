//! The ioctls whose answers depend on unread bytes in a socket's shared ring, which the kernel cannot see.

use std::os::fd::RawFd;

use rustix::io::Result;

use super::options::{call_on_whole_stream, can_lift_oob_inline, with_own_oob_inline};
use crate::connection::Syscall;
use crate::registry::{LockedSocket, Socket};
use crate::stats::reason::Reason;
use crate::sys::tcp;

/// What `FIONREAD` should say, which stops at an urgent byte.
pub fn readable_bytes(socket: &mut LockedSocket<'_>) -> usize {
    let (queued, fd) = (socket.poll_queued_bytes(), socket.file().fd());
    if let Some(connection) = socket.connection()
        && connection.is_draining()
        && can_lift_oob_inline(connection)
    {
        let before_urgent_byte = with_own_oob_inline(connection, || tcp::queued(fd));
        return connection.deliverable(before_urgent_byte);
    }
    queued
}

/// Runs `SIOCATMARK`. Returns whether ring bytes are unread, all of which come before the urgent mark.
pub fn at_mark(socket: &Socket, kernel: impl Syscall) -> Result<bool> {
    let mut socket = socket.lock_and_take_proxy();
    let mut poll_unread = || {
        socket.with_connection(|connection| {
            connection.poll_ring();
            connection.unread()
        })
    };
    // A fallback can move the kernel's position, so that comes first.
    poll_unread();
    kernel().map(|_| poll_unread() > 0)
}

/// Runs a request that we do not know, and so that may act on unread bytes. `is_refused` tries it on a scratch socket.
pub fn unknown(
    socket: &Socket,
    request: u32,
    is_refused: impl FnOnce(RawFd) -> bool,
    kernel: impl Syscall,
) -> Result<usize> {
    match &mut socket.lock_and_take_proxy() {
        LockedSocket::Tcp(connection) => {
            call_on_whole_stream(connection, Reason::Ioctl(request), is_refused, kernel)
        }
        LockedSocket::Native(_) => kernel(),
    }
}
