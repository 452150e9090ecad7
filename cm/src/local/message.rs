//! The wire format of the local handshake. Every kind of message has the same 248 bytes.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use rsocket_verbs::Endpoint;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use self::MessageKind::{Ready, Reject, Reply, Request};
use crate::backend::{REJECTION_DATA, REPLY_DATA, REQUEST_DATA, check_private_data};
use crate::error::{Error, Result};

/// The magic number and the version keep their places in every release.
const MAGIC: [u8; 4] = *b"rscm";
const VERSION: u16 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageKind {
    Request = 1,
    Reply = 2,
    Reject = 3,
    Ready = 4,
}

impl MessageKind {
    fn private_data_limit(self) -> usize {
        match self {
            Self::Request => REQUEST_DATA,
            Self::Reply => REPLY_DATA,
            Self::Reject => REJECTION_DATA,
            Self::Ready => 0,
        }
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct WireAddress {
    ip: [u8; 16],
    port: U16,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Wire {
    magic: [u8; 4],
    version: U16,
    kind: u8,
    private_len: u8,
    number: U32,
    sequence: U32,
    source: WireAddress,
    destination: WireAddress,
    private_data: [u8; REPLY_DATA],
}

const _: () = assert!(size_of::<Wire>() == 248);

#[derive(Debug)]
pub struct Message {
    pub kind: MessageKind,
    /// The sender's queue pair, whose memfd travels as `SCM_RIGHTS`. A rejection over the shared
    /// memory's layout version has the two versions in place of the numbers, the sender's first.
    pub endpoint: Endpoint,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub private_data: Vec<u8>,
}

impl Message {
    pub fn new(kind: MessageKind, private_data: &[u8]) -> Result<Self> {
        check_private_data(private_data, kind.private_data_limit())?;
        let nowhere = SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), 0);
        Ok(Self {
            kind,
            endpoint: Endpoint::default(),
            source: nowhere,
            destination: nowhere,
            private_data: private_data.to_vec(),
        })
    }

    pub fn encode(&self) -> Wire {
        let mut wire = Wire {
            magic: MAGIC,
            version: rsocket_sys::fault_version!("handshake", VERSION).into(),
            kind: self.kind as u8,
            private_len: self.private_data.len() as u8,
            number: self.endpoint.number.into(),
            sequence: self.endpoint.sequence.into(),
            source: self.source.into(),
            destination: self.destination.into(),
            ..Wire::new_zeroed()
        };
        wire.private_data[..self.private_data.len()].copy_from_slice(&self.private_data);
        wire
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let Some((&MAGIC, &[low, high, ..])) = bytes.split_first_chunk() else {
            return Err(Error::Handshake("it is not an rsocket peer"));
        };
        let theirs = u16::from_le_bytes([low, high]);
        let ours = rsocket_sys::fault_version!("handshake", VERSION);
        if theirs != ours {
            return Err(Error::Version { theirs, ours });
        }
        let wire = Wire::ref_from_bytes(bytes).map_err(|_| Error::Handshake("a short message"))?;
        let mut kinds = [Request, Reply, Reject, Ready].into_iter();
        let kind = kinds.find(|&kind| kind as u8 == wire.kind);
        let kind = kind.ok_or(Error::Handshake("an unknown kind of message"))?;
        let private_data = wire.private_data.get(..wire.private_len.into());
        let mut message = private_data
            .and_then(|private_data| Self::new(kind, private_data).ok())
            .ok_or(Error::Handshake("too much private data"))?;
        message.endpoint.number = wire.number.get();
        message.endpoint.sequence = wire.sequence.get();
        message.source = (&wire.source).into();
        message.destination = (&wire.destination).into();
        Ok(message)
    }
}

impl From<SocketAddr> for WireAddress {
    fn from(address: SocketAddr) -> Self {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let (ip, port) = (ip.octets(), address.port().into());
        Self { ip, port }
    }
}

impl From<&WireAddress> for SocketAddr {
    fn from(wire: &WireAddress) -> Self {
        Self::new(Ipv6Addr::from(wire.ip).to_canonical(), wire.port.get())
    }
}
