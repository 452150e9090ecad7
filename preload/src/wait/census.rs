//! Deciding whether a `poll` or a `select` can be left to the kernel.

use std::cell::Cell;
use std::os::fd::RawFd;

use crate::fd::tags;
use crate::runtime::process;
use crate::socket::reclaim;
use crate::{coverage, descriptors, epoll, sys};

#[inline(always)]
pub fn is_ever_needed() -> bool {
    tags::highest_tracked() >= 0
}

/// False if a wait on `fds` is the kernel's alone. With one thread, no socket can upgrade during it.
#[inline(always)]
pub fn is_needed(fds: impl Iterator<Item = RawFd>) -> bool {
    let found = fds.fold(0, |found, fd| found | tags::get(fd));
    if found & (tags::SOCKET | tags::EPOLL_SET) != 0 {
        coverage::note_wait();
    }
    found & (tags::RING | tags::EPOLL_SET) != 0
        || found & tags::SOCKET != 0 && !sys::is_single_threaded()
        || reclaim::has_large_rings()
}

/// Sorts the descriptors of one wait. While it lives, no ring is offered on the plain sockets among
/// them, because a thread that sleeps on those in the kernel would not hear it.
pub struct Census {
    pub(super) entered: Vec<RawFd>,
    pub has_rings: bool,
    /// The wait has found every descriptor open, so any that is closed now was closed under it.
    pub(super) were_open: Cell<bool>,
}

impl Default for Census {
    #[inline]
    fn default() -> Self {
        Self {
            entered: Vec::new(),
            // Only a wait of ours can wake to shed them once they are idle.
            has_rings: reclaim::has_large_rings(),
            were_open: Cell::new(false),
        }
    }
}

impl Census {
    #[inline]
    pub fn add(&mut self, fd: RawFd, for_input: bool) {
        let found = tags::get(fd);
        if found & (tags::SOCKET | tags::EPOLL_SET) != 0 {
            self.add_tracked(fd, found, for_input);
        }
    }

    #[inline]
    fn add_tracked(&mut self, fd: RawFd, found: u32, for_input: bool) {
        coverage::note_wait();
        if found & tags::EPOLL_SET != 0 {
            return self.add_set(fd, for_input);
        }
        if found & tags::RING != 0 {
            self.has_rings |= process::trusts_table();
        } else if for_input && !sys::is_single_threaded() && process::trusts_table() {
            if tags::try_enter(fd) {
                self.entered.push(fd);
            } else {
                self.has_rings = true;
            }
        }
    }

    #[cold]
    fn add_set(&mut self, fd: RawFd, for_input: bool) {
        if let Some(set) = descriptors::set(fd).filter(|_| for_input) {
            set.note_wait();
            epoll::nest(&set);
            // Another thread may upgrade one of its sockets while we sleep.
            self.has_rings |= set.has_members() || !sys::is_single_threaded();
        }
    }
}

impl Drop for Census {
    fn drop(&mut self) {
        self.entered.iter().copied().for_each(tags::leave);
    }
}
