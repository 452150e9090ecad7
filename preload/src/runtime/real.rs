//! libc's functions, as a hook calls them: all of [`direct`], with those that can sleep replaced.
//!
//! While a hook defers signals (see [`call`]), libc's own function would sleep through a deferred one.
//! The replacement then makes the same system call through [`blocking`], where such a signal ends the sleep.
#![allow(unsafe_code)]

use libc::{
    c_int, c_uint, c_void, epoll_event, fd_set, iovec, mmsghdr, msghdr, nfds_t, off_t, pollfd,
    sigset_t, size_t, sockaddr, socklen_t, ssize_t, timespec,
};

use super::blocking::{self, restartable};
use super::signals::call;
use crate::sys::direct;
pub use crate::sys::direct::*;
use crate::sys::syscall::words;

/// Each function is the expression after `=>` in a guarded hook, and libc's own anywhere else.
macro_rules! blocking_functions {
    ($(fn $name:ident($($argument:ident: $parameter:ty),*) -> $result:ty => $guarded:expr;)*) => {$(
        #[inline(always)]
        #[allow(dead_code)]
        pub unsafe fn $name($($argument: $parameter),*) -> $result {
            // SAFETY: the caller keeps the function's contract, and its system call's is the same.
            unsafe {
                match call::is_running() {
                    true => $guarded as $result,
                    false => direct::$name($($argument),*),
                }
            }
        }
    )*};
}

blocking_functions! {
    fn accept(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int
        => restartable(libc::SYS_accept, words![fd, address, len], false);
    fn accept4(fd: c_int, address: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int
        => restartable(libc::SYS_accept4, words![fd, address, len, flags], false);
    fn connect(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int
        => restartable(libc::SYS_connect, words![fd, address, len], false);
    fn read(fd: c_int, buffer: *mut c_void, len: size_t) -> ssize_t
        => restartable(libc::SYS_read, words![fd, buffer, len], false);
    fn readv(fd: c_int, parts: *const iovec, count: c_int) -> ssize_t
        => restartable(libc::SYS_readv, words![fd, parts, count], false);
    fn preadv2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> ssize_t
        => restartable(libc::SYS_preadv2, words![fd, parts, count, offset, 0, flags], flags & libc::RWF_NOWAIT != 0);
    fn recv(fd: c_int, buffer: *mut c_void, len: size_t, flags: c_int) -> ssize_t
        => restartable(libc::SYS_recvfrom, words![fd, buffer, len, flags], flags & libc::MSG_DONTWAIT != 0);
    fn recvfrom(fd: c_int, buffer: *mut c_void, len: size_t, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t) -> ssize_t
        => restartable(libc::SYS_recvfrom, words![fd, buffer, len, flags, from, from_len], flags & libc::MSG_DONTWAIT != 0);
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> ssize_t
        => restartable(libc::SYS_recvmsg, words![fd, message, flags], flags & libc::MSG_DONTWAIT != 0);
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int
        => restartable(libc::SYS_recvmmsg, words![fd, messages, count, flags, timeout], flags & libc::MSG_DONTWAIT != 0);
    fn write(fd: c_int, buffer: *const c_void, len: size_t) -> ssize_t
        => restartable(libc::SYS_write, words![fd, buffer, len], false);
    fn writev(fd: c_int, parts: *const iovec, count: c_int) -> ssize_t
        => restartable(libc::SYS_writev, words![fd, parts, count], false);
    fn pwritev2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> ssize_t
        => restartable(libc::SYS_pwritev2, words![fd, parts, count, offset, 0, flags], flags & libc::RWF_NOWAIT != 0);
    fn send(fd: c_int, buffer: *const c_void, len: size_t, flags: c_int) -> ssize_t
        => restartable(libc::SYS_sendto, words![fd, buffer, len, flags], flags & libc::MSG_DONTWAIT != 0);
    fn sendto(fd: c_int, buffer: *const c_void, len: size_t, flags: c_int, to: *const sockaddr, to_len: socklen_t) -> ssize_t
        => restartable(libc::SYS_sendto, words![fd, buffer, len, flags, to, to_len], flags & libc::MSG_DONTWAIT != 0);
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> ssize_t
        => restartable(libc::SYS_sendmsg, words![fd, message, flags], flags & libc::MSG_DONTWAIT != 0);
    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int
        => restartable(libc::SYS_sendmmsg, words![fd, messages, count, flags], flags & libc::MSG_DONTWAIT != 0);
    fn sendfile(to: c_int, from: c_int, offset: *mut off_t, len: size_t) -> ssize_t
        => restartable(libc::SYS_sendfile, words![to, from, offset, len], false);
    fn splice(from: c_int, from_offset: *mut off_t, to: c_int, to_offset: *mut off_t, len: size_t, flags: c_uint) -> ssize_t
        => blocking::or_restart(libc::SYS_splice, words![from, from_offset, to, to_offset, len, flags]);
    fn close(fd: c_int) -> c_int
        => direct::syscall(libc::SYS_close, fd as usize, 0, 0, 0, 0, 0);
    fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int
        => blocking::fcntl(fd, command, argument);
    fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int
        => blocking::poll(fds, count, timeout);
    fn ppoll(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int
        => blocking::ppoll(fds, count, timeout.as_ref().copied(), mask);
    fn pselect(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int
        => blocking::pselect(count, [read, write, except], timeout.as_ref().copied(), mask);
    fn epoll_wait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int
        => blocking::epoll(blocking::EPOLL_WAIT, words![set, events, room, timeout]);
    fn epoll_pwait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int, mask: *const sigset_t) -> c_int
        => blocking::epoll(libc::SYS_epoll_pwait, words![set, events, room, timeout, mask, blocking::MASK_BYTES]);
    fn epoll_pwait2(set: c_int, events: *mut epoll_event, room: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int
        => blocking::epoll(libc::SYS_epoll_pwait2, words![set, events, room, timeout, mask, blocking::MASK_BYTES]);
}
