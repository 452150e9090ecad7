//! Keeps a socket from a new program that would miss unread ring bytes, and so read a broken stream.

use std::os::fd::RawFd;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{AddressFamily, SocketType};

use crate::sys;

/// Puts an unconnected socket at each of `fds`, or failing that makes them close on `exec`.
pub fn withhold(fds: Vec<RawFd>) {
    let unconnected = sys::open_socket(AddressFamily::INET, SocketType::STREAM);
    for fd in fds {
        match &unconnected {
            Ok(unconnected) => sys::replace(fd, unconnected),
            Err(_) => _ = fcntl_setfd(sys::borrow(fd), FdFlags::CLOEXEC),
        }
    }
}
