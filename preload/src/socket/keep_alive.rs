//! Keeps TCP alive under a connection that is on its rings.
//!
//! A stateful firewall or NAT forgets a flow that it does not see, and a new rule cannot stop one.
//! So the first write after a second of silence goes by TCP. The reader cannot pass those bytes
//! until they arrive, and a sender whose ring then fills spills behind them, so TCP's own time-outs
//! apply. Only the next ring write returns to the ring, so a slow writer simply stays on TCP.

use super::State;
use crate::runtime::clock::{self, Nanos, SECOND};

pub const PERIOD: Nanos = SECOND;
/// What a write that need not arrive whole gives to TCP. It fits one segment.
pub const SHARE: usize = 1 << 10;

pub struct KeepAlive {
    last_tcp_write: Nanos,
}

impl KeepAlive {
    pub fn new() -> Self {
        Self {
            last_tcp_write: clock::last_tick(),
        }
    }

    #[inline]
    pub fn restart(&mut self) {
        *self = Self::new();
    }

    #[inline]
    pub fn is_due(&self, tick: Nanos) -> bool {
        tick >= self.last_tcp_write + PERIOD
    }
}

impl State {
    /// Whether the next write must go by TCP. Call `consult_if_due` first, which reads the clock.
    #[inline]
    pub(super) fn needs_keep_alive(&mut self) -> bool {
        let tick = self.link().map(|link| link.consulted);
        tick.is_some_and(|tick| self.keep_alive.is_due(tick)) && self.writes_ring()
    }
}
