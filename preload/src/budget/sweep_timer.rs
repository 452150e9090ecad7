//! When the next *sweep* is due: a pass over all connections that gives back idle and excess rings.
//!
//! There is no thread for it, so the program's own calls and waits check this timer.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::{has_large_rings, next_check};
use crate::runtime::clock::{self, Nanos, SECOND};

/// A connection with a large ring gives it back after this long without use.
pub const IDLE_TIME: Nanos = 2 * SECOND;
pub const NEVER: Nanos = Nanos::MAX;

/// When the next sweep is due, and when a connection may next have become idle, by the coarse clock.
/// Both are hints: a race or a fork costs at most a needless sweep.
pub static DUE: AtomicU64 = AtomicU64::new(NEVER);
pub static IDLE_DUE: AtomicU64 = AtomicU64::new(NEVER);

/// Call this when a connection has taken more of the budget.
pub fn schedule() {
    if has_large_rings() {
        IDLE_DUE.fetch_min(clock::last_tick() + IDLE_TIME, Relaxed);
    }
    let budget_due = next_check().unwrap_or(NEVER);
    DUE.fetch_min(budget_due.min(IDLE_DUE.load(Relaxed)), Relaxed);
}

#[inline(always)]
pub fn is_scheduled() -> bool {
    DUE.load(Relaxed) != NEVER
}
