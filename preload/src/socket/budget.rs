//! What all of a process's upgrades together may use.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::reason::Reason;
use crate::runtime::config;

/// A connection's own small ring and queues, in whole pages.
const CONNECTION_BYTES: usize = 12 << 10;

/// Both are balanced by drops, so a fork or a signal cannot spoil them.
static CONNECTIONS: AtomicUsize = AtomicUsize::new(0);
static BYTES: AtomicUsize = AtomicUsize::new(0);

/// A part of a budget, which goes back when it is dropped.
pub struct Share {
    used: &'static AtomicUsize,
    amount: usize,
}

impl Share {
    fn take(used: &'static AtomicUsize, amount: usize, limit: usize) -> Option<Self> {
        let within = |before: usize| before.checked_add(amount).filter(|&sum| sum <= limit);
        let taken = used.fetch_update(Relaxed, Relaxed, within);
        taken.ok().map(|_| Self { used, amount })
    }

    pub fn of_memory(bytes: usize) -> Result<Self, Reason> {
        Self::take(&BYTES, bytes, config::settings().max_memory)
            .ok_or(Reason::Budget("ring memory, RSOCKET_MAX_MEMORY"))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.used.fetch_sub(self.amount, Relaxed);
    }
}

/// What one connection holds from the start of its handshake.
pub struct Ration(#[allow(dead_code)] [Share; 2]);

impl Ration {
    pub fn take() -> Result<Self, Reason> {
        let place = Share::take(&CONNECTIONS, 1, config::settings().max_connections)
            .ok_or(Reason::Budget("connections, RSOCKET_MAX_CONNECTIONS"))?;
        Ok(Self([place, Share::of_memory(CONNECTION_BYTES)?]))
    }
}
