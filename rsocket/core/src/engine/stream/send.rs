//! Writing to a [`Stream`]: data, copied or in place; the messages that move the stream between the ring
//! and TCP; and writes to the peer's mapped regions. [`crate::protocol`] defines marks and spills.

use rsocket_providers::discard_pages;
use rsocket_sys::clock::Nanos;
use rsocket_verbs::{Failure, Operation, Payload, RemoteAddress, SendRequest, Window};

use super::state::Stream;
use crate::engine::control::{ARRIVAL, Cursor};
use crate::engine::send_queue::Position;
use crate::engine::transport::QpTransport;
use crate::protocol::{Gather, Message, Outbound, Transport, Written};

impl Stream {
    /// Beside TCP, the first call on a new stream: sends a shutdown if `is_shut`, or else on a NIC a
    /// keep-alive. Until then the stream can be dropped with no harm to the peer.
    pub fn send_first_message(&mut self, is_shut: bool) {
        if is_shut {
            self.shutdown();
        } else if self.is_on_nic() {
            let keep_alive = Some(Message::KeepAlive);
            self.write(|_, transport| transport.write(RemoteAddress::default(), &[], keep_alive));
        }
    }

    /// Whether the peer has offered its ring, and we may still use it.
    #[inline]
    pub fn may_send(&self) -> bool {
        self.is_acked_by_peer && self.outbound().is_granted() && self.outbound().is_open()
    }

    /// How much the next message can carry.
    #[inline]
    pub fn room(&self) -> usize {
        if !self.is_acked_by_peer {
            return 0;
        }
        self.outbound().room().min(self.resources.transport.room())
    }

    /// Sends one message from the front of `data`, and returns its length. Zero if there is no room
    /// or the stream is over.
    #[inline(never)]
    pub fn send(&mut self, data: &mut Gather<'_>) -> usize {
        let sent = self.write(|endpoint, transport| endpoint.outbound.send(data, transport));
        rsocket_sys::fault_point!("send.committed");
        sent
    }

    /// As [`Self::send`], on shared memory alone, for a longer message of up to `most` bytes.
    pub fn send_up_to(&mut self, most: usize, data: &mut Gather<'_>) -> usize {
        self.write(|endpoint, transport| endpoint.outbound.send_up_to(most, data, transport))
    }

    /// The fast path of [`Self::send`]: sends all of `bytes`, or nothing and returns false.
    #[inline(always)]
    pub fn send_short(&mut self, bytes: &[u8]) -> bool {
        let is_sent = self.is_acked_by_peer
            && self.write(|endpoint, transport| endpoint.outbound.send_short(bytes, transport));
        if is_sent {
            rsocket_sys::fault_point!("send.committed");
        }
        is_sent
    }

    /// For a send without a copy, in the native dialect: memory for up to `most` bytes of the next
    /// message, in the peer's ring or a NIC's send buffer. Needs [`Self::room`]. No other data may be
    /// sent until the reservation is committed or given up.
    #[inline]
    pub fn reserve(&mut self, most: usize) -> Option<Window<'_>> {
        let (to, room) = self.outbound().next_window()?;
        let len = most.min(room);
        if self.resources.transport.free_space(to, len).is_none() {
            // The peer has left, or has granted a window that it does not have.
            self.poll();
            if !self.over {
                self.fail(Failure::RemoteAccess.into());
            }
        }
        self.resources.transport.free_space(to, len)
    }

    /// Sends the first `len` bytes of the reservation. Returns false if the stream is over.
    #[inline]
    pub fn commit(&mut self, len: usize) -> bool {
        self.write(|endpoint, transport| {
            let Some((to, _)) = endpoint.outbound.next_window() else {
                return Ok(false);
            };
            transport.commit(to, len)?;
            endpoint.outbound.note_sent(len);
            Ok(true)
        })
    }

    /// Moves the stream onto the ring, after `tcp_bytes` in all on TCP. Needs [`Self::room`].
    pub fn mark(&mut self, tcp_bytes: u64) {
        if self.is_acked_by_peer {
            self.write(|endpoint, transport| endpoint.outbound.mark(tcp_bytes, transport));
        }
    }

    /// Moves the stream to TCP because the ring is full. No byte may go there until
    /// [`Self::is_control_acked`].
    pub fn spill(&mut self) {
        self.post_control(Outbound::spill);
    }

    /// As [`Self::spill`], and reports an urgent byte at this TCP offset.
    pub fn announce_urgent(&mut self, offset: u64) {
        self.post_control(|outbound, transport| outbound.urgent(offset, transport));
    }

    /// As [`Self::spill`], but does not ask for a larger ring.
    pub fn detour(&mut self) {
        self.post_control(Outbound::detour);
    }

    /// Tells the peer that no more data follows. FIN may not go on TCP until
    /// [`Self::is_control_acked`].
    pub fn shutdown(&mut self) {
        self.post_control(Outbound::shutdown);
    }

    /// Runs a step that may post a control message, whose acknowledgement [`Self::is_control_acked`]
    /// then reports.
    fn post_control(&mut self, step: impl FnOnce(&mut Outbound, &mut QpTransport) -> Written) {
        let before = self.position();
        self.write(|endpoint, transport| step(&mut endpoint.outbound, transport));
        if self.position() != before {
            self.closing.unacked_control = self.position();
        }
    }

    /// The end of a NIC's send queue.
    pub(super) fn position(&self) -> Option<Position> {
        Some(self.resources.transport.nic.as_ref()?.posted())
    }

    /// On shared memory, writes the time into the peer's memory, for its [`Self::last_arrival`]. Call
    /// this before the first data of each clock tick, so that the time never lags the data.
    pub fn send_timestamp(&mut self, tick: Nanos) {
        if !self.is_on_nic() {
            let to = self.peer_control.offset(ARRIVAL as u64);
            self.write(|_, transport| transport.write_without_message(to, &tick.to_le_bytes()));
        }
    }

    /// Whether [`Self::write_mapped`] can take a byte, whichever region it is for.
    #[inline]
    pub fn may_write_mapped(&self) -> bool {
        let mapped = self.mapped.as_ref();
        mapped.is_some_and(|mapped| mapped.may_write(self.outbound(), &self.resources.transport))
    }

    /// Writes to the peer's region at `offset`, as much as fits at once. `None` if there is no such region.
    #[inline]
    pub fn write_mapped(&mut self, offset: u64, bytes: &[u8]) -> Option<usize> {
        let mapped = self.mapped.as_mut()?;
        let target = mapped.mappings.find_target(offset)?;
        if self.over {
            return Some(0);
        }
        let (outbound, transport) = (&mut self.endpoint.outbound, &mut self.resources.transport);
        let written = mapped.write(target, bytes, outbound, transport);
        Some(self.unless_refused(written))
    }

    /// How far the peer has read, by an RDMA read, which on shared memory works even after the peer's
    /// death. `None` once either end has left. On a NIC one call posts the read, and a call after a
    /// later poll returns the result.
    pub fn fetch_peer_cursor(&mut self) -> Option<Cursor> {
        if self.over {
            return None;
        }
        if self.report.is_none() && self.reads == 0 {
            self.post_report_read();
        }
        self.report.take().map(|report| report.cursor)
    }

    /// Posts an RDMA read of the peer's *report*: how far it has read, and how much it has posted.
    /// On a NIC the result is there once the read has completed, and otherwise at once.
    pub(super) fn post_report_read(&mut self) {
        self.report = None;
        let transport = &mut self.resources.transport;
        let (from, into) = (self.peer_control, [transport.control.report_buffer()]);
        let request = SendRequest::new(Operation::Read { from }, Payload::Segments(&into));
        if let Some(nic) = &mut transport.nic {
            match nic.post(&mut transport.pair, request, true) {
                Ok(()) => self.reads += 1,
                Err(error) => self.fail(error.into()),
            }
        } else if transport.pair.post_send(request).is_ok() {
            // The post fails only if the peer has frozen.
            self.report = Some(transport.control.peer_report());
        }
    }

    /// How much of the peer's memory our writes can touch, beside its small ring. A hostile peer can
    /// make this any number.
    #[inline(always)]
    pub fn peer_ring_bytes(&self) -> usize {
        (self.peer_ring.span.end - self.peer_ring.span.start) as usize
    }

    /// On shared memory, reads the peer's cursor to find how many of our bytes it has yet to read.
    pub fn fetch_unread_by_peer(&mut self) -> Option<u64> {
        let cursor = (!self.is_on_nic()).then(|| self.fetch_peer_cursor())??;
        self.outbound().sent().checked_sub(cursor.ring)
    }

    /// Frees the pages of the peer's large ring, if it has read them all. Only this end writes there,
    /// so no byte can be on its way.
    pub fn discard_peer_ring(&mut self) {
        let (key, address) = (self.peer_ring.key, self.peer_ring.span.start);
        if let Ok(len @ 1..) = u32::try_from(self.peer_ring_bytes())
            && self.fetch_unread_by_peer() == Some(0)
        {
            let pair = &self.resources.transport.pair;
            pair.peer_memory(RemoteAddress { address, key }, len)
                .map(discard_pages);
        }
    }
}
