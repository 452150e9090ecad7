//! Gives one TCP socket the options of another.

use std::os::fd::RawFd;

use libc::*;
use rustix::net::sockopt;

use super::{borrow, tcp};
use crate::runtime::real;

/// Those that a program sets on a connection and may read back, except the buffers' sizes.
const OPTIONS: &[(c_int, &[c_int])] = &[
    (
        SOL_SOCKET,
        &[
            SO_KEEPALIVE,
            SO_LINGER,
            SO_MARK,
            SO_OOBINLINE,
            SO_RCVLOWAT,
            SO_RCVTIMEO,
            SO_REUSEADDR,
            SO_SNDTIMEO,
        ],
    ),
    (
        IPPROTO_TCP,
        &[
            TCP_CONGESTION,
            TCP_CORK,
            TCP_KEEPCNT,
            TCP_KEEPIDLE,
            TCP_KEEPINTVL,
            TCP_NODELAY,
            TCP_NOTSENT_LOWAT,
            TCP_USER_TIMEOUT,
        ],
    ),
    (IPPROTO_IP, &[IP_TOS, IP_TTL]),
    (IPPROTO_IPV6, &[IPV6_TCLASS, IPV6_UNICAST_HOPS]),
    // Setting `IP_TOS` changes it.
    (SOL_SOCKET, &[SO_PRIORITY]),
];

/// Has a bit for each buffer whose size the program has fixed.
const SO_BUF_LOCK: c_int = 72;

type Value = ([u64; 2], socklen_t);

fn get(fd: RawFd, level: c_int, name: c_int) -> Option<Value> {
    let (mut value, mut len) = ([0u64; 2], size_of::<[u64; 2]>() as socklen_t);
    // SAFETY: the kernel writes at most `len` bytes.
    let result = unsafe { real::getsockopt(fd, level, name, value.as_mut_ptr().cast(), &mut len) };
    (result == 0).then_some((value, len))
}

pub(super) fn set<T>(fd: RawFd, level: c_int, name: c_int, value: &T, len: socklen_t) {
    let len = len.min(size_of::<T>() as socklen_t);
    // SAFETY: the kernel reads at most the value.
    unsafe { real::setsockopt(fd, level, name, std::ptr::from_ref(value).cast(), len) };
}

fn set_number(fd: RawFd, name: c_int, number: c_int) {
    set(fd, SOL_SOCKET, name, &number, socklen_t::MAX);
}

/// As a connection gets them from its listener.
pub fn copy_options(from: RawFd, to: RawFd) {
    for &(level, names) in OPTIONS {
        for &name in names {
            if let Some((value, len)) =
                get(from, level, name).filter(|&wanted| Some(wanted) != get(to, level, name))
            {
                set(to, level, name, &value, len);
            }
        }
    }
    let fixed = tcp::option::<c_int>(from, SOL_SOCKET, SO_BUF_LOCK).unwrap_or(0);
    for (bit, name) in [(1, SO_SNDBUF), (2, SO_RCVBUF)] {
        if let (1.., Ok(doubled)) = (fixed & bit, tcp::option::<c_int>(from, SOL_SOCKET, name)) {
            set_number(to, name, doubled / 2);
        }
    }
}

/// Copies the file's flags and owner too, for a socket that takes another's place.
pub fn copy_all(from: RawFd, to: RawFd) {
    copy_options(from, to);
    for (get, set) in [(F_GETOWN, F_SETOWN), (F_GETFL, F_SETFL)] {
        // SAFETY: these commands take and give plain numbers.
        unsafe { real::fcntl(to, set, real::fcntl(from, get, 0) as usize) };
    }
}

/// Lets the buffer reach the system's limit at once. A low-water mark does that, and fixes no size.
pub fn grow_receive_buffer(fd: RawFd) {
    set_number(fd, SO_RCVLOWAT, c_int::MAX);
    set_number(fd, SO_RCVLOWAT, 1);
}

/// Undoes the options that would hold back a relay's bytes.
pub fn pass_bytes_promptly(fd: RawFd) {
    set_number(fd, SO_PEEK_OFF, -1);
    set_number(fd, SO_RCVLOWAT, 1);
    let _ = (
        sockopt::set_tcp_cork(borrow(fd), false),
        sockopt::set_tcp_nodelay(borrow(fd), true),
    );
}
