//! The `read` and `recv` families. For a tracked socket they check the buffers as the kernel would, and call
//! [`Socket::receive`], which reads from the ring or from TCP.

use std::slice;

use libc::{
    c_int, c_uint, c_void, cmsghdr, iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t, timespec,
};
use rustix::io::{Errno, Result};

use super::{scm_rights, send, vectors};
use crate::connection::{LONGEST_CALL, Scatter};
use crate::registry::{Socket, table};
use crate::runtime::clock::Deadline;
use crate::runtime::signals::call::note_if_short;
use crate::runtime::{clock, real};
use crate::socket::ioctl;
use crate::sys::errno;
use crate::sys::errno::{from_c, to_c};

/// The flags that make no difference to a read that finds bytes.
const PLAIN_FLAGS: c_int = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;

/// Reads into buffers that have passed the kernel's first checks. One of them may still be null.
#[inline(always)]
unsafe fn receive(
    socket: &Socket,
    parts: &[iovec],
    flags: c_int,
    kernel: impl FnOnce() -> isize,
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
    let scatter = |parts| unsafe { Scatter::vectored(parts) };
    if let Some(at) = parts.iter().position(is_null) {
        return socket.receive_before_null(scatter(&parts[..at]), flags, kernel);
    }
    let wanted = match flags & libc::MSG_WAITALL {
        0 => 0,
        _ => vectors::total_len(parts),
    };
    note_if_short(wanted, socket.receive(scatter(parts), flags, kernel))
}

#[inline(always)]
unsafe fn receive_buffer(
    socket: &Socket,
    (start, len): (*mut c_void, usize),
    flags: c_int,
    kernel: impl FnOnce() -> isize,
) -> isize {
    #[inline(never)]
    unsafe fn receive_slow(
        socket: &Socket,
        part: iovec,
        flags: c_int,
        kernel: impl FnOnce() -> isize,
    ) -> isize {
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
            return got as isize;
        }
    }
    let part = iovec {
        iov_base: start,
        iov_len: len,
    };
    // SAFETY: as above.
    unsafe { receive_slow(socket, part, flags, kernel) }
}

unsafe fn receive_vector(
    fd: c_int,
    (parts, count): (*const iovec, c_int),
    flags: c_int,
    kernel: impl FnOnce() -> isize,
) -> isize {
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
    let has_buffer = !header.msg_control.is_null();
    let room = if has_buffer { header.msg_controllen } else { 0 };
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
        let is_valid = |it: &&msghdr| it.msg_name.is_null() || it.msg_namelen as c_int >= 0;
        let parts_of = |header: &msghdr| vectors::importable(header.msg_iov, header.msg_iovlen);
        let Some(parts) = message.as_ref().filter(is_valid).and_then(parts_of) else {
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

system_calls!(
    #[hook(only_if(table::is_socket(fd)), cancels(true))]
    fn read(fd: c_int, start: *mut c_void, len: usize) -> isize {
        let kernel = move || forward!();
        match table::socket(fd) {
            // Unlike `recv`, `read` refuses a length that no address space could hold.
            Some(socket) if len > 0 && vectors::is_in_user_space(start, len) => {
                receive_buffer(&socket, (start, len), 0, kernel)
            }
            _ => kernel(),
        }
    }

    #[hook(only_if(table::is_socket(fd)), cancels(true))]
    fn recv(fd: c_int, start: *mut c_void, len: usize, flags: c_int) -> isize {
        match table::socket(fd) {
            Some(socket) => receive_buffer(&socket, (start, len), flags, move || forward!()),
            None => forward!(),
        }
    }

    #[hook(only_if(table::is_socket(fd)), cancels(true))]
    fn recvfrom(
        fd: c_int,
        start: *mut c_void,
        len: usize,
        flags: c_int,
        from: *mut sockaddr,
        from_len: *mut socklen_t,
    ) -> isize {
        let mut used_kernel = false;
        let Some(socket) = table::socket(fd) else {
            return forward!();
        };
        let received = receive_buffer(&socket, (start, len), flags, || {
            used_kernel = true;
            forward!()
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

    #[hook(only_if(table::is_socket(fd)), cancels(true))]
    fn readv(fd: c_int, parts: *const iovec, count: c_int) -> isize {
        receive_vector(fd, (parts, count), 0, || forward!())
    }

    #[hook(only_if(table::is_socket(fd)), cancels(true))]
    fn preadv2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize {
        match send::socket_flags(fd, offset, flags) {
            Some(flags) => receive_vector(fd, (parts, count), flags, || forward!()),
            None => forward!(),
        }
    }

    #[hook(cancels(true))]
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
        let Some(socket) = table::socket(fd) else {
            scm_rights::make_room(fd, message);
            let received = forward!();
            if received >= 0 {
                scm_rights::each_fd(message, scm_rights::note_received);
            }
            return received;
        };
        to_c(|| receive_message(&socket, fd, message, flags))
    }

    #[hook(cancels(true))]
    fn recvmmsg(
        fd: c_int,
        messages: *mut mmsghdr,
        count: c_uint,
        flags: c_int,
        timeout: *mut timespec,
    ) -> c_int {
        let socket = table::socket(fd).filter(|_| !messages.is_null());
        let deadline = Deadline::from_timespec(timeout.as_ref());
        let Some((socket, mut deadline)) = socket.zip(deadline) else {
            scm_rights::make_room_for_each(fd, messages, count);
            let received = forward!();
            scm_rights::each_fd_in_batch(messages, received.max(0) as _, scm_rights::note_received);
            return received;
        };
        let has_error = || flags & libc::MSG_ERRQUEUE == 0 && errno::kept(|| socket.has_error());
        // The kernel gives an error before any unread bytes. A report on the error queue is not one.
        if has_error() && real::recvmmsg(fd, messages, 0, flags, std::ptr::null_mut()) < 0 {
            return -1;
        }
        // The first reading starts the deadline's clock.
        deadline.left();
        let mut is_late = false;
        let is_drained = || ioctl::readable_bytes(&mut socket.lock_and_take_proxy()) == 0;
        send::each_message(messages, count, |index, message| {
            let flags = match index > 0 && flags & libc::MSG_WAITFORONE != 0 {
                true => flags & !libc::MSG_WAITFORONE | libc::MSG_DONTWAIT,
                false => flags & !libc::MSG_WAITFORONE,
            };
            // An error that follows some messages is left for the next call.
            if is_late || index > 0 && has_error() && is_drained() {
                return Err(Errno::AGAIN);
            }
            let len = receive_message(&socket, fd, message, flags)?;
            // As in the kernel, the timeout is checked only after a message has come.
            if let (Some(timeout), Some(left)) = (timeout.as_mut(), deadline.left()) {
                (*timeout, is_late) = (clock::to_c_timespec(left), left == 0);
            }
            Ok(len)
        })
    }
);
