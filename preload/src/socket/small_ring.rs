//! Large writes on a small ring, which cost less on TCP than in pieces that each wait for the reader.
//!
//! The sender never waits to see whether the ring will grow. Its spill asks for that, and it uses TCP
//! until a large window comes. A reader with no memory says nothing, and keeps its small ring for as
//! long as small messages make that pay.

use super::State;
use super::link::Link;
use crate::reason::Reason;
use crate::runtime::clock::{Nanos, SECOND};
use crate::runtime::log::Level;

/// How often a sender that stays on TCP asks again.
const RETRY: Nanos = SECOND;
/// A reader weighs its small ring each time that this much has come by TCP.
const TRIAL_BYTES: u64 = 8 << 20;
/// A ring message saves about what it costs to read this much from TCP beside a ring.
const BYTES_PER_MESSAGE: u64 = 16 << 10;

#[derive(Default)]
pub struct Growth {
    /// The tick from which the sender may ask for a large ring again.
    next_request: Nanos,
    /// The reader's TCP bytes and ring messages when it refused, or last weighed the ring.
    trial: Option<(u64, u32)>,
}

impl Link {
    /// A sender waits for a large ring, for credits or for its own NIC, but not for a small ring.
    pub(super) fn is_worth_waiting_for(&self, needed: usize) -> bool {
        let outbound = self.stream.outbound();
        outbound.is_ring_large()
            || !outbound.has_credit()
            || self.stream.room() < needed && outbound.room() >= needed
    }
}

impl State {
    /// Whether a write of `len` bytes should pass the ring by. One a second does not, so that its
    /// spill asks for a large ring. Poll the ring first.
    pub(super) fn skip_small_ring(&mut self, len: impl FnOnce() -> usize) -> bool {
        let Some(link) = self.link().filter(|link| link.stream.may_send()) else {
            return false;
        };
        let outbound = link.stream.outbound();
        if outbound.is_ring_large() || !outbound.has_credit() || len() <= outbound.room() {
            return false;
        }
        if link.consulted >= link.growth.next_request && !outbound.is_nearly_spent(0) {
            link.growth.next_request = link.consulted + RETRY;
            // Only a sender that is on the ring can spill.
            self.try_mark();
            return false;
        }
        true
    }

    /// The reader cannot have the large ring that its traffic calls for.
    #[cold]
    pub(super) fn refuse_growth(&mut self, reason: Reason) {
        let tcp_read = self.counters.tcp_read;
        let Some(link) = self.link() else { return };
        if link.stream.is_on_card() {
            // Each spill would cost a round trip.
            return self.hand_back(reason);
        }
        link.stream.refuse_bulk();
        let messages = link.stream.inbound().data_messages();
        let Some((tcp_before, messages_before)) = link.growth.trial else {
            link.growth.trial = Some((tcp_read, messages));
            return self.log(
                Level::Warn,
                format_args!("large writes come by TCP, because {reason}"),
            );
        };
        let by_tcp = tcp_read.saturating_sub(tcp_before);
        if by_tcp >= TRIAL_BYTES {
            link.growth.trial = Some((tcp_read, messages));
            if u64::from(messages.wrapping_sub(messages_before)) < by_tcp / BYTES_PER_MESSAGE {
                self.hand_back(reason);
            }
        }
    }
}
