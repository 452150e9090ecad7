//! The `read` and `recv` families.

use std::slice;

use libc::{
    c_int, c_uint, c_void, iovec, mmsghdr, msghdr, off_t, size_t, sockaddr, socklen_t, ssize_t,
    timespec,
};
use rustix::io::{Errno, Result};

use super::vectors;
use crate::descriptors::{self, Handle};
use crate::inherited;
use crate::reason::Reason;
use crate::runtime::clock::{self, Deadline};
use crate::runtime::real;
use crate::socket::{LONGEST_CALL, Scatter, Socket};
use crate::sys::errno::{self, from_c, to_c};

/// They make no difference to a read that finds bytes.
const PLAIN_FLAGS: c_int = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;

/// `into` is `None` if the program's buffers cannot be right.
#[inline(always)]
fn receive(
    socket: &Handle<Socket>,
    into: Option<Scatter<'_>>,
    flags: c_int,
    kernel: impl FnOnce() -> ssize_t,
) -> Result<usize> {
    match into {
        Some(into) if flags & libc::MSG_TRUNC == 0 => {
            socket.receive(into, flags, || from_c(kernel()))
        }
        Some(into) => {
            let mut scratch = vec![0; into.room().min(64 << 10)];
            socket.receive(
                Scatter::discarding(&mut scratch, into.room()),
                flags,
                || from_c(kernel()),
            )
        }
        None => {
            // The kernel names the mistake, but would first wait for bytes that are on the ring.
            let mut state = socket.lock();
            if state.reads_ring() && state.readable_bytes() > 0 {
                return Err(Errno::FAULT);
            }
            state.hand_back(Reason::Feature("a bad buffer"));
            drop(state);
            from_c(kernel())
        }
    }
}

#[inline(always)]
unsafe fn receive_buffer(
    socket: &Handle<Socket>,
    start: *mut c_void,
    len: size_t,
    flags: c_int,
    kernel: impl FnOnce() -> ssize_t,
) -> ssize_t {
    #[inline(never)]
    fn in_full(
        socket: &Handle<Socket>,
        into: Option<Scatter<'_>>,
        flags: c_int,
        kernel: impl FnOnce() -> ssize_t,
    ) -> ssize_t {
        to_c(|| receive(socket, into, flags, kernel))
    }
    if flags & !PLAIN_FLAGS == 0 && vectors::is_plausible(start, len) && len > 0 {
        // SAFETY: the program gave this buffer to be filled.
        let into = unsafe { slice::from_raw_parts_mut(start.cast(), len) };
        if let got @ 1.. = errno::kept(|| socket.read_at_once(into)) {
            return got as ssize_t;
        }
    }
    // SAFETY: as above.
    in_full(socket, unsafe { buffer(start, len, flags) }, flags, kernel)
}

#[inline(always)]
unsafe fn buffer<'a>(start: *mut c_void, len: size_t, flags: c_int) -> Option<Scatter<'a>> {
    let is_usable = vectors::is_plausible(start, len) || flags & libc::MSG_TRUNC != 0;
    // SAFETY: the program gave this buffer to be filled. With `MSG_TRUNC` only its length is used.
    is_usable.then(|| unsafe { Scatter::from_raw(start, len) })
}

unsafe fn receive_vector(
    fd: c_int,
    parts: *const iovec,
    count: c_int,
    flags: c_int,
    kernel: impl FnOnce() -> ssize_t,
) -> ssize_t {
    let Some(socket) = descriptors::socket(fd) else {
        return kernel();
    };
    // SAFETY: the program gave these buffers to be filled.
    match unsafe { vectors::checked(parts, count).map(|parts| Scatter::vectored(parts)) } {
        Some(into) if into.room() > 0 => to_c(|| receive(&socket, Some(into), flags, kernel)),
        _ => kernel(),
    }
}

unsafe fn receive_message(
    socket: &Handle<Socket>,
    fd: c_int,
    message: *mut msghdr,
    flags: c_int,
) -> Result<usize> {
    let mut used_kernel = false;
    // SAFETY: the program gave this header, and its buffers, to be filled.
    unsafe {
        let Some(parts) = message
            .as_ref()
            .and_then(|header| vectors::checked(header.msg_iov, header.msg_iovlen))
        else {
            return from_c(real::recvmsg(fd, message, flags));
        };
        let len = receive(socket, Some(Scatter::vectored(parts)), flags, || {
            used_kernel = true;
            real::recvmsg(fd, message, flags)
        })?;
        if !used_kernel {
            if !(*message).msg_name.is_null() {
                (*message).msg_namelen = 0;
            }
            ((*message).msg_controllen, (*message).msg_flags) = (0, flags & libc::MSG_CMSG_CLOEXEC);
        }
        Ok(len)
    }
}

socket_hooks! {
    fn read(fd: c_int, start: *mut c_void, len: size_t) -> ssize_t {
        let kernel = move || real::read(fd, start, len);
        match descriptors::socket(fd) {
            Some(socket) if len > 0 => receive_buffer(&socket, start, len, 0, kernel),
            _ => kernel(),
        }
    }

    fn recv(fd: c_int, start: *mut c_void, len: size_t, flags: c_int) -> ssize_t {
        let kernel = move || real::recv(fd, start, len, flags);
        let Some(socket) = descriptors::socket(fd) else { return kernel() };
        receive_buffer(&socket, start, len.min(LONGEST_CALL), flags, kernel)
    }

    fn recvfrom(fd: c_int, start: *mut c_void, len: size_t, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t) -> ssize_t {
        let mut used_kernel = false;
        let Some(socket) = descriptors::socket(fd) else { return real::recvfrom(fd, start, len, flags, from, from_len) };
        let received = receive_buffer(&socket, start, len.min(LONGEST_CALL), flags, || {
            used_kernel = true;
            real::recvfrom(fd, start, len, flags, from, from_len)
        });
        // TCP gives no address.
        if received >= 0 && !used_kernel && !from.is_null() && !from_len.is_null() {
            *from_len = 0;
        }
        received
    }

    fn readv(fd: c_int, parts: *const iovec, count: c_int) -> ssize_t {
        receive_vector(fd, parts, count, 0, || real::readv(fd, parts, count))
    }
}

hooks! {
    fn preadv2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> ssize_t {
        let kernel = || real::preadv2(fd, parts, count, offset, flags);
        match super::send::socket_flags(fd, offset, flags) {
            Some(flags) => receive_vector(fd, parts, count, flags, kernel),
            None => kernel(),
        }
    }

    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> ssize_t {
        let Some(socket) = descriptors::socket(fd) else {
            let received = real::recvmsg(fd, message, flags);
            if received >= 0 {
                vectors::each_passed(message, inherited::note);
            }
            return received;
        };
        to_c(|| receive_message(&socket, fd, message, flags))
    }

    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int {
        let socket = descriptors::socket(fd).filter(|_| !messages.is_null());
        let Some((socket, mut deadline)) = socket.zip(Deadline::from_timespec(timeout.as_ref())) else {
            let received = real::recvmmsg(fd, messages, count, flags, timeout);
            for index in 0..received.max(0) as usize {
                vectors::each_passed(&raw const (*messages.add(index)).msg_hdr, inherited::note);
            }
            return received;
        };
        if errno::kept(|| socket.has_error()) {
            // The kernel gives it before any unread bytes.
            return real::recvmmsg(fd, messages, 0, flags, timeout);
        }
        deadline.left();
        let mut is_late = false;
        super::send::each_message(messages, count, |index, message| {
            let hurries = index > 0 && flags & libc::MSG_WAITFORONE != 0;
            let flags = flags & !libc::MSG_WAITFORONE | if hurries { libc::MSG_DONTWAIT } else { 0 };
            // An error that follows some messages is left for the next call.
            let is_over = is_late || index > 0 && socket.has_error() && socket.lock().readable_bytes() == 0;
            let len = if is_over { Err(Errno::AGAIN) } else { receive_message(&socket, fd, message, flags) }?;
            // As in the kernel, the time-out is looked at only after a message has come.
            if let (Some(timeout), Some(left)) = (timeout.as_mut(), deadline.left()) {
                (*timeout, is_late) = (clock::to_c_timespec(left), left == 0);
            }
            Ok(len)
        })
    }
}
