//! One of the program's epoll sets, as its registrations share it: its fds, its *members* (the
//! registrations that we have [adopted](super)), and the way to wake the threads that sleep on it.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use crossbeam_queue::SegQueue;
use rsocket_core::engine::wait::event_fd::EventFd;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use slab::Slab;

use super::events::Interest;
use super::listing;
use super::set_sharing::SetSharing;
use super::token::{MAX_SLOT, Token};
use crate::runtime::clock::{MILLISECOND, Nanos};
use crate::runtime::lock::{Lock, LockGuard};
use crate::sys::borrow;

/// An event loop with more adopted members than this may take [`LARGE_LOOP_TURN`] to come round.
const LARGE_LOOP: usize = 128;
const LARGE_LOOP_TURN: Nanos = 100 * MILLISECOND;

/// Names one adoption of the registration of `fd`. The slot is reused, and the serial number is not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Adoption {
    pub fd: RawFd,
    pub slot: usize,
    serial: u64,
}

#[derive(Clone, Copy)]
pub enum Operation {
    Add(Interest),
    Modify(Interest),
    Delete,
}

#[derive(Default)]
pub struct KernelSet {
    members: Lock<Members>,
    member_count: AtomicUsize,
    /// Registrations that have become hot since the last wait. The queue changes only under a socket's lock
    /// or that of the hot list, so a fork never finds it half-changed.
    pub newly_hot: SegQueue<Adoption>,
    /// Threads asleep in the kernel on the set.
    pub sleepers: AtomicU32,
    /// The tick at which the kernel last gave us all the events that it had.
    pub polled_at: AtomicU64,
    /// The kernel has a first event for a new entry of ours, which must not pass for a later edge.
    pub has_new_entry: AtomicBool,
    /// The set has itself been watched, by `poll` or another set, whose waiter no ring can wake.
    pub is_nested: AtomicBool,
    pub is_closed: AtomicBool,
    pub sharing: SetSharing,
}

#[derive(Default)]
pub struct Members {
    /// The program's fds for the set.
    pub fds: Vec<RawFd>,
    adopted: Slab<Adoption>,
    last_serial: u64,
    /// Adoptions that have ended since [`KernelSet::newly_hot`] was last pruned.
    removals: usize,
    /// An eventfd in the set, for waking its sleepers from inside this process.
    waker: Option<EventFd>,
    /// For the kernel's events, while no wait is using them.
    pub buffers: Vec<Vec<libc::epoll_event>>,
}

impl Members {
    fn control(&self, operation: Operation, fd: RawFd) -> Result<()> {
        let (set, fd) = (borrow(*self.fds.first().ok_or(Errno::NOENT)?), borrow(fd));
        let (data, flags) = (EventData::new_u64, EventFlags::from_bits_retain);
        match operation {
            Operation::Add(new) => epoll::add(set, fd, data(new.data), flags(new.events)),
            Operation::Modify(new) => epoll::modify(set, fd, data(new.data), flags(new.events)),
            Operation::Delete => epoll::delete(set, fd),
        }
    }

    fn get_or_add_waker(&mut self) -> Result<&EventFd> {
        if self.waker.is_none() {
            let (waker, events) = (EventFd::new()?, (EventFlags::IN | EventFlags::ET).bits());
            let (fd, data) = (waker.descriptor().as_raw_fd(), Token::Waker.encode());
            self.control(Operation::Add(Interest { events, data }), fd)?;
            self.waker = Some(waker);
        }
        self.waker.as_ref().ok_or(Errno::BADF)
    }

    pub fn waker_fd(&self) -> Option<RawFd> {
        Some(self.waker.as_ref()?.descriptor().as_raw_fd())
    }

    pub fn close_waker(&mut self) {
        self.waker = None;
    }
}

impl KernelSet {
    pub fn lock_members(&self) -> LockGuard<'_, Members> {
        self.members.lock()
    }

    pub fn fd(&self) -> Option<RawFd> {
        self.members.lock().fds.first().copied()
    }

    /// Makes a system call on the kernel's set.
    pub fn control(&self, operation: Operation, fd: RawFd) -> Result<()> {
        self.members.lock().control(operation, fd)
    }

    /// The kernel's own entry for `fd`.
    pub fn look_up(&self, fd: RawFd) -> Result<Option<Interest>> {
        let members = self.members.lock();
        // Adding an entry is a cheap way to find that there is none. A wait that meets it ignores it.
        let (events, data) = (EventFlags::ONESHOT.bits(), Token::Waker.encode());
        let probed = members.control(Operation::Add(Interest { events, data }), fd);
        match (probed, members.fds.first()) {
            (Ok(()), _) => members.control(Operation::Delete, fd).map(|()| None),
            (Err(Errno::EXIST), Some(&set)) => Ok(listing::find(&listing::entries(set, fd)?, fd)),
            (Err(errno), _) => Err(errno),
        }
    }

    /// Whether the kernel alone cannot say what is ready in the set.
    #[inline]
    pub fn has_members(&self) -> bool {
        self.member_count.load(SeqCst) > 0
    }

    pub fn member_fd(&self, slot: usize) -> Option<RawFd> {
        Some(self.members.lock().adopted.get(slot)?.fd)
    }

    pub fn member_fds(&self) -> Vec<RawFd> {
        let adopted = &self.members.lock().adopted;
        adopted.iter().map(|(_, adoption)| adoption.fd).collect()
    }

    /// Whether the set still exists. The kernel keeps a closed one for the threads that were asleep on it.
    pub fn is_live(&self) -> bool {
        !self.is_closed.load(SeqCst) || self.sleepers.load(SeqCst) > 0
    }

    /// Whether the set's registrations still matter, here or in another process.
    pub fn may_have_waiter(&self) -> bool {
        self.is_live() || self.sharing.has_other_holder(|| None)
    }

    /// Whether the set could have a waiter that would not hear of a ring.
    pub fn is_out_of_reach(&self) -> bool {
        self.is_closed.load(SeqCst)
            || self.is_nested.load(SeqCst)
            || self.sharing.has_other_holder(|| self.fd())
    }

    /// When the set's waits last polled the kernel, if that was in this turn of the event loop. A large
    /// loop's turn lasts many ticks, and a system call for each socket would make it last many more.
    #[inline]
    pub fn polled_this_turn(&self, tick: Nanos) -> Option<Nanos> {
        let is_large = self.member_count.load(Relaxed) > LARGE_LOOP;
        let turn = if is_large { LARGE_LOOP_TURN } else { 0 };
        Some(self.polled_at.load(Relaxed)).filter(|polled_at| tick <= polled_at + turn)
    }

    /// Makes `fd` a member. Unless `needs_waker`, that succeeds even with no fd to spare.
    pub fn add_member(&self, fd: RawFd, needs_waker: bool) -> Result<Adoption> {
        let mut members = self.members.lock();
        let slot = members.adopted.vacant_key();
        if slot > MAX_SLOT {
            return Err(Errno::NOSPC);
        }
        let waker = members.get_or_add_waker().map(drop);
        if needs_waker {
            waker?;
        }
        members.last_serial += 1;
        let serial = members.last_serial;
        members.adopted.insert(Adoption { fd, slot, serial });
        self.member_count.store(members.adopted.len(), SeqCst);
        Ok(Adoption { fd, slot, serial })
    }

    pub fn remove_member(&self, adoption: Adoption) {
        let mut members = self.members.lock();
        members.adopted.try_remove(adoption.slot);
        self.member_count.store(members.adopted.len(), SeqCst);
        if members.adopted.is_empty() {
            members.waker = None;
        }
        // A wait drops the ended adoptions from `newly_hot`, but no wait may ever come. Pruning costs as
        // much as there are members, so it is done once for as many removals.
        members.removals += 1;
        if members.removals > members.adopted.len() {
            members.removals = 0;
            let hot = (0..self.newly_hot.len()).filter_map(|_| self.newly_hot.pop());
            (hot.filter(|hot| members.adopted.get(hot.slot) == Some(hot)))
                .for_each(|hot| self.newly_hot.push(hot));
            drop(members);
            if !self.newly_hot.is_empty() {
                // A thread that went to sleep just now may have found the queue empty.
                self.wake();
            }
        }
    }

    /// For a set that the program has closed.
    pub fn clear_members(&self) {
        let mut members = self.members.lock();
        members.waker = None;
        members.adopted.clear();
        self.member_count.store(0, SeqCst);
        while self.newly_hot.pop().is_some() {}
    }

    /// Whether a thread may be asleep where only the kernel's set can wake it.
    #[inline]
    pub fn may_have_sleeper(&self) -> bool {
        // SeqCst: a sleeper counts itself in before it looks at `newly_hot` for the last time.
        self.sleepers.load(SeqCst) > 0 || self.is_nested.load(SeqCst)
    }

    /// Adds the waker if it has gone. Returns false if there is no fd for it.
    pub fn ensure_waker(&self) -> bool {
        self.members.lock().get_or_add_waker().is_ok()
    }

    /// Wakes a sleeper, if there is one, to poll the hot registrations.
    #[inline]
    pub fn wake(&self) {
        if self.may_have_sleeper() {
            self.ring_waker();
        }
    }

    fn ring_waker(&self) {
        let mut members = self.members.lock();
        if !members.adopted.is_empty() {
            // The waker's entry is edge-triggered, so nobody needs to read it.
            let _ = members.get_or_add_waker().map(EventFd::signal);
        }
    }
}
