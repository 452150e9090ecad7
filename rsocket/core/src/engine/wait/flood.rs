//! Keeps a reader from slowing a sender that writes small messages as fast as it can.
//!
//! Each look at the queue takes its cache line from the sender, whose next message then waits for
//! it. A reader that looks only every few microseconds lets dozens go at full speed in between.

use rsocket_sys::clock::{self, MICROSECOND, Nanos};

/// The time between looks during a flood, and so the most that it delays a message.
const INTERVAL: Nanos = 2 * MICROSECOND;
/// Messages are a flood if they come closer than this, and get no reply.
const GAP: Nanos = 500;
/// How many it takes to start one. One look that finds fewer than `INTERVAL / GAP` ends it.
const SAMPLE: u16 = 64;

#[derive(Default)]
pub struct Flood {
    is_on: bool,
    /// The time and the two counts at the last judgement.
    since: Nanos,
    messages: u16,
    sent: u64,
}

impl Flood {
    /// Comes before a look. It takes the counts of messages received, which wraps, and of bytes sent.
    #[inline(always)]
    pub fn pace(&mut self, messages: u16, sent: u64) {
        if self.is_on || messages.wrapping_sub(self.messages) >= SAMPLE {
            self.pause(messages, sent);
        }
    }

    #[inline(never)]
    fn pause(&mut self, messages: u16, sent: u64) {
        if let Some(end) = self.judge(messages, sent, clock::now) {
            while clock::now() < end {
                std::hint::spin_loop();
            }
        }
    }

    /// Returns when to look, during a flood.
    fn judge(&mut self, messages: u16, sent: u64, now: impl FnOnce() -> Nanos) -> Option<Nanos> {
        let arrived = Nanos::from(messages.wrapping_sub(self.messages));
        let has_replied = sent != self.sent;
        (self.messages, self.sent, self.is_on) = (messages, sent, false);
        if has_replied {
            return None;
        }
        let now = now();
        self.is_on = arrived >= INTERVAL / GAP && now.saturating_sub(self.since) < arrived * GAP;
        self.since = now.max(if self.is_on { self.since + INTERVAL } else { 0 });
        self.is_on.then_some(self.since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flooded() -> Flood {
        let mut flood = Flood::default();
        assert_eq!(flood.judge(64, 0, || 1_000_000), None);
        assert_eq!(flood.judge(128, 0, || 1_010_000), Some(1_010_000));
        flood
    }

    #[test]
    fn looks_are_spaced_out_while_each_finds_a_batch() {
        let mut flood = flooded();
        assert_eq!(flood.judge(140, 0, || 1_010_500), Some(1_012_000));
        assert_eq!(flood.judge(180, 0, || 1_015_000), Some(1_015_000));
    }

    #[test]
    fn a_reply_a_thin_batch_or_a_slow_one_ends_it() {
        for (messages, sent, now) in [
            (170, 1, 1_010_500),
            (131, 0, 1_010_100),
            (170, 0, 1_040_000),
        ] {
            let mut flood = flooded();
            assert_eq!(flood.judge(messages, sent, || now), None);
            assert!(!flood.is_on);
        }
    }
}
