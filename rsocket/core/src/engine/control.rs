//! A stream's *control region*: the small registered area that the peer reads and writes by RDMA.
//!
//! The region holds the table of windows, the table of mappings, and then a few *control words*, through
//! which the ends share read positions, agree on a close and pass the handshake's proof.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use rsocket_providers::Any;
use rsocket_verbs::{Access, MemoryRegion, ProtectionDomain, RemoteAddress, Result, Segment};

use crate::protocol::auth::Proof;
use crate::protocol::{GRANT_BYTES, MAPPING_BYTES, SLOTS, control_words_offset};

const WINDOWS_END: usize = SLOTS as usize * GRANT_BYTES;

// Offsets from the end of the tables. Each group has its own cache line, and words are little-endian.
/// Our [`Report`], which the peer fetches with an RDMA read.
const REPORT: usize = 0;
/// Where our read of the peer's report lands.
const PEER_REPORT: usize = REPORT + 64;
/// Where an RDMA caller with a key writes its proof. It shares the cache line of `PEER_REPORT`.
pub const PROOF: usize = PEER_REPORT + 32;
/// On a NIC, the peer sets this word as it leaves the rings, to stop our sends.
pub const FROZEN: usize = PEER_REPORT + 64;
/// When data last arrived. On shared memory the peer writes the time. It shares the cache line of `FROZEN`.
pub const ARRIVAL: usize = FROZEN + 8;
const WORDS_END: usize = FROZEN + 64;

/// The offsets of the words in a report.
const RING_READ: usize = 0;
const TCP_READ: usize = 8;
const PROMISED: usize = 16;
const REPORT_BYTES: u32 = 24;

/// How many bytes a reader has read from the ring, and from TCP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    pub ring: u64,
    pub tcp: u64,
}

/// What an end publishes for its peer, which can read it even while this end sleeps.
#[derive(Clone, Copy, Debug)]
pub struct Report {
    pub cursor: Cursor,
    /// On a NIC, the ring bytes that the end has posted or is about to.
    pub promised: u64,
}

pub struct ControlRegion {
    region: MemoryRegion<Any>,
    /// The offset of the control words. Beside TCP there is no table of mappings before them.
    words: usize,
}

impl ControlRegion {
    pub fn bytes(mapping_slots: u16) -> usize {
        control_words_offset(SLOTS, mapping_slots) + WORDS_END
    }

    pub fn new(domain: &ProtectionDomain<Any>, mapping_slots: u16) -> Result<Self> {
        let len = Self::bytes(mapping_slots);
        Ok(Self {
            region: MemoryRegion::allocate(domain, len, Access::all())?,
            words: len - WORDS_END,
        })
    }

    pub fn table(&self) -> RemoteAddress {
        self.region.remote_address()
    }

    /// A slot of the table of windows. One that cannot be read is empty, which the protocol refuses.
    #[inline]
    pub fn slot(&self, index: usize) -> [u8; GRANT_BYTES] {
        self.read(index * GRANT_BYTES)
    }

    pub fn mapping(&self, index: usize) -> [u8; MAPPING_BYTES] {
        self.read(WINDOWS_END + index * MAPPING_BYTES)
    }

    #[inline]
    fn read<const LEN: usize>(&self, offset: usize) -> [u8; LEN] {
        let mut bytes = [0; LEN];
        let _ = self.region.memory().read(offset, &mut bytes);
        bytes
    }

    #[inline(always)]
    fn store(&self, offset: usize, value: u64) {
        if let Some(word) = self.region.memory().word(self.words + offset) {
            word.store(value.to_le(), Relaxed);
        }
    }

    #[inline]
    fn load(&self, offset: usize) -> u64 {
        let word = self.region.memory().word(self.words + offset);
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
    /// A peer that leaves sets our frozen word and then reads our promise, and a NIC keeps those
    /// two in order. We do the reverse. So either we see that it has left, or it waits for the bytes.
    #[inline]
    pub fn promise(&self, total: u64) -> bool {
        self.store(REPORT + PROMISED, total);
        fence(SeqCst);
        self.load(FROZEN) == 0
    }

    pub fn set_arrival(&self, time: u64) {
        self.store(ARRIVAL, time);
    }

    pub fn arrival(&self) -> u64 {
        self.load(ARRIVAL)
    }

    pub fn proof(&self) -> Proof {
        self.read(self.words + PROOF)
    }

    pub fn report_buffer(&self) -> Segment {
        self.region.segment(self.words + PEER_REPORT, REPORT_BYTES)
    }

    /// What the last RDMA read into [`Self::report_buffer`] brought.
    pub fn peer_report(&self) -> Report {
        let [ring, tcp, promised] =
            [RING_READ, TCP_READ, PROMISED].map(|word| self.load(PEER_REPORT + word));
        let cursor = Cursor { ring, tcp };
        Report { cursor, promised }
    }
}
