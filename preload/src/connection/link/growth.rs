//! When a connection's small ring grows into a large one, and when a ring that cannot is given up.
//!
//! A large write costs less on TCP than on a small ring, where each piece waits for the reader. So
//! the sender *spills* such a write (sends it by TCP), which asks the reader for a large ring, and never
//! waits for the answer. A reader with no memory keeps its small ring while small messages make it pay.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_core::engine::Stream;

use crate::runtime::clock::{Nanos, SECOND};

/// How often a sender that stays on TCP asks for a large ring again.
const REQUEST_INTERVAL: Nanos = SECOND;
/// About this many ring messages save what one read from TCP costs extra beside a ring.
const MESSAGES_PER_READ: u32 = 8;
/// At this debt the reads from TCP have cost about as much as a fallback does.
const MAX_DEBT: u32 = 64 * MESSAGES_PER_READ;
/// A large ring saves about as much on this many bytes as its pages cost to fault in and free.
const PAYING_BYTES: u64 = 4 << 20;
/// Past this many large rings that have not paid, a connection must run up a debt before it grows.
const MAX_UNPAID: u32 = 64;

/// The process's large rings that have not paid. Only a hint, so races, forks and signals do no harm.
static UNPAID: AtomicU32 = AtomicU32::new(0);

#[derive(Default)]
pub struct Growth {
    /// The tick from which the sender may ask for a large ring again.
    next_request: Nanos,
    /// Set once the reader has refused to grow.
    debt: Option<Debt>,
}

/// What reads from TCP have cost that ring messages have not made up for, counted in messages.
struct Debt {
    cost: u32,
    /// The count of ring messages when `cost` was last updated.
    messages: u32,
}

fn has_paid(stream: &Stream) -> bool {
    stream.inbound().received() >= PAYING_BYTES
}

impl Growth {
    /// For the sender: whether it may ask for a large ring at this tick. If so, that counts as asking.
    pub fn take_request(&mut self, tick: Nanos) -> bool {
        if tick < self.next_request {
            return false;
        }
        self.next_request = tick + REQUEST_INTERVAL;
        true
    }

    /// For the reader: whether to grow as soon as the sender asks.
    pub fn is_worth_trying(stream: &Stream) -> bool {
        has_paid(stream) || stream.is_on_nic() || UNPAID.load(Relaxed) < MAX_UNPAID
    }

    pub fn note_grown(stream: &Stream) {
        if !has_paid(stream) && !stream.is_on_nic() {
            UNPAID.fetch_add(1, Relaxed);
        }
    }

    /// A large ring that has paid by its end also makes up for one that did not.
    pub fn note_freed(stream: &Stream) {
        if has_paid(stream) {
            let _ = UNPAID.fetch_update(Relaxed, Relaxed, |count| Some(count.saturating_sub(2)));
        }
    }

    /// Keeps the small ring. Returns whether this is the first refusal.
    pub fn refuse(&mut self, stream: &mut Stream) -> bool {
        stream.keep_small_ring();
        let is_first = self.debt.is_none();
        let messages = stream.inbound().data_messages();
        self.debt.get_or_insert(Debt { cost: 0, messages });
        is_first
    }

    /// Counts a read from TCP against a ring that has refused to grow. Returns [`Self::has_lost`].
    pub fn charge_tcp_read(&mut self, stream: &Stream) -> bool {
        if let Some(debt) = &mut self.debt {
            let messages = stream.inbound().data_messages();
            let earned = messages.wrapping_sub(std::mem::replace(&mut debt.messages, messages));
            debt.cost = (debt.cost.saturating_sub(earned)).saturating_add(MESSAGES_PER_READ);
        }
        self.has_lost()
    }

    /// Whether the small ring has cost more than it saved.
    pub fn has_lost(&self) -> bool {
        self.debt.as_ref().is_some_and(|debt| debt.cost > MAX_DEBT)
    }

    pub fn declare_lost(&mut self) {
        let (cost, messages) = (u32::MAX, 0);
        self.debt = Some(Debt { cost, messages });
    }

    pub fn clear_debt(&mut self) {
        self.debt = None;
    }
}
