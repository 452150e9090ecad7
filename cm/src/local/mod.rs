//! The local back end: ids on one host connect over abstract Unix sockets, and pass their
//! protection domains as memfds. The socket then serves the queue pairs as their doorbell, on which
//! each wakes the other.

pub mod connection;
pub mod listener;
mod message;
mod names;
pub mod permit;
pub mod ports;
mod socket;
mod sys;
mod udp_table;
