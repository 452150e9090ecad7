//! The handshake's message and the protocol's immediate data, version 1.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self as unix, UnixStream};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

pub const REQUEST: u8 = 1;
pub const REPLY: u8 = 2;
pub const READY: u8 = 4;

pub const MESSAGE_BYTES: usize = 248;
// Offsets in a message.
pub const VERSION: usize = 4;
pub const KIND: usize = 6;
pub const PRIVATE_LEN: usize = 7;
pub const NUMBER: usize = 8;
pub const SOURCE: usize = 16;
pub const DESTINATION: usize = 34;
pub const GREETING: usize = 52;

// Immediate data, to which a value is added.
pub const DATA: u32 = 0;
pub const STAGED: u32 = 1 << 29;
pub const MARK_HIGH: u32 = 3 << 29;
pub const CREDITS: u32 = 4 << 29;
pub const MARK_LOW: u32 = 5 << 29;
pub const MAPPING: u32 = 6 << 29;
pub const CONTROL: u32 = 7 << 29;
pub const KEEP_ALIVE: u32 = CONTROL + 1;
pub const SHUTDOWN: u32 = CONTROL + 2;
pub const SPILL: u32 = CONTROL + 16;
pub const SETTLED: u32 = CONTROL + 18;
pub const DETOUR: u32 = CONTROL + 19;
pub const LARGEST_VALUE: u32 = (1 << 29) - 1;

/// A range of an arena: a window, or a table and its number of slots.
#[derive(Clone, Copy, Debug, Default)]
pub struct Grant {
    pub address: u64,
    pub key: u32,
    pub len: u32,
}

impl Grant {
    pub fn to_greeting(self) -> Vec<u8> {
        let (key, len) = (self.key.to_be_bytes(), self.len.to_be_bytes());
        [&self.address.to_be_bytes()[..], &key, &len].concat()
    }

    pub fn from_greeting(bytes: &[u8]) -> Self {
        let half = |at: usize| u32::from_be_bytes(bytes[at..][..4].try_into().unwrap());
        Self {
            address: u64::from(half(0)) << 32 | u64::from(half(4)),
            key: half(8),
            len: half(12),
        }
    }

    pub fn to_slot(self) -> [u64; 2] {
        [
            self.address,
            u64::from(self.len) << 32 | u64::from(self.key),
        ]
    }

    pub fn from_slot([address, rest]: [u64; 2]) -> Self {
        Self {
            address,
            key: rest as u32,
            len: (rest >> 32) as u32,
        }
    }
}

pub fn message(kind: u8) -> Vec<u8> {
    let mut message = b"rscm\x01\0".to_vec();
    message.push(kind);
    message.resize(MESSAGE_BYTES, 0);
    message
}

pub fn put(message: &mut [u8], offset: usize, bytes: &[u8]) {
    message[offset..][..bytes.len()].copy_from_slice(bytes);
}

pub fn put_address(message: &mut [u8], offset: usize, address: SocketAddr) {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    put(message, offset, &ip.octets());
    put(message, offset + 16, &address.port().to_le_bytes());
}

pub fn abstract_name(name: &str) -> unix::SocketAddr {
    unix::SocketAddr::from_abstract_name(name).unwrap()
}

/// Where the two sockets with these cookies meet.
pub fn rendezvous([one, other]: [u64; 2]) -> unix::SocketAddr {
    let (low, high) = (one.min(other), one.max(other));
    abstract_name(&format!("rsocket/sockets/{low:x}/{high:x}"))
}

/// Returns whether the socket took it.
pub fn send(socket: &UnixStream, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> bool {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(253))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        assert!(control.push(SendAncillaryMessage::ScmRights(descriptors)));
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    sendmsg(socket, &[IoSlice::new(bytes)], &mut control, flags).is_ok()
}

/// `None` if nothing has come yet. There are no bytes once the other end has gone.
pub fn receive(socket: &UnixStream) -> Option<(Vec<u8>, Vec<OwnedFd>)> {
    let mut bytes = vec![0; MESSAGE_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(8))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    match recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut bytes)],
        &mut control,
        flags,
    ) {
        Err(rustix::io::Errno::AGAIN) => return None,
        received => bytes.truncate(received.map_or(0, |received| received.bytes)),
    }
    let mut descriptors = Vec::new();
    for part in control.drain() {
        if let RecvAncillaryMessage::ScmRights(passed) = part {
            descriptors.extend(passed);
        }
    }
    Some((bytes, descriptors))
}
