//! The byte stream over RDMA that rsocket's Rust API, C library and preloaded library share.
//!
//! [`protocol`] is the wire protocol, with no I/O, clock or lock. [`config`] holds settings, the key file,
//! the log and statistics. [`engine`] runs the protocol on a queue pair. Each imports only those before it.
//!
//! Nothing here hooks a libc call or exports a C symbol. The crate is internal, and may change in any
//! release.

pub mod config;
pub mod engine;
pub mod protocol;
