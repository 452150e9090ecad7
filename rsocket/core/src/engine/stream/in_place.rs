//! Sending and receiving in the rings' own memory, in the native dialect.

use rsocket_verbs::{Failure, Window};

use super::Stream;

impl Stream {
    /// Room for up to `most` bytes of the next message: in the peer's ring, or in a card's send
    /// buffer. It needs [`Self::room`]. No other data may be sent until it is committed or given up.
    #[inline]
    pub fn reserve(&mut self, most: usize) -> Option<Window<'_>> {
        let (to, room) = self.outbound().next_window()?;
        let len = most.min(room);
        if self.resources.poster.vacancy(to, len).is_none() {
            // The peer has left, or has granted a window that it does not have.
            self.poll();
            if !self.over {
                self.fail(Failure::RemoteAccess.into());
            }
        }
        self.resources.poster.vacancy(to, len)
    }

    /// Sends the first `len` bytes of the reservation. Returns false if the stream is over.
    #[inline]
    pub fn commit(&mut self, len: usize) -> bool {
        self.write(|endpoint, poster| {
            let Some((to, _)) = endpoint.outbound.next_window() else {
                return Ok(false);
            };
            poster.commit(to, len)?;
            endpoint.outbound.note_sent(len);
            Ok(true)
        })
    }

    /// The first unread bytes that lie together.
    #[inline]
    pub fn unread_bytes(&self) -> Option<Window<'_>> {
        let range = self.inbound().readable(0);
        let (memory, offset) = self.resources.ring_at(range.start);
        memory.slice(offset, range.len())
    }
}
