//! How long a task yields and polls its socket again before it sleeps. The tasks of one thread share
//! their record of whether such spinning has been saving sleeps.

use std::cell::Cell;
use std::ptr;

use rsocket_core::engine::wait::spin::{Backoff, limit_over};
use rsocket_sys::clock::{self, Nanos};

/// So many polls cost less than one sleep, however long the other tasks take in between.
const FEWEST_POLLS: u32 = 4;

thread_local! {
    /// Whether spinning has been saving sleeps for this thread's tasks.
    static SPINNING: Backoff = Backoff::default();
    static CALLS_DONE: Cell<u64> = const { Cell::new(0) };
}

/// One of this thread's tasks has finished a call.
#[inline]
pub fn count_call() {
    CALLS_DONE.set(CALLS_DONE.get() + 1);
}

/// A reading of one thread's count of calls. A task may move to another thread between two readings.
#[derive(Clone, Copy, Debug)]
struct Calls {
    thread: usize,
    done: u64,
}

impl Calls {
    fn read() -> Self {
        CALLS_DONE.with(|done| Self {
            thread: ptr::from_ref(done).addr(),
            done: done.get(),
        })
    }

    fn since(self, earlier: Self) -> u64 {
        match self.thread == earlier.thread {
            true => self.done.saturating_sub(earlier.done),
            false => 0,
        }
    }
}

/// The spinning part of one task's wait.
#[derive(Clone, Copy, Debug)]
pub struct Spin {
    since: Nanos,
    polls: u32,
    others_calls: u32,
    last_count: Calls,
}

impl Spin {
    /// `None` if the task should sleep at once.
    #[inline]
    pub fn start(chosen: Option<Nanos>) -> Option<Self> {
        let is_allowed =
            chosen.map_or_else(|| SPINNING.with(Backoff::try_attempt), |time| time > 0);
        is_allowed.then(|| Self {
            since: clock::now(),
            polls: 1,
            others_calls: 0,
            last_count: Calls::read(),
        })
    }

    /// A reply waits behind those of the other tasks, so each of their calls earns more time.
    /// Otherwise a busy thread that once fell asleep would stay too slow for spinning to pay.
    #[inline]
    pub fn should_continue(&mut self, chosen: Option<Nanos>) -> bool {
        let count = Calls::read();
        let calls = u32::try_from(count.since(self.last_count)).unwrap_or(u32::MAX);
        self.others_calls = self.others_calls.saturating_add(calls);
        (self.last_count, self.polls) = (count, self.polls.saturating_add(1));
        let limit = chosen.unwrap_or(limit_over(self.others_calls as usize));
        let should_continue = self.polls <= FEWEST_POLLS || clock::now() - self.since < limit;
        if !should_continue {
            SPINNING.with(|spinning| spinning.fail(8));
        }
        should_continue
    }

    #[inline]
    pub fn record_success(self) {
        SPINNING.with(Backoff::succeed);
    }
}
