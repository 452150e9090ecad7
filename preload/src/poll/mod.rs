//! `poll` and `select` over any mixture of ring sockets and other fds.

pub mod classify;
pub mod select;
pub mod wait;
