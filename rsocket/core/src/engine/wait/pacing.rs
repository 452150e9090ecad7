//! Spaces out a reader's polls during a *flood*: small messages that a sender on shared memory writes
//! as fast as it can.
//!
//! Each poll of the queue takes its cache line from the sender, whose next message then waits for the
//! line. A reader that polls only every few microseconds lets dozens go at full speed in between.

use rsocket_sys::clock::{self, MICROSECOND, Nanos};

/// The time between polls during a flood, and so the most that a message is delayed.
const INTERVAL: Nanos = 2 * MICROSECOND;
/// Messages are a flood if they come closer than this, and get no reply.
const GAP: Nanos = 500;
/// How many messages it takes to detect a flood. One poll that finds fewer than `INTERVAL / GAP` ends it.
const SAMPLE: u16 = 64;

#[derive(Default)]
pub struct PollPacer {
    is_flooded: bool,
    /// The time and the two counts at the last update.
    since: Nanos,
    messages: u16,
    sent: u64,
}

impl PollPacer {
    /// Spins until the next poll is due. Takes the counts of messages received, which wraps, and of
    /// bytes sent.
    #[inline(always)]
    pub fn pace(&mut self, messages: u16, sent: u64) {
        if self.is_flooded || messages.wrapping_sub(self.messages) >= SAMPLE {
            self.pause(messages, sent);
        }
    }

    #[inline(never)]
    fn pause(&mut self, messages: u16, sent: u64) {
        if let Some(end) = self.update(messages, sent, clock::now) {
            while clock::now() < end {
                std::hint::spin_loop();
            }
        }
    }

    /// Decides whether there is a flood, and if so returns when to poll next.
    fn update(&mut self, messages: u16, sent: u64, now: impl FnOnce() -> Nanos) -> Option<Nanos> {
        let arrived = Nanos::from(messages.wrapping_sub(self.messages));
        let has_replied = sent != self.sent;
        (self.messages, self.sent, self.is_flooded) = (messages, sent, false);
        if has_replied {
            return None;
        }
        let now = now();
        self.is_flooded =
            arrived >= INTERVAL / GAP && now.saturating_sub(self.since) < arrived * GAP;
        let due = self.is_flooded.then(|| self.since + INTERVAL);
        self.since = now.max(due.unwrap_or(0));
        self.is_flooded.then_some(self.since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flooded() -> PollPacer {
        let mut pacer = PollPacer::default();
        assert_eq!(pacer.update(64, 0, || 1_000_000), None);
        assert_eq!(pacer.update(128, 0, || 1_010_000), Some(1_010_000));
        pacer
    }

    #[test]
    fn polls_are_spaced_out_while_each_finds_a_batch() {
        let mut pacer = flooded();
        assert_eq!(pacer.update(140, 0, || 1_010_500), Some(1_012_000));
        assert_eq!(pacer.update(180, 0, || 1_015_000), Some(1_015_000));
    }

    #[test]
    fn a_reply_a_thin_batch_or_a_slow_one_ends_it() {
        for (messages, sent, now) in [
            (170, 1, 1_010_500),
            (131, 0, 1_010_100),
            (170, 0, 1_040_000),
        ] {
            let mut pacer = flooded();
            assert_eq!(pacer.update(messages, sent, || now), None);
            assert!(!pacer.is_flooded);
        }
    }
}
