//! Keeps an urgent byte that follows unread ring bytes.
//!
//! When a second urgent byte arrives, Linux makes the first an ordinary byte, unless it is the next
//! to be read: then it is dropped. The kernel does not know of ring bytes, and so would drop too many.
//! `SO_OOBINLINE` stops that, from when the ring is offered until its last byte has been read.
//!
//! The kernel then drops too few, for a reader that had nothing unread and made no call meanwhile.
//! So the sender announces where its urgent bytes are, and that reader drops them itself.

use std::os::fd::RawFd;

use rustix::io::Result;
use rustix::net::sockopt::{set_socket_oobinline, socket_oobinline};
use rustix::net::{RecvFlags, recv};

use super::leftover::Leftover;
use super::link::Link;
use super::{Path, Socket, State};
use crate::fd::Handle;
use crate::stats::reason::Reason;
use crate::sys::{borrow, sandbox, tcp};

/// Returns false if the program has the option on itself.
fn force_oob_inline(fd: RawFd) -> bool {
    socket_oobinline(borrow(fd)) == Ok(false) && set_socket_oobinline(borrow(fd), true).is_ok()
}

impl Link {
    /// Call this before the ring is offered.
    pub(super) fn force_oob_inline(&mut self, fd: RawFd) {
        self.is_oob_inline_forced = force_oob_inline(fd);
    }

    /// Call this once the rings have stopped.
    pub(super) fn pass_on_oob_inline(&mut self, fd: RawFd, leftover: &mut Leftover) {
        match leftover.unread() {
            0 => self.restore_oob_inline(fd),
            _ => _ = leftover.set_oob_inline_forced(self.is_oob_inline_forced),
        }
    }

    /// It first drops the urgent bytes that the kernel would have.
    fn restore_oob_inline(&mut self, fd: RawFd) {
        if !std::mem::take(&mut self.is_oob_inline_forced) {
            return;
        }
        for _ in 0..self.stream.inbound().urgent_bytes_next() {
            let is_superseded = tcp::queued(fd) > 0 && !tcp::is_at_urgent_mark(fd);
            if !is_superseded || recv(borrow(fd), &mut [0], RecvFlags::DONTWAIT).is_err() {
                break;
            }
        }
        let _ = set_socket_oobinline(borrow(fd), false);
    }
}

impl Handle<Socket> {
    /// `kernel` sends `len` bytes with `MSG_OOB`.
    #[cold]
    pub(super) fn send_urgent(
        &self,
        len: usize,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        let mut state = self.lock();
        state.poll_ring();
        // Only a lone byte can be the next to be read, and only a mark has checked our count.
        let offset = state.counters.tcp_written;
        let is_counted =
            state.kernel_writers == 0 && state.link().is_some_and(|link| link.has_marked);
        if len > 1 || !is_counted {
            state.hand_back(Reason::URGENT_DATA);
        }
        let result = self.send_in_kernel(state, kernel);

        let mut state = self.lock();
        let was_alone = state.kernel_writers == 0 && state.counters.tcp_written == offset + 1;
        if let Some(link) = state.link().filter(|_| result.is_ok() && was_alone) {
            link.stream.announce_urgent(offset);
        }
        // The rings stay until the next ordinary byte, to announce any urgent bytes before that.
        state.explain(Reason::URGENT_DATA);
        result
    }
}

impl State {
    pub(super) fn hand_back_if_urgent(&mut self) {
        if self.link().is_some() {
            self.consult();
        }
    }

    /// `kernel` reads with `MSG_OOB`.
    #[cold]
    pub(super) fn receive_urgent(
        &mut self,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        self.hand_back_if_urgent();
        match self.link() {
            // There was no urgent data. With `SO_OOBINLINE` the kernel says that, even if some comes now.
            Some(_) => kernel(),
            None => self.with_own_oob_inline(kernel),
        }
    }

    /// Call this when a proxy socket's bytes are left over, and when the program has set the option.
    pub(super) fn force_oob_inline(&mut self) {
        let (fd, has_unread) = (self.fd(), self.unread() > 0);
        match &mut self.path {
            Path::Rings(link) if link.stream.inbound().is_offering() => link.force_oob_inline(fd),
            Path::Draining(leftover) if has_unread => {
                _ = leftover.set_oob_inline_forced(force_oob_inline(fd))
            }
            _ => {}
        }
    }

    /// Only a `vfork` child still has the rings as it gives the socket away, perhaps as `fd` alone.
    pub(super) fn restore_oob_inline_in_vfork_child(&mut self, fd: RawFd) {
        if self.link().is_some()
            && let Some(&real) = self.real_numbers(fd).first()
            && let Some(link) = self.link()
        {
            link.restore_oob_inline(real);
        }
    }

    /// Call this once nothing is left over, or a relay is to take it.
    pub(super) fn restore_oob_inline(&mut self) {
        let fd = borrow(self.fd());
        if let Path::Draining(leftover) = &mut self.path
            && leftover.set_oob_inline_forced(false)
        {
            let _ = set_socket_oobinline(fd, false);
        }
    }

    /// A sandbox that can kill may not allow the option to be switched, so there it counts as unforced.
    pub(super) fn is_oob_inline_forced(&mut self) -> bool {
        match &mut self.path {
            Path::Rings(link) => link.is_oob_inline_forced,
            Path::Draining(leftover) => !sandbox::is_deadly() && leftover.is_oob_inline_forced(),
            _ => false,
        }
    }

    /// Makes a call whose result depends on the program's own `SO_OOBINLINE`.
    pub(super) fn with_own_oob_inline<T>(&mut self, call: impl FnOnce() -> T) -> T {
        self.hand_back_if_urgent();
        if !self.is_oob_inline_forced() {
            return call();
        }
        let fd = borrow(self.fd());
        let _ = set_socket_oobinline(fd, false);
        let result = call();
        let _ = set_socket_oobinline(fd, true);
        result
    }
}
