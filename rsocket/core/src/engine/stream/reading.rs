//! Reading our ring, and how far the peer has read its own.

use rsocket_sys::prefetch;

use super::Stream;
use crate::engine::Cursor;
use crate::protocol::{Endpoint, Piece};

/// A program that reads a backlog in small pieces finds them fetched from this far ahead.
const READ_AHEAD: usize = 8 * prefetch::LINE;

impl Stream {
    /// Comes before a poll by a reader that wants more than it has. See [`crate::engine::wait::flood`].
    #[inline(always)]
    pub fn prepare_to_read(&mut self) {
        if !self.is_on_nic() {
            let Endpoint {
                inbound, outbound, ..
            } = &self.endpoint;
            self.flood.pace(inbound.messages(), outbound.sent());
        }
    }

    /// Starts to fetch the bytes that a waiting reader will want next. They then cross from the
    /// sender's core along with the news of them, and not after it.
    #[inline]
    pub fn anticipate(&self) {
        if let Some(offset) = self.inbound().read_offset() {
            let (memory, offset) = self.resources.ring_at(offset);
            prefetch::for_reading(memory.as_ptr().wrapping_add(offset));
        }
    }

    /// Copies unread ring bytes, after the first `skip`, and returns how many there were.
    #[inline]
    pub fn peek(&self, skip: usize, into: &mut [u8]) -> usize {
        let mut done = 0;
        while done < into.len() {
            let range = self.endpoint.inbound.readable(skip + done);
            let end = into.len().min(done + range.len());
            let (memory, offset) = self.resources.ring_at(range.start);
            if end == done || memory.read(offset, &mut into[done..end]).is_none() {
                break;
            }
            done = end;
        }
        done
    }

    /// Takes the ring bytes that come next in the stream and lie together, as far as they fit.
    #[inline(always)]
    pub fn read(&mut self, into: &mut [u8]) -> usize {
        let Some(Piece::Ring(run)) = self.inbound().lanes().next(0) else {
            return 0;
        };
        let range = self.inbound().readable(0);
        let len = run.min(range.len()).min(into.len());
        let (memory, offset) = self.resources.ring_at(range.start);
        if range.len() > len + READ_AHEAD {
            prefetch::for_reading(memory.as_ptr().wrapping_add(offset + len + READ_AHEAD));
        }
        if memory.read(offset, &mut into[..len]).is_none() {
            return 0;
        }
        self.consume(Piece::Ring(len));
        len
    }

    /// See [`Inbound::consume`].
    #[inline(always)]
    pub fn consume(&mut self, piece: Piece) {
        let (inbound, control) = (&mut self.endpoint.inbound, &self.resources.poster.control);
        rsocket_sys::fault_point!("receive.copied");
        inbound.consume(piece);
        match piece {
            Piece::Ring(_) => control.set_ring_read(inbound.received() - inbound.unread() as u64),
            Piece::Tcp(_) => control.set_tcp_read(inbound.lanes().tcp_read()),
        }
        rsocket_sys::fault_point!("receive.cursor_stored");
        self.grant();
    }

    /// How far the peer has read, by an RDMA read, which on shared memory works even after its death.
    /// `None` once either end has left. On a card one call asks, and a call after a later poll answers.
    pub fn peer_cursor(&mut self) -> Option<Cursor> {
        if self.over {
            return None;
        }
        if self.report.is_none() && self.reads == 0 {
            self.ask_for_report();
        }
        self.report.take().map(|report| report.cursor)
    }

    pub(super) fn ask_for_report(&mut self) {
        self.report = None;
        let poster = &mut self.resources.poster;
        match (poster.read_report(self.peer_words), poster.card.is_some()) {
            (Ok(()), true) => self.reads += 1,
            (Ok(()), false) => self.report = Some(poster.control.peer_report()),
            (Err(error), true) => self.fail(error.into()),
            // The peer has frozen.
            (Err(_), false) => {}
        }
    }
}
