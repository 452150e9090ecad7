//! What `poll` would say of a socket, and who is waiting for that to change.
//!
//! A waiter arms the queue, leaves a waker and listens to the doorbell. It hears of the peer's
//! doings from the doorbell, and of this process's from the waker. Several may listen to one
//! doorbell, so whoever silences it arms the queue again for the rest.

use std::sync::Arc;
use std::task::Waker;

use rsocket_sys::Descriptor;
use rustix::event::PollFlags;

use super::state::Stage;
use super::{Key, State};

/// Room for a write to a mapped region. No program is ever told of it.
pub const MAPPED_OUT: PollFlags = PollFlags::WRBAND;

const ENDED: PollFlags = PollFlags::IN.union(PollFlags::RDHUP);
const ALWAYS: PollFlags = PollFlags::HUP.union(PollFlags::ERR);

/// How far a socket had come when an edge-triggered waiter was last told of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    arrivals: u64,
    /// `None` if it had no room.
    stalls: Option<u64>,
    endings: PollFlags,
}

#[derive(Clone, Copy, Debug)]
pub struct Wish {
    pub interest: PollFlags,
    /// With this, only what is newer counts.
    pub seen: Option<Mark>,
}

impl From<PollFlags> for Wish {
    #[inline]
    fn from(interest: PollFlags) -> Self {
        let seen = None;
        Self { interest, seen }
    }
}

struct Waiter {
    key: Key,
    wish: Wish,
    waker: Waker,
}

#[derive(Default)]
pub struct Waiters {
    parked: Vec<Waiter>,
    /// Wakers to drop once the lock is free.
    spent: Vec<Waker>,
    wakes_all: bool,
}

impl State {
    /// It does not poll.
    #[inline]
    fn events(&self) -> PollFlags {
        let flag = |flag, is_set| if is_set { flag } else { PollFlags::empty() };
        let (has_room, has_mapped_room) = match (&self.stage, &self.stream) {
            (Stage::New | Stage::Bound(_), _) => return PollFlags::OUT | PollFlags::HUP,
            (Stage::Listening(backlog), _) => return flag(PollFlags::IN, backlog.is_ready()),
            (Stage::Connecting(_), _) => return PollFlags::empty(),
            (Stage::Open, Some(stream)) if !self.write_shut => (
                !self.is_reserved && stream.room() > 0,
                !self.is_reserved && stream.may_write_mapped(),
            ),
            _ => (true, true),
        };
        let is_ended = self.is_input_over() && !self.is_lent;
        flag(PollFlags::IN, self.unread() > 0 && !self.is_lent)
            | flag(ENDED, is_ended)
            | flag(PollFlags::OUT, has_room)
            | flag(MAPPED_OUT, has_mapped_room)
            | flag(PollFlags::HUP, is_ended && self.write_shut)
            | flag(PollFlags::ERR, self.error.is_some() && !self.is_lent)
    }

    pub(super) fn mark(&self) -> Mark {
        let events = self.events();
        Mark {
            arrivals: match &self.stage {
                Stage::Listening(backlog) => backlog.arrivals,
                _ => self.counters.bytes_read + self.unread() as u64,
            },
            stalls: events.contains(PollFlags::OUT).then_some(self.stalls),
            endings: events & (ALWAYS | PollFlags::RDHUP),
        }
    }

    /// What a waiter should be told now, if anything. It does not poll.
    #[inline]
    fn news(&self, wish: Wish) -> PollFlags {
        let ready = self.events() & (wish.interest | ALWAYS);
        let is_news = wish.seen.is_none_or(|seen| {
            let now = self.mark();
            ready.contains(PollFlags::IN) && now.arrivals != seen.arrivals
                || ready.contains(PollFlags::OUT) && now.stalls != seen.stalls
                || !seen.endings.contains(now.endings)
        });
        if is_news { ready } else { PollFlags::empty() }
    }

    /// Polls, and says what the socket has of `wish`. A hang-up and an error always count.
    #[inline]
    pub fn readiness(&mut self, wish: impl Into<Wish>) -> PollFlags {
        self.poll();
        self.news(wish.into())
    }

    /// Leaves `waker`, unless the socket has what is wished for already. The caller must then listen
    /// to [`Self::doorbell`] too. A key that is parked already adds to its interest.
    pub fn park(&mut self, key: Key, wish: impl Into<Wish>, waker: &Waker) -> bool {
        let wish = wish.into();
        self.arm();
        if !self.news(wish).is_empty() {
            return false;
        }
        let parked = &mut self.waiters.parked;
        match parked.iter_mut().find(|waiter| waiter.key == key) {
            Some(waiter) => waiter.wish.interest |= wish.interest,
            None => parked.push(Waiter {
                key,
                wish,
                waker: waker.clone(),
            }),
        }
        self.counters.sleeps += 1;
        true
    }

    #[inline]
    pub fn unpark(&mut self, key: Key) {
        let Waiters { parked, spent, .. } = &mut self.waiters;
        if let Some(index) = parked.iter().position(|waiter| waiter.key == key) {
            spent.push(parked.swap_remove(index).waker);
        }
    }

    /// There is one while the socket is open, and it is the same throughout.
    pub fn doorbell(&mut self) -> Option<Arc<Descriptor>> {
        self.open_stream()?.doorbell().cloned()
    }

    /// For a waiter that has heard the doorbell.
    pub fn answer_doorbell(&mut self) {
        let has_waiters = !self.waiters.parked.is_empty();
        let Some(stream) = self.open_stream() else {
            return;
        };
        if !stream.answer_doorbell() {
            stream.attend();
            stream.note_hang_up();
        }
        if has_waiters || stream.is_staging() {
            self.arm();
        } else {
            self.poll();
        }
    }

    pub(super) fn arm(&mut self) {
        if let Some(stream) = self.open_stream() {
            stream.arm();
            self.poll();
        }
    }

    /// Has every waiter look for itself.
    pub fn wake_all(&mut self) {
        self.waiters.wakes_all = !self.waiters.parked.is_empty();
    }

    #[inline]
    pub(super) fn has_wakers(&self) -> bool {
        !self.waiters.parked.is_empty() || !self.waiters.spent.is_empty()
    }

    /// Those to wake, and those to drop.
    pub(super) fn take_wakers(&mut self) -> (Vec<Waker>, Vec<Waker>) {
        let mut parked = std::mem::take(&mut self.waiters.parked);
        let wakes_all = std::mem::take(&mut self.waiters.wakes_all);
        let is_due = |waiter: &mut Waiter| wakes_all || !self.news(waiter.wish).is_empty();
        let due = parked
            .extract_if(.., is_due)
            .map(|waiter| waiter.waker)
            .collect();
        self.waiters.parked = parked;
        (due, std::mem::take(&mut self.waiters.spent))
    }
}
