//! Descriptors that the program receives by `SCM_RIGHTS`. The kernel drops those that find no
//! number, so the room is made beforehand.

use libc::{c_int, c_uint, cmsghdr, mmsghdr, msghdr};
use rustix::net::{AddressFamily, sockopt};

use crate::fd::private;
use crate::lifecycle::{fd_room, inherited};
use crate::runtime::sandbox;
use crate::sys;

/// The kernel's `SCM_MAX_FD`.
const MOST_IN_A_MESSAGE: usize = 253;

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

/// The program has received `fd`.
pub fn note(fd: c_int) {
    inherited::note(fd);
    fd_room::note_new(fd);
}
