//! All the epoll registrations of one socket. They are part of its state, and change under its lock.
//!
//! The [parent module](super) defines *adopted* and *hot*. A *doorbell* is the fd by which the peer wakes us.

use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::sync::Arc;

use rustix::event::PollFlags;
use rustix::io::Result;

use super::entry::Registration;
use super::events::{INPUT, Interest, OUTPUT};
use super::kernel_set::{Adoption, KernelSet};
use crate::runtime::signals::SignalGuard;

#[derive(Default)]
pub struct Registrations {
    list: Vec<Registration>,
    /// A set whose sleeper is to be woken once the socket's lock is dropped.
    to_wake: Option<Arc<KernelSet>>,
}

/// Wakes a set's sleeper when dropped. Signals wait until then, since a handler might never return.
pub struct PendingWake {
    set: Arc<KernelSet>,
    _signals: SignalGuard,
}

impl Drop for PendingWake {
    fn drop(&mut self) {
        self.set.wake();
    }
}

impl Deref for Registrations {
    type Target = Vec<Registration>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.list
    }
}

impl DerefMut for Registrations {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.list
    }
}

impl Registrations {
    #[inline]
    pub fn find(&self, set: &KernelSet, fd: RawFd) -> Option<usize> {
        (self.iter()).position(|entry| entry.fd == fd && entry.is_in(set))
    }

    #[inline]
    pub fn find_adopted(&self, set: &KernelSet, adoption: Adoption) -> Option<usize> {
        (self.iter()).position(|entry| entry.adoption() == Some(adoption) && entry.is_in(set))
    }

    pub fn adopted(&self) -> impl Iterator<Item = &Registration> {
        self.iter().filter(|entry| entry.is_adopted())
    }

    pub fn is_adopted_in(&self, set: &KernelSet) -> bool {
        self.adopted().any(|entry| entry.is_in(set))
    }

    pub fn in_set(&mut self, set: &KernelSet) -> impl Iterator<Item = &mut Registration> {
        self.iter_mut().filter(move |entry| entry.is_in(set))
    }

    /// Takes the program's new interest for a registration, or its deletion, with no system call.
    #[inline]
    pub fn change(&mut self, index: usize, interest: Option<Interest>) {
        self[index].set_interest(interest);
        if interest.is_some() {
            self.make_hot_and_wake(index);
        }
    }

    /// Has every set that has adopted the socket poll it again, with an edge for `edges`.
    pub fn notify(&mut self, edges: PollFlags) {
        let mut events = u32::from(edges.bits());
        for (edge, both_names) in [(PollFlags::IN, INPUT), (PollFlags::OUT, OUTPUT)] {
            events |= if edges.contains(edge) { both_names } else { 0 };
        }
        for index in 0..self.len() {
            self[index].note_edge(events);
            self.make_hot_and_wake(index);
        }
    }

    #[inline]
    fn make_hot_and_wake(&mut self, index: usize) {
        let entry = &mut self.list[index];
        if !entry.make_hot() || !entry.set.may_have_sleeper() {
            return;
        }
        if !entry.set.ensure_waker() {
            entry.raise_kernel_event();
        } else if let Some(other) = self.to_wake.replace(Arc::clone(&entry.set)) {
            other.wake();
        }
    }

    /// Call this just before the socket's lock is dropped, and drop the result just after.
    #[inline(always)]
    pub fn take_wake(&mut self) -> Option<PendingWake> {
        self.to_wake.as_ref()?;
        Some(PendingWake {
            set: self.to_wake.take()?,
            _signals: SignalGuard::new(),
        })
    }

    pub fn add_doorbell(&self, doorbell: Option<RawFd>) -> Result<()> {
        (self.iter()).try_for_each(|entry| entry.add_doorbell(doorbell))
    }

    pub fn remove_doorbell(&self, doorbell: Option<RawFd>) {
        (self.iter()).for_each(|entry| entry.remove_doorbell(doorbell));
    }

    /// Applies `change` to each registration, and then forgets those that the program has deleted.
    pub fn update_each(&mut self, change: fn(&mut Registration)) {
        self.retain_mut(|entry| {
            change(entry);
            !entry.is_deleted()
        });
    }

    /// Takes the socket out of every set, while a private fd keeps its file open.
    pub fn unregister_all(&mut self, doorbell: Option<RawFd>) {
        self.drain(..).for_each(|entry| entry.unregister(doorbell));
    }

    /// Forgets the registrations of `fd`. The program gets its entries back in the sets that `restores` picks.
    pub fn end(&mut self, fd: RawFd, restores: fn(&KernelSet) -> bool) {
        for mut entry in self.extract_if(.., |entry| entry.fd == fd) {
            if restores(&entry.set) {
                entry.restore();
            }
            entry.dismiss();
        }
    }

    /// `fd` is about to be closed. In a set that this process has not used since a fork, our entry
    /// may be serving the other process, and stays.
    pub fn close(&mut self, fd: RawFd) {
        self.end(fd, |set| !set.sharing.is_unused_since_fork());
    }

    /// Removes the entries that were kept for `fd` after the program deleted them. Fails if another
    /// fd in the same set relied on one for the doorbell, and cannot have it again.
    pub fn purge_deleted(&mut self, fd: RawFd, doorbell: Option<RawFd>) -> Result<()> {
        let count = self.len();
        for mut entry in self.extract_if(.., |entry| entry.fd == fd && entry.is_deleted()) {
            entry.remove_doorbell(doorbell);
            if !entry.set.sharing.is_unused_since_fork() {
                entry.restore();
            }
            entry.dismiss();
        }
        if self.len() == count {
            return Ok(());
        }
        let added = self.add_doorbell(doorbell);
        self.notify(PollFlags::empty());
        added
    }
}
