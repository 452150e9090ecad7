//! The `read` and `recv` families.

use std::slice;

use libc::{
    c_int, c_uint, c_void, cmsghdr, iovec, mmsghdr, msghdr, off_t, size_t, sockaddr, socklen_t,
    ssize_t, timespec,
};
use rustix::io::{Errno, Result};

use super::{passed, vectors};
use crate::connection::{LONGEST_CALL, Scatter};
use crate::registry::{Socket, table};
use crate::runtime::clock::Deadline;
use crate::runtime::signals::call::note_if_short;
use crate::runtime::{clock, real};
use crate::socket::ioctl;
use crate::sys::errno;
use crate::sys::errno::{from_c, to_c};

/// They make no difference to a read that finds bytes.
const PLAIN_FLAGS: c_int = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;

/// Reads into buffers that the kernel would not refuse at once.
#[inline(always)]
unsafe fn receive(
    socket: &Socket,
    parts: &[iovec],
    flags: c_int,
    kernel: impl FnOnce() -> ssize_t,
) -> Result<usize> {
    let kernel = || from_c(kernel());
    if flags & libc::MSG_TRUNC != 0 {
        // TCP drops the bytes, and uses only the buffers' lengths.
        let room = vectors::total_len(parts).min(LONGEST_CALL);
        let mut scratch = vec![0; room.min(64 << 10)];
        return socket.receive(Scatter::discarding(&mut scratch, room), flags, kernel);
    }
    let is_null = |part: &iovec| part.iov_base.is_null() && part.iov_len > 0;
    // SAFETY: the program gave these buffers to be filled.
    unsafe {
        match parts.iter().position(is_null) {
            None => {
                let wanted = if flags & libc::MSG_WAITALL == 0 {
                    0
                } else {
                    vectors::total_len(parts)
                };
                note_if_short(
                    wanted,
                    socket.receive(Scatter::vectored(parts), flags, kernel),
                )
            }
            Some(at) => socket.receive_before_null(Scatter::vectored(&parts[..at]), flags, kernel),
        }
    }
}

#[inline(always)]
unsafe fn receive_buffer(
    socket: &Socket,
    start: *mut c_void,
    len: size_t,
    flags: c_int,
    kernel: impl FnOnce() -> ssize_t,
) -> ssize_t {
    #[inline(never)]
    unsafe fn in_full(
        socket: &Socket,
        part: iovec,
        flags: c_int,
        kernel: impl FnOnce() -> ssize_t,
    ) -> ssize_t {
        if !vectors::is_in_user_space(part.iov_base, part.iov_len) {
            return kernel();
        }
        // SAFETY: the program gave this buffer to be filled.
        to_c(|| unsafe { receive(socket, &[part], flags, kernel) })
    }
    let len = len.min(LONGEST_CALL);
    if flags & !PLAIN_FLAGS == 0 && start.addr() as isize > 0 && len > 0 {
        // SAFETY: the program gave this buffer to be filled.
        let into = unsafe { slice::from_raw_parts_mut(start.cast(), len) };
        if let got @ 1.. = socket.try_receive_fast(into) {
            return got as ssize_t;
        }
    }
    let part = iovec {
        iov_base: start,
        iov_len: len,
    };
    // SAFETY: as above.
    unsafe { in_full(socket, part, flags, kernel) }
}

unsafe fn receive_vector(
    fd: c_int,
    parts: *const iovec,
    count: c_int,
    flags: c_int,
    kernel: impl FnOnce() -> ssize_t,
) -> ssize_t {
    let Some(socket) = table::socket(fd) else {
        return kernel();
    };
    // SAFETY: the program gave these buffers to be filled.
    unsafe {
        match vectors::importable(parts, count).filter(|parts| vectors::total_len(parts) > 0) {
            Some(parts) => to_c(|| receive(&socket, parts, flags, kernel)),
            None => kernel(),
        }
    }
}

/// Writes a `TCP_CM_INQ` control message, or as much of it as fits. Returns the space that it took.
unsafe fn put_inq(header: &mut msghdr, count: usize) -> usize {
    #[repr(C)]
    struct Message(cmsghdr, c_int);
    let whole = size_of::<cmsghdr>() + size_of::<c_int>();
    let room = if header.msg_control.is_null() {
        0
    } else {
        header.msg_controllen
    };
    if room < whole {
        header.msg_flags |= libc::MSG_CTRUNC;
    }
    if room < size_of::<cmsghdr>() {
        return 0;
    }
    let control = cmsghdr {
        cmsg_len: whole.min(room),
        cmsg_level: libc::IPPROTO_TCP,
        cmsg_type: libc::TCP_CM_INQ,
    };
    let message = Message(control, count as c_int);
    // SAFETY: the program gave `room` bytes to be filled.
    unsafe {
        let to = header.msg_control.cast::<u8>();
        to.copy_from_nonoverlapping((&raw const message).cast(), whole.min(room));
    }
    size_of::<Message>().min(room)
}

unsafe fn receive_message(
    socket: &Socket,
    fd: c_int,
    message: *mut msghdr,
    flags: c_int,
) -> Result<usize> {
    let mut used_kernel = false;
    // SAFETY: the program gave this header, and its buffers, to be filled.
    unsafe {
        let Some(parts) = message
            .as_ref()
            .filter(|header| header.msg_name.is_null() || header.msg_namelen as c_int >= 0)
            .and_then(|header| vectors::importable(header.msg_iov, header.msg_iovlen))
        else {
            return from_c(real::recvmsg(fd, message, flags));
        };
        let len = receive(socket, parts, flags, || {
            used_kernel = true;
            real::recvmsg(fd, message, flags)
        })?;
        if !used_kernel {
            let header = &mut *message;
            if !header.msg_name.is_null() {
                header.msg_namelen = 0;
            }
            header.msg_flags = flags & libc::MSG_CMSG_CLOEXEC;
            let inq = socket.inq_hint();
            header.msg_controllen = inq.map_or(0, |count| put_inq(header, count));
        }
        Ok(len)
    }
}

system_calls! {
    fn read(fd: c_int, start: *mut c_void, len: size_t) -> ssize_t where (table::is_socket(fd)) cancels (true) {
        let kernel = move || real::read(fd, start, len);
        match table::socket(fd) {
            // Unlike `recv`, it refuses a length that no address space could hold.
            Some(socket) if len > 0 && vectors::is_in_user_space(start, len) => receive_buffer(&socket, start, len, 0, kernel),
            _ => kernel(),
        }
    }

    fn recv(fd: c_int, start: *mut c_void, len: size_t, flags: c_int) -> ssize_t where (table::is_socket(fd)) cancels (true) {
        let kernel = move || real::recv(fd, start, len, flags);
        let Some(socket) = table::socket(fd) else { return kernel() };
        receive_buffer(&socket, start, len.min(LONGEST_CALL), flags, kernel)
    }

    fn recvfrom(fd: c_int, start: *mut c_void, len: size_t, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t) -> ssize_t where (table::is_socket(fd)) cancels (true) {
        let mut used_kernel = false;
        let Some(socket) = table::socket(fd) else { return real::recvfrom(fd, start, len, flags, from, from_len) };
        let received = receive_buffer(&socket, start, len.min(LONGEST_CALL), flags, || {
            used_kernel = true;
            real::recvfrom(fd, start, len, flags, from, from_len)
        });
        // TCP gives no address.
        if received >= 0 && !used_kernel && !from.is_null() {
            match from_len.as_mut() {
                None => return to_c(|| Err(Errno::FAULT)),
                Some(from_len) if (*from_len as c_int) < 0 => return to_c(|| Err(Errno::INVAL)),
                Some(from_len) => *from_len = 0,
            }
        }
        received
    }

    fn readv(fd: c_int, parts: *const iovec, count: c_int) -> ssize_t where (table::is_socket(fd)) cancels (true) {
        receive_vector(fd, parts, count, 0, || real::readv(fd, parts, count))
    }

    fn preadv2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> ssize_t where (table::is_socket(fd)) cancels (true) {
        let kernel = || real::preadv2(fd, parts, count, offset, flags);
        match super::send::socket_flags(fd, offset, flags) {
            Some(flags) => receive_vector(fd, parts, count, flags, kernel),
            None => kernel(),
        }
    }

    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> ssize_t cancels (true) {
        let Some(socket) = table::socket(fd) else {
            passed::make_room(fd, message);
            let received = real::recvmsg(fd, message, flags);
            if received >= 0 {
                vectors::each_passed(message, passed::note);
            }
            return received;
        };
        to_c(|| receive_message(&socket, fd, message, flags))
    }

    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int cancels (true) {
        let socket = table::socket(fd).filter(|_| !messages.is_null());
        let Some((socket, mut deadline)) = socket.zip(Deadline::from_timespec(timeout.as_ref())) else {
            passed::make_room_for_each(fd, messages, count);
            let received = real::recvmmsg(fd, messages, count, flags, timeout);
            for index in 0..received.max(0) as usize {
                vectors::each_passed(&raw const (*messages.add(index)).msg_hdr, passed::note);
            }
            return received;
        };
        let has_error = || flags & libc::MSG_ERRQUEUE == 0 && errno::kept(|| socket.has_error());
        // The kernel gives an error before any unread bytes. A report on the error queue is not one.
        if has_error() && real::recvmmsg(fd, messages, 0, flags, std::ptr::null_mut()) < 0 {
            return -1;
        }
        deadline.left();
        let mut is_late = false;
        super::send::each_message(messages, count, |index, message| {
            let hurries = index > 0 && flags & libc::MSG_WAITFORONE != 0;
            let flags = flags & !libc::MSG_WAITFORONE | if hurries { libc::MSG_DONTWAIT } else { 0 };
            // An error that follows some messages is left for the next call.
            let is_over = is_late || index > 0 && has_error() && ioctl::readable_bytes(&mut socket.lock_and_take_proxy()) == 0;
            let len = if is_over { Err(Errno::AGAIN) } else { receive_message(&socket, fd, message, flags) }?;
            // As in the kernel, the time-out is looked at only after a message has come.
            if let (Some(timeout), Some(left)) = (timeout.as_mut(), deadline.left()) {
                (*timeout, is_late) = (clock::to_c_timespec(left), left == 0);
            }
            Ok(len)
        })
    }
}
