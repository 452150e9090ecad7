//! The statistics that a preloaded process publishes, for `rsocket ss` and `rsocket run --summary`.
//!
//! A busy socket has a [`Record`] on its process's [`Board`], a shared memfd which only those who may
//! open that process's fds can reach. What holds for a whole process, which may have no board, is a
//! [`ProcessFlag`]. Updating a record takes no system call.

mod board;
pub mod diag;
mod flag;
mod record;

pub use board::{BOARD_NAME, Board, BoardError, ClaimedRecord};
pub use flag::{FlagGuard, NOT_BUSY, ProcessFlag, UNSEEN_CALLS};
pub use record::{Counts, FallbackCause, Record, SocketStatus};

/// The process name of a relay, whose sockets `rsocket ss` shows under the program that they serve.
pub const RELAY: &std::ffi::CStr = c"rsocket-relay";
