//! The program's calls on one socket, with Linux's results. This layer takes the socket's lock and
//! does the blocking: it repeats a connection's non-blocking steps, and spins or sleeps between them.
//!
//! Where a function has a `kernel` argument, that makes the program's own system call. The
//! [connection module](crate::connection) defines the terms.

mod blocking;
pub mod control;
pub mod ioctl;
pub mod native;
mod options;
mod receive;
mod send;
mod sleeper;
mod splice;
pub mod sweep;
pub mod tcp_info;

pub use blocking::{Spin, shorten};
pub use options::note_listener_option;
pub use sleeper::{OpenGuard, Sleeper};
