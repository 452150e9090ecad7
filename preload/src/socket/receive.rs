//! `recv` and its relatives, on a socket whose bytes may come by a shared ring, by TCP or by both.
//!
//! A read goes to the kernel while the socket has no ring input. Otherwise it copies what has come,
//! and if it must block it spins for a while and then sleeps until the peer wakes it.
//!
//! `kernel` makes the program's own call. A *native* socket has rings and no TCP. [`sweep`] frees idle
//! rings, and [`crate::connection`] defines the other terms.

use libc::c_int;
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net::sockopt::Timeout;

use super::blocking::{Spin, call_kernel, time_left};
use super::options::with_own_oob_inline;
use super::sleeper::{OpenGuard, sleep_on};
use super::{ioctl, native, sweep};
use crate::budget::has_large_rings;
use crate::connection::{LONG_READ, ReceiveRequest, Scatter, Syscall, partial};
use crate::registry::{Locked, LockedSocket, Socket, SocketRef, TcpConnection, TcpSocket};
use crate::runtime::clock::{Deadline, MILLISECOND};
use crate::runtime::kernel_poll;
use crate::runtime::signals::SignalGuard;
use crate::stats::reason::Reason;
use crate::sys;

/// Neither of these kinds of read takes bytes from the stream, or waits.
const NOT_FROM_STREAM: c_int = libc::MSG_OOB | libc::MSG_ERRQUEUE;
const MSG_BATCH: c_int = 0x4_0000;
/// The flags that we obey, and those that TCP is known to ignore in a read. The first term is every
/// bit up to `MSG_WAITFORONE`.
const KNOWN_FLAGS: c_int = (2 * libc::MSG_WAITFORONE - 1)
    | MSG_BATCH
    | libc::MSG_ZEROCOPY
    | libc::MSG_FASTOPEN
    | libc::MSG_CMSG_CLOEXEC;

impl Socket {
    /// Takes what the ring has ready, if that is all that the call needs. Returns zero otherwise.
    #[inline(always)]
    pub fn try_receive_fast(&self, into: &mut [u8]) -> usize {
        // A closure here is not inlined, which costs every read.
        let Some(socket) = self.tcp() else { return 0 };
        socket.try_receive_fast(into)
    }

    #[inline]
    pub fn receive(&self, into: Scatter<'_>, flags: c_int, kernel: impl Syscall) -> Result<usize> {
        if flags & NOT_FROM_STREAM != 0 {
            return self.receive_beside_stream(flags, kernel);
        } else if flags & !KNOWN_FLAGS != 0 {
            self.fall_back_with_unread(Reason::Feature("a special read flag"));
        }
        let mut request = ReceiveRequest::new(into, flags);
        let socket = match self {
            Self::Tcp(socket) => socket,
            Self::Native(_) if into.room() == 0 => return self.receive_nothing(flags),
            Self::Native(socket) => return native::receive(socket, &mut request, flags),
        };
        sweep::sweep_if_due();
        let mut connection = socket.lock_and_take_proxy();
        connection.advance_upgrade();
        let may_block = flags & libc::MSG_DONTWAIT == 0;
        // A long `MSG_WAITALL` is not left to the kernel, where the upgrade could not go on.
        if !connection.reads_ring()
            && (request.enough <= LONG_READ || request.peeks || !connection.may_upgrade())
        {
            if has_large_rings() && may_block && into.room() > 0 {
                let fd = connection.host.file.fd();
                drop(connection);
                sweep::await_input(fd, false)?;
                connection = socket.lock_and_take_proxy();
            }
            return socket.receive_in_kernel(connection, request.peeks, kernel);
        } else if into.room() == 0 {
            drop(connection);
            return self.receive_nothing(flags);
        }
        if let Some(result) = connection.try_receive(&mut request) {
            return result;
        } else if !connection.may_block(flags) {
            return partial(request.got, Errno::AGAIN);
        }
        let (deadline, signal_guard) = (connection.timeout(Timeout::Recv), SignalGuard::new());
        drop(connection);
        socket.wait_to_receive(&signal_guard, &mut request, deadline)
    }

    /// Reads urgent data or the error queue.
    #[cold]
    fn receive_beside_stream(&self, flags: c_int, kernel: impl Syscall) -> Result<usize> {
        let mut socket = self.lock_and_take_proxy();
        let is_urgent = flags & libc::MSG_ERRQUEUE == 0;
        let Some(connection) = socket.connection().filter(|_| is_urgent) else {
            drop(socket);
            return kernel();
        };
        if connection.has_rings() {
            // This falls back if there is urgent data.
            connection.refresh_kernel_state();
        }
        match connection.has_rings() {
            // There was none. With `SO_OOBINLINE` the kernel says so, even if some comes now.
            true => kernel(),
            false => with_own_oob_inline(connection, kernel),
        }
    }

    /// As [`Self::receive`], when a null buffer follows `into`. Linux faults only if it gets that far,
    /// and then takes nothing.
    #[cold]
    pub fn receive_before_null(
        &self,
        into: Scatter<'_>,
        flags: c_int,
        kernel: impl Syscall,
    ) -> Result<usize> {
        if flags & NOT_FROM_STREAM == 0
            && self.peek_at_next(flags & !libc::MSG_WAITALL)? > 0
            && let mut socket = self.lock_and_take_proxy()
            && socket.reads_ring()
            && ioctl::readable_bytes(&mut socket) > into.room()
        {
            return Err(Errno::FAULT);
        }
        self.receive(into, flags, kernel)
    }

    /// A read of no bytes still waits until there is one.
    #[cold]
    fn receive_nothing(&self, flags: c_int) -> Result<usize> {
        let may_block = || flags & libc::MSG_DONTWAIT == 0 && !sys::is_nonblocking(self.fd());
        match self.peek_at_next(flags) {
            // Linux waits once, and then reports no bytes whatever ended that.
            Err(Errno::AGAIN | Errno::INTR) if may_block() => Ok(0),
            peeked => peeked.map(|_| 0),
        }
    }

    /// Waits for input as a read would, and takes none. Returns zero at the end of file.
    pub(super) fn peek_at_next(&self, flags: c_int) -> Result<usize> {
        let (fd, flags) = (self.fd(), flags | libc::MSG_PEEK);
        let kernel: &dyn Fn() -> Result<usize> = &|| kernel_poll::receive(fd, &mut [0], flags);
        self.receive(Scatter::new(&mut [0]), flags, kernel)
    }

    fn fd(&self) -> c_int {
        self.lock_and_take_proxy().file().fd()
    }
}

impl TcpSocket {
    pub(super) fn receive_in_kernel(
        &self,
        mut connection: Locked<'_, TcpConnection>,
        peeks: bool,
        kernel: impl Syscall,
    ) -> Result<usize> {
        connection.calls.kernel_readers += 1;
        drop(connection);
        let (result, mut connection) = call_kernel(self, kernel, |calls| &mut calls.kernel_readers);
        connection.finish_kernel_read(result, peeks)
    }

    #[inline(never)]
    fn wait_to_receive(
        &self,
        signal_guard: &SignalGuard,
        request: &mut ReceiveRequest<'_>,
        mut deadline: Deadline,
    ) -> Result<usize> {
        let (mut spin, mut open_guard) = (Spin::new(), None);
        loop {
            let (mut connection, before) = (self.lock_and_take_proxy(), request.got);
            connection.advance_upgrade();
            if let Some(link) = connection.link_mut().filter(|_| spin.is_busy_polling()) {
                link.busy_poll();
            }
            if let Some(result) = connection.try_receive(request) {
                spin.record_success();
                return result;
            }
            let is_tcp_idle = connection.link_is(|link| link.is_tcp_input_idle());
            let seen = (connection.ring_received(), connection.has_rings());
            drop(connection);

            if request.got > before {
                std::mem::replace(&mut spin, Spin::new()).record_success();
            }
            let mut timeout = match time_left(signal_guard, &mut deadline, request.got) {
                Ok(timeout) => timeout,
                Err(errno) => return partial(request.got, errno),
            };
            if is_tcp_idle && spin.spin_once() {
                continue;
            }
            open_guard = open_guard.or_else(|| OpenGuard::new(self));
            let mut interest = PollFlags::IN | PollFlags::RDHUP;
            if request.peeks && request.got > 0 && !is_tcp_idle {
                // What we have peeked at keeps TCP readable, so it cannot tell us of more.
                interest = PollFlags::RDHUP;
                timeout = Some(timeout.unwrap_or(MILLISECOND).min(MILLISECOND));
            }
            let has_changed = |socket: &mut LockedSocket<'_>| {
                socket.connection().is_some_and(|connection| {
                    connection.poll_ring();
                    (connection.ring_received(), connection.has_rings()) != seen
                })
            };
            let socket = SocketRef::Tcp(self);
            sleep_on(socket, signal_guard, interest, timeout, has_changed);
        }
    }
}
