//! A TCP connection with rings beside it.

mod backlog;

pub use backlog::Backlog;
