//! The two halves. The client half runs the comparison, and asks the server half, over a TCP
//! connection of their own, to start and stop the server of each round.

mod client;
mod protocol;
mod server;

pub use client::RemoteServers;
pub use protocol::{Host, restate_message};
pub use server::serve;
