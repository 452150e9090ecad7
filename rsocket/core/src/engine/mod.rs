//! Runs the stream protocol on a queue pair, and builds the native socket on that. Only [`api`], [`schedule`]
//! and [`wait`] ever sleep: elsewhere, waiting is the caller's job.

pub mod api;
mod control;
mod error;
mod handshake;
pub mod native;
mod resources;
pub mod schedule;
mod send_queue;
mod stream;
mod transport;
pub mod wait;

pub use control::Cursor;
pub use error::{Error, Fault};
pub use handshake::{Handshake, HandshakeProgress};
pub use resources::StreamParams;
pub use stream::{MapError, Stream};
