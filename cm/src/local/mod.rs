//! The local back end: ids on one host meet on abstract Unix sockets, and pass their protection
//! domains as descriptors. The socket then serves the queue pairs as their doorbell.

mod connection;
mod link;
mod listener;
mod message;
mod names;
mod permit;
pub(crate) mod ports;
mod sys;
mod udp_table;

pub(crate) use connection::Connection;
pub(crate) use listener::Listener;
pub use permit::Permit;
