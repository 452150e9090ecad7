//! Positions in the *staging ring*, which carries writes to a [mapped region](super::Mapping) that
//! the writer cannot reach. On shared memory that is any region in its owner's private memory. The
//! owner copies each write out.
//!
//! A record is the destination's offset, little-endian, and then the bytes. Records never wrap, so
//! both ends work out where each lies from the lengths alone. The return of a record's credit shows
//! that it has been copied.

use std::collections::VecDeque;

use super::message::{MAX_MESSAGE, Message, Violation};
use super::outbound::Outbound;

pub const STAGING_BYTES: usize = 256 << 10;
pub const STAGING_HEADER: usize = 8;

const RING: u64 = STAGING_BYTES as u64;
const LONGEST_RECORD: u64 = (STAGING_HEADER + MAX_MESSAGE).next_multiple_of(64) as u64;

/// Moves `end`, a count of all bytes used, past the next record, and returns that record's place.
fn advance(end: &mut u64, bytes: usize) -> usize {
    let len = (STAGING_HEADER + bytes).next_multiple_of(64) as u64;
    if *end % RING + len > RING {
        *end = end.next_multiple_of(RING);
    }
    let place = *end % RING;
    *end += len;
    place as usize
}

#[derive(Debug, Default)]
pub struct StagingWriter {
    end: u64,
    /// Where each record that may be unread starts, and the count of messages before its own.
    unread: VecDeque<(u64, u16)>,
}

impl StagingWriter {
    /// Frees the records whose credits have come back. Call this whenever credits may have arrived,
    /// so that the 16-bit counts cannot wrap past a record.
    pub fn release(&mut self, outbound: &Outbound) {
        let age = |count: u16| outbound.messages().wrapping_sub(count);
        let is_handled = |&mut (_, before): &mut (u64, u16)| age(before) > age(outbound.handled());
        while self.unread.pop_front_if(is_handled).is_some() {}
    }

    /// Whether a record of any length would fit, even if it must skip the end of the ring.
    #[inline]
    pub fn has_room(&self) -> bool {
        let oldest = self.unread.front().map_or(self.end, |&(start, _)| start);
        self.end - oldest + 2 * LONGEST_RECORD <= RING
    }

    /// Takes a credit and the room for a record, and returns its place in the ring.
    pub fn claim(&mut self, bytes: usize, outbound: &mut Outbound) -> usize {
        self.unread.push_back((self.end, outbound.messages()));
        outbound.spend_credit();
        advance(&mut self.end, bytes)
    }
}

#[derive(Debug, Default)]
pub struct StagingReader {
    end: u64,
    reported: u64,
}

impl StagingReader {
    /// Advances past the record that a message has announced, and returns its place in the ring.
    pub fn next(&mut self, bytes: u32) -> Result<usize, Violation> {
        if bytes as usize > MAX_MESSAGE {
            return Err(Violation::OutOfTurn(Message::Staged { bytes }));
        }
        Ok(advance(&mut self.end, bytes as usize))
    }

    /// Returns true once for each quarter of the ring. Credits go back then, so that the writer never
    /// waits on an empty ring.
    pub fn take_due(&mut self) -> bool {
        let is_due = self.end - self.reported >= RING / 4;
        if is_due {
            self.reported = self.end;
        }
        is_due
    }
}
