//! The stream protocol, with no I/O, clock or lock: version 1 of librdmacm's rsocket protocol, and
//! our extension that lets a stream move between RDMA and a TCP connection.
//!
//! Each end has a receive *ring*. The reader grants *windows* of it by writing their addresses into
//! the sender's table of slots, and *credits*, each good for one message. The sender RDMA-writes into
//! the windows, and the immediate data of its last write says how many bytes came.
//!
//! Beside TCP the stream has two *lanes*, the ring and TCP. A *mark* message moves the sender onto
//! the ring, and a *spill* moves it back. [`Endpoint`] is the place to start reading.

pub mod auth;
mod endpoint;
mod gather;
mod hello;
mod inbound;
pub mod key;
mod lanes;
mod mappings;
mod message;
mod outbound;
mod ring;
pub mod secret;
mod staging;
mod transport;

pub use endpoint::Endpoint;
pub use gather::Gather;
pub use hello::{
    CONTROL_RECEIVES, GRANT_BYTES, Grant, Hello, MAPPING_BYTES, SLOTS, control_words_offset,
};
pub use inbound::Inbound;
pub use lanes::{Lanes, Piece};
pub use mappings::{Mapping, Mappings};
pub use message::{Dialect, MAX_MESSAGE, Message, Violation};
pub use outbound::Outbound;
pub use ring::Geometry;
pub use staging::{STAGING_BYTES, STAGING_HEADER, StagingReader, StagingWriter};
pub use transport::{Refused, Transport, Written};
