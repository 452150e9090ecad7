//! The real socket's cookies, buffer sizes and byte counts, which travel with its proxy socket as a
//! [label](crate::sys::label). They serve a holder that cannot reach the real socket.

use std::os::fd::RawFd;

use libc::{SO_COOKIE, SO_NETNS_COOKIE, SO_RCVBUF, SO_SNDBUF, SOL_SOCKET, c_int};
use rsocket_core::config::stats::diag::TcpInfo;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::sys::network::namespace_of;
use crate::sys::option_table::OptionId;
use crate::sys::socket_options::is_size_fixed;
use crate::sys::{label, tcp};

/// The label's earlier slots hold the addresses and the rings' byte totals.
const FIRST_SLOT: usize = 24;

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct RealSocketInfo {
    pub cookie: u64,
    namespace_cookie: u64,
    send_buffer: i32,
    receive_buffer: i32,
    /// What to add to the proxy's counts, with wrapping, to get the real socket's.
    received: u64,
    sent: u64,
    acknowledged: u64,
}

const _: () = assert!(size_of::<RealSocketInfo>().is_multiple_of(label::WORD));

impl RealSocketInfo {
    /// `read` and `written` are the bytes that the program has moved by TCP. The proxy will also
    /// receive `ring_bytes`, which the real socket never counts.
    pub fn new(real: RawFd, (read, written): (u64, u64), ring_bytes: usize) -> Self {
        // The proxy counts its own SYN, and any FIN again.
        let twice = 1 + u64::from(tcp::has_shut_writing(real));
        let used = tcp::sequence_used(real).unwrap_or(0).max(written);
        Self {
            cookie: tcp::option(real, SOL_SOCKET, SO_COOKIE).unwrap_or(0),
            namespace_cookie: namespace_of(real).unwrap_or(0),
            send_buffer: tcp::option(real, SOL_SOCKET, SO_SNDBUF).unwrap_or(0),
            receive_buffer: tcp::option(real, SOL_SOCKET, SO_RCVBUF).unwrap_or(0),
            received: read.wrapping_sub(ring_bytes as u64),
            sent: written,
            acknowledged: used.wrapping_sub(twice),
        }
    }

    pub fn attach(&self, proxy: RawFd) {
        // If this fails, the program sees the proxy's own values.
        let _ = label::write(proxy, FIRST_SLOT, self.as_bytes());
    }

    /// `None` unless `fd` is a proxy socket.
    pub fn attached_to(fd: RawFd) -> Option<Self> {
        let mut info = Self::new_zeroed();
        label::read(fd, FIRST_SLOT, info.as_mut_bytes()).map(|()| info)
    }

    /// The value to show for a socket-level option of `proxy`. A size that the program has fixed is the proxy's too.
    pub fn option(&self, proxy: RawFd, name: c_int) -> Option<&[u8]> {
        match name {
            SO_COOKIE => Some(self.cookie.as_bytes()),
            SO_NETNS_COOKIE => Some(self.namespace_cookie.as_bytes()),
            _ if is_size_fixed(proxy, OptionId::new(SOL_SOCKET, name)) != Some(false) => None,
            SO_SNDBUF => Some(self.send_buffer.as_bytes()),
            _ => Some(self.receive_buffer.as_bytes()),
        }
    }

    /// Turns the proxy's byte counts into the real socket's.
    pub fn add_to(&self, info: &mut TcpInfo) {
        info.bytes_received = info.bytes_received.wrapping_add(self.received);
        info.bytes_sent = info.bytes_sent.wrapping_add(self.sent);
        info.bytes_acknowledged = info.bytes_acknowledged.wrapping_add(self.acknowledged);
    }
}
