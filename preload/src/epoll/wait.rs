//! `epoll_wait`: the kernel's events and those of the hot rings, merged.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use libc::{EPOLLIN, EPOLLOUT, EPOLLWRNORM, epoll_event};
use rustix::io::{Errno, Result};

use super::membership::Adoption;
use super::reports::Reports;
use super::scan::{Hot, Scan};
use super::timers::{Timers, needs_doorbell, next_timer};
use super::token::Token;
use super::{Set, publish};
use crate::fd::Handle;
use crate::runtime::clock::{self, Deadline, Nanos};
use crate::runtime::signals::Shield;
use crate::socket::{State, reclaim};
use crate::wait::{ASK_WHEN_BUSY, ASK_WHEN_SPINNING, Spin, shorten};
use crate::{coverage, sys};

/// The program's own wait, with another number, buffer and time-out. It may block and be cancelled.
type Kernel<'a> = &'a dyn Fn(i32, *mut epoll_event, usize, Option<Nanos>) -> Result<usize>;

struct Wait<'a> {
    set: &'a Handle<Set>,
    fd: i32,
    events: &'a mut [epoll_event],
    found: usize,
    reports: Reports<'a>,
    /// A registration has gone back to the kernel since we asked, and may have an event there.
    has_returned: bool,
    /// How often the kernel has reported a beacon or a relay since we began to ask.
    levels: u8,
}

pub fn wait(
    set: &Handle<Set>,
    fd: i32,
    events: &mut [epoll_event],
    deadline: Deadline,
    kernel: Kernel<'_>,
) -> Result<usize> {
    set.note_wait();
    coverage::note_wait();
    let mut wait = Wait {
        set,
        fd,
        events,
        found: 0,
        reports: Reports::new(set),
        has_returned: false,
        levels: 0,
    };
    let found = wait.run(deadline, kernel);
    // A thread that fell asleep before a timer was set must take it over.
    if set.sleepers.load(SeqCst) > 0 && set.has_members() && next_timer(set).is_some() {
        set.wake();
    }
    if found? == 0 {
        // A program that only polls never reaches the sweep before a sleep.
        reclaim::sweep_if_due();
    } else if wait.has_returned {
        wait.ask_about_returned();
    }
    Ok(wait.found)
}

/// Counts a thread among a set's sleepers.
pub struct Asleep<'a>(&'a Handle<Set>);

impl<'a> Asleep<'a> {
    pub fn new(set: &'a Handle<Set>) -> Self {
        set.sleepers.fetch_add(1, SeqCst);
        Self(set)
    }

    /// Arms the rings of nested sets, and returns when the sleep must end. No lock may be held.
    #[inline]
    pub fn prepare(&self) -> Option<Nanos> {
        if self.0.has_side() {
            publish::prepare_to_sleep(self.0);
        }
        self.0.has_members().then(|| next_timer(self.0))?
    }
}

impl Drop for Asleep<'_> {
    fn drop(&mut self) {
        // The count is zero already if a signal handler waited or forked during the sleep.
        let _ = (self.0.sleepers).fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
        if self.0.has_side() {
            // Taking it out cannot fail.
            let _ = self.0.update_relay();
        }
    }
}

impl Handle<Set> {
    /// Acts on an event of one of our entries.
    pub(super) fn heed(&self, token: Token, events: u32) {
        let key = match token {
            Token::Socket(key) | Token::Doorbell(key) => key,
            Token::Inner(key) => {
                if let Some(inner) = self.lock_membership().inners.get(key) {
                    inner.has_side_news.store(true, SeqCst);
                }
                return;
            }
            Token::Waker | Token::Level => return,
        };
        let Some(socket) = self.member(key) else {
            return;
        };
        let mut state = socket.lock();
        let is_doorbell = token == Token::Doorbell(key);
        let routine = if is_doorbell {
            EPOLLIN
        } else {
            EPOLLOUT | EPOLLWRNORM
        };
        if events & !routine as u32 != 0 {
            state.expect_news();
        }
        if is_doorbell {
            state.note_doorbell();
        }
        for watch in state.watches.iter_mut().filter(|watch| watch.is_in(self)) {
            if !is_doorbell && watch.adoption().is_some_and(|adoption| adoption.key == key) {
                watch.note_kernel_events(events);
            }
            watch.make_hot();
        }
    }

    #[inline]
    pub(super) fn find_adopted(&self, state: &State, adoption: Adoption) -> Option<usize> {
        let mut watches = state.watches.iter();
        watches.position(|watch| watch.adoption() == Some(adoption) && watch.is_in(self))
    }
}

impl<'a> Wait<'a> {
    fn run(&mut self, mut deadline: Deadline, kernel: Kernel<'_>) -> Result<usize> {
        let set = self.set;
        loop {
            let asleep = if set.has_members() {
                match self.spin(&mut deadline)? {
                    Some(asleep) => asleep,
                    None => return Ok(self.found),
                }
            } else {
                Asleep::new(set)
            };
            let timer = asleep.prepare();
            if set.is_closed.load(SeqCst) {
                // Its number may be another file's by now.
                return Err(Errno::BADF);
            }
            // A registration may have become hot before we counted as asleep.
            let timeout = if set.incoming.is_empty() {
                reclaim::before_wait(shorten(deadline.left(), timer))
            } else {
                Some(0)
            };
            let sleep = |events, room| kernel(self.fd, events, room, timeout);
            let is_complete = match self.reports.fetch(self.events.len(), sleep) {
                // Linux looks for a signal only if it is about to sleep.
                Err(Errno::INTR) if timeout == Some(0) => true,
                other => other?,
            };
            drop(asleep);
            self.collect(is_complete);
            if self.found > 0
                || !std::mem::take(&mut self.has_returned) && deadline.left() == Some(0)
            {
                return Ok(self.found);
            }
            self.fd = set.number_for(self.fd).ok_or(Errno::BADF)?;
        }
    }

    /// Polls until the wait is over, or until it should sleep, with every registration cold.
    fn spin(&mut self, deadline: &mut Deadline) -> Result<Option<Asleep<'a>>> {
        let (shield, mut spin) = (Shield::raise(), Spin::new());
        let set = self.set;
        let mut interval = ASK_WHEN_BUSY;
        loop {
            let mut hot_inside = 0;
            if set.has_side() {
                // Only the kernel can report an inner set.
                (hot_inside, interval) = (publish::look_inside(set), 0);
            }
            let (mut scan, now) = (set.lock_scan(), clock::now());
            let is_late = deadline.has_passed(now);
            let is_last_turn = is_late || shield.is_signalled();
            let has_asked = self.gather(&mut scan, now, interval)?;
            let mut must_ask = !has_asked;
            while self.found == 0
                && is_last_turn
                && (std::mem::take(&mut self.has_returned) | std::mem::take(&mut must_ask))
            {
                self.gather(&mut scan, now, 0)?;
            }
            if self.found > 0 || is_last_turn {
                self.pass_on(&scan);
                if self.found > 0 {
                    spin.paid();
                }
                return if self.found == 0 && !is_late {
                    Err(Errno::INTR)
                } else {
                    Ok(None)
                };
            }
            let hot = scan.hot.len() + hot_inside;
            drop(scan);
            interval = ASK_WHEN_SPINNING;
            if hot > 0 && spin.again_over(hot) {
                continue;
            }
            let mut scan = set.lock_scan();
            self.harvest(&mut scan, now, true);
            if self.found > 0 {
                self.pass_on(&scan);
                return Ok(None);
            }
            return Ok(Some(Asleep::new(set)));
        }
    }

    /// Adds the events of registrations that went back to the kernel after it was asked. The kernel
    /// repeats its level-triggered events, so each is merged with an earlier one that has its data.
    #[cold]
    fn ask_about_returned(&mut self) {
        let (mut scan, known) = (self.set.lock_scan(), self.found);
        // Repeats can take all the room, but the kernel moves each to the back of its list.
        for _ in 0..=known {
            let first = self.found;
            // If this fails, the next wait reports them.
            let _ = self.ask(&mut scan, clock::now());
            let was_full = self.found == self.events.len();
            for index in first..std::mem::replace(&mut self.found, first) {
                let event = self.events[index];
                let mut earlier = self.events[..first].iter_mut();
                match earlier.find(|other| { other.u64 } == { event.u64 }) {
                    Some(other) => other.events |= event.events,
                    None => {
                        self.events[self.found] = event;
                        self.found += 1;
                    }
                }
            }
            if !was_full || self.found == self.events.len() {
                break;
            }
        }
        self.pass_on(&scan);
    }

    /// Takes what the kernel reported after a sleep.
    fn collect(&mut self, is_complete: bool) {
        let has_tokens = (self.reports.iter()).any(|event| Token::decode(event.u64).is_some());
        if !has_tokens && !self.set.has_members() && self.set.incoming.is_empty() {
            self.found = self.reports.len();
            return self.events[..self.found].copy_from_slice(&self.reports);
        }
        let (mut scan, now) = (self.set.lock_scan(), clock::now());
        self.absorb(&mut scan, is_complete, now);
        self.harvest(&mut scan, now, false);
        self.pass_on(&scan);
    }

    /// Hot registrations ring no doorbell, so a thread that is asleep must take them over.
    fn pass_on(&self, scan: &Scan) {
        if !scan.hot.is_empty() || !self.set.incoming.is_empty() {
            self.set.wake();
        }
    }

    /// Looks at the rings, and at the kernel if it has been idle for `interval`. Returns whether it did that.
    fn gather(&mut self, scan: &mut Scan, now: Nanos, interval: Nanos) -> Result<bool> {
        let has_new_entry = &self.set.has_new_entry;
        if has_new_entry.load(Relaxed) && has_new_entry.swap(false, Relaxed) {
            (scan.kernel_idle_at, scan.rings_first) = (0, false);
        }
        let is_due = now.saturating_sub(scan.kernel_idle_at) >= interval;
        if is_due && !scan.rings_first {
            self.ask(scan, now)?;
        }
        self.harvest(scan, now, false);
        if is_due && scan.rings_first && self.ask(scan, now)? && self.found == 0 {
            self.harvest(scan, now, false);
        }
        if is_due {
            scan.rings_first = !scan.rings_first && self.found == self.events.len();
        }
        Ok(is_due)
    }

    /// Takes the kernel's events without waiting. Returns whether there were any.
    fn ask(&mut self, scan: &mut Scan, now: Nanos) -> Result<bool> {
        let mut had_events = false;
        self.levels = 0;
        while self.found < self.events.len() {
            let (before, room) = (self.found, self.events.len() - self.found);
            let glance = |events, room| sys::sleep::epoll_glance(self.fd, events, room);
            let is_complete = self.reports.fetch(room, glance)?;
            had_events |= !self.reports.is_empty();
            self.absorb(scan, is_complete, now);
            // Asking again after one of the program's events could report that one twice. There is one
            // beacon and one relay, so after more than two of those the kernel has come full circle.
            if is_complete || self.found > before || self.levels > 2 {
                break;
            }
        }
        Ok(had_events)
    }

    /// Of the events that the kernel has just reported, keeps the program's and acts on ours.
    fn absorb(&mut self, scan: &mut Scan, is_complete: bool, now: Nanos) {
        let first = self.found;
        for &event in self.reports.iter() {
            match Token::decode(event.u64) {
                None => {
                    self.events[self.found] = event;
                    self.found += 1;
                }
                Some(Token::Level) => self.levels = self.levels.saturating_add(1),
                Some(token) => self.set.heed(token, event.events),
            }
        }
        // While the program's other descriptors are active, each wait asks about them.
        scan.kernel_idle_at = if is_complete && self.found == first {
            now
        } else {
            0
        };
        if is_complete {
            self.set.asked.store(clock::last_tick(), Relaxed);
        }
    }

    /// Looks at each hot registration once, while there is room. Those that were looked at go to
    /// the back, so that all get their turn.
    fn harvest(&mut self, scan: &mut Scan, now: Nanos, cools_all: bool) {
        scan.timers.expire(self.set, now);
        self.set.take_incoming(scan);
        for _ in 0..scan.hot.len() {
            if self.found == self.events.len() {
                break;
            }
            let Some(mut hot) = scan.hot.pop_front() else {
                break;
            };
            if self.examine(&mut hot, &mut scan.timers, now, cools_all) {
                scan.hot.push_back(hot);
            }
        }
        if self.has_returned {
            scan.kernel_idle_at = 0;
        }
    }

    /// Reports the registration if it is ready. Returns whether it stays hot.
    #[inline]
    fn examine(&mut self, hot: &mut Hot, timers: &mut Timers, now: Nanos, cools_all: bool) -> bool {
        let mut state = hot.socket.lock();
        for is_armed in [false, true] {
            let readiness = state.readiness();
            let arrivals = state.ring_received();
            let Some(index) = self.set.find_adopted(&state, hot.adoption) else {
                self.has_returned = true;
                return false;
            };
            if let Some(event) = state.watches[index].fire(readiness.bits().into(), arrivals) {
                self.events[self.found] = epoll_event {
                    events: event.events,
                    u64: event.data,
                };
                self.found += 1;
                hot.idleness.end();
                return true;
            }
            let is_stale = hot.idleness.is_long(now);
            if !is_armed && !cools_all && !is_stale && state.is_quiet() {
                return true;
            }
            // The kernel tells of everything else, unless the socket is native.
            if is_armed || !hot.socket.is_native && !needs_doorbell(&state, index) {
                timers.cool(&mut state, index, hot.adoption.key);
                break;
            }
            state.arm();
        }
        false
    }
}
