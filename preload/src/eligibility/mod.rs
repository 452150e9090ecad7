//! The checks that a socket and its process must pass before a connection leaves TCP.
//!
//! Ring bytes cannot be put back in the kernel. So a connection upgrades only if every way to the
//! socket is hooked, and if a relay could still be started to deliver bytes that are left unread.

pub mod limits;
pub mod namespaces;
pub mod scan;
pub mod socket;

pub use scan::note_record_lock;
