//! Bringing the beacons of nested sets up to date, before the kernel is asked about them.
//!
//! No two sets' scans are ever locked together here: a fork takes them in an order of its own.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;

use libc::epoll_event;
use rustix::event::PollFlags;

use super::Set;
use super::membership::Home;
use super::scan::{Hot, Scan};
use super::timers::{Timers, needs_doorbell};
use super::token::Token;
use crate::fd::Handle;
use crate::runtime::clock::{self, Nanos};
use crate::sys::sleep::{epoll_glance, glance_at};

/// What a look at a set, and at those in it, found.
#[derive(Clone, Copy, Default)]
pub struct Outlook {
    /// Rings that are being polled.
    pub hot: usize,
    is_lit: bool,
}

/// What the hot registrations of one set amount to.
#[derive(Clone, Copy, Default)]
pub(super) struct Glimpse {
    pub is_ready: bool,
    /// Linux would have woken the set's watchers since the last look.
    pub is_news: bool,
}

/// Takes the news from a set's side, and publishes the sets in it. Returns how many rings are hot there.
pub(super) fn look_inside(set: &Handle<Set>) -> usize {
    set.has_side_news.store(true, SeqCst);
    publish_inners(set)
}

/// For a thread that has counted itself among the set's sleepers: arms all that could wake it.
pub(super) fn prepare_to_sleep(set: &Handle<Set>) {
    // Without it the kernel is short of memory, and there is no way to wait.
    let _ = set.update_relay();
    set.has_side_news.store(true, SeqCst);
    publish(set);
}

/// What `poll` should say of the set, which `fd` names.
pub fn readiness(set: &Handle<Set>, fd: RawFd) -> (PollFlags, Outlook) {
    let ask = |fd| crate::sys::sleep::glance_at(fd, PollFlags::IN | PollFlags::RDNORM);
    loop {
        if set.is_closed.load(SeqCst) {
            return (PollFlags::NVAL, Outlook::default());
        }
        set.has_side_news.store(true, SeqCst);
        let outlook = publish(set);
        if outlook.is_lit {
            return (PollFlags::IN | PollFlags::RDNORM, outlook);
        }
        let _scan = set.lock_scan();
        let events = ask(fd);
        let membership = set.lock_membership();
        let side = membership.descriptor(Home::Side);
        // Otherwise the kernel may have meant the relay.
        if !events.contains(PollFlags::IN) || !side.is_ok_and(|side| !ask(side).is_empty()) {
            return (events, outlook);
        }
    }
}

fn publish_inners(set: &Handle<Set>) -> usize {
    drain_side(set);
    set.inners().iter().map(|inner| publish(inner).hot).sum()
}

fn drain_side(set: &Handle<Set>) {
    let _scan = set.lock_scan();
    let mut events = [epoll_event { events: 0, u64: 0 }; 32];
    let mut has_more = set.has_side_news.swap(false, SeqCst);
    while has_more {
        let reported = (set.lock_membership().side.as_ref())
            .and_then(|side| {
                epoll_glance(side.set.as_raw_fd(), events.as_mut_ptr(), events.len()).ok()
            })
            .unwrap_or(0);
        for event in &events[..reported] {
            Token::decode(event.u64).inspect(|&token| set.heed(token, event.events));
        }
        has_more = reported == events.len();
    }
}

fn publish(set: &Handle<Set>) -> Outlook {
    if !set.has_side() {
        return Outlook::default();
    }
    let hot_inside = publish_inners(set);
    let (mut scan, now, mut all) = (set.lock_scan(), clock::now(), Glimpse::default());
    if set.is_nested.load(SeqCst) {
        // Read first: a sleeper counts itself in before it comes here, to arm what we leave.
        let arms = set.is_awaited();
        scan.timers.expire(set, now);
        set.take_incoming(&mut scan);
        let Scan { hot, timers, .. } = &mut *scan;
        hot.retain_mut(|hot| glimpse(set, hot, timers, now, arms, &mut all));
    }
    if let Some(side) = &mut set.lock_membership().side {
        if set.sharing.has_crossed_fork() {
            // Another process may have lit or silenced it.
            side.is_lit =
                !glance_at(side.beacon.descriptor().as_raw_fd(), PollFlags::IN).is_empty();
        }
        if all.is_ready && (all.is_news || !side.is_lit) {
            // Each ring is an edge for the outer sets.
            side.beacon.ring();
        } else if !all.is_ready && side.is_lit {
            side.beacon.silence();
        }
        side.is_lit = all.is_ready;
    }
    Outlook {
        hot: hot_inside + scan.hot.len(),
        is_lit: all.is_ready,
    }
}

/// Adds a registration to `all`, and leaves its event to be reported. Returns whether it stays hot,
/// as a ready one does: nothing tells us when the program has read it dry.
fn glimpse(
    set: &Handle<Set>,
    hot: &mut Hot,
    timers: &mut Timers,
    now: Nanos,
    arms: bool,
    all: &mut Glimpse,
) -> bool {
    let mut state = hot.socket.lock();
    let mut is_armed = false;
    loop {
        let (readiness, arrivals) = (state.readiness(), state.ring_received());
        let Some(index) = set.find_adopted(&state, hot.adoption) else {
            return false;
        };
        let glimpse = state.watches[index].glimpse(readiness.bits().into(), arrivals);
        all.is_ready |= glimpse.is_ready;
        all.is_news |= glimpse.is_news;
        if glimpse.is_ready {
            hot.idleness.end();
        }
        if !arms
            && (glimpse.is_ready || !is_armed && !hot.idleness.is_long(now) && state.is_quiet())
        {
            return true;
        }
        if is_armed || !hot.socket.is_native && !needs_doorbell(&state, index) {
            if !glimpse.is_ready {
                timers.cool(&mut state, index, hot.adoption.key);
            }
            return glimpse.is_ready;
        }
        state.arm();
        is_armed = true;
    }
}
