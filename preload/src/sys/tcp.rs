//! Reads the state, the counts and the options of a kernel TCP socket, and changes a few of them.

use std::mem;
use std::net::SocketAddr;
use std::os::fd::RawFd;

use libc::{AF_INET, AF_INET6};
use rsocket_core::config::stats::diag::TcpInfo;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::net::{self, Shutdown, ipproto, sockopt};
use zerocopy::IntoBytes;

use super::file::borrow;
use super::{direct, errno};

pub const SIOCATMARK: libc::c_ulong = 0x8905;
pub const SIOCOUTQNSD: libc::c_ulong = 0x894b;

const ESTABLISHED: u8 = 1;
const FIN_WAIT: [u8; 2] = [4, 5];
pub const CLOSED: u8 = 7;
pub const CLOSE_WAIT: u8 = 8;
pub const LAST_ACK: u8 = 9;
pub const CLOSING: u8 = 11;

pub fn option<T>(fd: RawFd, level: i32, name: i32) -> Result<T> {
    let mut value = mem::MaybeUninit::<T>::zeroed();
    let mut len = size_of::<T>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes.
    errno::from_c(unsafe {
        direct::getsockopt(fd, level, name, value.as_mut_ptr().cast(), &mut len)
    })?;
    if len as usize != size_of::<T>() {
        return Err(Errno::NOPROTOOPT);
    }
    // SAFETY: it is filled, and the types used here are plain integers.
    Ok(unsafe { value.assume_init() })
}

/// A refusal is ignored. A caller that must know reads the option back.
pub fn set_option(fd: RawFd, level: i32, name: i32, value: &[u8]) {
    // SAFETY: the kernel reads at most the slice.
    unsafe { direct::setsockopt(fd, level, name, value.as_ptr().cast(), value.len() as _) };
}

pub fn info(fd: RawFd) -> Result<TcpInfo> {
    option(fd, libc::IPPROTO_TCP, libc::TCP_INFO)
}

pub fn is_tcp(fd: RawFd) -> bool {
    sockopt::socket_protocol(borrow(fd)) == Ok(Some(ipproto::TCP))
        && sockopt::socket_type(borrow(fd)) == Ok(net::SocketType::STREAM)
}

pub fn low_water_mark(fd: RawFd) -> i32 {
    option(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT).unwrap_or(1)
}

/// `IP_TOS`, or IPv6's traffic class if that is set instead. With neither, a path must keep the
/// class that the fabric's administrator chose, which may be its only lossless one.
pub fn type_of_service(fd: RawFd) -> Option<u8> {
    let traffic_class = option::<i32>(fd, libc::IPPROTO_IPV6, libc::IPV6_TCLASS);
    let class = match traffic_class {
        Ok(class @ 1..) => class,
        _ => option(fd, libc::IPPROTO_IP, libc::IP_TOS).ok()?,
    };
    Some(class as u8).filter(|&class| class > 0)
}

/// A new TCP socket for the program, with the flags of `accept4`.
pub fn new_socket(is_ipv6: bool, flags: i32) -> Result<usize> {
    let family = if is_ipv6 { AF_INET6 } else { AF_INET };
    // SAFETY: it takes no pointers.
    errno::from_c(unsafe { direct::socket(family, libc::SOCK_STREAM | flags, 0) })
}

/// Whether `SO_LINGER` asks for a reset at the last `close`.
pub fn resets_on_close(fd: RawFd) -> bool {
    option(fd, libc::SOL_SOCKET, libc::SO_LINGER) == Ok(RESET_ON_CLOSE)
}

pub fn local_address(fd: RawFd) -> Option<SocketAddr> {
    net::getsockname(borrow(fd)).ok()?.try_into().ok()
}

pub fn peer_address(fd: RawFd) -> Option<SocketAddr> {
    net::getpeername(borrow(fd)).ok()??.try_into().ok()
}

/// This end's address, then the peer's.
pub fn addresses(fd: RawFd) -> Option<(SocketAddr, SocketAddr)> {
    let peer = peer_address(fd)?;
    Some((local_address(fd)?, peer))
}

/// The address that was connected to, before any NAT. `None` without connection tracking.
pub fn original_destination(fd: RawFd, is_ipv4: bool) -> Option<SocketAddr> {
    match is_ipv4 {
        true => Some(sockopt::ip_original_dst(borrow(fd)).ok()?.into()),
        false => Some(sockopt::ipv6_original_dst(borrow(fd)).ok()?.into()),
    }
}

/// Bytes waiting to be read.
pub fn queued(fd: RawFd) -> usize {
    rustix::io::ioctl_fionread(borrow(fd)).map_or(0, |bytes| bytes as usize)
}

fn count(fd: RawFd, request: libc::c_ulong) -> usize {
    let mut count: i32 = 0;
    // SAFETY: each of our requests writes one integer.
    unsafe { direct::ioctl(fd, request, (&raw mut count).cast()) };
    count as usize
}

pub fn unacknowledged(fd: RawFd) -> usize {
    count(fd, libc::TIOCOUTQ)
}

pub fn is_at_urgent_mark(fd: RawFd) -> bool {
    count(fd, SIOCATMARK) != 0
}

/// Unlike `SO_ERROR`, this leaves the error for the program to read.
fn has_pending_error(fd: RawFd) -> bool {
    let mut fds = [PollFd::from_borrowed_fd(borrow(fd), PollFlags::empty())];
    poll(&mut fds, Some(&Timespec::default())).is_ok() && fds[0].revents().contains(PollFlags::ERR)
}

/// Whether this end has sent FIN or can send no more. A socket whose error has yet to be read counts as open,
/// since a write would give that error first.
pub fn has_shut_writing(fd: RawFd) -> bool {
    info(fd).is_ok_and(|info| match info.state {
        CLOSED => !has_pending_error(fd),
        state => FIN_WAIT.contains(&state) || [LAST_ACK, CLOSING].contains(&state),
    })
}

/// Whether the peer's FIN has come. A reset counts as one, once its error has been read.
pub fn has_received_fin(fd: RawFd, info: &TcpInfo) -> bool {
    match info.state {
        CLOSED => !has_pending_error(fd),
        state => [CLOSE_WAIT, LAST_ACK, CLOSING].contains(&state),
    }
}

/// Bytes that the socket has ever accepted for sending.
pub fn written(fd: RawFd) -> Result<u64> {
    Ok(info(fd)?.written())
}

/// The sequence numbers used so far. [`written`] counts a segment again each time that this host drops it on its
/// way out, as a firewall does. This count is exact, but includes the SYN of an end that connected.
pub fn sequence_used(fd: RawFd) -> Option<u64> {
    (0..8).find_map(|_| {
        let (before, queued, after) = (info(fd).ok()?, unacknowledged(fd), info(fd).ok()?);
        (before.bytes_acknowledged == after.bytes_acknowledged)
            .then_some(after.bytes_acknowledged + queued as u64)
    })
}

/// Bounds on the bytes ever read from the socket, which differ if more arrived meanwhile. `None`
/// once the peer has stopped sending.
pub fn read_so_far(fd: RawFd) -> Result<Option<std::ops::RangeInclusive<u64>>> {
    let (before, queued, after) = (info(fd)?, queued(fd) as u64, info(fd)?);
    let read = |info: &TcpInfo| info.bytes_received.saturating_sub(queued);
    let receiving = after.state == ESTABLISHED || FIN_WAIT.contains(&after.state);
    Ok(receiving.then(|| read(&before)..=read(&after)))
}

/// Sends what Nagle's algorithm or a cork is holding back.
pub fn push(fd: RawFd) {
    let fd = borrow(fd);
    if let Ok(before) = sockopt::tcp_nodelay(fd)
        && sockopt::set_tcp_nodelay(fd, true).is_ok()
        && !before
    {
        let _ = sockopt::set_tcp_nodelay(fd, false);
    }
}

/// Resets the connection, and leaves this end as a reset from the peer would: `ECONNRESET` once,
/// then end of file and `EPIPE`. Bytes queued for reading are lost.
pub fn reset(fd: RawFd) {
    let _ = net::connect_unspec(borrow(fd));
    // This reports `ENOTCONN`, and takes effect all the same.
    let _ = net::shutdown(borrow(fd), Shutdown::Both);
}

/// `SO_LINGER` as the kernel has it: whether it is on, and its seconds, which may be negative.
pub type Linger = [i32; 2];
pub const NO_LINGER: Linger = [0, 0];
/// With this, the last `close` sends a reset.
pub const RESET_ON_CLOSE: Linger = [1, 0];

/// Sets `SO_LINGER` and returns its old value.
pub fn swap_linger(fd: RawFd, linger: Linger) -> Linger {
    let before = option(fd, libc::SOL_SOCKET, libc::SO_LINGER).unwrap_or(NO_LINGER);
    set_option(fd, libc::SOL_SOCKET, libc::SO_LINGER, linger.as_bytes());
    before
}
