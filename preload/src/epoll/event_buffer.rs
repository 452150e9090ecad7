//! The buffer in which `epoll_wait` has the kernel put events. The library's own entries in the set give
//! events too, which the program must not see, so this is never the program's array.
#![allow(unsafe_code)]

use libc::epoll_event;
use rustix::io::{Errno, Result};

use crate::registration::KernelSet;

/// A program may claim far more room than it has. Only the pages that events reach are touched.
const MAX_EVENTS: usize = 1 << 17;

/// One wait's buffer, which it borrows from the set when it first asks the kernel.
pub(super) struct EventBuffer<'a> {
    set: &'a KernelSet,
    pub events: Vec<epoll_event>,
}

impl<'a> EventBuffer<'a> {
    #[inline]
    pub fn new(set: &'a KernelSet) -> Self {
        let events = Vec::new();
        Self { set, events }
    }

    /// Replaces the events with at most `room` new ones. `kernel` must be a form of `epoll_wait`.
    /// Returns whether the kernel had room for all that it had.
    pub fn fetch(
        &mut self,
        room: usize,
        kernel: impl FnOnce(*mut epoll_event, usize) -> Result<usize>,
    ) -> Result<bool> {
        if self.events.capacity() == 0 {
            self.events = self.set.lock_members().buffers.pop().unwrap_or_default();
        }
        self.events.clear();
        let reserved = self.events.try_reserve_exact(room.min(MAX_EVENTS));
        if reserved.is_err() {
            self.events.try_reserve(1).map_err(|_| Errno::NOMEM)?;
        }
        let room = room.min(self.events.capacity());
        let count = kernel(self.events.as_mut_ptr(), room)?.min(room);
        // SAFETY: the kernel has written that many.
        unsafe { self.events.set_len(count) };
        Ok(count < room)
    }
}

impl Drop for EventBuffer<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.events.capacity() > 0 {
            let events = std::mem::take(&mut self.events);
            self.set.lock_members().buffers.push(events);
        }
    }
}
