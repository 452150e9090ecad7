//! Unread ring bytes on their way to a relay.

use rsocket_core::protocol::Piece;

/// What comes before the rest of a socket's TCP stream.
#[derive(Default)]
pub struct Backlog {
    pub ring_bytes: Vec<u8>,
    /// In order. The last is on the ring.
    pub pieces: Vec<Piece>,
}
