//! A sender's wait for room on a full ring, which ends with room or with a spill to TCP.
//!
//! The sender watches the reader's *cursor*, its counts of bytes read, and asks the
//! [`SpillPolicy`] how long that reader deserves.

use rsocket_core::engine::{Cursor, Stream};

use super::spill_policy::SpillPolicy;
use crate::runtime::clock::{MILLISECOND, Nanos};

/// A wait for a NIC ends with its doorbell, or after this if another thread took the completion.
pub const NIC_RECHECK: Nanos = 10 * MILLISECOND;

/// A sender waits for a large ring, for credits or for its own NIC, but not for a small ring.
pub fn is_worth_waiting_for(stream: &Stream, needed: usize) -> bool {
    let outbound = stream.outbound();
    outbound.is_ring_large()
        || !outbound.has_credit()
        || stream.room() < needed && outbound.room() >= needed
}

/// One wait, across its sleeps.
pub struct RoomWait {
    pub(in crate::connection) needed: usize,
    /// When the reader became the one to wait for.
    start: Nanos,
    /// When to read its cursor again.
    end: Nanos,
    /// Where the reader last stood, and how long it was then given.
    seen: Option<(Cursor, Nanos)>,
    /// When a NIC was asked to read the cursor.
    asked: Option<Nanos>,
}

impl RoomWait {
    pub fn new(needed: usize, now: Nanos) -> Self {
        Self {
            needed,
            start: now,
            end: now,
            seen: None,
            asked: None,
        }
    }

    /// Gives a reader that is being waited for at least `time` in all.
    pub(super) fn extend_to(&mut self, time: Nanos) {
        if self.seen.is_some() {
            self.end = self.end.max(self.start + time);
        }
    }

    /// How long the reader has kept us waiting. The time that a NIC takes to answer is not its fault.
    pub(in crate::connection) fn waited(&self, now: Nanos) -> Nanos {
        self.asked.unwrap_or(now).saturating_sub(self.start)
    }

    /// How long to sleep before asking again, or `None` to give up and spill. `may_extend` lets the
    /// wait go on while the reader keeps up.
    pub(in crate::connection) fn next_sleep(
        &mut self,
        (stream, policy): (&mut Stream, &mut SpillPolicy),
        tcp_written: u64,
        now: Nanos,
        may_extend: bool,
    ) -> Option<Nanos> {
        if stream.outbound().room() >= self.needed {
            // Our own NIC is behind. A spill would have to wait for it too.
            *self = Self::new(self.needed, now);
            return Some(NIC_RECHECK);
        }
        if !is_worth_waiting_for(stream, self.needed) {
            return None;
        }
        if now < self.end {
            return Some(self.end - now);
        }
        let cursor = match stream.fetch_peer_cursor() {
            None if stream.is_on_nic() => {
                self.asked.get_or_insert(now);
                policy.note_question(now);
                // If the reader had stopped already, spill now, and let a later write take the answer.
                return (!policy.has_given_up()).then_some(NIC_RECHECK);
            }
            cursor => cursor.unwrap_or_default(),
        };
        policy.note_answer(now);
        policy.note_tcp_backlog(tcp_written.saturating_sub(cursor.tcp));
        self.start += self.asked.take().map_or(0, |asked| now - asked);
        let has_moved = (self.seen).map(|(seen, time)| policy.is_keeping_up(seen, cursor, time));
        let allowance = match has_moved {
            None => policy.allowance(cursor)?,
            Some(true) if may_extend => policy.extension(),
            Some(has_moved) => {
                policy.gave_up(now - self.start, cursor, has_moved);
                return None;
            }
        };
        (self.end, self.seen) = (now + allowance, Some((cursor, allowance)));
        Some(allowance)
    }
}
