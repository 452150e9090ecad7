//! The threads, tasks and poll sets that are parked on one socket.
//!
//! A waiter hears of the peer's doings from the socket's doorbell, and of this process's from its waker.

use std::mem;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use rustix::event::PollFlags;

use crate::engine::native::{NativeSocket, Progress};

/// Names something that waits for sockets. No two are alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WaiterId(u64);

impl WaiterId {
    pub fn unique() -> Self {
        static LAST: AtomicU64 = AtomicU64::new(0);
        Self(LAST.fetch_add(1, Relaxed))
    }
}

/// What a waiter wants to be told of. A hang-up and an error always count.
#[derive(Clone, Copy, Debug)]
pub struct WaitFilter {
    pub interest: PollFlags,
    /// For an edge-triggered waiter, how far the socket had come at its last report.
    pub seen: Option<Progress>,
}

impl From<PollFlags> for WaitFilter {
    #[inline]
    fn from(interest: PollFlags) -> Self {
        let seen = None;
        Self { interest, seen }
    }
}

impl WaitFilter {
    /// The events to report now, if any. The socket is not polled.
    #[inline]
    pub(super) fn events_of(self, socket: &NativeSocket) -> PollFlags {
        let ready = socket.events() & (self.interest | PollFlags::HUP | PollFlags::ERR);
        let has_edge = |seen| {
            let progress = socket.progress();
            // As on Linux, input that has been read already still makes the other events due.
            progress.edges_since(seen).intersects(ready)
                || self.interest.contains(PollFlags::IN) && progress.has_arrivals_since(seen)
        };
        match self.seen.is_none_or(has_edge) {
            true => ready,
            false => PollFlags::empty(),
        }
    }
}

#[derive(Default)]
pub struct Waiters {
    parked: Vec<(WaiterId, WaitFilter, Waker)>,
    /// Wakers to drop once the socket's lock is free.
    spent: Vec<Waker>,
    wakes_all: bool,
}

impl Waiters {
    /// An id that is parked already adds to its interest.
    pub fn insert(&mut self, id: WaiterId, filter: WaitFilter, waker: &Waker) {
        match self.parked.iter_mut().find(|waiter| waiter.0 == id) {
            Some((_, earlier, _)) => earlier.interest |= filter.interest,
            None => self.parked.push((id, filter, waker.clone())),
        }
    }

    #[inline]
    pub fn remove(&mut self, id: WaiterId) {
        if let Some(index) = self.parked.iter().position(|waiter| waiter.0 == id) {
            self.spent.push(self.parked.swap_remove(index).2);
        }
    }

    /// Makes every waiter due, whatever it is waiting for.
    pub fn wake_all(&mut self) {
        self.wakes_all = self.has_parked();
    }

    pub fn has_parked(&self) -> bool {
        !self.parked.is_empty()
    }

    #[inline]
    pub fn has_wakers(&self) -> bool {
        !self.parked.is_empty() || !self.spent.is_empty()
    }

    /// Takes the wakers to wake, and those to drop.
    pub fn take_wakers(&mut self, socket: &NativeSocket) -> (Vec<Waker>, Vec<Waker>) {
        let wakes_all = mem::take(&mut self.wakes_all);
        let due = (self.parked).extract_if(.., |(_, filter, _)| {
            wakes_all || !filter.events_of(socket).is_empty()
        });
        let due = due.map(|(.., waker)| waker).collect();
        (due, mem::take(&mut self.spent))
    }
}
