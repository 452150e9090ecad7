//! Decides whether a `poll` or a `select` can be left to the kernel, from the fds' tags alone.

use std::cell::Cell;
use std::os::fd::RawFd;

use crate::budget::has_large_rings;
use crate::eligibility::scan;
use crate::epoll::sets;
use crate::fd::tags;
use crate::registry::table;
use crate::runtime::process;
use crate::sys;

/// False until the process has had a socket or an epoll set.
#[inline(always)]
pub fn may_be_needed() -> bool {
    tags::highest_tracked() >= 0
}

/// False if a wait on `fds` is the kernel's alone. With one thread, no socket can upgrade during it.
#[inline(always)]
pub fn is_needed(fds: impl Iterator<Item = RawFd>) -> bool {
    let found = fds.fold(0, |found, fd| found | tags::get(fd));
    if found & (tags::SOCKET | tags::EPOLL_SET) != 0 {
        scan::note_wait();
    }
    found & (tags::RING | tags::EPOLL_SET) != 0
        || found & tags::SOCKET != 0 && !sys::is_single_threaded()
        || has_large_rings()
}

/// Sorts the descriptors of one wait. While it lives, no ring is offered on the plain sockets among
/// them, because a thread that sleeps on those in the kernel would not hear it.
pub struct Classification {
    /// The plain sockets on which this wait counts as polling in the kernel.
    pub(super) held_in_kernel: Vec<RawFd>,
    /// The kernel alone cannot make this wait.
    pub has_rings: bool,
    /// The wait has found every descriptor open, so any that is closed now was closed under it.
    pub(super) were_open: Cell<bool>,
}

impl Default for Classification {
    #[inline]
    fn default() -> Self {
        Self {
            held_in_kernel: Vec::new(),
            // Only a wait of ours can wake to shed large rings once they are idle.
            has_rings: has_large_rings(),
            were_open: Cell::new(false),
        }
    }
}

impl Classification {
    #[inline]
    pub fn add(&mut self, fd: RawFd, for_input: bool) {
        let found = tags::get(fd);
        if found & (tags::SOCKET | tags::EPOLL_SET) != 0 {
            self.add_tracked(fd, found, for_input);
        }
    }

    #[inline]
    fn add_tracked(&mut self, fd: RawFd, found: u32, for_input: bool) {
        scan::note_wait();
        if found & tags::EPOLL_SET != 0 {
            if let Some(set) = table::set(fd).filter(|_| for_input) {
                sets::note_wait(&set.kernel);
                sets::nest(&set.kernel);
            }
        } else if found & tags::RING != 0 {
            self.has_rings |= process::is_fd_table_valid();
        } else if for_input && !sys::is_single_threaded() && process::is_fd_table_valid() {
            if tags::try_add_poller(fd) {
                self.held_in_kernel.push(fd);
            } else {
                self.has_rings = true;
            }
        }
    }
}

impl Drop for Classification {
    fn drop(&mut self) {
        self.held_in_kernel
            .iter()
            .copied()
            .for_each(tags::remove_poller);
    }
}
