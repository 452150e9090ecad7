//! The `write` and `send` families, `sendfile` and `splice`. For a tracked socket they check the buffers as
//! the kernel would, and call [`Socket::send`], which writes to the ring or to TCP.

use std::{ptr, slice};

use libc::{c_int, c_uint, c_void, iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t};
use rsocket_core::protocol::Gather;
use rustix::io::{Errno, Result};

use super::vectors::checked;
use super::{scm_rights, vectors};
use crate::connection::{HARMLESS_SEND_FLAGS, LONGEST_CALL};
use crate::lifecycle::fds;
use crate::registry::{Socket, table};
use crate::runtime::real;
use crate::runtime::signals::call::note_if_short;
use crate::stats::reason::Reason;
use crate::sys::errno::{from_c, to_c};

const SPLICE_FLAGS: c_uint =
    libc::SPLICE_F_MOVE | libc::SPLICE_F_NONBLOCK | libc::SPLICE_F_MORE | libc::SPLICE_F_GIFT;
/// The flags of an empty send, by which the kernel checks a destination address.
const PROBE: c_int = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;

#[inline(always)]
unsafe fn send_buffer(
    fd: c_int,
    (start, len): (*const c_void, usize),
    flags: c_int,
    kernel: impl FnOnce() -> isize,
) -> isize {
    match table::socket(fd) {
        Some(socket) if len > 0 && vectors::is_plausible(start, len) => {
            // SAFETY: the program gave these bytes to be sent.
            let bytes = unsafe { slice::from_raw_parts(start.cast(), len) };
            if flags & !HARMLESS_SEND_FLAGS == 0 && socket.try_send_fast(bytes) {
                return len as isize;
            }
            send_slow(&socket, bytes, flags, kernel)
        }
        Some(socket) if len > 0 => to_c(|| socket.send_unchecked(|| from_c(kernel()))),
        Some(socket) => send_slow(&socket, &[], flags, kernel),
        None => kernel(),
    }
}

#[inline(never)]
fn send_slow(socket: &Socket, bytes: &[u8], flags: c_int, kernel: impl FnOnce() -> isize) -> isize {
    let send = || socket.send(Gather::new(bytes), flags, || from_c(kernel()));
    to_c(|| note_if_short(bytes.len(), send()))
}

unsafe fn send_vector(
    socket: &Socket,
    parts: Option<&[iovec]>,
    flags: c_int,
    kernel: impl FnOnce() -> isize,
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
        let header = message.as_ref();
        if header.is_some_and(|header| header.msg_controllen > 0) {
            socket.fall_back_with_unread(Reason::Feature("control messages"));
        }
        if let Some(header) = header.filter(|header| !header.msg_name.is_null()) {
            let mut empty: msghdr = std::mem::zeroed();
            (empty.msg_name, empty.msg_namelen) = (header.msg_name, header.msg_namelen);
            socket.check_address(|| from_c(real::sendmsg(fd, &empty, PROBE)))?;
        }
        let parts = header.and_then(|header| checked(header.msg_iov, header.msg_iovlen));
        send_vector(socket, parts, flags, || real::sendmsg(fd, message, flags))
    }
}

/// Translates the flags of `preadv2` or `pwritev2` to those of `recv` or `send`. `None` leaves the call to
/// the kernel.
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
    let may_wait = flags & libc::RWF_NOWAIT == 0;
    Some(if may_wait { 0 } else { libc::MSG_DONTWAIT })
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
            match transfer(index, unsafe { &raw mut (*messages.add(index)).msg_hdr }) {
                // SAFETY: as above.
                Ok(len) => unsafe { (*messages.add(index)).msg_len = len as c_uint },
                Err(errno) if index == 0 => return Err(errno),
                Err(_) => return Ok(index),
            }
        }
        Ok(count)
    }) as c_int
}

system_calls!(
    #[hook(only_if(table::is_socket(fd)), cancels(true))]
    fn write(fd: c_int, start: *const c_void, len: usize) -> isize {
        send_buffer(fd, (start, len), 0, move || forward!())
    }

    #[hook(only_if(table::is_socket(fd)), cancels(true))]
    fn send(fd: c_int, start: *const c_void, len: usize, flags: c_int) -> isize {
        let bytes = (start, len.min(LONGEST_CALL));
        send_buffer(fd, bytes, flags, move || forward!())
    }

    /// A connected socket ignores the address.
    #[hook(only_if(table::is_socket(fd)), cancels(true))]
    fn sendto(
        fd: c_int,
        start: *const c_void,
        len: usize,
        flags: c_int,
        to: *const sockaddr,
        to_len: socklen_t,
    ) -> isize {
        let probe = || from_c(real::sendto(fd, ptr::null(), 0, PROBE, to, to_len));
        if !to.is_null()
            && let Some(socket) = table::socket(fd)
            && to_c(|| socket.check_address(probe).map(|()| 0)) < 0
        {
            return -1;
        }
        let bytes = (start, len.min(LONGEST_CALL));
        send_buffer(fd, bytes, flags, || forward!())
    }

    #[hook(only_if(table::is_socket(fd)), cancels(true))]
    fn writev(fd: c_int, parts: *const iovec, count: c_int) -> isize {
        match table::socket(fd) {
            Some(socket) => to_c(|| send_vector(&socket, checked(parts, count), 0, || forward!())),
            None => forward!(),
        }
    }

    #[hook(only_if(table::is_socket(fd)), cancels(true))]
    fn pwritev2(
        fd: c_int,
        parts: *const iovec,
        count: c_int,
        offset: off_t,
        flags: c_int,
    ) -> isize {
        let Some((socket, flags)) = table::socket(fd).zip(socket_flags(fd, offset, flags)) else {
            return forward!();
        };
        to_c(|| send_vector(&socket, checked(parts, count), flags, || forward!()))
    }

    #[hook(cancels(true))]
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
        let Some(socket) = table::socket(fd) else {
            scm_rights::each_fd(message, scm_rights::prepare_to_send);
            return forward!();
        };
        to_c(|| send_message(&socket, fd, message, flags))
    }

    #[hook(cancels(true))]
    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int {
        let Some(socket) = table::socket(fd).filter(|_| !messages.is_null()) else {
            let given = count.min(libc::UIO_MAXIOV as c_uint);
            scm_rights::each_fd_in_batch(messages, given, scm_rights::prepare_to_send);
            return forward!();
        };
        let mut was_short = false;
        each_message(messages, count, |_, message| {
            // Nothing may follow a message that went only in part.
            if was_short {
                return Err(Errno::AGAIN);
            }
            let len = send_message(&socket, fd, message, flags)?;
            let parts = checked((*message).msg_iov, (*message).msg_iovlen).unwrap_or_default();
            was_short = len < vectors::total_len(parts).min(LONGEST_CALL);
            Ok(len)
        })
    }

    #[hook(only_if(table::is_socket(to) || table::is_socket(from)))]
    fn sendfile(to: c_int, from: c_int, offset: *mut off_t, len: usize) -> isize {
        let send_part = |offset: Option<&mut off_t>, len| {
            let offset = offset.map_or(ptr::null_mut(), ptr::from_mut);
            from_c(real::sendfile(to, from, offset, len))
        };
        let kernel = || from_c(forward!());
        match (table::socket(to), table::socket(from)) {
            (Some(sink), None) => to_c(|| sink.send_file(from, offset.as_mut(), len, send_part)),
            (None, Some(source)) if offset.is_null() => {
                to_c(|| source.splice_to(to, len, 0, kernel))
            }
            _ => forward!(),
        }
    }

    #[hook(only_if(table::is_socket(to) || table::is_socket(from)), cancels(true))]
    fn splice(
        from: c_int,
        from_at: *mut off_t,
        to: c_int,
        to_at: *mut off_t,
        len: usize,
        flags: c_uint,
    ) -> isize {
        let kernel = |len, flags| from_c(real::splice(from, from_at, to, to_at, len, flags));
        let has_offset = !from_at.is_null() || !to_at.is_null();
        let is_plain = !has_offset && len as isize > 0 && flags & !SPLICE_FLAGS == 0;
        match (table::socket(from), table::socket(to)) {
            (Some(source), None) if is_plain => {
                to_c(|| source.splice_to(to, len, flags, || kernel(len, flags)))
            }
            (None, Some(sink)) if is_plain => to_c(|| sink.splice_from(from, len, flags, kernel)),
            _ => forward!(),
        }
    }
);
