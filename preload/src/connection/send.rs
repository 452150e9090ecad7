//! Writing: to the peer's ring while that has room, and to TCP otherwise.
//!
//! Nothing here sleeps on the reader. Where a write must wait, a step tells its caller what for. The
//! [parent module](super) defines the terms.
//!
//! A stateful firewall or NAT forgets a flow that it does not see, and a new rule cannot stop one. So
//! the first write after a second of silence on TCP goes there, as a *keep-alive*. The reader cannot
//! pass those bytes until they arrive, so TCP's own time-outs apply to the ring too.

use libc::c_int;
use rsocket_core::engine::Stream;
use rsocket_core::protocol::{Gather, MAX_MESSAGE};
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net::SendFlags;
use rustix::net::sockopt::Timeout;

use super::host::Host;
use super::kernel_socket::KernelSocket;
use super::link::{self, Link, NIC_RECHECK, RoomWait, is_near_spill, would_spill_wait};
use super::request::{SendRequest, partial};
use super::ring_totals::KEEP_ALIVE_PERIOD;
use super::scatter::LONGEST_CALL;
use super::state::{Connection, Path};
use crate::runtime::clock::{MICROSECOND, Nanos};

/// A longer write goes to TCP in pieces of this size, so that it can move to the ring on the way.
pub const PIECE: usize = 256 << 10;
/// Several times what it takes to copy a message.
const SLOW_POST: Nanos = 8 * MICROSECOND;
/// What a write that need not arrive whole gives to TCP as a keep-alive. It fits one segment.
const KEEP_ALIVE_BYTES: usize = 1 << 10;
/// How many writes in a row may find that a keep-alive's announcement is still crossing the NIC.
const MAX_DETOURS: u8 = 16;

/// How a write goes on after its first attempt.
pub enum SendStart {
    Sent(usize),
    /// Writing is shut down, though the kernel has yet to be told.
    Shut,
    /// By the program's own system call.
    InKernel,
    /// By [`Connection::send_to_ring`] and [`Connection::handle_full_ring`] in turn.
    InSteps,
}

/// What a write does next, after the ring has had no room for it.
pub enum WhenFull {
    Return(Result<usize>),
    /// TCP has taken some of it.
    Retry,
    WaitForRing,
    WaitForTcp,
}

pub enum RoomCheck {
    HasRoom,
    Sleep(Nanos),
    GiveUp,
}

impl<H: Host> Connection<H> {
    /// The fast path: sends all of `bytes` or nothing, and only if the full path would have done the same.
    #[inline(always)]
    pub fn try_send_fast(&mut self, bytes: &[u8]) -> bool {
        let Some(link) = self.fast_link() else {
            return false;
        };
        let is_sent = link.sender.last_write == H::tick() && link.send_short(bytes);
        if is_sent {
            link.sender.spill_policy.earn(bytes.len());
            let sent = link.stream.outbound().sent();
            let total = || self.counters.ring_sent + sent;
            self.stats.publish_ring_sent(total);
        }
        is_sent
    }

    /// The first attempt of a write. `is_interleaved` says that another thread is in the middle of one.
    #[inline]
    pub fn start_send(&mut self, data: &mut Gather<'_>, is_interleaved: bool) -> SendStart {
        self.advance_upgrade();
        self.refresh_kernel_state_if_due();
        if !self.needs_keep_alive()
            && let Some(link) = self.link_mut()
            && data.len() <= link.stream.room()
            && !is_near_spill(&link.stream, data.len())
            && !is_interleaved
            && let sent @ 1.. = link.send(data)
        {
            self.publish_counts();
            return SendStart::Sent(sent);
        }
        let is_for_kernel = match self.writes_ring() {
            // Linux sends none of a segment that faults, where we might send its start.
            true => !link::is_next_message_readable(data),
            false => data.len() <= PIECE || !self.may_upgrade(),
        };
        if self.owes_fin() {
            SendStart::Shut
        } else if is_for_kernel && !self.is_leaving() {
            SendStart::InKernel
        } else {
            SendStart::InSteps
        }
    }

    #[inline]
    pub fn owes_fin(&self) -> bool {
        self.link_is(|link| link.shutdown.owes_fin())
    }

    /// Call this before the kernel takes bytes that we never hold, and decrement `kernel_writers` afterwards.
    pub fn begin_kernel_write(&mut self) -> Result<()> {
        self.poll_ring();
        if self.is_leaving() && self.is_nonblocking() && self.update_backpressure() {
            return Err(Errno::AGAIN);
        }
        self.switch_to_tcp(Stream::spill);
        self.calls.kernel_writers += 1;
        Ok(())
    }

    pub fn may_block(&mut self, flags: c_int) -> bool {
        flags & libc::MSG_DONTWAIT == 0 && !self.is_nonblocking()
    }

    /// Sends any keep-alive, and then what the ring has room for, up to a [`PIECE`]. Returns what the ring took.
    pub fn send_to_ring(&mut self, request: &mut SendRequest<'_>) -> Result<usize> {
        self.advance_upgrade();
        self.refresh_kernel_state_if_due();
        // On a NIC a byte for TCP waits for those before it to be acknowledged, which a non-blocking call must not.
        let must_not_wait = self.is_on_nic() && !self.may_block(request.flags);
        if must_not_wait {
            self.poll_ring();
        }
        let would_wait = |link: &mut Link| would_spill_wait(&mut link.stream);
        if self.needs_keep_alive() && !(must_not_wait && self.link_mut().is_some_and(would_wait)) {
            self.send_keep_alive(request)?;
        }
        let sent = self.fill_ring(request, must_not_wait);
        if must_not_wait && sent > 0 {
            self.announce_tcp_early();
        }
        Ok(sent)
    }

    fn fill_ring(&mut self, request: &mut SendRequest<'_>, must_not_wait: bool) -> usize {
        self.poll_ring();
        let is_too_large = self.bypasses_small_ring(|| request.data.len());
        let mut takes_any_room = false;
        if let Some(Link { stream, .. }) = self.link_mut() {
            if must_not_wait && would_spill_wait(stream) {
                takes_any_room = !link::is_backlogged(stream);
            } else if is_too_large || must_not_wait && is_near_spill(stream, request.data.len()) {
                return 0;
            }
        }
        let before = request.sent;
        while let Some(link) = self.link()
            && let room = link.stream.room()
            && (room >= request.needed_room() || takes_any_room && room > 0)
            && !request.data.is_empty()
            && request.sent - before < PIECE
        {
            if link.stream.outbound().needs_mark() {
                self.try_mark();
            }
            match self.link_mut().map(|link| send_message::<H>(link, request)) {
                Some(sent @ 1..) => request.sent += sent,
                _ => {
                    self.poll_ring();
                    break;
                }
            }
        }
        self.publish_counts();
        request.sent - before
    }

    /// Whether a write of `len` bytes is too large for a small ring. One a second goes there all the
    /// same, so that its spill asks for a large ring. Poll the ring first.
    pub fn bypasses_small_ring(&mut self, len: impl FnOnce() -> usize) -> bool {
        let Some(link) = self.link_mut().filter(|link| link.stream.may_send()) else {
            return false;
        };
        let outbound = link.stream.outbound();
        if outbound.is_ring_large() || !outbound.has_credit() || len() <= outbound.room() {
            return false;
        }
        let asks_for_growth =
            !outbound.is_running_low(0) && link.growth.take_request(link.kernel.tick);
        if asks_for_growth {
            // Only a sender that is on the ring can spill.
            self.try_mark();
        }
        !asks_for_growth
    }

    /// Refuses the write, has it wait for the reader if `may_wait`, or spills it to TCP.
    pub fn handle_full_ring(&mut self, request: &mut SendRequest<'_>, may_wait: bool) -> WhenFull {
        let may_block = self.may_block(request.flags);
        if !may_block && self.update_backpressure() {
            return WhenFull::Return(partial(request.sent, Errno::AGAIN));
        }
        if may_wait
            && may_block
            && self.writes_ring()
            && self.calls.kernel_writers == 0
            && self.link_is(|link| link::is_worth_waiting_for(&link.stream, request.needed_room()))
            && let deadline = (request.deadline).get_or_insert_with(|| self.timeout(Timeout::Send))
            && deadline.left() != Some(0)
        {
            return WhenFull::WaitForRing;
        }
        let may_upgrade = self.may_upgrade();
        let limit = if may_upgrade { PIECE } else { LONGEST_CALL };
        match self.send_on_tcp(request, limit, Stream::spill) {
            Ok(()) if request.data.is_empty() => WhenFull::Return(Ok(request.sent)),
            Ok(()) => WhenFull::Retry,
            Err(Errno::AGAIN) if may_block => WhenFull::WaitForTcp,
            Err(errno) => WhenFull::Return(partial(request.sent, errno)),
        }
    }

    /// Polls the ring, and says whether a wait for `needed` bytes of room is over.
    pub fn poll_for_room(&mut self, needed: usize) -> bool {
        self.poll_ring();
        !self.writes_ring() || self.link_is(|link| link.stream.room() >= needed)
    }

    /// One step of a blocking write's wait for room. `may_extend` lets it go on while the reader keeps up.
    pub fn check_room(&mut self, wait: &mut RoomWait, may_extend: bool) -> RoomCheck {
        let (now, has_room) = (H::now(), self.poll_for_room(wait.needed));
        let tcp_written = self.counters.tcp_written;
        let Some(Link { stream, sender, .. }) = self.link_mut() else {
            return RoomCheck::GiveUp;
        };
        if has_room {
            sender.spill_policy.got_room(wait.waited(now));
            return RoomCheck::HasRoom;
        }
        let policy = &mut sender.spill_policy;
        let sleep = wait.next_sleep(stream, policy, tcp_written, now, may_extend);
        sleep.map_or(RoomCheck::GiveUp, RoomCheck::Sleep)
    }

    /// Whether a non-blocking write that finds no room must give `EAGAIN`. Poll the ring first.
    #[inline]
    pub fn update_backpressure(&mut self) -> bool {
        let is_short = |link: &Link| link::is_short_of_room(&link.stream);
        (self.send_blocked_until.is_some() || self.link_is(is_short)) && self.apply_backpressure()
    }

    #[inline(never)]
    fn apply_backpressure(&mut self) -> bool {
        let (was_blocked, now) = (self.send_blocked_until.is_some(), H::now());
        // Until we have offered our own ring, the program's waits go straight to the kernel.
        let may_refuse = self.reads_ring() && self.calls.kernel_writers == 0;
        let blocked_for = match &mut self.path {
            Path::Rings(link) if may_refuse && link.stream.may_send() => {
                let Link { stream, sender, .. } = &mut **link;
                let (policy, tcp_written) = (&mut sender.spill_policy, self.counters.tcp_written);
                (sender.backpressure).blocked_for(stream, policy, tcp_written, now, was_blocked)
            }
            _ => (may_refuse && self.is_end_in_flight() && !self.owes_fin()).then_some(NIC_RECHECK),
        };
        self.send_blocked_until = blocked_for.map(|time| now + time);
        match (was_blocked, blocked_for.is_some()) {
            (false, true) => self.host.notify_sets(PollFlags::empty()),
            (true, false) => self.host.notify_sets(PollFlags::OUT),
            _ => {}
        }
        blocked_for.is_some()
    }

    /// Set if the last [`Self::readiness`] withheld `OUT`. The kernel will not end that, so a wait for
    /// output must listen to the doorbell, and poll again at this time.
    #[inline]
    pub fn send_blocked_until(&self) -> Option<Nanos> {
        self.send_blocked_until
    }

    /// Whether the next write must go by TCP. Refresh the kernel's state first, which reads the clock.
    #[inline]
    pub fn needs_keep_alive(&self) -> bool {
        self.link_is(|link| link.kernel.tick >= self.last_tcp_write + KEEP_ALIVE_PERIOD)
            && self.writes_ring()
    }

    /// Gives TCP the start of a write. A socket that is full has traffic of its own, and needs none.
    #[cold]
    fn send_keep_alive(&mut self, request: &mut SendRequest<'_>) -> Result<()> {
        let limit = request.whole_or(KEEP_ALIVE_BYTES);
        let result = self.send_on_tcp(request, limit, Stream::detour);
        self.last_tcp_write = H::tick();
        result.or_else(|errno| (errno == Errno::AGAIN).then_some(()).ok_or(errno))
    }

    /// After a non-blocking write on a NIC: announces now that the next write will use TCP, so that
    /// the round trip is over by then. A write that comes sooner returns to the ring.
    fn announce_tcp_early(&mut self) {
        let needs_keep_alive = self.needs_keep_alive();
        let Some(link) = self.link_mut() else { return };
        if is_near_spill(&link.stream, 0) {
            link.stream.spill();
        } else if !needs_keep_alive {
            link.sender.detours = 0;
        } else if link.sender.detours < MAX_DETOURS {
            link.sender.detours += 1;
            link.stream.detour();
        } else {
            self.last_tcp_write = H::tick();
        }
    }

    /// Gives TCP up to `limit` bytes, without waiting. `announce` tells the reader of them.
    fn send_on_tcp(
        &mut self,
        request: &mut SendRequest<'_>,
        limit: usize,
        announce: fn(&mut Stream),
    ) -> Result<()> {
        let mut flags = SendFlags::from_bits_retain(request.flags as u32);
        if request.sent > 0 {
            // A write that has moved bytes reports them, and leaves the error to the next call.
            let events = self.refresh_kernel_state();
            if events.intersects(PollFlags::ERR | PollFlags::HUP) {
                return Err(Errno::PIPE);
            }
            flags |= SendFlags::NOSIGNAL;
        }
        self.switch_to_tcp(announce);
        let parts: Vec<_> = request.data.parts(limit).collect();
        let result = self.host.socket().send(&parts, flags);
        rsocket_sys::fault_point!("spill.written");
        self.count_tcp_written(result);
        request.data.skip(result?);
        request.sent += result?;
        Ok(())
    }

    /// Tells the reader that TCP bytes follow, and waits until they could not overtake the ring's.
    pub fn switch_to_tcp(&mut self, announce: fn(&mut Stream)) {
        let Some(link) = self.link_mut() else { return };
        rsocket_sys::fault_point!("spill.starting");
        announce(&mut link.stream);
        link.await_ack();
        rsocket_sys::fault_point!("spill.announced");
        if link.stream.is_over() {
            self.poll_ring();
        }
        self.await_end_ack();
    }

    pub fn count_tcp_written(&mut self, result: Result<usize>) {
        if result.is_err_and(|errno| errno != Errno::AGAIN) && self.has_rings() {
            // If the connection is over, the next write must not succeed on the ring.
            self.refresh_kernel_state();
        }
        let len = result.unwrap_or(0);
        self.counters.tcp_written += len as u64;
        self.publish_counts();
        if len > 0 {
            self.last_tcp_write = H::tick();
            let on_ring = self.link().map_or(0, |link| link.stream.outbound().sent());
            self.history.start_run(on_ring, self.counters.tcp_written);
        }
        match &mut self.path {
            Path::Tcp(search) if len > 0 => search.note_transfer(len),
            Path::Rings(link) | Path::Leaving(link, _) => {
                link.kernel.events -= PollFlags::OUT;
                link.sender.spill_policy.earn(len);
            }
            _ => {}
        }
    }
}

/// A reader that shares our core is woken by each message, runs, and sleeps again, which makes posts
/// slow. Once that shows, the rest of the write goes in long messages.
fn send_message<H: Host>(link: &mut Link, request: &mut SendRequest<'_>) -> usize {
    if request.data.len() <= MAX_MESSAGE || link.stream.is_on_nic() {
        return link.send(&mut request.data);
    } else if request.slow_posts >= 2 && link.sender.last_write == link.kernel.tick {
        return link.send_up_to(PIECE, &mut request.data);
    }
    let start = H::now();
    let sent = link.send(&mut request.data);
    let is_slow = H::now() - start >= SLOW_POST;
    request.slow_posts = request.slow_posts.saturating_add(1) * u8::from(is_slow);
    sent
}
