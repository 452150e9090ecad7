//! The stream protocol, with no I/O, clock or lock: version 1 of librdmacm's rsocket protocol,
//! and the extension that lets a stream move between the ring and TCP.
//!
//! The reader grants *windows* of its ring by writing their addresses into the sender's table of
//! slots, and *credits* for so many messages. The sender writes into the windows, and the
//! immediate data of its last write says how many bytes came.

mod gather;
mod inbound;
pub mod introduction;
pub mod key;
mod lanes;
mod mappings;
mod outbound;
mod ring;
mod staging;
mod wire;

pub use gather::Gather;
pub use inbound::Inbound;
pub use lanes::{Lanes, Piece};
pub use mappings::{MAPPING_BYTES, Mapping, Mappings};
pub use outbound::Outbound;
pub use ring::Geometry;
use rsocket_verbs::RemoteAddress;
pub use staging::{STAGING_BYTES, STAGING_HEADER, StagingReader, StagingWriter};
pub use wire::{Dialect, GRANT_BYTES, Grant, Hello, Message};

/// Slots in our table of windows.
pub const SLOTS: u32 = 16;
/// Receives posted beyond the credits. A peer can have sent, unseen, a grant for each slot, a few
/// credit updates and its closing messages, none of which takes a credit.
pub const CONTROL_RECEIVES: u32 = SLOTS + 15;
/// The most that one message carries. Larger ones would keep the reader waiting to start.
pub const MAX_MESSAGE: usize = 32 << 10;

/// Where the protocol's RDMA writes go.
pub trait Transport {
    /// Whether it can take a message, a mark or a grant now. Data, marks and grants wait for that. A
    /// spill and the closing messages never do, so a send queue keeps a few requests for them.
    fn is_ready(&self) -> bool;

    /// How many bytes of data it can take now. Zero unless it is ready.
    fn room(&self) -> usize;

    /// An error means that neither this write nor any later one is delivered.
    fn write(
        &mut self,
        to: RemoteAddress,
        bytes: &[u8],
        message: Option<Message>,
    ) -> Result<(), Refused>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refused;

/// Something that no honest peer does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("its greeting is malformed")]
    MalformedHello,
    #[error(
        "it speaks version {version}.{extension} of the protocol, and we speak {}.{ours}",
        wire::own_version()
    )]
    Version {
        version: u8,
        extension: u8,
        ours: u8,
    },
    #[error("it sent the unknown message {immediate:#010x}")]
    UnknownMessage { immediate: u32 },
    #[error("it sent {0:?} out of turn")]
    OutOfTurn(Message),
    #[error("it sent {bytes} bytes into a window of {window}")]
    Overflow { bytes: usize, window: usize },
    #[error("it sent a message without a credit")]
    NoCredit,
    #[error("it granted {credits} credits, having promised at most {limit}")]
    TooManyCredits { credits: u16, limit: u16 },
    #[error("it granted a window of {bytes} bytes with {held} already held")]
    BadWindow { bytes: u32, held: usize },
    #[error("its mark went back from {previous} to {mark}")]
    MarkWentBack { previous: u64, mark: u64 },
    #[error("it wrote {bytes} bytes at offset {offset}, which is not mapped")]
    NotMapped { offset: u64, bytes: usize },
}

/// One end of a stream.
#[derive(Debug)]
pub struct Endpoint {
    pub outbound: Outbound,
    pub inbound: Inbound,
    dialect: Dialect,
}

impl Endpoint {
    /// `inbound` made our own greeting.
    pub fn new(mut inbound: Inbound, peer: &Hello) -> Result<Self, Violation> {
        let dialect = inbound.dialect();
        peer.expect(dialect)?;
        inbound.meet(peer);
        Ok(Self {
            outbound: Outbound::new(peer),
            inbound,
            dialect,
        })
    }

    /// As [`Self::handle`], if the message is data. Returns false for any other.
    #[inline(always)]
    pub fn handle_if_data(&mut self, immediate: u32) -> Result<bool, Violation> {
        match Message::data_bytes(immediate) {
            Some(bytes) => self
                .inbound
                .handle_data(bytes, self.outbound.sent())
                .map(|()| true),
            None => Ok(false),
        }
    }

    /// Takes the immediate data of a write of `bytes` bytes. `read_slot` reads our table of windows.
    /// A message about mappings is charged its credit and given back, for the caller to act on.
    #[inline]
    pub fn handle(
        &mut self,
        immediate: u32,
        bytes: u32,
        read_slot: impl FnOnce(usize) -> [u8; GRANT_BYTES],
    ) -> Result<Option<Message>, Violation> {
        match Message::parse(immediate, self.dialect)? {
            Message::Data { bytes } => self.inbound.handle_data(bytes, self.outbound.sent()),
            Message::Credits { limit } => {
                if bytes != 0 {
                    self.outbound.handle_window(read_slot)?;
                }
                self.outbound.handle_credits(limit)
            }
            message @ (Message::Mapping { .. } | Message::Staged { .. }) => {
                return self.inbound.spend_credit().map(|()| Some(message));
            }
            control => self.inbound.handle_control(control),
        }
        .map(|()| None)
    }
}
