//! The program's fds for one socket (one open file in the kernel), and their registrations in epoll sets.

use std::os::fd::RawFd;

use crate::registration::Registrations;

pub struct OpenFile {
    /// Empty once the socket is closed.
    pub fds: Vec<RawFd>,
    pub registrations: Registrations,
}

impl OpenFile {
    pub fn new(fd: RawFd) -> Self {
        let (fds, registrations) = (vec![fd], Registrations::default());
        Self { fds, registrations }
    }

    /// An fd for our own system calls, or -1. The fd cannot be closed while the socket's lock is held.
    #[inline]
    pub fn fd(&self) -> RawFd {
        self.fds.first().copied().unwrap_or(-1)
    }

    /// The fd under which a call that began on `fd` can go on, or -1.
    #[inline]
    pub fn fd_for(&self, fd: RawFd) -> RawFd {
        let is_other_copy = self.fd() != fd && self.fds.contains(&fd);
        if is_other_copy { fd } else { self.fd() }
    }

    pub fn has_other_fd(&self, fd: RawFd) -> bool {
        self.fds.iter().any(|&other| other != fd)
    }

    /// Whether the kernel would keep an epoll entry for `fd` after its `close`, which we could no longer change.
    pub fn would_registration_outlive(&self, fd: RawFd) -> bool {
        let mut registrations = self.registrations.iter();
        self.has_other_fd(fd)
            && registrations.any(|entry| entry.fd == fd && entry.set.may_have_waiter())
    }

    /// Forgets `fd`, which was closed unseen and may be another file's by now, without a system call on it.
    pub fn abandon(&mut self, fd: RawFd) {
        self.registrations.end(fd, |_| false);
        self.fds.retain(|&other| other != fd);
    }

    /// Forgets `fd`, which is about to be closed.
    pub fn remove(&mut self, fd: RawFd) {
        if self.would_registration_outlive(fd) {
            // No later wait could restore the program's entry.
            (self.registrations).end(fd, |set| !set.sharing.is_ancestors());
        }
        self.registrations.close(fd);
        self.fds.retain(|&other| other != fd);
    }
}
