//! Large writes on a small ring, which cost less on TCP than in pieces that each wait for the reader.
//!
//! The sender never waits to see whether the ring will grow. Its spill asks for that, and it uses TCP
//! until a large window comes. A reader with no memory says nothing, and keeps its small ring for as
//! long as small messages make that pay.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::State;
use super::link::Link;
use crate::runtime::clock::{Nanos, SECOND};
use crate::runtime::log::Level;
use crate::stats::reason::Reason;

/// How often a sender that stays on TCP asks again.
const RETRY: Nanos = SECOND;
/// About this many ring messages save what one read from TCP costs extra beside a ring.
const MESSAGES_PER_READ: u32 = 8;
/// By then the reads have cost about as much as a fallback does.
const MOST_DEBT: u32 = 64 * MESSAGES_PER_READ;
/// A large ring saves about as much on this many bytes as its pages cost to fault in and free.
const PAYING_BYTES: u64 = 4 << 20;
/// Past this many large rings that have not paid, a connection must show its need before it grows.
const MOST_UNPAID: u32 = 64;

/// Only a hint, so neither a race, a fork nor a signal can spoil it.
static UNPAID: AtomicU32 = AtomicU32::new(0);

#[derive(Default)]
pub struct Growth {
    /// The tick from which the sender may ask for a large ring again.
    next_request: Nanos,
    /// Set once the reader has refused to grow.
    debt: Option<Debt>,
}

/// What reads from TCP have cost that ring messages have not made up for, in messages.
struct Debt {
    amount: u32,
    /// The count of ring messages when it was last updated.
    messages: u32,
}

impl Growth {
    /// Whether the ring has cost more than it saved, so that another upgrade should not come soon.
    pub fn has_lost(&self) -> bool {
        (self.debt.as_ref()).is_some_and(|debt| debt.amount > MOST_DEBT)
    }
}

impl Link {
    /// Takes a large ring at once while those have been paying. Otherwise the connection gets one
    /// when its reads from TCP have [added up](State::charge_small_ring).
    #[cold]
    pub(super) fn grow_or_defer(&mut self) -> Result<(), Reason> {
        if self.has_paid_for_growth() || self.stream.is_on_nic() {
            self.go_bulk()?;
        } else if UNPAID.load(Relaxed) < MOST_UNPAID {
            self.go_bulk()?;
            UNPAID.fetch_add(1, Relaxed);
        } else {
            self.stay_small();
        }
        Ok(())
    }

    fn has_paid_for_growth(&self) -> bool {
        self.stream.inbound().received() >= PAYING_BYTES
    }

    /// Call this as a large ring goes. One that has paid also makes up for one that did not.
    pub(super) fn settle_growth(&self) {
        if self.has_paid_for_growth() {
            let _ = UNPAID.fetch_update(Relaxed, Relaxed, |count| Some(count.saturating_sub(2)));
        }
    }

    /// Returns whether this is the first time.
    fn stay_small(&mut self) -> bool {
        self.stream.refuse_bulk();
        let is_first = self.growth.debt.is_none();
        let messages = self.stream.inbound().data_messages();
        self.growth.debt.get_or_insert(Debt {
            amount: 0,
            messages,
        });
        is_first
    }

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
        let Some(link) = self.link() else { return };
        if link.stream.is_on_nic() {
            // Each spill would cost a round trip.
            link.growth.debt = Some(Debt {
                amount: u32::MAX,
                messages: 0,
            });
            return self.shed(reason);
        }
        if link.stay_small() {
            self.log(
                Level::Warn,
                format_args!("large writes come by TCP, because {reason}"),
            );
        }
    }

    /// After a read from TCP: gives up a ring that cannot grow and does not pay.
    pub(super) fn charge_small_ring(&mut self) {
        let Some(link) = self.link() else { return };
        let Some(debt) = &mut link.growth.debt else {
            return;
        };
        let messages = link.stream.inbound().data_messages();
        let earned = messages.wrapping_sub(std::mem::replace(&mut debt.messages, messages));
        debt.amount = (debt.amount.saturating_sub(earned)).saturating_add(MESSAGES_PER_READ);
        if debt.amount > MOST_DEBT {
            match link.go_bulk() {
                Ok(()) => link.growth.debt = None,
                Err(reason) => self.shed(reason),
            }
        }
    }
}
