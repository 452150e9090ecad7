//! How long a sender whose peer's ring is full waits for room before it *spills*: sends by TCP instead.
//! A blocking call waits by itself. A non-blocking one gives `EAGAIN`, and is not writable for that long.
//!
//! Waiting too little leaves a fast sender on TCP. Waiting too long stalls a program that TCP would
//! have served from its buffers. So a connection may lose to waiting about as much time as TCP
//! would have cost it: each byte sent earns a little, and each fruitless wait is paid for.
//!
//! The times here suit a link that answers within microseconds. On a slower one they are stretched.

use rsocket_core::engine::Cursor;

use crate::runtime::clock::{MICROSECOND, MILLISECOND, Nanos};

/// Long enough for a sleeping reader to wake.
const BASE_WAIT: Nanos = 250 * MICROSECOND;
/// Long enough for a reader that has lost its core for a time slice or two.
const MAX_BUDGET: Nanos = 10 * MILLISECOND;
const EARNED_PER_CALL: Nanos = MICROSECOND;
const EARNED_PER_BYTE: Nanos = 1;
/// A reader that takes less than this during a wait is too slow to wait for.
const MIN_PROGRESS: u64 = 16 << 10;
const SLOWEST_PER_BYTE: Nanos = 10;
/// A wait this short costs nothing: TCP would soon have made the sender wait as long.
const FREE_WAIT: Nanos = MILLISECOND;
/// After this many stalls the reader is taken to read only once the whole write is over. From then
/// on it gets only brief waits, and twice as many are skipped after each stall.
const STALL_THRESHOLD: u32 = 3;
const MAX_STALLS: u32 = 7;
const QUICK_ROUND_TRIP: Nanos = 20 * MICROSECOND;
const MAX_STRETCH: u64 = 128;

#[derive(Default)]
pub struct SpillPolicy {
    wait_budget: Nanos,
    /// Where the reader stood when we last chose not to wait for it any more.
    gave_up_at: Option<Cursor>,
    /// Recent waits in which the reader stood still, and how many waits to skip because of them.
    stalls: u32,
    skips: u32,
    /// When a NIC was asked to fetch the reader's cursor, and the shortest time that this has taken.
    asked: Option<Nanos>,
    round_trip: Option<Nanos>,
}

fn progress(from: Cursor, to: Cursor) -> u64 {
    let on_ring = to.ring.wrapping_sub(from.ring);
    on_ring.saturating_add(to.tcp.wrapping_sub(from.tcp))
}

impl SpillPolicy {
    pub fn note_cursor_request(&mut self, now: Nanos) {
        self.asked.get_or_insert(now);
    }

    pub fn note_cursor_reply(&mut self, now: Nanos) {
        if let Some(asked) = self.asked.take() {
            self.note_round_trip(now - asked);
        }
    }

    fn note_round_trip(&mut self, time: Nanos) {
        self.round_trip = Some(self.round_trip.map_or(time, |shortest| shortest.min(time)));
    }

    fn stretch(&self) -> u64 {
        (self.round_trip.unwrap_or(0) / QUICK_ROUND_TRIP).clamp(1, MAX_STRETCH)
    }

    /// Whether a reader that came this far in `time` is fast enough to wait for.
    pub fn is_keeping_up(&self, from: Cursor, to: Cursor, time: Nanos) -> bool {
        progress(from, to) >= MIN_PROGRESS.max(time / self.stretch() / SLOWEST_PER_BYTE)
    }

    /// Whether the reader had stopped when it was last waited for.
    pub fn has_given_up(&self) -> bool {
        self.gave_up_at.is_some()
    }

    #[inline]
    pub fn earn(&mut self, bytes: usize) {
        let earned = EARNED_PER_CALL + bytes as Nanos * EARNED_PER_BYTE;
        self.wait_budget = (self.wait_budget + earned).min(MAX_BUDGET);
    }

    /// A reader that has made room since a spill, and has yet to read the spilled bytes, reads while
    /// we write. If it were not waited for, TCP would stay full and the ring would carry little.
    pub fn note_tcp_backlog(&mut self, unread: u64) {
        if unread >= MIN_PROGRESS {
            (self.stalls, self.skips) = (0, 0);
        }
    }

    /// How long to wait for a reader at `cursor`, if at all.
    pub fn allowance(&mut self, cursor: Cursor) -> Option<Nanos> {
        let is_still_stalled = |stalled_at| progress(stalled_at, cursor) < MIN_PROGRESS;
        if self.gave_up_at.is_some_and(is_still_stalled) {
            return None;
        }
        if self.skips > 0 {
            (self.skips, self.gave_up_at) = (self.skips - 1, Some(cursor));
            return None;
        }
        Some(match self.stalls {
            STALL_THRESHOLD.. => BASE_WAIT * self.stretch(),
            _ => self.extension(),
        })
    }

    /// How much longer to wait for a reader that is moving.
    pub fn extension(&self) -> Nanos {
        (BASE_WAIT + self.wait_budget) * self.stretch()
    }

    pub fn got_room(&mut self, waited: Nanos) {
        self.spend((waited / self.stretch()).saturating_sub(FREE_WAIT));
        (self.gave_up_at, self.stalls) = (None, self.stalls.saturating_sub(1));
    }

    pub fn gave_up(&mut self, waited: Nanos, cursor: Cursor, has_moved: bool) {
        self.spend(waited / self.stretch());
        self.gave_up_at = Some(cursor);
        let stalls = (self.stalls + 1).min(MAX_STALLS);
        self.stalls = if has_moved { 0 } else { stalls };
        self.skips = (1 << self.stalls) / 2 - u32::from(self.stalls > 0);
    }

    fn spend(&mut self, waited: Nanos) {
        self.wait_budget = self.wait_budget.saturating_sub(waited);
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
        let mut policy = SpillPolicy::default();
        assert_eq!(policy.allowance(at(0)), Some(BASE_WAIT));
        policy.gave_up(BASE_WAIT, at(5), false);
        policy.earn(1 << 20);
        assert_eq!(policy.allowance(at(6)), None);
        let (ring, tcp) = (5, MIN_PROGRESS);
        assert!(policy.allowance(Cursor { ring, tcp }) > Some(BASE_WAIT));
    }

    #[test]
    fn a_reader_that_always_waits_for_the_whole_write_costs_little() {
        let (mut policy, mut lost) = (SpillPolicy::default(), 0);
        for round in 0..1000 {
            let cursor = at(round << 20);
            policy.earn(1 << 20);
            if let Some(allowance) = policy.allowance(cursor) {
                lost += allowance;
                policy.gave_up(allowance, cursor, false);
            }
        }
        assert!((1..15 * MICROSECOND).contains(&(lost / 1000)), "{lost}");
    }

    #[test]
    fn a_reader_that_is_busy_with_spilled_bytes_is_waited_for_again() {
        let mut policy = SpillPolicy::default();
        (0..MAX_STALLS).for_each(|_| policy.gave_up(BASE_WAIT, at(0), false));
        policy.earn(1 << 30);
        policy.note_tcp_backlog(1 << 20);
        assert_eq!(policy.allowance(at(0)), None);
        assert_eq!(policy.allowance(at(1 << 20)), Some(BASE_WAIT + MAX_BUDGET));
    }

    #[test]
    fn a_slow_link_stretches_the_waits_by_its_quickest_round_trip() {
        let mut policy = SpillPolicy::default();
        policy.note_round_trip(50 * MILLISECOND);
        assert_eq!(policy.allowance(at(0)), Some(BASE_WAIT * MAX_STRETCH));
        policy.note_round_trip(10 * QUICK_ROUND_TRIP);
        policy.note_round_trip(MILLISECOND);
        assert_eq!(policy.allowance(at(0)), Some(BASE_WAIT * 10));
        policy.note_round_trip(MICROSECOND);
        assert_eq!(policy.allowance(at(0)), Some(BASE_WAIT));
    }

    #[test]
    fn a_long_stream_earns_a_bounded_wait() {
        let mut policy = SpillPolicy::default();
        policy.earn(1 << 30);
        assert_eq!(policy.allowance(at(0)), Some(BASE_WAIT + MAX_BUDGET));
    }

    #[test]
    fn a_reader_that_trickles_uses_up_the_budget() {
        let mut policy = SpillPolicy::default();
        let keeps_up = |time| policy.is_keeping_up(at(0), at(48 << 10), time);
        assert!(!keeps_up(MAX_BUDGET) && keeps_up(BASE_WAIT));
        policy.earn(1 << 30);
        (0..2).for_each(|_| policy.got_room(6 * MILLISECOND));
        assert_eq!(policy.allowance(at(0)), Some(BASE_WAIT));
    }

    #[test]
    fn short_waits_cost_nothing() {
        let mut policy = SpillPolicy::default();
        policy.earn(99_000);
        policy.got_room(200 * MICROSECOND);
        let allowance = policy.allowance(at(1 << 20));
        assert_eq!(allowance, Some(BASE_WAIT + 100 * MICROSECOND));
    }
}
