//! The forms that `_FORTIFY_SOURCE` calls. libc's own would go straight to the kernel.

use libc::{
    c_int, c_void, nfds_t, pollfd, sigset_t, size_t, sockaddr, socklen_t, ssize_t, timespec,
};

use super::{polling, receive};

fn check(needed: size_t, room: size_t) {
    unsafe extern "C" {
        safe fn __chk_fail() -> !;
    }
    if needed > room {
        __chk_fail();
    }
}

hooks! {
    fn __read_chk(fd: c_int, start: *mut c_void, len: size_t, room: size_t) -> ssize_t {
        check(len, room);
        receive::read(fd, start, len)
    }

    fn __recv_chk(fd: c_int, start: *mut c_void, len: size_t, room: size_t, flags: c_int) -> ssize_t {
        check(len, room);
        receive::recv(fd, start, len, flags)
    }

    fn __recvfrom_chk(fd: c_int, start: *mut c_void, len: size_t, room: size_t, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t) -> ssize_t {
        check(len, room);
        receive::recvfrom(fd, start, len, flags, from, from_len)
    }

    fn __poll_chk(fds: *mut pollfd, count: nfds_t, timeout: c_int, room: size_t) -> c_int {
        check(count as size_t, room / size_of::<pollfd>());
        polling::poll(fds, count, timeout)
    }

    fn __ppoll_chk(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t, room: size_t) -> c_int {
        check(count as size_t, room / size_of::<pollfd>());
        polling::ppoll(fds, count, timeout, mask)
    }
}
