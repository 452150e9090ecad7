//! The sizes of one end of a stream.

use rsocket_cm::PathRecord;

use crate::protocol::Geometry;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub geometry: Geometry,
    /// On a card, the length of the send queue, as far as the card allows.
    pub send_requests: u32,
    /// On a card, the longest write that goes inside its request. More makes every request larger.
    pub inline_bytes: u32,
    /// On a card and in the native dialect, the send buffer: a power of two, and two messages or more.
    pub send_buffer: usize,
    /// How many regions the peer may map, in the native dialect.
    pub mapping_slots: u16,
    /// Room for the regions that this end maps. On shared memory it is address space alone.
    pub mappable_bytes: usize,
    /// The route for a call to take, in place of the one that would be resolved.
    pub path: Option<PathRecord>,
}

impl From<Geometry> for Plan {
    fn from(geometry: Geometry) -> Self {
        Self {
            geometry,
            send_requests: 256,
            inline_bytes: 128,
            send_buffer: super::outbox::LARGE_BUFFER,
            mapping_slots: 0,
            mappable_bytes: 0,
            path: None,
        }
    }
}
