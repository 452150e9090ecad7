//! The local back end: ids on one host meet on abstract Unix sockets, and pass their protection
//! domains as descriptors. The socket then serves the queue pairs as their doorbell.

pub(crate) mod link;
pub(crate) mod listener;
pub(crate) mod message;
pub(crate) mod names;
pub(crate) mod ports;
mod sys;
