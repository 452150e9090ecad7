//! Native mode: the program's TCP sockets become native sockets, which live in the RDMA port space alone.
//!
//! The state machine is [`rsocket_core::engine::native`], which the Rust and C APIs use too. This module
//! adds what a preloaded library needs: the program's fd, its epoll sets, and `fork`. That fd is a TCP
//! socket that is never bound or connected. It keeps the flags and options, and a call that misses the
//! hooks fails on it.

mod alarm;
mod fork;
mod lifecycle;
mod state;
mod waiting;

pub use fork::Fork;
pub use state::{NativeModeSocket, NativeState};
