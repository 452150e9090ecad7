//! A connected byte stream: the [protocol](crate::protocol) running on one queue pair.

mod close;
mod events;
mod mapped;
mod receive;
mod send;
mod state;

pub use mapped::MapError;
pub use state::Stream;
