//! Registrations that wait for output while we make their socket not writable. That can end with
//! time alone, of which neither the kernel nor a doorbell tells.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Set;
use crate::fd::Handle;
use crate::runtime::clock::Nanos;
use crate::socket::State;

/// When to look at a member again, and its key. A stale entry costs one needless look.
#[derive(Default)]
pub(super) struct Timers(BinaryHeap<Reverse<(Nanos, usize)>>);

impl Timers {
    /// Leaves a registration to the kernel, the doorbell and, if it needs one, a timer.
    pub fn cool(&mut self, state: &mut State, watch: usize, key: usize) {
        self.0
            .extend(timer(state, watch).map(|time| Reverse((time, key))));
        state.watches[watch].cool();
    }

    #[inline]
    pub fn next(&self) -> Option<Nanos> {
        self.0.peek().map(|&Reverse((time, _))| time)
    }

    /// Makes the registrations hot whose time has come.
    #[inline]
    pub fn expire(&mut self, set: &Handle<Set>, now: Nanos) {
        while self.next().is_some_and(|time| time <= now) {
            self.expire_first(set);
        }
    }

    #[cold]
    fn expire_first(&mut self, set: &Handle<Set>) {
        if let Some(socket) = self.0.pop().and_then(|Reverse((_, key))| set.member(key)) {
            let mut state = socket.lock();
            for watch in state.watches.iter_mut().filter(|watch| watch.is_in(set)) {
                watch.make_hot();
            }
        }
    }
}

fn timer(state: &State, watch: usize) -> Option<Nanos> {
    (state.send_blocked_until()).filter(|_| state.watches[watch].wants_output())
}

/// Whether a registration of a socket beside TCP waits for something that the kernel does not report.
pub(super) fn needs_doorbell(state: &State, watch: usize) -> bool {
    state.watches[watch].wants_input() || timer(state, watch).is_some()
}

/// The first timer of a set and of those in it. No lock may be held.
pub(super) fn next_timer(set: &Handle<Set>) -> Option<Nanos> {
    let own = set.lock_scan().timers.next();
    let inners = if set.has_side() {
        set.inners()
    } else {
        Vec::new()
    };
    inners.iter().filter_map(next_timer).chain(own).min()
}
