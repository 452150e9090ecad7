//! A sender's wait for room on the ring, which ends in room or in a spill to TCP.

use rsocket::engine::Cursor;
use rustix::event::PollFlags;

use super::link::Link;
use super::{Socket, State};
use crate::runtime::clock::{self, MILLISECOND, Nanos};
use crate::runtime::signals::Shield;
use crate::wait::Spin;

/// A wait for a card ends with its doorbell, unless another thread has taken the completion.
const CARD_RECHECK: Nanos = 10 * MILLISECOND;

/// One wait, across its sleeps.
struct Wait {
    needed: usize,
    may_block: bool,
    /// When the reader became the one to wait for, and when to look at it again.
    start: Nanos,
    end: Nanos,
    /// Where the reader last stood, and how long it was then given.
    seen: Option<(Cursor, Nanos)>,
    /// When a card was asked for the reader's cursor.
    asked: Option<Nanos>,
}

impl Wait {
    /// How long to wait before judging again, or `None` to give up.
    fn judge(&mut self, link: &mut Link, now: Nanos, may_go_on: bool) -> Option<Nanos> {
        if link.stream.outbound().room() >= self.needed {
            // Our own card is behind. A spill would have to wait for it too.
            (self.start, self.end, self.seen, self.asked) = (now, now, None, None);
            return Some(CARD_RECHECK);
        }
        if now < self.end {
            return Some(self.end - now);
        }
        let (stream, patience) = (&mut link.stream, &mut link.patience);
        let cursor = match stream.peer_cursor() {
            None if stream.is_on_card() => {
                self.asked.get_or_insert(now);
                patience.note_question(now);
                // For a reader that had stopped, a later write takes the answer.
                return (!patience.has_given_up()).then_some(CARD_RECHECK);
            }
            cursor => cursor.unwrap_or_default(),
        };
        patience.note_answer(now);
        self.start += self.asked.take().map_or(0, |asked| now - asked);
        let has_moved = (self.seen).map(|(seen, time)| patience.is_keeping_up(seen, cursor, time));
        let allowance = match has_moved {
            None => patience.allowance(cursor, self.may_block)?,
            Some(true) if self.may_block && may_go_on => patience.extension(),
            Some(has_moved) => {
                patience.gave_up(now - self.start, cursor, has_moved);
                return None;
            }
        };
        (self.end, self.seen) = (now + allowance, Some((cursor, allowance)));
        Some(allowance)
    }
}

impl Socket {
    /// Waits briefly for the reader to free the ring. Returns whether it did.
    pub(super) fn wait_for_room(&self, shield: &Shield, needed: usize, may_block: bool) -> bool {
        let has_room = |state: &mut State| {
            state.poll_ring();
            !state.writes_ring()
                || state
                    .link()
                    .is_some_and(|link| link.stream.room() >= needed)
        };
        rsocket_verbs::fault_point!("spill.ring_full");
        let (start, mut spin) = (clock::now(), Spin::new());
        let mut wait = Wait {
            needed,
            may_block,
            start,
            end: start,
            seen: None,
            asked: None,
        };
        loop {
            let (mut state, now) = (self.lock(), clock::now());
            let is_ready = has_room(&mut state);
            let Some(link) = state.link() else {
                return false;
            };
            if is_ready {
                // Time that a card took over its answer was not the reader's.
                let waited = wait.asked.unwrap_or(now).saturating_sub(wait.start);
                link.patience.got_room(waited, may_block);
                spin.paid();
                return true;
            }
            if shield.is_signalled() {
                return false;
            }
            let Some(timeout) = wait.judge(link, now, !self.turn.is_contended()) else {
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
