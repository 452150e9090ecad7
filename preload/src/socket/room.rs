//! A sender's wait for room on the ring, which ends in room or in a spill to TCP.

use rsocket_core::engine::Cursor;
use rustix::event::PollFlags;

use super::link::Link;
use super::{Socket, State};
use crate::runtime::clock::{self, MILLISECOND, Nanos};
use crate::runtime::signals::Shield;
use crate::wait::Spin;

/// A wait for a NIC ends with its doorbell, unless another thread has taken the completion.
pub const NIC_RECHECK: Nanos = 10 * MILLISECOND;

/// One wait, across its sleeps.
pub struct RoomWait {
    needed: usize,
    /// When the reader became the one to wait for, and when to look at it again.
    start: Nanos,
    end: Nanos,
    /// Where the reader last stood, and how long it was then given.
    seen: Option<(Cursor, Nanos)>,
    /// When a NIC was asked for the reader's cursor.
    asked: Option<Nanos>,
}

impl RoomWait {
    pub fn new(needed: usize, now: Nanos) -> Self {
        Self {
            needed,
            start: now,
            end: now,
            seen: None,
            asked: None,
        }
    }

    /// Gives a reader that is being waited for at least `time` in all.
    pub fn extend_to(&mut self, time: Nanos) {
        if self.seen.is_some() {
            self.end = self.end.max(self.start + time);
        }
    }

    /// How long to wait before judging again, or `None` to give up.
    pub fn judge(
        &mut self,
        link: &mut Link,
        tcp_written: u64,
        now: Nanos,
        may_go_on: bool,
    ) -> Option<Nanos> {
        if link.stream.outbound().room() >= self.needed {
            // Our own NIC is behind. A spill would have to wait for it too.
            (self.start, self.end, self.seen, self.asked) = (now, now, None, None);
            return Some(NIC_RECHECK);
        }
        if !link.is_worth_waiting_for(self.needed) {
            return None;
        }
        if now < self.end {
            return Some(self.end - now);
        }
        let (stream, policy) = (&mut link.stream, &mut link.spill_policy);
        let cursor = match stream.peer_cursor() {
            None if stream.is_on_nic() => {
                self.asked.get_or_insert(now);
                policy.note_question(now);
                // For a reader that had stopped, a later write takes the answer.
                return (!policy.has_given_up()).then_some(NIC_RECHECK);
            }
            cursor => cursor.unwrap_or_default(),
        };
        policy.note_answer(now);
        policy.note_tcp_backlog(tcp_written.saturating_sub(cursor.tcp));
        self.start += self.asked.take().map_or(0, |asked| now - asked);
        let has_moved = (self.seen).map(|(seen, time)| policy.is_keeping_up(seen, cursor, time));
        let allowance = match has_moved {
            None => policy.allowance(cursor)?,
            Some(true) if may_go_on => policy.extension(),
            Some(has_moved) => {
                policy.gave_up(now - self.start, cursor, has_moved);
                return None;
            }
        };
        (self.end, self.seen) = (now + allowance, Some((cursor, allowance)));
        Some(allowance)
    }
}

impl Socket {
    /// For a blocking call: waits briefly for the reader to free the ring. Returns whether it did.
    pub(super) fn wait_for_room(&self, shield: &Shield, needed: usize) -> bool {
        let has_room = |state: &mut State| {
            state.poll_ring();
            !state.writes_ring()
                || state
                    .link()
                    .is_some_and(|link| link.stream.room() >= needed)
        };
        rsocket_sys::fault_point!("spill.ring_full");
        let (mut wait, mut spin) = (RoomWait::new(needed, clock::now()), Spin::new());
        loop {
            let (mut state, now) = (self.lock(), clock::now());
            let is_ready = has_room(&mut state);
            let tcp_written = state.counters.tcp_written;
            let Some(link) = state.link() else {
                return false;
            };
            if is_ready {
                // Time that a NIC took over its answer was not the reader's.
                let waited = wait.asked.unwrap_or(now).saturating_sub(wait.start);
                link.spill_policy.got_room(waited);
                spin.paid();
                return true;
            }
            if shield.is_signalled() {
                return false;
            }
            let Some(timeout) = wait.judge(link, tcp_written, now, !self.turn.is_contended())
            else {
                return false;
            };
            drop(state);
            if !spin.again() {
                let events = self.sleep(shield, PollFlags::empty(), Some(timeout), has_room);
                let mut state = self.lock();
                if state
                    .link()
                    .is_some_and(|link| link.kernel.contains(PollFlags::IN))
                {
                    state.consult();
                }
                if !events.is_empty() {
                    return false;
                }
            }
        }
    }
}
