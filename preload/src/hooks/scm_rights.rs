//! Fds that the program sends or receives by `SCM_RIGHTS`. A socket that is sent falls back to TCP first. The
//! kernel drops received fds that exceed the limit, so the library's private fds make room beforehand.

use libc::{c_int, c_uint, cmsghdr, mmsghdr, msghdr};
use rustix::net::{AddressFamily, sockopt};

use crate::fd::private;
use crate::lifecycle::{fd_room, fds, inherited};
use crate::runtime::sandbox;
use crate::share::relay::addresses;
use crate::stats::reason::Reason;
use crate::sys;

/// The kernel's `SCM_MAX_FD`.
const MOST_IN_A_MESSAGE: usize = 253;

/// How many fds the message's control buffer can take.
unsafe fn capacity(message: *const msghdr) -> c_int {
    // SAFETY: the program gave this header, if any.
    let bytes = unsafe { message.as_ref() }.map_or(0, |header| header.msg_controllen);
    (bytes.saturating_sub(size_of::<cmsghdr>()) / size_of::<c_int>()).min(MOST_IN_A_MESSAGE) as _
}

fn reserve(fd: c_int, count: c_int) {
    if count > private::HEADROOM
        && private::is_near(count)
        && !sandbox::has_kill_filter()
        && sockopt::socket_domain(sys::borrow(fd)) == Ok(AddressFamily::UNIX)
    {
        fd_room::reserve(count);
    }
}

#[inline]
pub unsafe fn make_room(fd: c_int, message: *const msghdr) {
    if private::is_near(MOST_IN_A_MESSAGE as c_int) {
        // SAFETY: the program gave this header, if any.
        reserve(fd, unsafe { capacity(message) });
    }
}

#[inline]
pub unsafe fn make_room_for_each(fd: c_int, messages: *const mmsghdr, count: c_uint) {
    let count = count.min(libc::UIO_MAXIOV as c_uint) as usize;
    if !messages.is_null() && private::is_near((count * MOST_IN_A_MESSAGE) as c_int) {
        // SAFETY: the program gave that many headers.
        let each = (0..count).map(|at| unsafe { capacity(&raw const (*messages.add(at)).msg_hdr) });
        reserve(fd, each.sum());
    }
}

pub fn note_received(fd: c_int) {
    inherited::note(fd);
    fd_room::note_new(fd);
}

/// Prepares an fd that a message is about to carry to another process.
pub fn prepare_to_send(fd: c_int) {
    fds::leave_hooks(fd, Reason::Passed);
    sys::errno::kept(|| addresses::reset_if_false_peer(fd));
}

/// As [`each_fd`], for the messages of a `sendmmsg` or `recvmmsg`.
pub unsafe fn each_fd_in_batch(messages: *const mmsghdr, count: c_uint, visit: fn(c_int)) {
    for at in (0..count as usize).take_while(|_| !messages.is_null()) {
        // SAFETY: the program gave that many headers.
        unsafe { each_fd(&raw const (*messages.add(at)).msg_hdr, visit) };
    }
}

/// Visits each fd in a message's `SCM_RIGHTS`.
///
/// # Safety
/// The header and its control buffer must be readable, unless they are null.
pub unsafe fn each_fd(message: *const msghdr, mut visit: impl FnMut(c_int)) {
    // SAFETY: the caller vouches for the header, and each length is checked against its buffer.
    unsafe {
        if message.is_null() || (*message).msg_control.is_null() {
            return;
        }
        let start = (*message).msg_control.addr();
        let buffer_end = start.saturating_add((*message).msg_controllen);
        let mut next = libc::CMSG_FIRSTHDR(message);
        while !next.is_null() {
            let (control, first) = (next.read_unaligned(), libc::CMSG_DATA(next).cast::<c_int>());
            if (control.cmsg_level, control.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                let end = next.addr().saturating_add(control.cmsg_len);
                let bytes = end.min(buffer_end).saturating_sub(first.addr());
                (0..bytes / size_of::<c_int>())
                    .for_each(|at| visit(first.add(at).read_unaligned()));
            }
            next = libc::CMSG_NXTHDR(message, next);
        }
    }
}
