//! The bounds-checked variants that `_FORTIFY_SOURCE` builds call. libc's own would bypass the hooks.

use libc::{c_int, c_void, nfds_t, pollfd, sigset_t, sockaddr, socklen_t, timespec};

use super::{polling, receive};

fn check(needed: usize, room: usize) {
    unsafe extern "C" {
        safe fn __chk_fail() -> !;
    }
    if needed > room {
        __chk_fail();
    }
}

hooks!(
    fn __read_chk(fd: c_int, start: *mut c_void, len: usize, room: usize) -> isize {
        check(len, room);
        receive::read(fd, start, len)
    }

    fn __recv_chk(fd: c_int, start: *mut c_void, len: usize, room: usize, flags: c_int) -> isize {
        check(len, room);
        receive::recv(fd, start, len, flags)
    }

    fn __recvfrom_chk(
        fd: c_int,
        start: *mut c_void,
        len: usize,
        room: usize,
        flags: c_int,
        from: *mut sockaddr,
        from_len: *mut socklen_t,
    ) -> isize {
        check(len, room);
        receive::recvfrom(fd, start, len, flags, from, from_len)
    }

    fn __poll_chk(fds: *mut pollfd, count: nfds_t, timeout: c_int, room: usize) -> c_int {
        check(count as usize, room / size_of::<pollfd>());
        polling::poll(fds, count, timeout)
    }

    fn __ppoll_chk(
        fds: *mut pollfd,
        count: nfds_t,
        timeout: *const timespec,
        mask: *const sigset_t,
        room: usize,
    ) -> c_int {
        check(count as usize, room / size_of::<pollfd>());
        polling::ppoll(fds, count, timeout, mask)
    }
);
