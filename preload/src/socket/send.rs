//! Writing: to the ring while it has room, and to TCP otherwise.

use libc::c_int;
use rsocket_core::engine::Stream;
use rsocket_core::protocol::{Gather, MAX_MESSAGE};
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};

use super::blocking::{partial, time_left};
use super::copying::is_next_message_readable;
use super::link::Link;
use super::{Path, Socket, State, keep_alive};
use crate::fd::Handle;
use crate::runtime::clock::{self, Deadline, MICROSECOND, MILLISECOND, Nanos};
use crate::runtime::lock::Guard;
use crate::runtime::signals::Shield;
use crate::stats::reason::Reason;
use crate::sys::borrow;

/// A longer write goes to TCP in pieces, so that it can move to the ring on the way.
pub const PIECE: usize = 256 << 10;
/// On TCP a longer write would have had to wait, which lets signals and other writers in.
const TCP_HOLDS: usize = 4 << 20;
/// How long a write may wait for the ring while another thread waits for it.
const LONGEST_TURN: Nanos = MILLISECOND;
/// Several times what it takes to copy a message.
const SLOW_POST: Nanos = 8 * MICROSECOND;
/// The most that Linux moves in one call.
pub const LONGEST_CALL: usize = 0x7fff_f000;

pub const HARMLESS_FLAGS: c_int = libc::MSG_DONTWAIT
    | libc::MSG_NOSIGNAL
    | libc::MSG_MORE
    | libc::MSG_EOR
    | libc::MSG_CONFIRM
    | libc::MSG_DONTROUTE
    | libc::MSG_WAITALL
    | libc::MSG_CMSG_CLOEXEC;

/// One write, across its attempts.
struct Request<'a> {
    data: Gather<'a>,
    flags: c_int,
    sent: usize,
    /// Read from the socket when the write first has to wait.
    deadline: Option<Deadline>,
    /// How many of its messages in a row have been slow to post.
    slow_posts: u8,
}

impl Request<'_> {
    fn may_block(&self, state: &mut State) -> bool {
        self.flags & libc::MSG_DONTWAIT == 0 && !state.is_nonblocking()
    }

    /// A reader that shares our core is woken by each message, runs, and sleeps again. Once that
    /// shows, the rest of the write goes in long messages.
    fn send_message(&mut self, link: &mut Link) -> usize {
        if self.data.len() <= MAX_MESSAGE || link.stream.is_on_nic() {
            return link.send(&mut self.data);
        } else if self.slow_posts >= 2 && link.written == link.consulted {
            return link.send_up_to(PIECE, &mut self.data);
        }
        let start = clock::now();
        let sent = link.send(&mut self.data);
        self.slow_posts = match clock::now() - start {
            SLOW_POST.. => self.slow_posts.saturating_add(1),
            _ => 0,
        };
        sent
    }

    /// The room to wait for. A write that one message can hold arrives whole, as on loopback.
    fn needs(&self) -> usize {
        self.whole_or(1)
    }

    fn whole_or(&self, part: usize) -> usize {
        if self.sent + self.data.len() <= MAX_MESSAGE {
            self.data.len()
        } else {
            part
        }
    }
}

impl Handle<Socket> {
    /// `kernel` makes the program's own call.
    #[inline]
    pub fn send(
        &self,
        mut data: Gather<'_>,
        flags: c_int,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        if data.is_empty() && !self.is_native {
            self.lock().check_not_shut(flags)?;
            return kernel();
        }
        if self.is_native {
            return self.send_native(&Shield::raise(), data, flags, 0);
        }
        if flags & libc::MSG_OOB != 0 {
            return self.send_urgent(data.len(), kernel);
        }
        super::reclaim::sweep_if_due();
        let mut state = self.lock();
        if flags & !HARMLESS_FLAGS != 0 {
            state.fall_back_with_unread(Reason::Feature("a special send flag"));
        }
        state.advance(self);
        state.consult_if_due();
        if !state.needs_keep_alive()
            && let Some(link) = state.link()
            && data.len() <= link.stream.room()
            && !link.is_near_spill(data.len())
            && !self.turn.is_held()
            && let sent @ 1.. = link.send(&mut data)
        {
            state.show_counts();
            return Ok(sent);
        }
        state.check_not_shut(flags)?;
        let is_for_kernel = match state.writes_ring() {
            // Linux sends none of a segment that faults, where we might send its start.
            true => !is_next_message_readable(&data),
            false => data.len() <= PIECE || !state.is_hopeful(),
        };
        if is_for_kernel && !state.is_leaving() {
            return self.send_in_kernel(state, kernel);
        }
        let shield = Shield::raise();
        drop(state);
        if data.len() > LONGEST_CALL {
            let parts: Vec<_> = data.parts(LONGEST_CALL).collect();
            return self.send_in_steps(&shield, Gather::vectored(&parts), flags, 0);
        }
        self.send_in_steps(&shield, data, flags, 0)
    }

    /// For a write whose arguments seem wrong. The kernel may take some of its bytes all the same.
    #[cold]
    pub fn send_unchecked(&self, kernel: impl FnOnce() -> Result<usize>) -> Result<usize> {
        if self.is_native {
            return kernel();
        }
        self.send_in_kernel(self.lock(), kernel)
    }

    /// TCP ignores the address of a write, but fails if it cannot be copied. `probe` sends no bytes to it.
    #[cold]
    pub fn check_address(&self, probe: impl FnOnce() -> Result<usize>) -> Result<()> {
        let writes_ring = self.lock().writes_ring();
        match writes_ring.then(probe) {
            // The write itself gives `EPIPE`, with its signal.
            Some(Err(errno)) if errno != Errno::PIPE => Err(errno),
            _ => Ok(()),
        }
    }

    /// Lets the kernel take bytes that we do not hold, after those already on the ring.
    pub(super) fn send_in_kernel(
        &self,
        mut state: Guard<'_, State>,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        state.poll_ring();
        if state.is_leaving() && state.is_nonblocking() && state.update_backpressure() {
            return Err(Errno::AGAIN);
        }
        state.leave_ring(Stream::spill);
        state.kernel_writers += 1;
        drop(state);
        let (result, mut state) = self.call_kernel(kernel, |state| {
            state.kernel_writers = state.kernel_writers.saturating_sub(1)
        });
        state.count_tcp_written(result);
        if result.is_ok() {
            state.hurry(self);
        }
        result
    }

    /// Goes on with a call that has `sent` bytes already, and returns its new total.
    #[inline(never)]
    pub(super) fn send_in_steps(
        &self,
        shield: &Shield,
        data: Gather<'_>,
        flags: c_int,
        sent: usize,
    ) -> Result<usize> {
        if self.is_native {
            return self.send_native(shield, data, flags, sent);
        }
        let request = &mut Request {
            data,
            flags,
            sent,
            deadline: None,
            slow_posts: 0,
        };
        let mut hold = None;
        loop {
            if let Some(result) = self.take_turn(shield, request) {
                return result;
            }
            let deadline = request
                .deadline
                .get_or_insert_with(|| self.lock().send_timeout());
            let timeout = match time_left(shield, deadline, request.sent) {
                Ok(timeout) => timeout,
                Err(errno) => return partial(request.sent, errno),
            };
            hold = hold.or_else(|| self.hold_open());
            let events = self.sleep(shield, PollFlags::OUT, timeout, |_| false);
            if request.sent > 0 && events.intersects(PollFlags::ERR | PollFlags::HUP) {
                // The error is for the next call to find.
                return Ok(request.sent);
            }
        }
    }

    /// Writes until the call is over, or until TCP is full and the call may block.
    fn take_turn(&self, shield: &Shield, request: &mut Request<'_>) -> Option<Result<usize>> {
        // The thread that has the turn may be waiting for the reader.
        if self.turn.is_held()
            && let mut state = self.lock()
            && !request.may_block(&mut state)
            && state.update_backpressure()
        {
            return Some(partial(request.sent, Errno::AGAIN));
        }
        let (mut turn, start) = (Some(self.turn.lock()), clock::now());
        let mut may_wait = true;
        loop {
            let mut state = self.lock();
            state.advance(self);
            state.consult_if_due();
            let avoids_nic_wait = state.is_on_nic() && !request.may_block(&mut state);
            if avoids_nic_wait {
                state.poll_ring();
            }
            if state.needs_keep_alive()
                && !(avoids_nic_wait && state.link().is_some_and(Link::would_spill_wait))
                && let Err(errno) = state.send_keep_alive(request)
            {
                return Some(partial(request.sent, errno));
            }
            let sent = state.send_on_ring(request, avoids_nic_wait);
            if avoids_nic_wait && sent > 0 {
                state.leave_ring_early();
            }
            if request.data.is_empty() {
                return Some(Ok(request.sent));
            }
            let may_block = request.may_block(&mut state);
            if request.sent >= TCP_HOLDS {
                turn.take();
                if may_block && shield.is_signalled() {
                    return Some(Ok(request.sent));
                }
            }
            if sent > 0 {
                may_wait = true;
                continue;
            }
            if !may_block && state.update_backpressure() {
                return Some(partial(request.sent, Errno::AGAIN));
            }
            // TCP would have buffered these bytes, and let the other threads go on.
            may_wait &=
                turn.is_none() || !self.turn.is_contended() || clock::now() - start < LONGEST_TURN;
            may_wait &= may_block && state.writes_ring() && state.kernel_writers == 0;
            may_wait &= state
                .link()
                .is_some_and(|link| link.is_worth_waiting_for(request.needs()));
            if may_wait {
                may_wait = request
                    .deadline
                    .get_or_insert_with(|| state.send_timeout())
                    .left()
                    != Some(0);
            }
            if may_wait {
                drop(state);
                may_wait = self.wait_for_room(shield, request.needs());
                continue;
            }
            let limit = if state.is_hopeful() {
                PIECE
            } else {
                LONGEST_CALL
            };
            match state.send_on_tcp(request, limit, Stream::spill) {
                Ok(()) if request.data.is_empty() => return Some(Ok(request.sent)),
                Ok(()) => may_wait = true,
                Err(Errno::AGAIN) if may_block => return None,
                Err(errno) => return Some(partial(request.sent, errno)),
            }
        }
    }
}

impl State {
    /// Whether the peer has offered its ring, and we may still use it.
    pub(super) fn writes_ring(&mut self) -> bool {
        self.link().is_some_and(|link| link.stream.may_send())
    }

    /// Sends what there is room for, up to a piece, and returns how much that was.
    fn send_on_ring(&mut self, request: &mut Request<'_>, avoids_nic_wait: bool) -> usize {
        self.poll_ring();
        let is_too_large = self.skip_small_ring(|| request.data.len());
        let mut takes_any_room = false;
        if let Some(link) = self.link() {
            if avoids_nic_wait && link.would_spill_wait() {
                takes_any_room = !link.is_backlogged();
            } else if is_too_large || avoids_nic_wait && link.is_near_spill(request.data.len()) {
                return 0;
            }
        }
        let before = request.sent;
        while let Some(link) = self.link()
            && link.stream.room() >= if takes_any_room { 1 } else { request.needs() }
            && !request.data.is_empty()
            && request.sent - before < PIECE
        {
            if link.stream.outbound().needs_mark() {
                self.try_mark();
            }
            let Some(link) = self.link() else { break };
            let sent = request.send_message(link);
            if sent == 0 {
                self.poll_ring();
                break;
            }
            request.sent += sent;
        }
        self.show_counts();
        request.sent - before
    }

    /// Gives TCP the start of a write. A socket that is full has traffic of its own, and is let be.
    #[cold]
    fn send_keep_alive(&mut self, request: &mut Request<'_>) -> Result<()> {
        let limit = request.whole_or(keep_alive::SHARE);
        let result = self.send_on_tcp(request, limit, Stream::detour);
        self.keep_alive.restart();
        result.or_else(|errno| (errno == Errno::AGAIN).then_some(()).ok_or(errno))
    }

    /// Gives TCP up to `limit` bytes, without waiting. `announce` tells the reader of them.
    fn send_on_tcp(
        &mut self,
        request: &mut Request<'_>,
        limit: usize,
        announce: fn(&mut Stream),
    ) -> Result<()> {
        let mut flags = SendFlags::from_bits_retain(request.flags as u32) | SendFlags::DONTWAIT;
        if request.sent > 0 {
            // A write that has moved bytes reports them, and leaves the error to the next call.
            if self.consult().intersects(PollFlags::ERR | PollFlags::HUP) {
                return Err(Errno::PIPE);
            }
            flags |= SendFlags::NOSIGNAL;
        }
        self.leave_ring(announce);
        let parts: Vec<_> = request.data.parts(limit).collect();
        let result = sendmsg(
            borrow(self.fd()),
            &parts,
            &mut SendAncillaryBuffer::default(),
            flags,
        );
        rsocket_sys::fault_point!("spill.written");
        self.count_tcp_written(result);
        request.data.skip(result?);
        request.sent += result?;
        Ok(())
    }

    /// No byte may go to TCP until those on the ring have landed, or it could overtake them.
    pub(super) fn leave_ring(&mut self, announce: fn(&mut Stream)) {
        if let Some(link) = self.link() {
            rsocket_sys::fault_point!("spill.starting");
            announce(&mut link.stream);
            link.let_land();
            rsocket_sys::fault_point!("spill.announced");
            if link.stream.is_over() {
                self.poll_ring();
            }
            self.let_end_land();
        }
    }

    fn count_tcp_written(&mut self, result: Result<usize>) {
        if result.is_err_and(|errno| errno != Errno::AGAIN) && self.link().is_some() {
            // If the connection is over, the next write must not succeed on the ring.
            self.consult();
        }
        let len = result.unwrap_or(0);
        self.counters.tcp_written += len as u64;
        self.show_counts();
        if len > 0 {
            self.keep_alive.restart();
            self.start_run();
        }
        match &mut self.path {
            Path::Tcp(search) if len > 0 => search.note_transfer(len),
            Path::Rings(link) => {
                link.kernel -= PollFlags::OUT;
                link.spill_policy.earn(len);
            }
            _ => {}
        }
    }
}
