//! A connected stream.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_cm::Id;
use rsocket_verbs::{
    ChannelEvent, CompletionKind, Descriptor, Failure, Freeze, Operation, Payload, PostError,
    RemoteAddress, SendRequest,
};

use super::Fault;
use super::resources::{CURSOR, PEER_CURSOR, Poster, Resources};
use crate::protocol::{Endpoint, GRANT_BYTES, Gather, Inbound, Outbound, Piece, Refused};

/// How far a reader has come on each lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    pub ring: u64,
    pub tcp: u64,
}

/// After any call, [`Self::is_over`] says whether the rings can still be used. What had arrived
/// stays readable in every case.
pub struct Stream {
    endpoint: Endpoint,
    resources: Resources,
    id: Id,
    peer_cursor: RemoteAddress,
    over: bool,
    stopped: bool,
    fault: Option<Fault>,
}

impl Stream {
    pub(super) fn new(
        id: Id,
        resources: Resources,
        endpoint: Endpoint,
        peer_cursor: RemoteAddress,
    ) -> Self {
        Self {
            endpoint,
            resources,
            id,
            peer_cursor,
            over: false,
            stopped: false,
            fault: None,
        }
    }

    #[inline]
    pub fn inbound(&self) -> &Inbound {
        &self.endpoint.inbound
    }

    #[inline]
    pub fn outbound(&self) -> &Outbound {
        &self.endpoint.outbound
    }

    pub fn provider(&self) -> &'static str {
        self.id
            .device()
            .map_or("", |device| device.attributes().provider)
    }

    /// One of the ends has left the rings, or there was a fault.
    #[inline]
    pub fn is_over(&self) -> bool {
        self.over
    }

    pub fn fault(&self) -> Option<Fault> {
        self.fault
    }

    /// Takes in what the peer has sent, and grants what is due. The work is bounded, because
    /// receives are posted again only at the end.
    #[inline]
    pub fn poll(&mut self) {
        let mut receives = 0;
        while self.fault.is_none()
            && !self.stopped
            && let Some(completion) = self.resources.queue.poll()
        {
            receives += 1;
            if let Err(fault) = self.handle(completion.outcome) {
                self.fail(fault);
            }
        }
        if receives > 0 {
            self.over |= self.endpoint.inbound.is_ended();
            if !self.over
                && let Err(error) = self.resources.poster.pair.post_empty_receives(receives)
            {
                self.fail(error.into());
            }
            self.grant();
        }
    }

    #[inline]
    fn handle(&mut self, outcome: Result<CompletionKind, Failure>) -> Result<(), Fault> {
        let CompletionKind::WriteArrived { bytes, immediate } = outcome? else {
            return Err(Failure::BadResponse.into());
        };
        let table = &self.resources.control;
        Ok(self.endpoint.handle(immediate, bytes, |index| {
            let mut slot = [0; GRANT_BYTES];
            // A slot that could not be read stays empty, which is refused.
            let _ = table.memory().read(index * GRANT_BYTES, &mut slot);
            slot
        })?)
    }

    #[cold]
    fn fail(&mut self, fault: Fault) {
        self.over = true;
        self.fault.get_or_insert(fault);
    }

    /// Runs a step of the protocol that writes, unless the stream is over.
    #[inline]
    fn write<T: Default>(
        &mut self,
        step: impl FnOnce(&mut Endpoint, &mut Poster) -> Result<T, Refused>,
    ) -> T {
        if self.over {
            return T::default();
        }
        step(&mut self.endpoint, &mut self.resources.poster).unwrap_or_else(|Refused| {
            self.explain_refusal();
            T::default()
        })
    }

    #[cold]
    fn explain_refusal(&mut self) {
        self.over = true;
        match self.resources.poster.refusal {
            Some(PostError::Frozen) | None => self.poll(),
            Some(error) => self.fail(error.into()),
        }
    }

    #[inline]
    fn grant(&mut self) {
        self.write(|endpoint, poster| endpoint.inbound.grant(poster));
    }

    /// See [`Inbound::offer`].
    pub fn offer(&mut self, tcp_read: u64) {
        self.endpoint.inbound.offer(tcp_read);
        self.grant();
    }

    /// See [`Inbound::go_bulk`].
    pub fn go_bulk(&mut self) {
        self.endpoint.inbound.go_bulk();
        self.grant();
    }

    /// See [`Outbound::send`]. Returns zero if there is no room or the stream is over.
    #[inline]
    pub fn send(&mut self, data: &mut Gather<'_>) -> usize {
        self.write(|endpoint, poster| endpoint.outbound.send(data, poster))
    }

    /// See [`Outbound::mark`].
    pub fn mark(&mut self, tcp_bytes: u64) {
        self.write(|endpoint, poster| endpoint.outbound.mark(tcp_bytes, poster));
    }

    /// See [`Outbound::spill`].
    pub fn spill(&mut self) {
        self.write(|endpoint, poster| endpoint.outbound.spill(poster));
    }

    pub fn shutdown(&mut self) {
        self.write(|endpoint, poster| endpoint.outbound.shutdown(poster));
    }

    /// Copies unread ring bytes, after the first `skip`, and returns how many there were.
    #[inline]
    pub fn peek(&self, skip: usize, into: &mut [u8]) -> usize {
        let mut done = 0;
        while done < into.len() {
            let range = self.endpoint.inbound.readable(skip + done);
            let end = into.len().min(done + range.len());
            if end == done
                || self
                    .resources
                    .ring
                    .memory()
                    .read(range.start, &mut into[done..end])
                    .is_none()
            {
                break;
            }
            done = end;
        }
        done
    }

    /// See [`Inbound::consume`].
    #[inline]
    pub fn consume(&mut self, piece: Piece) {
        let inbound = &mut self.endpoint.inbound;
        inbound.consume(piece);
        let (offset, position) = match piece {
            Piece::Ring(_) => (CURSOR, inbound.received() - inbound.unread() as u64),
            Piece::Tcp(_) => (CURSOR + 8, inbound.lanes().tcp_read()),
        };
        if let Some(word) = self.resources.control.memory().word(offset) {
            word.store(position, Relaxed);
        }
        self.grant();
    }

    /// How far the peer has read, by an RDMA read that works even after its death. `None` once the
    /// peer has frozen, and on a device that would make us wait for the answer.
    pub fn peer_cursor(&mut self) -> Option<Cursor> {
        if self.over || !self.id.device()?.attributes().synchronous {
            return None;
        }
        let control = &self.resources.control;
        let (from, into) = (self.peer_cursor, [control.segment(PEER_CURSOR, 16)]);
        let request = SendRequest::new(Operation::Read { from }, Payload::Segments(&into));
        self.resources.poster.pair.post_send(request).ok()?;
        let word = |offset| Some(control.memory().word(offset)?.load(Relaxed));
        Some(Cursor {
            ring: word(PEER_CURSOR)?,
            tcp: word(PEER_CURSOR + 8)?,
        })
    }

    /// Asks that the peer's next message make [`Self::doorbell`] readable. Poll again afterwards.
    #[inline]
    pub fn arm(&mut self) {
        if self.resources.queue.arm().is_err() {
            self.fail(Failure::Flushed.into());
        }
    }

    /// Also becomes readable, for good, when either end stops or dies.
    pub fn doorbell(&self) -> Option<&Arc<Descriptor>> {
        self.resources.channel.descriptor()
    }

    /// Silences the doorbell. Returns false if the peer has gone.
    pub fn answer_doorbell(&mut self) -> bool {
        matches!(
            self.resources.channel.next_event(),
            Ok(None | Some(ChannelEvent::Completions { .. }))
        )
    }

    /// Leaves both rings. After [`Freeze::Done`], every byte that the peer's `send` accepted has
    /// arrived, and sleepers at both ends have been woken. After [`Freeze::Pending`], poll and call
    /// this again until the peer has answered.
    pub fn stop(&mut self) -> Freeze {
        if self.stopped {
            return Freeze::Done;
        }
        // A peer that refuses this has left already.
        let _ = self.endpoint.outbound.end(&mut self.resources.poster);
        self.over = true;
        let freeze = self.resources.poster.pair.freeze();
        self.poll();
        if freeze == Freeze::Pending && self.fault.is_none() && !self.inbound().is_ended() {
            return Freeze::Pending;
        }
        self.stopped = true;
        // It fails only for an id that was never connected.
        let _ = self.id.disconnect(&mut self.resources.poster.pair);
        Freeze::Done
    }
}
