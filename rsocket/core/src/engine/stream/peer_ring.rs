//! Tracks how much of the peer's memory its windows cover, so that the sender can budget for those
//! pages and free them.
//!
//! On shared memory each page of a ring is charged to the end that touches it first, which is the
//! sender, and lasts until both ends have unmapped it unless one of them frees it.

use std::ops::Range;

use crate::protocol::{Geometry, Grant};

/// On shared memory an address is an offset in the peer's memfd, and its small ring ends before this.
const SMALL_RING_END: u64 = 16 << 10;

/// The span of the windows that the peer has granted outside its small ring.
#[derive(Default)]
pub struct PeerRing {
    pub key: u32,
    pub span: Range<u64>,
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
