//! The sizes of the ring, queues and buffers of one end of a stream, which are chosen before it connects.

use rsocket_cm::PathRecord;

use super::send_queue::LARGE_BUFFER;
use crate::protocol::Geometry;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamParams {
    pub geometry: Geometry,
    /// On a NIC, the length of the send queue, as far as the NIC allows.
    pub send_requests: u32,
    /// On a NIC, the longest write that goes inside its request. More makes every request larger.
    pub inline_bytes: u32,
    /// On a NIC and in the native dialect, the send buffer: a power of two, and two messages or more.
    pub send_buffer: usize,
    /// How many regions the peer may map, in the native dialect.
    pub mapping_slots: u16,
    /// Room for the regions that this end maps. On shared memory it is address space alone.
    pub mappable_bytes: usize,
    /// The route to connect by, in place of the one that would be resolved.
    pub path: Option<PathRecord>,
}

impl From<Geometry> for StreamParams {
    fn from(geometry: Geometry) -> Self {
        Self {
            geometry,
            send_requests: 256,
            inline_bytes: 128,
            send_buffer: LARGE_BUFFER,
            mapping_slots: 0,
            mappable_bytes: 0,
            path: None,
        }
    }
}
