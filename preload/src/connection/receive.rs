//! Reading a connection whose bytes may be on its shared ring, on TCP or on both: the two *lanes*.
//!
//! Nothing here waits. The [parent module](super) defines the other terms.

use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net::RecvFlags;

use super::host::Host;
use super::kernel_socket::KernelSocket;
use super::leftover::Unread;
use super::link::Link;
use super::machines::{Life, Owner};
use super::merge::{RingSource, deliver, deliver_ring};
use super::request::{ReceiveRequest, partial};
use super::state::{Connection, Path};
use crate::runtime::signals::catch_truncation;

/// A longer `MSG_WAITALL` is not left to the kernel, where the upgrade could not go on.
pub const LONG_READ: usize = 256 << 10;
/// After any of these, no more bytes will come by TCP.
const ENDED: PollFlags = PollFlags::RDHUP.union(PollFlags::HUP).union(PollFlags::ERR);

impl<H: Host> Connection<H> {
    /// The rings, if the upgrade has no step left to take and nothing else is under way.
    #[inline(always)]
    pub(super) fn fast_link(&mut self) -> Option<&mut Link> {
        match (&mut self.path, &self.owner) {
            (Path::Rings(link), Owner::Sole) if !link.is_offer_pending() => Some(link),
            _ => None,
        }
    }

    /// The fast path, for a read with no flag that changes what it takes. Returns zero to leave the
    /// call to the full path.
    #[inline(always)]
    pub fn try_receive_fast(&mut self, into: &mut [u8]) -> usize {
        let Some(link) = self.fast_link().filter(|link| link.is_tcp_input_idle()) else {
            return 0;
        };
        if link.count_read(into.len()) {
            link.stream.pace_polling();
            link.stream.poll();
        }
        if link.has_control_work() || !link.is_tcp_input_idle() {
            return 0;
        }
        let mut got = 0;
        while link.stream.inbound().unread() > 0
            && let rest @ [_, ..] = &mut into[got..]
            && let Some(len @ 1..) = catch_truncation(|| link.stream.read(rest))
        {
            got += len;
        }
        let received = link.stream.inbound().received();
        self.stats
            .publish_ring_received(|| self.counters.ring_received + received);
        got
    }

    /// Reads what there is. Returns the call's result, unless it must wait for more.
    #[inline(always)]
    pub fn try_receive(&mut self, request: &mut ReceiveRequest<'_>) -> Option<Result<usize>> {
        self.copy_available(request);
        if let Some(result) = request.result() {
            return Some(result);
        }
        self.refresh_kernel_state_if_due();
        if self.link_is(|link| link.is_tcp_input_idle() && link.stream.inbound().unread() == 0) {
            return None;
        }
        self.try_receive_slow(request)
    }

    #[inline(never)]
    fn try_receive_slow(&mut self, request: &mut ReceiveRequest<'_>) -> Option<Result<usize>> {
        if self.life == Life::Closed {
            return Some(partial(request.got, Errno::BADF));
        }
        // The kernel is asked before the copy, so that whatever came before an ending is read before it.
        let (events, socket) = (self.refresh_kernel_state(), self.host.socket());
        if request.got > 0
            && events.contains(PollFlags::PRI)
            && self.unread() == 0
            && socket.is_at_urgent_mark()
        {
            return Some(Ok(request.got));
        }
        self.copy_available(request);
        if let Some(result) = request.result() {
            return Some(result);
        }
        // TCP counts no bytes past an urgent mark, so only its own read can go on from there. That
        // read passes the mark even if nothing follows. A copy that took bytes may have emptied the queue.
        let is_at_urgent_mark = events.intersects(PollFlags::IN | PollFlags::PRI)
            && !self.reads_ring()
            && socket.queued() == 0
            && (request.got == 0 || socket.is_at_urgent_mark());
        if !events.intersects(ENDED) && !is_at_urgent_mark {
            return None;
        }
        if request.got > 0 {
            return Some(Ok(request.got));
        }
        self.receive_ending(request)
    }

    /// Lets the kernel give the end of file, the error, or the bytes that follow an urgent mark.
    fn receive_ending(&mut self, request: &mut ReceiveRequest<'_>) -> Option<Result<usize>> {
        // Bytes are still arriving on both lanes, and the kernel's could overtake the ring's.
        if self.link_is(Link::is_only_read_shut) {
            return Some(Ok(0));
        }
        let (socket, mut received) = (self.host.socket(), Ok(0));
        if request.peeks {
            let mut bytes = vec![0; request.into.room().min(LONG_READ)];
            received = socket.receive(&mut bytes, RecvFlags::PEEK);
            if let Ok(len @ 1..) = received {
                bytes.truncate(len);
                deliver(&mut Unread::before_tcp(bytes), socket, 0, request);
                return Some(partial(request.got, Errno::FAULT));
            }
        } else if let len @ 1.. = request.into.fill(usize::MAX, |buffer| {
            received = socket.receive(buffer, RecvFlags::empty());
            Some(received.unwrap_or(0))
        }) {
            self.count_tcp_read(len);
            request.got += len;
            self.copy_available(request);
            return request.result();
        }
        if received == Ok(0) && std::mem::take(&mut self.ending.owes_reset) {
            return Some(Err(Errno::CONNRESET));
        }
        Some(received).filter(|&received| received != Err(Errno::AGAIN))
    }

    /// Copies the bytes that can be delivered now, and leaves any ending or error to the next read.
    #[inline(always)]
    pub fn copy_available(&mut self, request: &mut ReceiveRequest<'_>) {
        let is_stale = |link: &Link| {
            link.kernel.events.contains(PollFlags::IN) && !link.stream.lanes().expects_tcp()
        };
        if self.link_is(is_stale) {
            self.refresh_kernel_state();
        }
        let has_enough = |link: &mut Link| {
            !link.count_read(request.into.room())
                && !link.has_control_work()
                && link.is_tcp_input_idle()
        };
        if !self.link_mut().is_some_and(has_enough) {
            self.poll_ring();
        }
        let socket = self.host.socket();
        match self.link_mut().filter(|link| link.is_tcp_input_idle()) {
            Some(link) => deliver_ring(&mut link.stream, socket, request),
            None => self.copy_from_both_lanes(request),
        }
        self.publish_counts();
    }

    #[inline(never)]
    fn copy_from_both_lanes(&mut self, request: &mut ReceiveRequest<'_>) {
        let (socket, queued) = (self.host.socket(), self.count_queued_then_poll());
        let copied = match &mut self.path {
            Path::Rings(link) | Path::Leaving(link, _) if link.stream.inbound().is_offering() => {
                deliver(&mut *link.stream, socket, queued, request)
            }
            // TCP is asked under the holders' lock, since another holder may be reading it.
            Path::Draining(left) => {
                left.with_bytes(|bytes| deliver(bytes, socket, socket.queued(), request))
            }
            _ => deliver(&mut Unread::default(), socket, socket.queued(), request),
        };
        if copied.tcp > 0 {
            self.count_tcp_read(copied.tcp);
            self.charge_small_ring();
        }
        self.finish_draining();
    }

    /// Grows, or else gives up, a small ring whose reads from TCP have cost more than it saves.
    fn charge_small_ring(&mut self) {
        if let Some(link) = self.link_mut()
            && link.growth.charge_tcp_read(&link.stream)
        {
            match link.grow::<H>() {
                Ok(()) => link.growth.clear_debt(),
                Err(reason) => self.shed_rings(reason),
            }
        }
    }

    /// Takes the result of a read that the kernel has made alone, and returns the program's.
    pub fn finish_kernel_read(&mut self, result: Result<usize>, peeks: bool) -> Result<usize> {
        match result {
            // A peer that died with our ring bytes unread has sent FIN where TCP would reset.
            Ok(0) if self.has_rings() && self.refresh_kernel_state().contains(PollFlags::ERR) => {
                self.host.socket().take_error()?;
            }
            Ok(0) if std::mem::take(&mut self.ending.owes_reset) => return Err(Errno::CONNRESET),
            Ok(len @ 1..) if !peeks => {
                self.count_tcp_read(len);
                self.upgrade_if_eager();
            }
            _ => {}
        }
        result
    }

    fn count_tcp_read(&mut self, len: usize) {
        self.counters.tcp_read += len as u64;
        self.publish_counts();
        if let Path::Tcp(search) = &mut self.path {
            search.note_transfer(len);
        }
    }

    /// Asks what TCP holds and then polls the ring, in the order that the lanes need. The count is of
    /// use only if the connection is still on its rings afterwards.
    fn count_queued_then_poll(&mut self) -> usize {
        let queued = self.link().map_or(0, |_| self.host.socket().queued());
        match queued {
            0 => self.poll_ring(),
            // Under our `SO_OOBINLINE`, the count may take in an urgent byte.
            _ => _ = self.refresh_kernel_state(),
        }
        queued
    }

    /// The bytes of both lanes that a read could take in order, given that TCP holds `queued`.
    pub fn deliverable(&mut self, queued: usize) -> usize {
        match &mut self.path {
            Path::Tcp(_) => queued,
            Path::Rings(link) | Path::Leaving(link, _) => link.stream.lanes().deliverable(queued),
            Path::Draining(left) => left.with_bytes(|bytes| bytes.lanes().deliverable(queued)),
        }
    }

    /// Polls both lanes, and counts the unread bytes that have arrived.
    pub fn poll_queued_bytes(&mut self) -> usize {
        self.refresh_kernel_state_if_due();
        self.poll_ring();
        if let Some(link) = self.link().filter(|link| link.is_tcp_input_idle()) {
            return link.stream.inbound().unread();
        }
        let mut queued = self.count_queued_then_poll();
        if !self.has_rings() {
            queued = self.host.socket().queued();
        }
        self.deliverable(queued)
    }
}
