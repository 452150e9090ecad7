//! Sockets that other processes hold too: how to count those holders, and how a reader that the hooks
//! cannot follow gets unread ring bytes.

pub mod holders;
pub mod relay;
pub mod withhold;
