//! Learns whether any other process holds an epoll set.
//!
//! A process's record lock on a set would end as it closed any eventfd or timerfd, since they share
//! one inode. So the kernel counts forked holders by a System V segment that each has attached.
//! A set that a new program may have got is barred for good, by a lock on its open file.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use once_cell::race::OnceBox;

use super::locks::{self, Mark, Marks};
use crate::runtime::clock;
use crate::sys::sandbox;
use crate::sys::shared::AttachCount;

/// What one process knows of a set that others may hold. A forked child inherits it.
pub struct SetHolders {
    base: i64,
    /// Holds `None` if the kernel would make no segment, so that they can never be counted.
    forked: OnceBox<Option<AttachCount>>,
    /// The times that this process has given the set to another, and that count when it was last found alone.
    shares: AtomicU64,
    shares_when_alone: AtomicU64,
    /// The tick at which another holder was last found. A busy socket asks at every call.
    shared_at: AtomicU64,
    /// Its holders cannot be known. That is so too if it had a mark as this process closed it.
    is_barred: AtomicBool,
}

impl SetHolders {
    pub fn new() -> Self {
        Self {
            base: locks::new_set_base(),
            forked: OnceBox::new(),
            shares: AtomicU64::new(0),
            shares_when_alone: AtomicU64::new(0),
            shared_at: AtomicU64::new(0),
            is_barred: AtomicBool::new(false),
        }
    }

    pub fn prepare_to_fork(&self) {
        self.forked.get_or_init(|| Box::new(AttachCount::new()));
        self.shares.fetch_add(1, SeqCst);
    }

    /// Tells every holder that the set has gone where its waiters cannot be known.
    pub fn bar(&self, fd: RawFd) {
        self.is_barred.store(true, SeqCst);
        if !super::is_confined() {
            Marks::of_set(fd, self.base).add(Mark::Barred, 0);
        }
    }

    /// This process is about to close `fd`, its last number for the set.
    pub fn leave(&self, fd: RawFd) {
        let marks = Marks::of_set(fd, self.base);
        let is_marked = || sandbox::is_deadly() || marks.has(Mark::Barred);
        if self.shares_when_alone.load(SeqCst) != self.shares.load(SeqCst) && is_marked() {
            self.is_barred.store(true, SeqCst);
        }
        self.forked
            .get()
            .into_iter()
            .flatten()
            .for_each(AttachCount::detach);
    }

    pub fn has_forked_holder(&self) -> bool {
        let has_others =
            |count: &Option<AttachCount>| count.as_ref().is_none_or(AttachCount::has_others);
        self.forked.get().is_some_and(has_others)
    }

    /// False only if no other process holds the set. `fd` is `None` once this one has closed it.
    pub fn has_others(&self, fd: impl FnOnce() -> Option<RawFd>) -> bool {
        let shares = self.shares.load(SeqCst);
        if self.is_barred.load(SeqCst) {
            return true;
        } else if self.shares_when_alone.load(SeqCst) == shares {
            return false;
        }
        // A forked holder leaves its marks before it goes, so it is asked about first.
        let tick = clock::last_tick();
        let has_others = self.shared_at.load(SeqCst) == tick
            || self.has_forked_holder()
            || fd().is_some_and(|fd| Marks::of_set(fd, self.base).has(Mark::Barred));
        if has_others {
            self.shared_at.store(tick, SeqCst);
        } else {
            self.shares_when_alone.store(shares, SeqCst);
        }
        has_others
    }
}
