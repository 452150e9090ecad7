//! The layout of a queue pair's inbox: the part of the owner's [`Arena`] that the peer reads and
//! writes to deliver a request. Each slot holds the completion of one receive.
//!
//! | offset | written by | contents |
//! |---|---|---|
//! | 0 | owner | the [`Gate`] |
//! | 8 | owner | depth, and buffers for each receive |
//! | 64 | owner | receives posted so far |
//! | 128 | both | `depth` slots, each one [`Slot`] |
//! | after those | owner | the buffers of each posted receive |
//!
//! The sender commits by swapping the next slot, and the owner arms or freezes by exchanging the
//! same word. One atomic operation thus decides both races, with no fence and no second cache line.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_verbs::{Access, Error, Result};

use super::arena::{Arena, Extent};

pub const MAX_REQUESTS: u32 = (1 << 16) - 1;
pub const MAX_SEGMENTS: u32 = 16;
pub const MAX_MESSAGE: u32 = 1 << 25;
/// Stands for a receive's buffer whose key was wrong.
pub const BAD_BUFFER: Extent = Extent {
    offset: u32::MAX,
    len: 1,
};

const ALIGNMENT: usize = 64;
const SHAPE: usize = 8;
const POSTED: usize = 64;
const SLOTS: usize = 128;

/// Where an inbox is and how large. This private copy has been checked against the arena's size.
#[derive(Clone, Copy)]
pub struct Inbox {
    offset: usize,
    depth_log: u32,
    pub segments: u32,
}

impl Inbox {
    /// An inbox with a slot more than it has receives, so that one is always free to arm or freeze.
    pub fn for_receives(receives: u32, segments: u32) -> Self {
        Self {
            offset: 0,
            depth_log: (receives + 1).next_power_of_two().ilog2(),
            segments,
        }
    }

    /// Puts the inbox at `offset`, and writes its dimensions there for the peer.
    pub fn place(self, arena: &Arena, offset: u32) -> Self {
        let offset = offset as usize;
        let shape = u64::from(self.depth_log) << 32 | u64::from(self.segments);
        arena.word(offset + SHAPE).store(shape, Relaxed);
        Self { offset, ..self }
    }

    /// Finds the inbox of the peer's queue pair `number`.
    pub fn locate(arena: &Arena, number: u32) -> Result<Self> {
        let offset = number as usize * ALIGNMENT;
        let fits = |len: usize| {
            let len = len as u32;
            u32::try_from(offset).is_ok_and(|offset| arena.window(Extent { offset, len }).is_some())
        };
        if !fits(SLOTS) {
            return Err(Error::PeerMemory("its queue pair lies outside it"));
        }
        let shape = arena.word(offset + SHAPE).load(Relaxed);
        let inbox = Self {
            offset,
            depth_log: (shape >> 32) as u32,
            segments: shape as u32,
        };
        let plausible =
            inbox.depth_log <= (MAX_REQUESTS + 1).ilog2() && inbox.segments <= MAX_SEGMENTS;
        if !plausible || !fits(inbox.size()) {
            return Err(Error::PeerMemory("its queue pair has an impossible size"));
        }
        Ok(inbox)
    }

    /// The queue pair's number, which [`Self::locate`] takes.
    pub fn number(self) -> u32 {
        (self.offset / ALIGNMENT) as u32
    }

    pub fn size(self) -> usize {
        SLOTS + self.depth() * 8 * (1 + self.segments as usize)
    }

    #[inline]
    pub fn depth(self) -> usize {
        1 << self.depth_log
    }

    #[inline]
    pub fn index(self, sequence: u64) -> usize {
        sequence as usize & (self.depth() - 1)
    }

    /// Tells a slot's contents from those of earlier trips round the inbox, and from zero.
    #[inline]
    pub fn lap(self, sequence: u64) -> Lap {
        Lap(((sequence >> self.depth_log) + 1) & 7)
    }

    #[inline]
    pub fn gate(self, arena: &Arena) -> &AtomicU64 {
        arena.word(self.offset)
    }

    #[inline]
    pub fn posted(self, arena: &Arena) -> &AtomicU64 {
        arena.word(self.offset + POSTED)
    }

    #[inline(always)]
    pub fn slot(self, arena: &Arena, sequence: u64) -> &AtomicU64 {
        arena.word(self.offset + SLOTS + self.index(sequence) * 8)
    }

    /// The words that describe a receive's buffers. Each is an [`Extent`].
    pub fn buffers(self, arena: &Arena, sequence: u64) -> impl Iterator<Item = &AtomicU64> {
        let segments = self.segments as usize;
        let first = self.offset + SLOTS + (self.depth() + self.index(sequence) * segments) * 8;
        (0..segments).map(move |index| arena.word(first + index * 8))
    }
}

/// The word that says whether the owner takes requests. Its high half is the incarnation, which
/// changes each time the queue pair is initialised. Access rights and two flags follow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Gate(pub u64);

impl Gate {
    pub const CLOSED: Self = Self(0);
    const OPEN: u64 = 1 << 30;
    const FROZEN: u64 = 1 << 31;

    pub fn open(incarnation: u32, access: Access) -> Self {
        Self(u64::from(incarnation) << 32 | Self::OPEN | u64::from(access.bits()))
    }

    pub fn frozen(incarnation: u32) -> Self {
        Self(u64::from(incarnation) << 32 | Self::FROZEN)
    }

    /// What the peer of `incarnation` may do, if it is let in at all.
    #[inline]
    pub fn admits(self, incarnation: u32) -> Option<Access> {
        let open = (self.0 >> 32) as u32 == incarnation && self.0 & Self::OPEN != 0;
        open.then(|| Access::from_bits_truncate(self.0 as u32))
    }
}

/// How many times the sequence number has wrapped round the inbox, in three bits.
#[derive(Clone, Copy)]
pub struct Lap(u64);

impl Lap {
    /// Whether a slot's `word` was written in this lap. If not, the slot is empty.
    #[inline(always)]
    pub fn is_of(self, word: u64) -> bool {
        word >> 61 == self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Empty,
    /// Empty, and the sender must ring the doorbell when it fills it.
    Armed,
    /// Empty, and the owner takes no more requests: a commit here is refused.
    Frozen,
    Send {
        bytes: u32,
        immediate: Option<u32>,
    },
    Write {
        bytes: u32,
        immediate: u32,
    },
}

/// From the top: 3 bits of lap, 3 of kind, 26 of length and 32 of immediate data.
impl Slot {
    #[inline(always)]
    pub fn encode(self, lap: Lap) -> u64 {
        let (kind, bytes, immediate) = match self {
            Self::Empty => (0, 0, 0),
            Self::Armed => (1, 0, 0),
            Self::Frozen => (2, 0, 0),
            Self::Send { bytes, immediate } => immediate.map_or((3, bytes, 0), |it| (4, bytes, it)),
            Self::Write { bytes, immediate } => (5, bytes, immediate),
        };
        lap.0 << 61 | kind << 58 | u64::from(bytes) << 32 | u64::from(immediate)
    }

    /// Decodes any word, since a peer may write any. A meaningless one is an empty slot.
    #[inline(always)]
    pub fn decode(word: u64, lap: Lap) -> Self {
        if !lap.is_of(word) {
            return Self::Empty;
        }
        let (bytes, immediate) = Self::fields(word);
        match word >> 58 & 7 {
            5 => Self::Write { bytes, immediate },
            1 => Self::Armed,
            2 => Self::Frozen,
            kind @ (3 | 4) => Self::Send {
                bytes,
                immediate: (kind == 4).then_some(immediate),
            },
            _ => Self::Empty,
        }
    }

    /// As [`Self::decode`] for a write, with no jump through a table.
    #[inline(always)]
    pub fn decode_write(word: u64, lap: Lap) -> Option<Self> {
        let (bytes, immediate) = Self::fields(word);
        (word >> 58 == lap.0 << 3 | 5).then_some(Self::Write { bytes, immediate })
    }

    #[inline(always)]
    fn fields(word: u64) -> (u32, u32) {
        ((word >> 32) as u32 & (2 * MAX_MESSAGE - 1), word as u32)
    }

    #[inline]
    pub fn is_filled(self) -> bool {
        matches!(self, Self::Send { .. } | Self::Write { .. })
    }
}
