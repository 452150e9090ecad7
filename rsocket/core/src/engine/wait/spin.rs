//! How long to spin before sleeping. Each thread learns from its own recent waits.

use std::cell::Cell;
use std::marker::PhantomData;

use rsocket_sys::clock::{self, MICROSECOND, Nanos};

/// A few times the cost of sleeping and being woken.
const LIMIT: Nanos = 60 * MICROSECOND;
/// Sleeping arms every ring, and each may then cost both ends a system call.
const LIMIT_PER_RING: Nanos = 2 * MICROSECOND;
const LONGEST: Nanos = 4000 * MICROSECOND;
/// After this the peer may be waiting for our core, so we offer it.
const YIELD_AFTER: Nanos = 12 * MICROSECOND;
/// A yield that lasts this long went to some other busy task, where sleeping would not have.
const COSTLY_YIELD: Nanos = 500 * MICROSECOND;
/// While the peer seems to share our core, one wait in this many checks that it still does.
const RECHECK: u16 = 512;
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
    pub fn allows(&self) -> bool {
        self.skips.replace(self.skips.get().saturating_sub(1)) == 0
    }

    pub fn fail(&self, most: u8) {
        self.failures.set((self.failures.get() + 1).min(most));
        self.skips.set((1 << self.failures.get()) / 4);
    }

    pub fn succeed(&self) {
        self.failures.set(self.failures.get().saturating_sub(2));
    }
}

#[derive(Default)]
pub struct History {
    spinning: Backoff,
    yielding: Backoff,
    /// Waits left that yield at once, because the peer ran only when we did.
    crowded: Cell<u16>,
}

/// Finds the calling thread's history.
pub trait Memory {
    fn with<T>(work: impl FnOnce(&History) -> T) -> T;
}

enum Phase {
    NotStarted,
    Spinning { start: Nanos, may_yield: bool },
    Over,
}

/// The spinning part of one wait.
pub struct Spin<M> {
    phase: Phase,
    turns: u32,
    yields: u32,
    yields_at_once: bool,
    chosen_limit: Option<Nanos>,
    memory: PhantomData<M>,
}

impl<M: Memory> Default for Spin<M> {
    fn default() -> Self {
        Self::new()
    }
}

impl<M: Memory> Spin<M> {
    #[inline]
    pub fn new() -> Self {
        Self::with_limit(None)
    }

    /// With a limit, it spins for that long whether or not that has been paying.
    #[inline]
    pub fn with_limit(chosen_limit: Option<Nanos>) -> Self {
        Self {
            chosen_limit,
            memory: PhantomData,
            phase: Phase::NotStarted,
            turns: 0,
            yields: 0,
            yields_at_once: false,
        }
    }

    /// Pauses for a moment, or returns false if it is time to sleep.
    #[inline]
    pub fn again(&mut self) -> bool {
        self.again_over(1)
    }

    /// As [`Self::again`], for a wait that polls several rings.
    #[inline]
    pub fn again_over(&mut self, rings: usize) -> bool {
        self.turns += 1;
        if matches!(self.phase, Phase::Spinning { .. })
            && self.yields == 0
            && !self.turns.is_multiple_of(TURNS_PER_CLOCK)
        {
            std::hint::spin_loop();
            return true;
        }
        let usual = limit_over(rings);
        M::with(|history| self.decide(history, self.chosen_limit.unwrap_or(usual)))
    }

    fn decide(&mut self, history: &History, limit: Nanos) -> bool {
        if let Phase::NotStarted = self.phase {
            self.phase = Phase::Over;
            if (self.chosen_limit).map_or_else(|| history.spinning.allows(), |limit| limit > 0) {
                self.yields_at_once = history
                    .crowded
                    .replace(history.crowded.get().saturating_sub(1))
                    > 0;
                self.phase = Phase::Spinning {
                    start: clock::now(),
                    may_yield: history.yielding.allows(),
                };
            }
            if !self.yields_at_once {
                return matches!(self.phase, Phase::Spinning { .. });
            }
        }
        let Phase::Spinning { start, may_yield } = self.phase else {
            return false;
        };
        let now = clock::now();
        let is_in_vain = self.yields_at_once && !may_yield && self.chosen_limit.is_none();
        if now - start > limit || is_in_vain {
            history.spinning.fail(8);
            self.phase = Phase::Over;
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

    /// Whether it is spinning for a peer that seems to have a core of its own.
    #[inline]
    pub fn is_intent(&self) -> bool {
        matches!(self.phase, Phase::Spinning { .. }) && self.yields == 0
    }

    /// The wait is over. If it ended during the spin, that has paid.
    #[inline]
    pub fn paid(&self) {
        if let Phase::Spinning { .. } = self.phase {
            M::with(|history| {
                history.spinning.succeed();
                match self.yields {
                    1 if !self.yields_at_once => history.crowded.set(RECHECK),
                    1 => {}
                    _ => history.crowded.set(0),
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
            .filter(|_| backoff.allows())
            .inspect(|_| backoff.fail(8));
        assert!((15..30).contains(&failing.count()));
        let paying = (0..1000)
            .filter(|_| backoff.allows())
            .inspect(|_| backoff.succeed());
        assert!(paying.count() >= 1000 - 64);
    }
}
