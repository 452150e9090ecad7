//! Keeps an urgent byte that follows unread ring bytes.
//!
//! When a second urgent byte arrives, Linux makes the first an ordinary byte, unless it is the next
//! to be read: then it is dropped. The kernel does not know of ring bytes, and so would drop too many.
//! While any are left over, `SO_OOBINLINE` stops that. A reader that is still on its ring may be
//! asleep, so the sender also puts a copy of each such byte on the ring.

use std::os::fd::RawFd;

use rsocket::engine::Stream;
use rsocket::protocol::Gather;
use rustix::net::sockopt::{set_socket_oobinline, socket_oobinline};

use super::leftover::Leftover;
use super::{Path, State};
use crate::reason::Reason;
use crate::sys::{borrow, sandbox, tcp};

impl Leftover {
    fn force_oob_inline(&mut self, fd: RawFd) {
        let is_off = socket_oobinline(borrow(fd)) == Ok(false);
        self.set_oob_inline_forced(is_off && set_socket_oobinline(borrow(fd), true).is_ok());
    }

    /// Call this as the rings go. It also puts back the urgent bytes that have been dropped already.
    pub(super) fn keep_urgent_bytes(&mut self, fd: RawFd, stream: &Stream) {
        if self.unread() == 0 {
            return;
        }
        self.force_oob_inline(fd);
        let copies = stream.inbound().urgent_bytes();
        if copies.is_empty() {
            return;
        }
        let dropped = dequeued(fd).map_or(0, |all| {
            all.saturating_sub(stream.inbound().lanes().tcp_read())
        });
        self.append(&copies[..copies.len().min(dropped as usize)]);
    }
}

/// Bytes that have ever left the socket's queue. `None` if more keep arriving meanwhile.
fn dequeued(fd: RawFd) -> Option<u64> {
    (0..64).find_map(|_| {
        let (before, queued, after) = (tcp::info(fd).ok()?, tcp::queued(fd), tcp::info(fd).ok()?);
        let pending = queued as u64 + u64::from(tcp::has_received_fin(fd, &after));
        (before.bytes_received == after.bytes_received)
            .then(|| after.bytes_received.saturating_sub(pending))
    })
}

impl State {
    /// Call this before `data` goes to TCP with `MSG_OOB`.
    #[cold]
    pub(super) fn announce_urgent_data(&mut self, data: &Gather<'_>) {
        // An ordinary byte on TCP shields the urgent bytes after it.
        let lone_byte = data.parts(1).find_map(|part| part.first().copied());
        match (self.link(), lone_byte.filter(|_| data.len() == 1)) {
            (Some(link), Some(byte)) if link.stream.may_send() => {
                // The rings stay until the next ordinary byte, for the copies of any that follow.
                link.stream.announce_urgent(byte);
                self.explain(Reason::URGENT_DATA);
            }
            _ => self.hand_back(Reason::URGENT_DATA),
        }
    }

    /// Call this when a proxy socket's bytes are left over, and when the program has set the option.
    pub(super) fn force_oob_inline(&mut self) {
        let fd = self.fd();
        if let Path::Draining(leftover) = &mut self.path
            && leftover.unread() > 0
        {
            leftover.force_oob_inline(fd);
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
            Path::Draining(leftover) => !sandbox::is_deadly() && leftover.is_oob_inline_forced(),
            _ => false,
        }
    }

    /// Makes a call whose result depends on the program's own `SO_OOBINLINE`.
    pub(super) fn with_own_oob_inline<T>(&mut self, call: impl FnOnce() -> T) -> T {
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
