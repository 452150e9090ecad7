//! Events that concern the process as a whole: fds coming and going, `fork`, `exec`, exit, and changes
//! of its credentials, limits, namespaces or seccomp filters.
//!
//! Before each, the connections move to where they can survive it, which mostly means from their rings to TCP.

pub mod all_sockets;
pub mod blind_spots;
pub mod confinement;
pub mod exec;
pub mod exit;
pub mod fd_listing;
pub mod fd_room;
pub mod fds;
pub mod fork;
pub mod inherited;
pub mod limits;
pub mod memory_limits;
pub mod namespaces;
