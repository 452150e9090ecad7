//! Decides whether a `poll` or a `select` can be left to the kernel, from the fds' [tags] alone. The kernel
//! cannot see data on a ring.

use std::cell::Cell;
use std::os::fd::RawFd;

use libc::pollfd;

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

/// Classifies the fds of one wait. While this lives, the plain TCP sockets among them are offered no ring,
/// because a thread that sleeps on them in the kernel would not wake for it.
pub struct Classification {
    /// The plain sockets on which this wait counts as polling in the kernel.
    pub(super) held_in_kernel: Vec<RawFd>,
    /// Whether the wait needs the library, and not only the kernel.
    pub has_rings: bool,
    /// The wait has found every fd open, so any that is closed now was closed under it.
    pub(super) were_open: Cell<bool>,
}

impl Default for Classification {
    #[inline]
    fn default() -> Self {
        Self {
            held_in_kernel: Vec::new(),
            // Only the library's own wait can wake to free large rings once they are idle.
            has_rings: has_large_rings(),
            were_open: Cell::new(false),
        }
    }
}

impl Classification {
    #[inline]
    pub fn add_all(&mut self, fds: &[pollfd]) {
        for entry in fds {
            self.add(entry.fd, wants_input(entry));
        }
    }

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
        for &fd in &self.held_in_kernel {
            tags::remove_poller(fd);
        }
    }
}

pub fn wants_input(entry: &pollfd) -> bool {
    entry.events & (libc::POLLIN | libc::POLLRDNORM) != 0
}
