//! `send` and its relatives. Bytes go to the peer's shared ring while it has room, and otherwise to TCP.
//!
//! This file does the locking and the blocking; `connection/send.rs` decides where each byte goes.

use libc::c_int;
use rsocket_core::protocol::Gather;
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net::sockopt::Timeout;

use super::blocking::{Spin, broken_pipe, call_kernel, time_left};
use super::sleeper::{OpenGuard, sleep_on};
use super::{native, sweep};
use crate::connection::{
    HARMLESS_SEND_FLAGS, LONGEST_CALL, RoomCheck, RoomWait, SendRequest, SendStart, Syscall,
    WhenFull, partial,
};
use crate::registry::{Locked, LockedSocket, Socket, SocketRef, TcpConnection, TcpSocket, proxy};
use crate::runtime::clock::{self, MILLISECOND, Nanos};
use crate::runtime::signals::SignalGuard;
use crate::stats::reason::Reason;

/// On TCP a longer write would have had to wait, which lets signals and other writers in.
const TCP_HOLDS: usize = 4 << 20;
/// How long a write may wait for the ring while another thread waits to write.
const LONGEST_TURN: Nanos = MILLISECOND;

impl Socket {
    /// Sends all of `bytes` if the ring can take them at once, and otherwise nothing.
    #[inline(always)]
    pub fn try_send_fast(&self, bytes: &[u8]) -> bool {
        self.tcp().is_some_and(|socket| socket.try_send_fast(bytes))
    }

    #[inline]
    pub fn send(&self, data: Gather<'_>, flags: c_int, kernel: impl Syscall) -> Result<usize> {
        let Self::Tcp(socket) = self else {
            return self.send_in_steps(&SignalGuard::new(), SendRequest::new(data, flags, 0));
        };
        socket.send(data, flags, kernel)
    }

    /// Goes on with a call that may have sent bytes already, and returns its new total.
    pub fn send_in_steps(&self, signal_guard: &SignalGuard, request: SendRequest) -> Result<usize> {
        match self {
            Self::Tcp(socket) => socket.send_in_steps(signal_guard, request),
            Self::Native(socket) => native::send(socket, signal_guard, request),
        }
    }

    /// For a write whose buffers seem wrong. The kernel may take some of its bytes all the same.
    #[cold]
    pub fn send_unchecked(&self, kernel: impl Syscall) -> Result<usize> {
        match self {
            Self::Tcp(socket) => socket.send_in_kernel(socket.lock_and_take_proxy(), kernel),
            Self::Native(_) => Err(Errno::FAULT),
        }
    }

    /// TCP ignores the address of a write, but fails if it cannot be copied. `probe` sends no bytes to it.
    #[cold]
    pub fn check_address(&self, probe: impl Syscall) -> Result<()> {
        let writes_ring = self.tcp().is_some_and(|socket| socket.lock().writes_ring());
        match writes_ring.then(probe) {
            // The write itself gives `EPIPE`, with its signal.
            Some(Err(errno)) if errno != Errno::PIPE => Err(errno),
            _ => Ok(()),
        }
    }

    /// Gives the kernel the whole stream, before a call with a feature that only the kernel has.
    #[cold]
    pub fn fall_back_with_unread(&self, reason: Reason) {
        match &mut self.lock_and_take_proxy() {
            LockedSocket::Tcp(connection) => proxy::fall_back_with_unread(connection, reason),
            LockedSocket::Native(native) => native.fall_back(reason),
        }
    }
}

impl TcpSocket {
    #[inline]
    fn send(&self, mut data: Gather<'_>, flags: c_int, kernel: impl Syscall) -> Result<usize> {
        if data.is_empty() {
            if self.lock_and_take_proxy().owes_fin() {
                return broken_pipe(flags);
            }
            return kernel();
        } else if flags & libc::MSG_OOB != 0 {
            return self.send_urgent(data.len(), kernel);
        }
        sweep::sweep_if_due();
        let mut connection = self.lock_and_take_proxy();
        if flags & !HARMLESS_SEND_FLAGS != 0 {
            proxy::fall_back_with_unread(&mut connection, Reason::Feature("a special send flag"));
        }
        match connection.start_send(&mut data, self.writer.is_held()) {
            SendStart::Sent(sent) => return Ok(sent),
            SendStart::Shut => return broken_pipe(flags),
            SendStart::InKernel => return self.send_in_kernel(connection, kernel),
            SendStart::InSteps => {}
        }
        let signal_guard = SignalGuard::new();
        drop(connection);
        if data.len() > LONGEST_CALL {
            let parts: Vec<_> = data.parts(LONGEST_CALL).collect();
            let request = SendRequest::new(Gather::vectored(&parts), flags, 0);
            return self.send_in_steps(&signal_guard, request);
        }
        self.send_in_steps(&signal_guard, SendRequest::new(data, flags, 0))
    }

    /// Lets the kernel take bytes that we do not hold, after those already on the ring.
    pub(super) fn send_in_kernel(
        &self,
        mut connection: Locked<'_, TcpConnection>,
        kernel: impl Syscall,
    ) -> Result<usize> {
        connection.begin_kernel_write()?;
        drop(connection);
        let (result, mut connection) = call_kernel(self, kernel, |calls| &mut calls.kernel_writers);
        connection.count_tcp_written(result);
        if result.is_ok() {
            connection.upgrade_if_eager();
        }
        result
    }

    /// `kernel` sends `len` bytes with `MSG_OOB`. The reader is told where a lone urgent byte is, since
    /// our `SO_OOBINLINE` keeps its kernel from dropping that.
    #[cold]
    fn send_urgent(&self, len: usize, kernel: impl Syscall) -> Result<usize> {
        let mut connection = self.lock_and_take_proxy();
        connection.poll_ring();
        // Our count of TCP bytes has been checked only once a mark, which starts the ring's bytes, is sent.
        let offset = connection.counters.tcp_written;
        let has_marked = connection.link_is(|link| link.sender.has_marked);
        if len > 1 || !has_marked || connection.calls.kernel_writers > 0 {
            connection.fall_back(Reason::URGENT_DATA);
        }
        let result = self.send_in_kernel(connection, kernel);

        let mut connection = self.lock_and_take_proxy();
        let was_alone =
            connection.calls.kernel_writers == 0 && connection.counters.tcp_written == offset + 1;
        let link = connection.link_mut();
        if let Some(link) = link.filter(|_| result.is_ok() && was_alone) {
            link.stream.announce_urgent(offset);
        }
        // The rings stay until the next ordinary byte, to announce any urgent bytes before that.
        connection.keep_on_tcp(Reason::URGENT_DATA);
        result
    }

    #[inline(never)]
    pub(super) fn send_in_steps(
        &self,
        signal_guard: &SignalGuard,
        mut request: SendRequest<'_>,
    ) -> Result<usize> {
        let mut open_guard = None;
        loop {
            if let Some(result) = self.send_until_tcp_is_full(signal_guard, &mut request) {
                return result;
            }
            let read_deadline = || self.lock().timeout(Timeout::Send);
            let deadline = request.deadline.get_or_insert_with(read_deadline);
            let timeout = match time_left(signal_guard, deadline, request.sent) {
                Ok(timeout) => timeout,
                Err(errno) => return partial(request.sent, errno),
            };
            open_guard = open_guard.or_else(|| OpenGuard::new(self));
            let socket = SocketRef::Tcp(self);
            let events = sleep_on(socket, signal_guard, PollFlags::OUT, timeout, |_| false);
            if request.sent > 0 && events.intersects(PollFlags::ERR | PollFlags::HUP) {
                // The error is for the next call to find.
                return Ok(request.sent);
            }
        }
    }

    /// Returns the call's result, or `None` if it must block for TCP.
    fn send_until_tcp_is_full(
        &self,
        signal_guard: &SignalGuard,
        request: &mut SendRequest<'_>,
    ) -> Option<Result<usize>> {
        // The thread that is writing may be waiting for the reader, which a non-blocking call must not.
        if self.writer.is_held()
            && let mut connection = self.lock_and_take_proxy()
            && !connection.may_block(request.flags)
            && connection.update_backpressure()
        {
            return Some(partial(request.sent, Errno::AGAIN));
        }
        let (mut writer, start) = (Some(self.writer.lock()), clock::now());
        let mut may_wait = true;
        loop {
            let mut connection = self.lock_and_take_proxy();
            let sent = match connection.send_to_ring(request) {
                Ok(_) if request.data.is_empty() => return Some(Ok(request.sent)),
                Ok(sent) => sent,
                Err(errno) => return Some(partial(request.sent, errno)),
            };
            if request.sent >= TCP_HOLDS {
                writer.take();
                if signal_guard.is_signalled() && connection.may_block(request.flags) {
                    return Some(Ok(request.sent));
                }
            }
            if sent > 0 {
                may_wait = true;
                continue;
            }
            // TCP would have buffered these bytes, and let the other writers go on.
            may_wait &= writer.is_none()
                || !self.writer.is_contended()
                || clock::now() - start < LONGEST_TURN;
            let next = connection.handle_full_ring(request, may_wait);
            drop(connection);
            may_wait = match next {
                WhenFull::Return(result) => return Some(result),
                WhenFull::Retry => true,
                WhenFull::WaitForRing => self.wait_for_room(signal_guard, request.needed_room()),
                WhenFull::WaitForTcp => return None,
            };
        }
    }

    /// For a blocking call: waits briefly for the reader to free the ring. Returns whether it did.
    pub(super) fn wait_for_room(&self, signal_guard: &SignalGuard, needed: usize) -> bool {
        rsocket_sys::fault_point!("spill.ring_full");
        let (mut wait, mut spin) = (RoomWait::new(needed, clock::now()), Spin::new());
        loop {
            let may_extend = !self.writer.is_contended();
            let check = self.lock_and_take_proxy().check_room(&mut wait, may_extend);
            let timeout = match check {
                RoomCheck::HasRoom => {
                    spin.record_success();
                    return true;
                }
                RoomCheck::Sleep(timeout) if !signal_guard.is_signalled() => timeout,
                _ => return false,
            };
            if spin.spin_once() {
                continue;
            }
            let has_room = |socket: &mut LockedSocket<'_>| {
                (socket.connection()).is_some_and(|connection| connection.poll_for_room(needed))
            };
            let (socket, interest) = (SocketRef::Tcp(self), PollFlags::empty());
            let events = sleep_on(socket, signal_guard, interest, Some(timeout), has_room);
            let mut connection = self.lock_and_take_proxy();
            if connection.link_is(|link| link.kernel.events.contains(PollFlags::IN)) {
                connection.refresh_kernel_state();
            }
            if !events.is_empty() {
                return false;
            }
        }
    }
}
