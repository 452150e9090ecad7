//! The small region that a peer writes its windows into, and the words that lie after them.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use rsocket_providers::Any;
use rsocket_verbs::{Access, MemoryRegion, ProtectionDomain, RemoteAddress, Result, Segment};

use crate::protocol::{GRANT_BYTES, SLOTS};

// Each of these has a cache line of its own, and its words are little-endian.
/// Our [`Report`], which the peer reads.
const REPORT: usize = SLOTS as usize * GRANT_BYTES;
/// Where our read of the peer's report lands.
const PEER_REPORT: usize = REPORT + 64;
/// On a card, the peer sets this as it leaves the rings.
const FROZEN: usize = PEER_REPORT + 64;
pub const BYTES: usize = FROZEN + 64;

const RING_READ: usize = 0;
const TCP_READ: usize = 8;
const PROMISED: usize = 16;
const REPORT_BYTES: u32 = 24;

/// How far a reader has come on each lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    pub ring: u64,
    pub tcp: u64,
}

/// What an end lets its peer read with no help from it.
#[derive(Clone, Copy, Debug)]
pub struct Report {
    pub cursor: Cursor,
    /// On a card, the ring bytes that it has posted or is about to.
    pub promised: u64,
}

pub struct Control(MemoryRegion<Any>);

impl Control {
    pub fn new(domain: &ProtectionDomain<Any>) -> Result<Self> {
        MemoryRegion::allocate(domain, BYTES, Access::all()).map(Self)
    }

    pub fn table(&self) -> RemoteAddress {
        self.0.remote_address()
    }

    /// A slot that cannot be read is empty, which the protocol refuses.
    #[inline]
    pub fn slot(&self, index: usize) -> [u8; GRANT_BYTES] {
        let mut slot = [0; GRANT_BYTES];
        let _ = self.0.memory().read(index * GRANT_BYTES, &mut slot);
        slot
    }

    #[inline]
    fn store(&self, offset: usize, value: u64) {
        if let Some(word) = self.0.memory().word(offset) {
            word.store(value.to_le(), Relaxed);
        }
    }

    #[inline]
    fn load(&self, offset: usize) -> u64 {
        let word = self.0.memory().word(offset);
        word.map_or(0, |word| u64::from_le(word.load(Relaxed)))
    }

    #[inline]
    pub fn set_ring_read(&self, bytes: u64) {
        self.store(REPORT + RING_READ, bytes);
    }

    #[inline]
    pub fn set_tcp_read(&self, bytes: u64) {
        self.store(REPORT + TCP_READ, bytes);
    }

    /// Announces that `total` ring bytes will have been posted, and returns false if they must not be.
    ///
    /// A peer that leaves sets our frozen word and then reads our promise, and a card keeps those
    /// two in order. We do the reverse. So either we see that it has left, or it waits for the bytes.
    #[inline]
    pub fn promise(&self, total: u64) -> bool {
        self.store(REPORT + PROMISED, total);
        fence(SeqCst);
        self.load(FROZEN) == 0
    }

    /// The frozen word of a peer whose words start at `words`.
    pub fn frozen_word(words: RemoteAddress) -> RemoteAddress {
        words.offset((FROZEN - REPORT) as u64)
    }

    pub fn room_for_report(&self) -> Segment {
        self.0.segment(PEER_REPORT, REPORT_BYTES)
    }

    /// What the last read into [`Self::room_for_report`] brought.
    pub fn peer_report(&self) -> Report {
        let [ring, tcp, promised] =
            [RING_READ, TCP_READ, PROMISED].map(|word| self.load(PEER_REPORT + word));
        let cursor = Cursor { ring, tcp };
        Report { cursor, promised }
    }
}
