//! Byte streams over RDMA: the engine behind the preloaded library.
//!
//! Linking this crate hooks nothing and starts no thread. Its modules serve the other crates of
//! the workspace, and are not yet an interface for programs.

#[doc(hidden)]
pub mod engine;
#[doc(hidden)]
pub mod protocol;
#[doc(hidden)]
pub mod settings;
#[doc(hidden)]
pub mod wait;
