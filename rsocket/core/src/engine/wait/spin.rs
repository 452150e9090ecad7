//! Decides how long a wait spins on its rings before it sleeps in the kernel, and when it yields the
//! core. Each thread learns from its own recent waits.

use std::cell::Cell;
use std::marker::PhantomData;

use rsocket_sys::clock::{self, MICROSECOND, Nanos};

/// The basic spin time: a few times the cost of sleeping and being woken.
const LIMIT: Nanos = 60 * MICROSECOND;
/// The extra time for each ring. Sleeping arms every ring, and each may then cost both ends a system call.
const LIMIT_PER_RING: Nanos = 2 * MICROSECOND;
const LONGEST: Nanos = 4000 * MICROSECOND;
/// After this long the peer may be waiting for our core, so the spin starts to yield.
const YIELD_AFTER: Nanos = 12 * MICROSECOND;
/// A yield that lasts this long went to some other busy task, where sleeping would not have.
const COSTLY_YIELD: Nanos = 500 * MICROSECOND;
/// While the peer seems to share our core, one wait in this many checks that it still does.
const RECHECK: u16 = 512;
/// The clock is read on one turn in this many.
const TURNS_PER_CLOCK: u32 = 4;

/// How long a wait may spin, if sleeping would arm so many rings.
#[inline]
pub fn limit_over(rings: usize) -> Nanos {
    (LIMIT + rings as Nanos * LIMIT_PER_RING).min(LONGEST)
}

/// Skips more and more attempts while they fail.
#[derive(Default)]
pub struct Backoff {
    failures: Cell<u8>,
    skips: Cell<u16>,
}

impl Backoff {
    /// Whether to make this attempt. A refusal uses up one of the skips.
    pub fn try_attempt(&self) -> bool {
        self.skips.replace(self.skips.get().saturating_sub(1)) == 0
    }

    /// Doubles the number of skips, up to a quarter of `2^most`.
    pub fn fail(&self, most: u8) {
        self.failures.set((self.failures.get() + 1).min(most));
        self.skips.set((1 << self.failures.get()) / 4);
    }

    pub fn succeed(&self) {
        self.failures.set(self.failures.get().saturating_sub(2));
    }
}

/// What one thread has learned from its recent waits.
#[derive(Default)]
pub struct SpinHistory {
    spinning: Backoff,
    yielding: Backoff,
    /// How many more waits yield at once, because the peer seems to share our core.
    shared_core_waits: Cell<u16>,
}

/// Finds the calling thread's history. The preloaded library keeps it in its own kind of thread-local
/// storage.
pub trait HistoryStore {
    fn with<T>(work: impl FnOnce(&SpinHistory) -> T) -> T;
}

enum SpinPhase {
    NotStarted,
    Spinning { start: Nanos, may_yield: bool },
    Over,
}

/// The spinning part of one wait.
pub struct Spin<M> {
    phase: SpinPhase,
    turns: u32,
    yields: u32,
    yields_at_once: bool,
    chosen_limit: Option<Nanos>,
    store: PhantomData<M>,
}

impl<M: HistoryStore> Default for Spin<M> {
    fn default() -> Self {
        Self::new()
    }
}

impl<M: HistoryStore> Spin<M> {
    #[inline]
    pub fn new() -> Self {
        Self::with_limit(None)
    }

    /// With a limit, the wait spins for that long, whatever the thread's history.
    #[inline]
    pub fn with_limit(chosen_limit: Option<Nanos>) -> Self {
        Self {
            chosen_limit,
            store: PhantomData,
            phase: SpinPhase::NotStarted,
            turns: 0,
            yields: 0,
            yields_at_once: false,
        }
    }

    /// Spins or yields for a moment. Returns false if it is time to sleep instead.
    #[inline]
    pub fn spin_once(&mut self) -> bool {
        self.spin_once_over(1)
    }

    /// As [`Self::spin_once`], for a wait that polls several rings.
    #[inline]
    pub fn spin_once_over(&mut self, rings: usize) -> bool {
        self.turns += 1;
        if matches!(self.phase, SpinPhase::Spinning { .. })
            && self.yields == 0
            && !self.turns.is_multiple_of(TURNS_PER_CLOCK)
        {
            std::hint::spin_loop();
            return true;
        }
        let usual = limit_over(rings);
        M::with(|history| self.decide(history, self.chosen_limit.unwrap_or(usual)))
    }

    fn decide(&mut self, history: &SpinHistory, limit: Nanos) -> bool {
        if let SpinPhase::NotStarted = self.phase {
            self.phase = SpinPhase::Over;
            if (self.chosen_limit).map_or_else(|| history.spinning.try_attempt(), |limit| limit > 0)
            {
                let left = history.shared_core_waits.get();
                history.shared_core_waits.set(left.saturating_sub(1));
                self.yields_at_once = left > 0;
                self.phase = SpinPhase::Spinning {
                    start: clock::now(),
                    may_yield: history.yielding.try_attempt(),
                };
            }
            if !self.yields_at_once {
                return matches!(self.phase, SpinPhase::Spinning { .. });
            }
        }
        let SpinPhase::Spinning { start, may_yield } = self.phase else {
            return false;
        };
        let now = clock::now();
        let is_in_vain = self.yields_at_once && !may_yield && self.chosen_limit.is_none();
        if now - start > limit || is_in_vain {
            history.spinning.fail(8);
            self.phase = SpinPhase::Over;
            return false;
        }
        if may_yield && (self.yields_at_once || now - start > YIELD_AFTER) {
            self.yields += 1;
            rustix::thread::sched_yield();
            if clock::now() - now > COSTLY_YIELD {
                (0..3).for_each(|_| history.yielding.fail(14));
            }
        }
        true
    }

    /// Whether the wait is spinning and has not yielded, so that the peer seems to have a core of its own.
    #[inline]
    pub fn is_busy_polling(&self) -> bool {
        matches!(self.phase, SpinPhase::Spinning { .. }) && self.yields == 0
    }

    /// Call this when the wait has found its event. If that was during the spin, the thread's history
    /// counts a success.
    #[inline]
    pub fn record_success(&self) {
        if let SpinPhase::Spinning { .. } = self.phase {
            M::with(|history| {
                history.spinning.succeed();
                match self.yields {
                    1 if !self.yields_at_once => history.shared_core_waits.set(RECHECK),
                    1 => {}
                    _ => history.shared_core_waits.set(0),
                }
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attempts_thin_out_while_they_fail_and_come_back_when_they_pay() {
        let backoff = Backoff::default();
        let failing = (0..1000)
            .filter(|_| backoff.try_attempt())
            .inspect(|_| backoff.fail(8));
        assert!((15..30).contains(&failing.count()));
        let paying = (0..1000)
            .filter(|_| backoff.try_attempt())
            .inspect(|_| backoff.succeed());
        assert!(paying.count() >= 1000 - 64);
    }
}
