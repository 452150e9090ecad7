//! Keeps a connection open for the calls that are waiting on it when another thread closes it.

use std::os::fd::{AsRawFd, RawFd};

use super::{Socket, State};
use crate::descriptors::tags;
use crate::reason::Reason;
use crate::sys;

/// Stands for the reference that a system call has on its file.
pub struct Hold<'a>(&'a Socket);

impl Socket {
    /// `None` if no other thread could close it.
    pub fn hold_open(&self) -> Option<Hold<'_>> {
        (!sys::is_single_threaded() && !self.is_native).then(|| {
            self.lock().holds += 1;
            Hold(self)
        })
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.holds -= 1;
        if state.holds == 0
            && let Some(ghost) = state.ghost.take()
        {
            state.close();
            state.fds.clear();
            tags::clear(ghost.as_raw_fd(), tags::GHOST);
        }
    }
}

impl State {
    /// The number under which a call that began on `fd` can go on, or -1.
    #[inline]
    pub fn number_for(&self, fd: RawFd) -> RawFd {
        if self.fd() != fd && self.fds.contains(&fd) {
            fd
        } else {
            self.fd()
        }
    }

    /// As its last number is closed, gives it one of ours if calls are waiting. Returns whether it did.
    pub(super) fn keep_open(&mut self) -> bool {
        if self.holds == 0 {
            return false;
        }
        let Some(ghost) = sys::duplicate(self.fd())
            .ok()
            .and_then(|copy| copy.keep().ok())
        else {
            return false;
        };
        tags::set(ghost.as_raw_fd(), tags::PRIVATE | tags::GHOST);
        // This wakes them, and they go on with the new number.
        self.hand_back(Reason::Closed);
        self.fds.push(ghost.as_raw_fd());
        self.ghost = Some(ghost);
        true
    }
}
