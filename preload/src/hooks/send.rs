//! The `write` and `send` families.

use std::{ptr, slice};

use libc::{
    c_int, c_uint, c_void, iovec, mmsghdr, msghdr, off_t, size_t, sockaddr, socklen_t, ssize_t,
};
use rsocket_core::protocol::Gather;
use rustix::io::{Errno, Result};

use super::vectors;
use crate::connection::{HARMLESS_SEND_FLAGS, LONGEST_CALL};
use crate::lifecycle::fds;
use crate::registry::{Socket, table};
use crate::runtime::real;
use crate::runtime::signals::call::note_if_short;
use crate::stats::reason::Reason;
use crate::sys::errno;
use crate::sys::errno::{from_c, to_c};

const SPLICE_FLAGS: c_uint =
    libc::SPLICE_F_MOVE | libc::SPLICE_F_NONBLOCK | libc::SPLICE_F_MORE | libc::SPLICE_F_GIFT;
/// For an empty write that only has its address checked.
const PROBE: c_int = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;

#[inline(always)]
unsafe fn send_buffer(
    fd: c_int,
    start: *const c_void,
    len: size_t,
    flags: c_int,
    kernel: impl FnOnce() -> ssize_t,
) -> ssize_t {
    match table::socket(fd) {
        Some(socket) if len > 0 && vectors::is_plausible(start, len) => {
            // SAFETY: the program gave these bytes to be sent.
            let bytes = unsafe { slice::from_raw_parts(start.cast(), len) };
            if flags & !HARMLESS_SEND_FLAGS == 0 && socket.try_send_fast(bytes) {
                return len as ssize_t;
            }
            send_in_full(&socket, bytes, flags, kernel)
        }
        Some(socket) if len > 0 => to_c(|| socket.send_unchecked(|| from_c(kernel()))),
        Some(socket) => send_in_full(&socket, &[], flags, kernel),
        None => kernel(),
    }
}

#[inline(never)]
fn send_in_full(
    socket: &Socket,
    bytes: &[u8],
    flags: c_int,
    kernel: impl FnOnce() -> ssize_t,
) -> ssize_t {
    to_c(|| {
        note_if_short(
            bytes.len(),
            socket.send(Gather::new(bytes), flags, || from_c(kernel())),
        )
    })
}

unsafe fn send_vector(
    socket: &Socket,
    parts: Option<&[iovec]>,
    flags: c_int,
    kernel: impl FnOnce() -> ssize_t,
) -> Result<usize> {
    // SAFETY: the program gave these bytes to be sent.
    match parts.map(|parts| unsafe { vectors::as_slices(parts) }) {
        Some(parts) => {
            let data = Gather::vectored(&parts);
            note_if_short(data.len(), socket.send(data, flags, || from_c(kernel())))
        }
        None => socket.send_unchecked(|| from_c(kernel())),
    }
}

unsafe fn send_message(
    socket: &Socket,
    fd: c_int,
    message: *const msghdr,
    flags: c_int,
) -> Result<usize> {
    // SAFETY: the program gave this header, and its buffers, to be sent.
    unsafe {
        if message
            .as_ref()
            .is_some_and(|header| header.msg_controllen > 0)
        {
            socket.fall_back_with_unread(Reason::Feature("control messages"));
        }
        if let Some(header) = message.as_ref().filter(|header| !header.msg_name.is_null()) {
            let mut empty: msghdr = std::mem::zeroed();
            (empty.msg_name, empty.msg_namelen) = (header.msg_name, header.msg_namelen);
            socket.check_address(|| from_c(real::sendmsg(fd, &empty, PROBE)))?;
        }
        let parts = message
            .as_ref()
            .and_then(|header| vectors::checked(header.msg_iov, header.msg_iovlen));
        send_vector(socket, parts, flags, || real::sendmsg(fd, message, flags))
    }
}

/// For a descriptor that a message is about to carry to another process.
pub fn release(fd: c_int) {
    fds::leave_hooks(fd, Reason::Passed);
    errno::kept(|| crate::share::relay::addresses::reset_if_false_peer(fd));
}

/// The flags for a `preadv2` or `pwritev2` that acts as a plain call on a socket.
pub fn socket_flags(fd: c_int, offset: off_t, flags: c_int) -> Option<c_int> {
    let ignored = libc::RWF_HIPRI | libc::RWF_DSYNC | libc::RWF_SYNC | libc::RWF_APPEND;
    if offset != -1 {
        return None;
    }
    if flags & !(ignored | libc::RWF_NOWAIT) != 0 {
        // Only the kernel knows what such a flag means, or that it means nothing.
        fds::leave_hooks(fd, Reason::Feature("a special read or write flag"));
        return None;
    }
    Some(if flags & libc::RWF_NOWAIT == 0 {
        0
    } else {
        libc::MSG_DONTWAIT
    })
}

/// Runs `transfer` on each message until it fails, and records the lengths.
pub unsafe fn each_message(
    messages: *mut mmsghdr,
    count: c_uint,
    mut transfer: impl FnMut(usize, *mut msghdr) -> Result<usize>,
) -> c_int {
    let count = count.min(libc::UIO_MAXIOV as c_uint) as usize;
    to_c(|| {
        for index in 0..count {
            // SAFETY: the program gave `count` messages.
            unsafe {
                match transfer(index, &raw mut (*messages.add(index)).msg_hdr) {
                    Ok(len) => (*messages.add(index)).msg_len = len as c_uint,
                    Err(errno) if index == 0 => return Err(errno),
                    Err(_) => return Ok(index),
                }
            }
        }
        Ok(count)
    }) as c_int
}

system_calls! {
    fn write(fd: c_int, start: *const c_void, len: size_t) -> ssize_t where (table::is_socket(fd)) cancels (true) {
        send_buffer(fd, start, len, 0, move || real::write(fd, start, len))
    }

    fn send(fd: c_int, start: *const c_void, len: size_t, flags: c_int) -> ssize_t where (table::is_socket(fd)) cancels (true) {
        send_buffer(fd, start, len.min(LONGEST_CALL), flags, move || real::send(fd, start, len, flags))
    }

    /// A connected socket ignores the address.
    fn sendto(fd: c_int, start: *const c_void, len: size_t, flags: c_int, to: *const sockaddr, to_len: socklen_t) -> ssize_t where (table::is_socket(fd)) cancels (true) {
        if !to.is_null()
            && let Some(socket) = table::socket(fd)
            && to_c(|| socket.check_address(|| from_c(real::sendto(fd, ptr::null(), 0, PROBE, to, to_len))).map(|()| 0)) < 0
        {
            return -1;
        }
        send_buffer(fd, start, len.min(LONGEST_CALL), flags, || real::sendto(fd, start, len, flags, to, to_len))
    }

    fn writev(fd: c_int, parts: *const iovec, count: c_int) -> ssize_t where (table::is_socket(fd)) cancels (true) {
        let kernel = || real::writev(fd, parts, count);
        let Some(socket) = table::socket(fd) else { return kernel() };
        to_c(|| send_vector(&socket, vectors::checked(parts, count), 0, kernel))
    }

    fn pwritev2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> ssize_t where (table::is_socket(fd)) cancels (true) {
        let kernel = || real::pwritev2(fd, parts, count, offset, flags);
        let Some((socket, flags)) = table::socket(fd).zip(socket_flags(fd, offset, flags)) else { return kernel() };
        to_c(|| send_vector(&socket, vectors::checked(parts, count), flags, kernel))
    }

    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> ssize_t cancels (true) {
        let Some(socket) = table::socket(fd) else {
            vectors::each_passed(message, release);
            return real::sendmsg(fd, message, flags);
        };
        to_c(|| send_message(&socket, fd, message, flags))
    }

    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int cancels (true) {
        let Some(socket) = table::socket(fd).filter(|_| !messages.is_null()) else {
            let given = if messages.is_null() { 0 } else { count.min(libc::UIO_MAXIOV as c_uint) };
            (0..given as usize).for_each(|index| vectors::each_passed(&raw const (*messages.add(index)).msg_hdr, release));
            return real::sendmmsg(fd, messages, count, flags);
        };
        let mut was_short = false;
        each_message(messages, count, |_, message| {
            // Nothing may follow a message that went only in part.
            let len = if was_short { Err(Errno::AGAIN) } else { send_message(&socket, fd, message, flags) }?;
            let parts = vectors::checked((*message).msg_iov, (*message).msg_iovlen).unwrap_or_default();
            was_short = len < vectors::total_len(parts).min(LONGEST_CALL);
            Ok(len)
        })
    }

    fn sendfile(to: c_int, from: c_int, offset: *mut off_t, len: size_t) -> ssize_t where (table::is_socket(to) || table::is_socket(from)) {
        let kernel = || real::sendfile(to, from, offset, len);
        match (table::socket(to), table::socket(from)) {
            (Some(socket), None) => to_c(|| socket.send_file(from, offset.as_mut(), len, |offset, len| {
                from_c(real::sendfile(to, from, offset.map_or(ptr::null_mut(), ptr::from_mut), len))
            })),
            (None, Some(socket)) if offset.is_null() => to_c(|| socket.splice_to(to, len, 0, || from_c(kernel()))),
            _ => kernel(),
        }
    }

    fn splice(from: c_int, from_offset: *mut off_t, to: c_int, to_offset: *mut off_t, len: size_t, flags: c_uint) -> ssize_t where (table::is_socket(to) || table::is_socket(from)) cancels (true) {
        let kernel = || real::splice(from, from_offset, to, to_offset, len, flags);
        let is_plain = from_offset.is_null() && to_offset.is_null() && len as ssize_t > 0 && flags & !SPLICE_FLAGS == 0;
        match (table::socket(from), table::socket(to)) {
            (Some(socket), None) if is_plain => to_c(|| socket.splice_to(to, len, flags, || from_c(kernel()))),
            (None, Some(socket)) if is_plain => to_c(|| socket.splice_from(from, len, flags, |len, flags| {
                from_c(real::splice(from, from_offset, to, to_offset, len, flags))
            })),
            _ => kernel(),
        }
    }
}
