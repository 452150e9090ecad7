//! One thread's sleep on a socket and its doorbell, and what that sleep found.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use libc::pollfd;
use rsocket_sys::Descriptor;
use rustix::event::PollFlags;

use crate::runtime::kernel_poll::{events_of, poll_entry};

pub struct Waiter {
    /// Kept open for the sleep, even if the rings go.
    pub doorbell: Option<Arc<Descriptor>>,
    /// The thread relies on the kernel's socket for input.
    pub(super) reads_kernel: bool,
    pub has_rung: bool,
    /// The kernel's socket has an event, or the doorbell has hung up.
    pub(super) has_kernel_event: bool,
    /// The kernel has just had nothing to say of the socket's input or its ending.
    pub(super) has_polled_input: bool,
}

impl Waiter {
    pub fn new(doorbell: Option<Arc<Descriptor>>, reads_kernel: bool) -> Self {
        Self {
            doorbell,
            reads_kernel,
            has_rung: false,
            has_kernel_event: false,
            has_polled_input: false,
        }
    }

    pub fn doorbell_entry(&self) -> pollfd {
        let fd = self.doorbell.as_ref().map(|doorbell| doorbell.as_raw_fd());
        poll_entry(fd.unwrap_or(-1), PollFlags::IN)
    }

    /// Takes what `poll` has said of the socket and of the doorbell.
    pub fn note_wake(&mut self, socket: &pollfd, doorbell: &pollfd) {
        self.has_rung = doorbell.revents != 0;
        self.has_kernel_event =
            socket.revents != 0 || !(events_of(doorbell) - PollFlags::IN).is_empty();
        self.has_polled_input = !self.has_kernel_event && socket.events & libc::POLLIN != 0;
    }
}
