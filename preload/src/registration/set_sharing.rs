//! Which processes hold an epoll set, and which of them is using it. A *holder* is a process that has it open.
//!
//! Any holder may begin to wait at any time, and can learn nothing of another process's rings. So a
//! set's sockets start to read from rings only while no other process holds it.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use once_cell::race::OnceBox;
use rsocket_sys::generation::generation;

use crate::share::holders::SetHolders;

#[derive(Default)]
pub struct SetSharing {
    /// The fork generation of the process that used the set last before a fork, or zero if there has been none.
    last_user: AtomicU32,
    /// Made when another process is first about to get the set.
    holders: OnceBox<SetHolders>,
    /// This process has waited on the set through the hooks, since any fork.
    pub is_waited_on: AtomicBool,
    /// This process has not used the set since a fork, so it may be the other process's to change.
    is_unused_since_fork: AtomicBool,
}

impl SetSharing {
    fn holders(&self) -> &SetHolders {
        self.holders.get_or_init(|| Box::new(SetHolders::new()))
    }

    /// For a set that this program was started with.
    pub fn set_holders(&self, holders: SetHolders) {
        let _ = self.holders.set(Box::new(holders));
    }

    pub fn prepare_for_exec(&self, fd: RawFd) {
        self.holders().prepare_for_exec(fd);
    }

    /// Usually only one of the two processes will go on waiting, so neither counts as the user until it does.
    pub fn prepare_to_fork(&self, fd: RawFd) {
        self.holders().prepare_to_fork(fd);
        self.is_waited_on.store(false, Relaxed);
        if !self.is_unused_since_fork.swap(true, Relaxed) {
            self.last_user.store(generation(), Relaxed);
        }
    }

    #[inline]
    pub fn note_use(&self) {
        self.is_unused_since_fork.store(false, Relaxed);
    }

    pub fn is_unused_since_fork(&self) -> bool {
        self.is_unused_since_fork.load(Relaxed)
    }

    /// Tells every holder that the set, which `fd` names, may have waiters that no hook sees.
    pub fn force_tcp(&self, fd: RawFd) {
        self.holders().force_tcp(fd);
    }

    /// Call this as the process closes `fd`, its last for the set.
    pub fn leave(&self, fd: RawFd) {
        self.holders.get().inspect(|holders| holders.leave(fd));
    }

    pub fn has_crossed_fork(&self) -> bool {
        self.last_user.load(Relaxed) != 0
    }

    pub fn has_forked_holder(&self) -> bool {
        (self.holders.get()).is_some_and(SetHolders::has_forked_holder)
    }

    /// False only if no other process holds the set. `fd` gives `None` once this one has closed it.
    pub fn has_other_holder(&self, fd: impl FnOnce() -> Option<RawFd>) -> bool {
        (self.holders.get()).is_some_and(|holders| holders.has_others(fd))
    }

    /// Whether another process forked while using the set, and may still hold it.
    pub fn has_live_ancestor(&self) -> bool {
        self.last_user.load(Relaxed) != generation() && self.has_forked_holder()
    }

    /// For a change that cannot wait to see who uses the set next: whether it is an ancestor's.
    pub fn is_ancestors(&self) -> bool {
        self.is_unused_since_fork() && self.has_live_ancestor()
    }

    /// Whether the set is this process's to change. After a fork that is so once it has waited on it.
    pub fn is_claimed(&self) -> bool {
        !self.has_crossed_fork() || self.is_waited_on.load(Relaxed)
    }
}
