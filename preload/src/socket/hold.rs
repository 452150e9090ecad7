//! Keeps a connection open after its `close`: for the calls that are waiting on it, and until its
//! last bytes have crossed the NIC.

use std::os::fd::{AsRawFd, RawFd};

use rsocket_core::engine::wait::settle::settle;
use rsocket_sys::Descriptor;

use super::{Socket, State};
use crate::fd::tags;
use crate::runtime::clock::Nanos;
use crate::service;
use crate::stats::reason::Reason;
use crate::sys::{self, tcp};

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
        if state.holds == 0 && state.ghost.is_some() && !state.is_on_nic() {
            state.close_ghost();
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

    /// As its last number is closed, gives it one of ours if calls are waiting or its NIC has yet to
    /// finish. Returns whether it did.
    pub(super) fn keep_open(&mut self) -> bool {
        let is_leaving = self.start_leaving();
        if self.holds == 0 && !is_leaving {
            return false;
        }
        let Some(ghost) = sys::duplicate(self.fd())
            .ok()
            .and_then(|copy| copy.keep().ok())
        else {
            return false;
        };
        tags::set(ghost.as_raw_fd(), tags::PRIVATE | tags::GHOST);
        if is_leaving {
            self.report_close();
            self.reason = Reason::Closed;
            self.note_linger();
            if self.holds == 0 {
                self.owe_fin_for_close();
            }
            let doorbell = self.doorbell();
            (self.watches.drain(..)).for_each(|watch| watch.unregister(doorbell));
        } else {
            // This wakes them, and they go on with the new number.
            self.hand_back(Reason::Closed);
        }
        self.fds.push(ghost.as_raw_fd());
        self.ghost = Some(ghost);
        true
    }

    /// Ends the connection. The kernel closes it when the result is dropped.
    pub(super) fn close_ghost(&mut self) -> Option<Descriptor> {
        let ghost = self.ghost.take()?;
        self.close();
        self.fds.clear();
        tags::clear(ghost.as_raw_fd(), tags::GHOST);
        Some(ghost)
    }

    /// Whether the program has ended a connection whose NIC has yet to finish.
    pub(super) fn is_closing(&self) -> bool {
        self.ghost.is_some() && self.is_on_nic()
            || self.buried.iter().any(|link| !link.stream.is_stopped())
    }

    /// Stops the native rings that can be, and closes a socket that nothing needs any more. Returns
    /// when to call it again, if any of those rings are left.
    pub(super) fn go_on_closing(&mut self) -> Option<Nanos> {
        for link in &mut self.buried {
            if !link.stream.is_stopped() && link.try_stop() {
                link.stream.disconnect();
            }
        }
        self.buried
            .extract_if(.., |link| link.stream.is_stopped() && link.sleepers == 0)
            .for_each(service::dispose);
        if self.holds == 0 && self.ghost.is_some() && self.linger.is_none() && !self.is_on_nic() {
            // The program's `close` has done any waiting that it asked for.
            if tcp::lingers(self.fd()) {
                tcp::swap_linger(self.fd(), tcp::NO_LINGER);
            }
            self.close_ghost();
        }
        let pending = self.buried.iter().filter(|link| !link.stream.is_stopped());
        pending.filter_map(|link| link.next_step()).min()
    }

    /// Waits for what [`Self::is_closing`] is about.
    pub(super) fn finish_closing(&mut self) {
        if self.ghost.is_some() {
            self.retire(false);
        }
        // Each connection gives up by itself when its time is over.
        while !settle(|| self.go_on_closing().is_none()) {}
    }
}
