//! The bytes that peers exchange.

use rsocket_verbs::RemoteAddress;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Violation;

const VERSION: u8 = 1;
const BIG_ENDIAN: u8 = 1;
const HAS_MAPPINGS: u8 = 2;
/// Ours alone: the end takes [`Message::Staged`], and gives a credit back for a [`Message::Mapping`].
const STAGES: u8 = 4;
const STAGED_MAPPING: u32 = 1 << 16;

pub(super) fn own_version() -> u8 {
    rsocket_sys::fault_version!("greeting", VERSION)
}

/// Its number travels in a byte of the greeting that librdmacm leaves zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// The ring is the whole stream.
    Native = 0,
    /// The ring is a shortcut beside a TCP connection.
    BesideTcp = 2,
}

/// Immediate data: three bits of operation, and 29 of value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// Counts this write and the plain ones just before it.
    Data {
        bytes: u32,
    },
    /// The sender may go on until its count of messages reaches `limit`. A write that is not
    /// empty has also filled its next slot with a window.
    Credits {
        limit: u16,
    },
    /// The write has changed this slot of the table of mappings.
    Mapping {
        slot: u16,
        is_staged: bool,
    },
    /// The staging ring holds so many bytes for a mapping.
    Staged {
        bytes: u32,
    },
    Disconnect,
    KeepAlive,
    /// No more data follows, on either lane.
    Shutdown,
    /// The next ring bytes follow this many TCP bytes. The high part comes first.
    MarkHigh(u32),
    MarkLow(u32),
    /// What follows is on TCP.
    Spill,
    /// As [`Self::Spill`], and the TCP byte at this offset was sent alone, as urgent data.
    /// Only the offset's low 28 bits are sent.
    Urgent(u32),
    /// As [`Self::Spill`], but to keep TCP alive: the ring is not too small.
    Detour,
    /// The sender has left the rings for good, and asks its peer to do the same.
    End,
    /// Follows [`Self::End`] on a card: the sender has received all that its peer has sent.
    Settled,
}

pub const VALUE_BITS: u32 = 29;
const VALUE_MASK: u32 = (1 << VALUE_BITS) - 1;
const URGENT: u32 = 1 << (VALUE_BITS - 1);
pub const OFFSET_MASK: u32 = URGENT - 1;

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
            Self::Settled => (7, 18),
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
            (7, 18) if extended => Self::Settled,
            (7, 19) if extended => Self::Detour,
            _ => return Err(Violation::UnknownMessage { immediate }),
        })
    }
}

pub const GRANT_BYTES: usize = 16;

/// A range of a ring that the sender may fill, or a table and its number of slots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    pub start: RemoteAddress,
    pub len: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct WireGrant {
    address: U64,
    key: U32,
    len: U32,
}

impl From<Grant> for WireGrant {
    fn from(grant: Grant) -> Self {
        Self {
            address: grant.start.address.into(),
            key: grant.start.key.into(),
            len: grant.len.into(),
        }
    }
}

impl From<WireGrant> for Grant {
    fn from(wire: WireGrant) -> Self {
        let (address, key) = (wire.address.get(), wire.key.get());
        Self {
            start: RemoteAddress { address, key },
            len: wire.len.get(),
        }
    }
}

/// A slot is in the byte order of the table's owner.
impl Grant {
    pub fn to_slot(self, big_endian: bool) -> [u8; GRANT_BYTES] {
        reorder(zerocopy::transmute!(WireGrant::from(self)), big_endian)
    }

    pub fn from_slot(slot: [u8; GRANT_BYTES]) -> Self {
        let wire: WireGrant = zerocopy::transmute!(reorder(slot, cfg!(target_endian = "big")));
        wire.into()
    }
}

fn reorder(mut slot: [u8; GRANT_BYTES], big_endian: bool) -> [u8; GRANT_BYTES] {
    if !big_endian {
        [0..8, 8..12, 12..16]
            .into_iter()
            .for_each(|field| slot[field].reverse());
    }
    slot
}

/// The greeting, which travels as the connection's private data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    pub(super) version: u8,
    pub(super) extension: u8,
    pub(super) big_endian: bool,
    pub(super) credits: u16,
    pub(super) table: Grant,
    /// Fills slot 0. Empty beside TCP, where the reader offers its ring later.
    pub(super) first_window: Grant,
    /// How many regions its peer may map. Their table follows that of the windows.
    pub(super) mapping_slots: u16,
    pub(super) stages: bool,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct WireHello {
    version: u8,
    flags: u8,
    credits: U16,
    extension: u8,
    reserved: [u8; 2],
    /// Up to 128 it counts ones. Above that, its low bits count units of 256.
    mapping_slots: u8,
    table: WireGrant,
    first_window: WireGrant,
}

impl Hello {
    pub(super) fn new(dialect: Dialect, credits: u16, table: Grant, first_window: Grant) -> Self {
        Self {
            version: own_version(),
            extension: dialect as u8,
            big_endian: cfg!(target_endian = "big"),
            credits,
            table,
            first_window,
            mapping_slots: 0,
            stages: false,
        }
    }

    /// Lets the peer map so many regions, as [`Self::round_slots`] rounds them.
    #[must_use]
    pub fn with_mappings(self, slots: u16) -> Self {
        Self {
            mapping_slots: Self::round_slots(slots.into()),
            stages: slots > 0,
            ..self
        }
    }

    /// The least count of mappings, up to the largest, that a greeting can give.
    pub fn round_slots(slots: u32) -> u16 {
        match slots {
            ..=128 => slots as u16,
            _ => (slots.min(127 << 8) as u16).next_multiple_of(256),
        }
    }

    pub fn encode(&self) -> [u8; 40] {
        let flag = |flag: u8, is_set: bool| flag * u8::from(is_set);
        zerocopy::transmute!(WireHello {
            version: self.version,
            flags: flag(BIG_ENDIAN, self.big_endian)
                | flag(HAS_MAPPINGS, self.mapping_slots > 0)
                | flag(STAGES, self.stages),
            credits: self.credits.into(),
            extension: self.extension,
            reserved: [0; 2],
            mapping_slots: match self.mapping_slots {
                slots @ ..=128 => slots as u8,
                slots => 128 | (slots >> 8) as u8,
            },
            table: self.table.into(),
            first_window: self.first_window.into(),
        })
    }

    /// Ignores the padding that a device adds to private data.
    pub fn parse(bytes: &[u8]) -> Result<Self, Violation> {
        let (wire, _) =
            WireHello::read_from_prefix(bytes).map_err(|_| Violation::MalformedHello)?;
        Ok(Self {
            version: wire.version,
            extension: wire.extension,
            big_endian: wire.flags & BIG_ENDIAN != 0,
            credits: wire.credits.get(),
            table: wire.table.into(),
            first_window: wire.first_window.into(),
            mapping_slots: match u16::from(wire.mapping_slots) {
                _ if wire.flags & HAS_MAPPINGS == 0 => 0,
                slots @ ..=128 => slots,
                scaled => (scaled & 127) << 8,
            },
            stages: wire.flags & STAGES != 0,
        })
    }

    pub(super) fn expect(&self, dialect: Dialect) -> Result<(), Violation> {
        let (version, extension, ours) = (self.version, self.extension, dialect as u8);
        if (version, extension) != (own_version(), ours) {
            return Err(Violation::Version {
                version,
                extension,
                ours,
            });
        }
        if self.table.len < 2 || self.credits < 8 {
            return Err(Violation::MalformedHello);
        }
        Ok(())
    }

    /// What follows its table: beside TCP the words that it shares, and otherwise its mappings.
    pub fn words(&self) -> RemoteAddress {
        self.table
            .start
            .offset(u64::from(self.table.len) * GRANT_BYTES as u64)
    }
}
