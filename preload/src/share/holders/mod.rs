//! Finds out whether a socket or an epoll set has another *holder*: a process that has it open.
//!
//! A ring has one reader and one writer, so a socket must be on TCP while any other process may hold it.

mod attach_count;
pub mod fork_tree;
mod locks;
mod sets;
mod sockets;

pub use locks::{FIRST_OFFSET, is_held};
pub use sets::SetHolders;
pub use sockets::{
    SocketHolders, clear_flags, force_tcp, has_other_holder, has_others_registration,
    note_registration, prepare,
};
