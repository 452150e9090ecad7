//! The pages of both ends' large rings. On shared memory each is charged to the end that touches it
//! first, which is the sender, and lasts until both ends have unmapped it unless one of them frees it.

use std::ops::Range;

use rsocket_providers::mapping::discard;
use rsocket_verbs::RemoteAddress;

use super::Stream;
use crate::protocol::{Geometry, Grant};

/// On shared memory an address is an offset in the peer's memfd, and its small ring ends before this.
const SMALL_RING_END: u64 = 16 << 10;

/// The span of the windows that the peer has granted outside its small ring.
#[derive(Default)]
pub struct PeerRing {
    key: u32,
    span: Range<u64>,
}

impl PeerRing {
    pub fn note_window(&mut self, Grant { start, len }: Grant, is_on_nic: bool) {
        let end = start.address.saturating_add(len.into());
        // Small windows that move on through the peer's memory cost as many pages as large ones.
        if len as usize > Geometry::DEFAULT.small_bytes() || !is_on_nic && end > SMALL_RING_END {
            if self.span.is_empty() {
                (self.key, self.span) = (start.key, start.address..end);
            }
            self.span = self.span.start.min(start.address)..self.span.end.max(end);
        }
    }
}

impl Stream {
    /// How much of the peer's memory our writes can touch, beside its small ring. The peer can make it any number.
    #[inline(always)]
    pub fn peer_ring_bytes(&self) -> usize {
        (self.peer_ring.span.end - self.peer_ring.span.start) as usize
    }

    /// On shared memory, how many of the bytes that we sent the peer has yet to read.
    pub fn unread_by_peer(&mut self) -> Option<u64> {
        let cursor = (!self.is_on_nic()).then(|| self.peer_cursor())??;
        self.outbound().sent().checked_sub(cursor.ring)
    }

    /// Frees the pages of the peer's large ring, if it has read them all. Only this end writes there,
    /// so no byte can be on its way.
    pub fn discard_peer_ring(&mut self) {
        let (key, address) = (self.peer_ring.key, self.peer_ring.span.start);
        if let Ok(len @ 1..) = u32::try_from(self.peer_ring_bytes())
            && self.unread_by_peer() == Some(0)
        {
            let pair = &self.resources.poster.pair;
            pair.peer_memory(RemoteAddress { address, key }, len)
                .map(discard);
        }
    }

    /// Frees the pages of our own large ring, with whatever is unread there. It does nothing until the
    /// stream has stopped, after which a write that is still on its way does not count.
    pub fn discard_own_ring(&mut self) {
        if let Some(blocks) = &self.resources.large_blocks
            && self.ending.is_stopped
            && !self.is_on_nic()
        {
            discard(blocks.memory());
        }
    }
}
