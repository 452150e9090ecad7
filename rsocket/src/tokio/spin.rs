//! How long a task yields and looks again before it sleeps. A thread's tasks learn together.

use std::cell::Cell;
use std::ptr;

use rsocket_core::engine::wait::spin::{Backoff, limit_over};
use rsocket_sys::clock::{self, Nanos};

/// So many looks cost less than one sleep, however long the other tasks take in between.
const FEWEST_LOOKS: u32 = 4;

thread_local! {
    /// Whether spinning has been paying for this thread's tasks.
    static SPINNING: Backoff = Backoff::default();
    static CALLS_DONE: Cell<u64> = const { Cell::new(0) };
}

/// One of this thread's tasks has finished a call.
#[inline]
pub fn count_call() {
    CALLS_DONE.set(CALLS_DONE.get() + 1);
}

/// A reading of one thread's count. A task may move to another thread between two of them.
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

/// A task's turns at looking.
#[derive(Clone, Copy, Debug)]
pub struct Spin {
    since: Nanos,
    looks: u32,
    others_calls: u32,
    last_count: Calls,
}

impl Spin {
    /// `None` if the task should sleep at once.
    #[inline]
    pub fn start(chosen: Option<Nanos>) -> Option<Self> {
        let is_allowed = chosen.map_or_else(|| SPINNING.with(Backoff::allows), |time| time > 0);
        is_allowed.then(|| Self {
            since: clock::now(),
            looks: 1,
            others_calls: 0,
            last_count: Calls::read(),
        })
    }

    /// A reply waits behind those of the other tasks, so each of their calls earns more time.
    /// Otherwise a busy thread that once fell asleep would stay too slow for spinning to pay.
    #[inline]
    pub fn goes_on(&mut self, chosen: Option<Nanos>) -> bool {
        let count = Calls::read();
        let calls = u32::try_from(count.since(self.last_count)).unwrap_or(u32::MAX);
        self.others_calls = self.others_calls.saturating_add(calls);
        (self.last_count, self.looks) = (count, self.looks.saturating_add(1));
        let limit = chosen.unwrap_or(limit_over(self.others_calls as usize));
        let goes_on = self.looks <= FEWEST_LOOKS || clock::now() - self.since < limit;
        if !goes_on {
            SPINNING.with(|spinning| spinning.fail(8));
        }
        goes_on
    }

    #[inline]
    pub fn paid(self) {
        SPINNING.with(Backoff::succeed);
    }
}
