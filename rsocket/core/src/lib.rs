//! What the Rust API, the C library and the preloaded library share.
//!
//! [`protocol`] has no I/O, clock or lock. [`config`] uses only that, and [`engine`] both. Nothing here
//! hooks a call. The crate is internal, and may change in any release.

pub mod config;
pub mod engine;
pub mod protocol;
