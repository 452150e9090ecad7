//! When a connection's shared rings were last used. The data path keeps no such time, so it is worked
//! out from the byte counts during each sweep for idle connections.

use rsocket_core::engine::Stream;

use crate::runtime::clock::Nanos;

/// Once a connection has carried this much, up to [`HEARTBEAT_BYTES`] more do not count as use.
const BULK_BYTES: u64 = 64 << 10;
const HEARTBEAT_BYTES: u64 = 8 << 10;

#[derive(Default)]
pub struct Activity {
    checked_at: Nanos,
    /// The ring bytes that had arrived by `checked_at`.
    received: u64,
    last_arrival: Nanos,
    last_use: Nanos,
    /// The ring bytes of both directions at the last use.
    carried: u64,
}

impl Activity {
    pub fn new(now: Nanos) -> Self {
        Self {
            checked_at: now,
            last_arrival: now,
            last_use: now,
            ..Self::default()
        }
    }

    /// Returns the time of the last use. `last_write` is that of our own last write to the ring.
    pub fn update(&mut self, stream: &Stream, last_write: Nanos, now: Nanos) -> Nanos {
        let received = stream.inbound().received();
        let carried = received + stream.outbound().sent();
        let checked_at = std::mem::replace(&mut self.checked_at, now);
        if std::mem::replace(&mut self.received, received) != received {
            // The peer writes this time, and may lie or have another time namespace.
            let claimed = Some(stream.last_arrival());
            let plausible = claimed.filter(|time| (checked_at..=now).contains(time));
            self.last_arrival = plausible.unwrap_or(now);
        }
        if self.carried < BULK_BYTES || carried - self.carried > HEARTBEAT_BYTES {
            self.carried = carried;
            self.last_use = self.last_arrival.max(last_write);
        }
        self.last_use
    }
}
