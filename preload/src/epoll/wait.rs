//! `epoll_wait`: the kernel's events and those of the sockets' shared rings, merged.
//!
//! A wait polls the [*hot*](crate::registration) registrations, and the kernel now and then, for as long as
//! spinning pays. It then *arms* every ring, so that its peer will wake us, and sleeps in the kernel.

use std::cmp::Reverse;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use libc::{EPOLLIN, epoll_event};
use rsocket_core::engine::wait::{KERNEL_POLL_WHEN_BUSY, KERNEL_POLL_WHEN_SPINNING};
use rustix::io::{Errno, Result};

use super::event_buffer::EventBuffer;
use super::sets;
use crate::eligibility::scan;
use crate::registration::{Interest, KernelSet, OUTPUT, Token};
use crate::registry::{EpollSet, Hot, HotList, table};
use crate::runtime::clock::{self, Deadline, Nanos};
use crate::runtime::kernel_poll;
use crate::runtime::lock::Lock;
use crate::runtime::signals::SignalGuard;
use crate::socket::{Spin, shorten, sweep};

/// The program's own wait, with another fd, buffer and time-out. It may block and be cancelled.
type Kernel<'a> = &'a dyn Fn(i32, *mut epoll_event, usize, Option<Nanos>) -> Result<usize>;

struct Wait<'a> {
    set: &'a KernelSet,
    hot: &'a Lock<HotList>,
    fd: i32,
    /// The program's array, of which the first `found` are filled.
    events: &'a mut [epoll_event],
    found: usize,
    from_kernel: EventBuffer<'a>,
    /// A registration has gone back to the kernel since we polled that, and may have an event there.
    has_restored_entry: bool,
}

pub fn wait(
    EpollSet { kernel: set, hot }: &EpollSet,
    fd: i32,
    events: &mut [epoll_event],
    deadline: Deadline,
    kernel: Kernel<'_>,
) -> Result<usize> {
    sets::note_wait(set);
    scan::note_wait();
    let mut wait = Wait {
        set,
        hot,
        fd,
        events,
        found: 0,
        from_kernel: EventBuffer::new(set),
        has_restored_entry: false,
    };
    let found = wait.run(deadline, kernel);
    // A thread that fell asleep before a timer was set must take it over.
    if set.sleepers.load(SeqCst) > 0 && wait.next_timer().is_some() {
        set.wake();
    }
    if found? == 0 {
        // A program that only polls never reaches the sweep before a sleep.
        sweep::sweep_if_due();
    } else if wait.has_restored_entry {
        wait.add_events_of_restored_entries();
    }
    Ok(wait.found)
}

/// Counts a thread among a set's sleepers.
struct Asleep<'a>(&'a KernelSet);

impl<'a> Asleep<'a> {
    fn new(set: &'a KernelSet) -> Self {
        set.sleepers.fetch_add(1, SeqCst);
        Self(set)
    }
}

impl Drop for Asleep<'_> {
    fn drop(&mut self) {
        // The count is zero already if a signal handler waited or forked during the sleep.
        let _ = (self.0.sleepers).fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }
}

/// Makes the member in this slot hot, for an event of one of our entries or for a timer.
fn wake_member(set: &KernelSet, slot: usize, event: Option<(Token, u32)>) {
    let Some(socket) = set.member_fd(slot).and_then(table::socket_in_table) else {
        return;
    };
    let (mut socket, mut edges) = (socket.lock_and_take_proxy(), 0);
    if let Some((token, events)) = event {
        let is_doorbell = token == Token::Doorbell(slot);
        if is_doorbell {
            socket.note_doorbell();
        } else {
            edges = events;
        }
        let routine = if is_doorbell { EPOLLIN as u32 } else { OUTPUT };
        if events & !routine != 0 {
            socket.invalidate_kernel_state();
        }
    }
    // Each of the socket's fds in the set shares the one doorbell.
    for entry in socket.registrations().in_set(set) {
        if entry.adoption().is_some_and(|own| own.slot == slot) {
            entry.note_edge(edges);
        }
        entry.make_hot();
    }
}

impl<'a> Wait<'a> {
    fn run(&mut self, mut deadline: Deadline, kernel: Kernel<'_>) -> Result<usize> {
        let set = self.set;
        loop {
            let asleep = match set.has_members() {
                true => self.spin(&mut deadline)?,
                false => Some(Asleep::new(set)),
            };
            let Some(asleep) = asleep else {
                return Ok(self.found);
            };
            let timer = self.next_timer();
            if set.is_closed.load(SeqCst) {
                // The set's fd may be another file's by now.
                return Err(Errno::BADF);
            }
            // A registration may have become hot before we counted as asleep.
            let timeout = match set.newly_hot.is_empty() {
                true => sweep::before_wait(shorten(deadline.left(), timer)),
                false => Some(0),
            };
            let sleep = |events, room| kernel(self.fd, events, room, timeout);
            let is_complete = match self.from_kernel.fetch(self.events.len(), sleep) {
                // Linux checks for a signal only if it is about to sleep.
                Err(Errno::INTR) if timeout == Some(0) => true,
                other => other?,
            };
            drop(asleep);
            self.collect_after_sleep(is_complete);
            if self.found > 0
                || !std::mem::take(&mut self.has_restored_entry) && deadline.left() == Some(0)
            {
                return Ok(self.found);
            }
            // Another thread may have closed our fd for the set, and left it another.
            let fds = &set.lock_members().fds;
            if !fds.contains(&self.fd) {
                self.fd = *fds.first().ok_or(Errno::BADF)?;
            }
        }
    }

    fn next_timer(&self) -> Option<Nanos> {
        (self.set.has_members()).then(|| self.hot.lock().next_timer())?
    }

    /// Polls until the wait is over, or until it should sleep, with every registration cold.
    fn spin(&mut self, deadline: &mut Deadline) -> Result<Option<Asleep<'a>>> {
        let (signal_guard, mut spin) = (SignalGuard::new(), Spin::new());
        let mut interval = KERNEL_POLL_WHEN_BUSY;
        loop {
            let (mut hot, now) = (self.hot.lock(), clock::now());
            let is_late = deadline.has_passed(now);
            let is_last_turn = is_late || signal_guard.is_signalled();
            let mut must_poll_kernel = !self.poll_both(&mut hot, now, interval)?;
            while self.found == 0
                && is_last_turn
                && (std::mem::take(&mut self.has_restored_entry)
                    | std::mem::take(&mut must_poll_kernel))
            {
                self.poll_both(&mut hot, now, 0)?;
            }
            if self.found > 0 || is_last_turn {
                self.wake_next_sleeper(&hot);
                if self.found > 0 {
                    spin.record_success();
                } else if !is_late {
                    return Err(Errno::INTR);
                }
                return Ok(None);
            }
            let count = hot.entries.len();
            drop(hot);
            interval = KERNEL_POLL_WHEN_SPINNING;
            if count > 0 && spin.spin_once_over(count) {
                continue;
            }
            let mut hot = self.hot.lock();
            self.poll_rings(&mut hot, now, true);
            if self.found > 0 {
                self.wake_next_sleeper(&hot);
                return Ok(None);
            }
            return Ok(Some(Asleep::new(self.set)));
        }
    }

    /// Adds the events of registrations that went back to the kernel after it was polled. The kernel
    /// repeats its level-triggered events, so each is merged with an earlier one that has its data.
    #[cold]
    fn add_events_of_restored_entries(&mut self) {
        let (mut hot, known) = (self.hot.lock(), self.found);
        // Repeats can take all the room, but the kernel moves each to the back of its list.
        for _ in 0..=known {
            let first = self.found;
            // If this fails, the next wait reports them.
            let _ = self.poll_kernel(&mut hot, clock::now());
            let was_full = self.found == self.events.len();
            for index in first..std::mem::replace(&mut self.found, first) {
                let event = self.events[index];
                let mut earlier = self.events[..first].iter_mut();
                match earlier.find(|other| { other.u64 } == { event.u64 }) {
                    Some(other) => other.events |= event.events,
                    None => self.report(event),
                }
            }
            if !was_full || self.found == self.events.len() {
                break;
            }
        }
        self.wake_next_sleeper(&hot);
    }

    #[inline]
    fn report(&mut self, event: epoll_event) {
        self.events[self.found] = event;
        self.found += 1;
    }

    fn collect_after_sleep(&mut self, is_complete: bool) {
        let has_tokens = (self.from_kernel.events.iter()).any(|e| Token::decode(e.u64).is_some());
        if !has_tokens && !self.set.has_members() && self.set.newly_hot.is_empty() {
            self.found = self.from_kernel.events.len();
            return self.events[..self.found].copy_from_slice(&self.from_kernel.events);
        }
        let (mut hot, now) = (self.hot.lock(), clock::now());
        self.sort_kernel_events(&mut hot, is_complete, now);
        self.poll_rings(&mut hot, now, false);
        self.wake_next_sleeper(&hot);
    }

    /// Hot registrations ring no doorbell, so as this wait ends, a thread that is asleep must take them over.
    fn wake_next_sleeper(&self, hot: &HotList) {
        if !hot.entries.is_empty() || !self.set.newly_hot.is_empty() {
            self.set.wake();
        }
    }

    /// Polls the rings, and the kernel too if it was last found idle `interval` ago. Returns whether it polled that.
    fn poll_both(&mut self, hot: &mut HotList, now: Nanos, interval: Nanos) -> Result<bool> {
        let has_new_entry = &self.set.has_new_entry;
        if has_new_entry.load(Relaxed) && has_new_entry.swap(false, Relaxed) {
            (hot.kernel_idle_at, hot.rings_first) = (0, false);
        }
        let is_due = now.saturating_sub(hot.kernel_idle_at) >= interval;
        if is_due && !hot.rings_first {
            self.poll_kernel(hot, now)?;
        }
        self.poll_rings(hot, now, false);
        if is_due && hot.rings_first && self.poll_kernel(hot, now)? && self.found == 0 {
            self.poll_rings(hot, now, false);
        }
        if is_due {
            hot.rings_first = !hot.rings_first && self.found == self.events.len();
        }
        Ok(is_due)
    }

    /// Takes the kernel's events without waiting. Returns whether there were any.
    fn poll_kernel(&mut self, hot: &mut HotList, now: Nanos) -> Result<bool> {
        let mut had_events = false;
        while self.found < self.events.len() {
            let (before, room) = (self.found, self.events.len() - self.found);
            let poll = |events, room| kernel_poll::epoll_nowait(self.fd, events, room);
            let is_complete = self.from_kernel.fetch(room, poll)?;
            had_events |= !self.from_kernel.events.is_empty();
            self.sort_kernel_events(hot, is_complete, now);
            // Polling again after one of the program's events could report that one twice.
            if is_complete || self.found > before {
                break;
            }
        }
        Ok(had_events)
    }

    /// Of the events that the kernel has just given, reports the program's and acts on ours.
    fn sort_kernel_events(&mut self, hot: &mut HotList, is_complete: bool, now: Nanos) {
        let first = self.found;
        for index in 0..self.from_kernel.events.len() {
            let event = self.from_kernel.events[index];
            match Token::decode(event.u64) {
                None => self.report(event),
                Some(Token::Waker) => {}
                Some(token @ (Token::Socket(slot) | Token::Doorbell(slot))) => {
                    wake_member(self.set, slot, Some((token, event.events)))
                }
            }
        }
        // While the program's other fds are active, each wait polls the kernel.
        let is_idle = is_complete && self.found == first;
        hot.kernel_idle_at = if is_idle { now } else { 0 };
        if is_complete {
            self.set.polled_at.store(clock::last_tick(), Relaxed);
        }
    }

    /// Polls each hot registration once, while there is room for events. Those that were polled go to
    /// the back, so that all get their turn. With `arms_all`, only those with an event stay hot.
    fn poll_rings(&mut self, hot: &mut HotList, now: Nanos, arms_all: bool) {
        while hot.next_timer().is_some_and(|time| time <= now)
            && let Some(Reverse((_, slot))) = hot.timers.pop()
        {
            wake_member(self.set, slot, None);
        }
        while !self.set.newly_hot.is_empty()
            && let Some(adoption) = self.set.newly_hot.pop()
        {
            let socket = table::socket_in_table(adoption.fd);
            (hot.entries).extend(socket.map(|socket| Hot::new(socket, adoption)));
        }
        // Whoever watches a nested set sleeps without telling us.
        let arms_all = arms_all || self.set.is_nested.load(Relaxed);
        for _ in 0..hot.entries.len() {
            if self.found < self.events.len()
                && let Some(mut entry) = hot.entries.pop_front()
                && self.poll_member(&mut entry, hot, now, arms_all)
            {
                hot.entries.push_back(entry);
            }
        }
        if self.has_restored_entry {
            hot.kernel_idle_at = 0;
        }
    }

    /// Reports the registration if it is ready. Returns whether it stays hot.
    #[inline]
    fn poll_member(&mut self, member: &mut Hot, hot: &mut HotList, now: Nanos, arms: bool) -> bool {
        let (mut socket, mut is_armed) = (member.socket.lock_and_take_proxy(), false);
        loop {
            let (readiness, ring_received) = (socket.readiness(), socket.ring_received());
            let entries = socket.registrations();
            let Some(index) = entries.find_adopted(self.set, member.adoption) else {
                self.has_restored_entry = true;
                return false;
            };
            let event = entries[index].fire(readiness.bits().into(), ring_received);
            let is_long_idle = member.idleness.count_poll(event.is_some(), now);
            if let Some(Interest { events, data }) = event {
                self.report(epoll_event { events, u64: data });
                return true;
            } else if !is_armed && !arms && !is_long_idle && socket.is_worth_spinning_on() {
                return true;
            }
            let (blocked_until, has_kernel_events) =
                (socket.send_blocked_until(), socket.has_kernel_events());
            let entry = &mut socket.registrations()[index];
            let timer = blocked_until.filter(|_| entry.wants_output());
            // The kernel's socket reports all else by itself.
            let needs_doorbell = entry.wants_input() || timer.is_some() || !has_kernel_events;
            if is_armed || !needs_doorbell {
                (hot.timers).extend(timer.map(|time| Reverse((time, member.adoption.slot))));
                entry.make_cold();
                return false;
            }
            socket.arm();
            is_armed = true;
        }
    }
}
