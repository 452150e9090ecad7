//! The protocol's messages, each of which is the 32-bit immediate data of an RDMA write, and the ways in
//! which a peer can misuse them. The [parent module](super) defines windows, credits, marks and spills.

/// The most bytes that one message carries. Larger messages would keep the reader waiting to start.
pub const MAX_MESSAGE: usize = 32 << 10;

/// Which variant of the protocol a stream speaks. The number travels in a byte of the hello that
/// librdmacm leaves zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    /// librdmacm's protocol, in which the ring carries the whole stream.
    #[default]
    Native = 0,
    /// The ring is a shortcut beside a TCP connection.
    BesideTcp = 2,
}

/// The immediate data of an RDMA write: three bits of operation, and 29 of value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// Stream bytes have arrived, in this write and those without immediate data just before it.
    Data {
        bytes: u32,
    },
    /// The peer may send until its count of messages reaches `limit`. If the write is not empty, it
    /// has also put a window in the peer's next slot.
    Credits {
        limit: u16,
    },
    /// The write has changed this slot of the table of mappings: the regions that the peer may write
    /// by offset. Writes to a *staged* one go through a staging ring, from which its owner copies them.
    Mapping {
        slot: u16,
        is_staged: bool,
    },
    /// The staging ring holds a record of this many bytes for a mapped region.
    Staged {
        bytes: u32,
    },
    /// The close message of the native dialect.
    Disconnect,
    KeepAlive,
    /// No more data follows, on the ring or on TCP.
    Shutdown,
    /// The next ring bytes follow this many TCP bytes. The high part comes first.
    MarkHigh(u32),
    MarkLow(u32),
    /// The next bytes of the stream are on TCP, because the ring was full.
    Spill,
    /// As [`Self::Spill`], and the TCP byte at this offset was sent alone, as urgent data.
    /// Only the offset's low 28 bits are sent.
    Urgent(u32),
    /// As [`Self::Spill`], but to keep TCP alive: the ring is not too small.
    Detour,
    /// The close message beside TCP: the sender has left the rings for good, and asks its peer to do
    /// the same.
    End,
    /// Follows [`Self::End`] on a NIC: the sender has received all that its peer has sent.
    AllReceived,
}

pub const VALUE_BITS: u32 = 29;
const VALUE_MASK: u32 = (1 << VALUE_BITS) - 1;
const URGENT: u32 = 1 << (VALUE_BITS - 1);
pub const OFFSET_MASK: u32 = URGENT - 1;
const STAGED_MAPPING: u32 = 1 << 16;

impl Message {
    #[inline]
    pub fn encode(self) -> u32 {
        let (operation, value) = match self {
            Self::Data { bytes } => (0, bytes),
            Self::Staged { bytes } => (1, bytes),
            Self::MarkHigh(bits) => (3, bits),
            Self::Credits { limit } => (4, limit.into()),
            Self::MarkLow(bits) => (5, bits),
            Self::Mapping { slot, is_staged } => {
                (6, u32::from(slot) | (u32::from(is_staged) * STAGED_MAPPING))
            }
            Self::Disconnect => (7, 0),
            Self::KeepAlive => (7, 1),
            Self::Shutdown => (7, 2),
            Self::Spill => (7, 16),
            Self::Urgent(offset) => (7, URGENT | offset),
            Self::End => (7, 17),
            Self::AllReceived => (7, 18),
            Self::Detour => (7, 19),
        };
        operation << VALUE_BITS | value & VALUE_MASK
    }

    /// The count in a [`Self::Data`].
    #[inline(always)]
    pub fn data_bytes(immediate: u32) -> Option<u32> {
        (immediate <= VALUE_MASK).then_some(immediate)
    }

    #[inline]
    pub fn parse(immediate: u32, dialect: Dialect) -> Result<Self, Violation> {
        let extended = dialect == Dialect::BesideTcp;
        Ok(match (immediate >> VALUE_BITS, immediate & VALUE_MASK) {
            (0, bytes) => Self::Data { bytes },
            // librdmacm lets the sum carry into the bits above.
            (4, limit) => Self::Credits {
                limit: limit as u16,
            },
            (7, 0) => Self::Disconnect,
            (7, 1) => Self::KeepAlive,
            (7, 2) => Self::Shutdown,
            (1, bytes) if !extended => Self::Staged { bytes },
            (6, value) if !extended => Self::Mapping {
                slot: value as u16,
                is_staged: value & STAGED_MAPPING != 0,
            },
            (3, bits) if extended => Self::MarkHigh(bits),
            (5, bits) if extended => Self::MarkLow(bits),
            (7, 16) if extended => Self::Spill,
            (7, value @ URGENT..) if extended => Self::Urgent(value & OFFSET_MASK),
            (7, 17) if extended => Self::End,
            (7, 18) if extended => Self::AllReceived,
            (7, 19) if extended => Self::Detour,
            _ => return Err(Violation::UnknownMessage { immediate }),
        })
    }
}

/// A breach of the protocol by the peer, which is the "it" of each message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("its greeting is malformed")]
    MalformedHello,
    #[error(
        "it speaks version {version}.{extension} of the protocol, and we speak {own_version}.{own_extension}"
    )]
    Version {
        version: u8,
        extension: u8,
        own_version: u8,
        own_extension: u8,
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
