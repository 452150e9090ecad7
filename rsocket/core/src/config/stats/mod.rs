//! What a preloaded process shows of its sockets, for `rsocket ss` and `rsocket run --summary`.
//!
//! A busy socket has a [`Record`] on its process's [`Board`], which only those who may open that
//! process's descriptors can reach. What holds for a whole process that may have no board is a
//! [`Flag`]. Updating a record takes no system call.

mod board;
pub mod diag;
mod flag;
mod record;

pub use board::{Board, BoardError, Entry, NAME};
pub use flag::{Flag, Raised};
pub use record::{Cause, Counts, Facts, Record};

/// The reasons that a reader infers for a socket with no record: their codes and their words.
pub const NOT_BUSY: (&str, &str) = ("not-busy", "it has not been busy");
pub const UNSEEN_CALLS: (&str, &str) = (
    "unseen-calls",
    "some of its reads or writes do not go through libc's socket calls",
);

/// The name of a process that relays a socket, which its program shows.
pub const RELAY: &std::ffi::CStr = c"rsocket-relay";
