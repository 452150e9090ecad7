//! The wire format of the [`Hello`] that opens a connection, and of the [`Grant`] by which a reader gives
//! the sender a *window*: a range of its receive ring to write into. Both are librdmacm's.

use rsocket_verbs::RemoteAddress;
use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::message::{Dialect, Violation};

/// The number of slots in our table of windows, and so the most windows that we hold as a sender.
pub const SLOTS: u32 = 16;
/// Receives posted beyond the credits. A peer can have sent, unseen, a grant for each slot, a few
/// credit updates and its closing messages, none of which takes a credit.
pub const CONTROL_RECEIVES: u32 = SLOTS + 15;

const VERSION: u8 = 1;
/// The flags of a hello.
const BIG_ENDIAN: u8 = 1;
const HAS_MAPPINGS: u8 = 2;
/// Our extension: the end accepts `Message::Staged`, and returns the credit of a
/// `Message::Mapping`.
const STAGES: u8 = 4;

fn own_version() -> u8 {
    rsocket_sys::fault_version!("greeting", VERSION)
}

pub const GRANT_BYTES: usize = 16;
/// The size of a slot in the table of mappings: an offset, and then a [`Grant`].
pub const MAPPING_BYTES: usize = 8 + GRANT_BYTES;

/// Where an end's control words start: after its tables of windows and of mappings.
pub fn control_words_offset(window_slots: u32, mapping_slots: u16) -> usize {
    let mappings = usize::from(mapping_slots) * MAPPING_BYTES;
    window_slots as usize * GRANT_BYTES + mappings.next_multiple_of(64)
}

/// A range of a ring that the sender may fill, or a table and its number of slots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    pub start: RemoteAddress,
    pub len: u32,
}

impl Grant {
    /// Encodes a slot, in the byte order of the table's owner.
    pub fn to_slot(self, big_endian: bool) -> [u8; GRANT_BYTES] {
        let Self { start, len } = self;
        let bits = u128::from(start.address) << 64 | u128::from(start.key) << 32 | u128::from(len);
        reorder(bits.to_be_bytes(), big_endian)
    }

    /// Decodes a slot of our own table.
    pub fn from_slot(slot: [u8; GRANT_BYTES]) -> Self {
        Self::from_big_endian(reorder(slot, cfg!(target_endian = "big")))
    }

    fn from_big_endian(slot: [u8; GRANT_BYTES]) -> Self {
        let bits = u128::from_be_bytes(slot);
        let (address, key, len) = ((bits >> 64) as u64, (bits >> 32) as u32, bits as u32);
        let start = RemoteAddress { address, key };
        Self { start, len }
    }
}

/// Converts a slot's address, key and length between big-endian and the given byte order.
fn reorder(mut slot: [u8; GRANT_BYTES], big_endian: bool) -> [u8; GRANT_BYTES] {
    if !big_endian {
        for field in [0..8, 8..12, 12..16] {
            slot[field].reverse();
        }
    }
    slot
}

/// What each end first tells the other, as the connection manager's private data. Messages to users
/// call it the greeting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    pub(super) version: u8,
    pub(super) extension: u8,
    pub(super) big_endian: bool,
    pub(super) credits: u16,
    /// The end's table of windows, which its peer fills.
    pub(super) table: Grant,
    /// The window for slot 0. Empty beside TCP, where the reader offers its ring later.
    pub(super) first_window: Grant,
    /// How many regions the end's peer may map. The table of those follows the table of windows.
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
    /// Up to 128, the count itself. Above that, the low seven bits count units of 256.
    mapping_slots: u8,
    table: [u8; GRANT_BYTES],
    first_window: [u8; GRANT_BYTES],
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

    /// Rounds a count of mappings up to one that a hello can encode, or down to the largest.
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
            table: self.table.to_slot(true),
            first_window: self.first_window.to_slot(true),
        })
    }

    /// Decodes a hello, and ignores the padding that a device adds to private data.
    pub fn parse(bytes: &[u8]) -> Result<Self, Violation> {
        let (wire, _) =
            WireHello::read_from_prefix(bytes).map_err(|_| Violation::MalformedHello)?;
        Ok(Self {
            version: wire.version,
            extension: wire.extension,
            big_endian: wire.flags & BIG_ENDIAN != 0,
            credits: wire.credits.get(),
            table: Grant::from_big_endian(wire.table),
            first_window: Grant::from_big_endian(wire.first_window),
            mapping_slots: match u16::from(wire.mapping_slots) {
                _ if wire.flags & HAS_MAPPINGS == 0 => 0,
                slots @ ..=128 => slots,
                scaled => (scaled & 127) << 8,
            },
            stages: wire.flags & STAGES != 0,
        })
    }

    pub(super) fn expect(&self, dialect: Dialect) -> Result<(), Violation> {
        if (self.version, self.extension) != (own_version(), dialect as u8) {
            return Err(Violation::Version {
                version: self.version,
                extension: self.extension,
                own_version: own_version(),
                own_extension: dialect as u8,
            });
        }
        if self.table.len < 2 || self.credits < 8 {
            return Err(Violation::MalformedHello);
        }
        Ok(())
    }

    /// The address just past the end's table of windows, where its table of mappings starts.
    pub fn after_table(&self) -> RemoteAddress {
        let Grant { start, len } = self.table;
        start.offset(u64::from(len) * GRANT_BYTES as u64)
    }

    /// The address of the end's control words.
    pub fn control_words(&self) -> RemoteAddress {
        let offset = control_words_offset(self.table.len, self.mapping_slots);
        self.table.start.offset(offset as u64)
    }
}
