//! How long a sender with a full ring waits for room before it spills to TCP.
//!
//! Waiting too little leaves a fast sender on TCP. Waiting too long stalls a program that TCP would
//! have served from its buffers. So a connection may lose to waiting about as much time as TCP
//! would have cost it: each byte sent earns a little, and each fruitless wait is paid for.

use rsocket::engine::Cursor;

use crate::runtime::clock::{MICROSECOND, MILLISECOND, Nanos};

/// Long enough for a sleeping reader to wake.
const BASE: Nanos = 250 * MICROSECOND;
/// Long enough for a reader that has lost its core for a time slice or two.
const MOST: Nanos = 10 * MILLISECOND;
const EARNED_PER_CALL: Nanos = MICROSECOND;
const EARNED_PER_BYTE: Nanos = 1;
/// A reader that takes less than this during a wait is too slow to wait for.
const PROGRESS: u64 = 16 << 10;

#[derive(Default)]
pub struct Patience {
    savings: Nanos,
    /// Where the reader stood when a wait last failed.
    gave_up_at: Option<Cursor>,
}

pub fn has_progressed(from: Cursor, to: Cursor) -> bool {
    to.ring
        .wrapping_sub(from.ring)
        .saturating_add(to.tcp.wrapping_sub(from.tcp))
        >= PROGRESS
}

impl Patience {
    #[inline]
    pub fn earn(&mut self, bytes: usize) {
        self.savings =
            (self.savings + EARNED_PER_CALL + bytes as Nanos * EARNED_PER_BYTE).min(MOST);
    }

    /// How long to wait for a reader at `cursor`. A call that must not block spends only savings
    /// once they have run out before, so that one slow client cannot hold up an event loop.
    pub fn allowance(&self, cursor: Cursor, may_block: bool) -> Option<Nanos> {
        match self.gave_up_at {
            Some(stalled) if !has_progressed(stalled, cursor) => None,
            Some(_) if !may_block => Some(self.savings),
            _ => Some(BASE + self.savings),
        }
    }

    pub fn got_room(&mut self, waited: Nanos, may_block: bool) {
        let is_overdrawn = !may_block && waited > self.savings;
        if !may_block {
            self.savings = self.savings.saturating_sub(waited);
        }
        self.gave_up_at = is_overdrawn.then(|| self.gave_up_at.unwrap_or_default());
    }

    pub fn gave_up(&mut self, waited: Nanos, cursor: Cursor) {
        self.savings = self.savings.saturating_sub(waited);
        self.gave_up_at = Some(cursor);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(ring: u64) -> Cursor {
        Cursor { ring, tcp: 0 }
    }

    #[test]
    fn a_reader_that_has_stopped_is_waited_for_once() {
        let mut patience = Patience::default();
        assert_eq!(patience.allowance(at(0), true), Some(BASE));
        patience.gave_up(BASE, at(5));
        patience.earn(1 << 20);
        assert_eq!(patience.allowance(at(6), true), None);
        assert!(
            patience.allowance(
                Cursor {
                    ring: 5,
                    tcp: PROGRESS
                },
                true
            ) > Some(BASE)
        );
    }

    #[test]
    fn a_long_stream_earns_a_bounded_wait() {
        let mut patience = Patience::default();
        patience.earn(1 << 30);
        assert_eq!(patience.allowance(at(0), false), Some(BASE + MOST));
    }

    #[test]
    fn a_slow_reader_uses_up_the_savings_of_an_event_loop_but_not_of_a_blocking_sender() {
        for (may_block, expected) in [(false, 0), (true, BASE + 100 * MICROSECOND)] {
            let mut patience = Patience::default();
            patience.earn(99_000);
            patience.got_room(200 * MICROSECOND, may_block);
            assert_eq!(patience.allowance(at(1 << 20), may_block), Some(expected));
        }
    }
}
