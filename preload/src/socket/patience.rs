//! How long a sender with a full ring waits for room before it spills to TCP.
//!
//! Waiting too little leaves a fast sender on TCP. Waiting too long stalls a program that TCP would
//! have served from its buffers. So a connection may lose to waiting about as much time as TCP
//! would have cost it: each byte sent earns a little, and each fruitless wait is paid for.
//!
//! The times here suit a link that answers within microseconds. On a slower one they are stretched.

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
const SLOWEST_PER_BYTE: Nanos = 10;
/// A blocking call pays nothing for a wait this short: TCP would soon have made it wait as long.
const FREE_WAIT: Nanos = MILLISECOND;
/// After this many stalls the reader is taken to read only once the whole write is over. It is then
/// tried briefly, and after twice as many chances each time.
const HABIT: u32 = 3;
const MOST_STALLS: u32 = 7;
const QUICK_ROUND_TRIP: Nanos = 20 * MICROSECOND;
const MOST_STRETCH: u64 = 128;

#[derive(Default)]
pub struct Patience {
    savings: Nanos,
    /// A call that must not block has waited for longer than its savings.
    is_overdrawn: bool,
    /// Where the reader stood when we last chose not to wait for it any more.
    gave_up_at: Option<Cursor>,
    /// Recent waits in which the reader stood still, and the chances to pass up because of them.
    stalls: u32,
    skips: u32,
    /// When a card was asked to read the cursor, and the shortest that it has taken over that.
    asked: Option<Nanos>,
    round_trip: Option<Nanos>,
}

fn progress(from: Cursor, to: Cursor) -> u64 {
    to.ring
        .wrapping_sub(from.ring)
        .saturating_add(to.tcp.wrapping_sub(from.tcp))
}

impl Patience {
    pub fn note_question(&mut self, now: Nanos) {
        self.asked.get_or_insert(now);
    }

    pub fn note_answer(&mut self, now: Nanos) {
        if let Some(asked) = self.asked.take() {
            self.note_round_trip(now - asked);
        }
    }

    fn note_round_trip(&mut self, time: Nanos) {
        self.round_trip = Some(self.round_trip.map_or(time, |shortest| shortest.min(time)));
    }

    fn stretch(&self) -> u64 {
        (self.round_trip.unwrap_or(0) / QUICK_ROUND_TRIP).clamp(1, MOST_STRETCH)
    }

    /// Whether a reader that came this far in `time` is fast enough to wait for.
    pub fn is_keeping_up(&self, from: Cursor, to: Cursor, time: Nanos) -> bool {
        progress(from, to) >= PROGRESS.max(time / self.stretch() / SLOWEST_PER_BYTE)
    }

    /// The reader had stopped when it was last waited for.
    pub fn has_given_up(&self) -> bool {
        self.gave_up_at.is_some()
    }

    #[inline]
    pub fn earn(&mut self, bytes: usize) {
        self.savings =
            (self.savings + EARNED_PER_CALL + bytes as Nanos * EARNED_PER_BYTE).min(MOST);
    }

    /// How long to wait for a reader at `cursor`, if at all.
    pub fn allowance(&mut self, cursor: Cursor, may_block: bool) -> Option<Nanos> {
        if self
            .gave_up_at
            .is_some_and(|stalled| progress(stalled, cursor) < PROGRESS)
        {
            return None;
        }
        if self.skips > 0 {
            (self.skips, self.gave_up_at) = (self.skips - 1, Some(cursor));
            return None;
        }
        Some(match self.stalls {
            HABIT.. => BASE * self.stretch(),
            // One slow client must not hold up an event loop.
            _ if self.is_overdrawn && !may_block => self.savings * self.stretch(),
            _ => self.extension(),
        })
    }

    /// How much longer a call that may block waits for a reader that is moving.
    pub fn extension(&self) -> Nanos {
        (BASE + self.savings) * self.stretch()
    }

    pub fn got_room(&mut self, waited: Nanos, may_block: bool) {
        let waited = waited / self.stretch();
        self.spend(if may_block {
            waited.saturating_sub(FREE_WAIT)
        } else {
            waited
        });
        (self.gave_up_at, self.stalls) = (None, self.stalls.saturating_sub(1));
    }

    pub fn gave_up(&mut self, waited: Nanos, cursor: Cursor, has_moved: bool) {
        self.spend(waited / self.stretch());
        self.gave_up_at = Some(cursor);
        self.stalls = if has_moved {
            0
        } else {
            (self.stalls + 1).min(MOST_STALLS)
        };
        self.skips = (1 << self.stalls) / 2 - u32::from(self.stalls > 0);
    }

    fn spend(&mut self, waited: Nanos) {
        self.is_overdrawn = waited > self.savings;
        self.savings = self.savings.saturating_sub(waited);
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
        patience.gave_up(BASE, at(5), false);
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
    fn a_reader_that_always_waits_for_the_whole_write_costs_little() {
        let (mut patience, mut lost) = (Patience::default(), 0);
        for round in 0..1000 {
            let cursor = at(round << 20);
            patience.earn(1 << 20);
            if let Some(allowance) = patience.allowance(cursor, true) {
                lost += allowance;
                patience.gave_up(allowance, cursor, false);
            }
        }
        assert!((1..15 * MICROSECOND).contains(&(lost / 1000)), "{lost}");
    }

    #[test]
    fn a_slow_link_stretches_the_waits_by_its_quickest_round_trip() {
        let mut patience = Patience::default();
        patience.note_round_trip(50 * MILLISECOND);
        assert_eq!(patience.allowance(at(0), true), Some(BASE * MOST_STRETCH));
        patience.note_round_trip(10 * QUICK_ROUND_TRIP);
        patience.note_round_trip(MILLISECOND);
        assert_eq!(patience.allowance(at(0), true), Some(BASE * 10));
        patience.note_round_trip(MICROSECOND);
        assert_eq!(patience.allowance(at(0), true), Some(BASE));
    }

    #[test]
    fn a_long_stream_earns_a_bounded_wait() {
        let mut patience = Patience::default();
        patience.earn(1 << 30);
        assert_eq!(patience.allowance(at(0), false), Some(BASE + MOST));
    }

    #[test]
    fn a_reader_that_trickles_uses_up_a_blocking_senders_savings_too() {
        let mut patience = Patience::default();
        let keeps_up = |time| patience.is_keeping_up(at(0), at(48 << 10), time);
        assert!(!keeps_up(MOST) && keeps_up(BASE));
        patience.earn(1 << 30);
        (0..2).for_each(|_| patience.got_room(6 * MILLISECOND, true));
        assert_eq!(patience.allowance(at(0), true), Some(BASE));
    }

    #[test]
    fn short_waits_use_up_the_savings_of_an_event_loop_but_not_of_a_blocking_sender() {
        for (may_block, expected) in [(false, 0), (true, BASE + 100 * MICROSECOND)] {
            let mut patience = Patience::default();
            patience.earn(99_000);
            patience.got_room(200 * MICROSECOND, may_block);
            assert_eq!(patience.allowance(at(1 << 20), may_block), Some(expected));
        }
    }
}
