//! Unread ring bytes on their way to a relay, the process that delivers them through a proxy socket.

use rsocket_core::protocol::Piece;

/// The part of a stream that ends with its last ring byte. The rest is on TCP.
#[derive(Default)]
pub struct Backlog {
    pub ring_bytes: Vec<u8>,
    /// How ring bytes and TCP bytes alternate. The last piece is on the ring.
    pub pieces: Vec<Piece>,
}
