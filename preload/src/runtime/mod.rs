//! What it takes to live inside someone else's process: per-thread state, locks, signals, a stack, a heap,
//! settings, the log, sleeping, and seccomp sandboxes. Code here may run before `main`, inside an allocator, in
//! a signal handler, after `fork` and during exit.

pub mod blocking;
pub mod config;
pub mod heap;
pub mod kernel_poll;
pub mod local;
pub mod lock;
pub mod log;
mod on_drop;
pub mod pipe;
mod poll_by_select;
pub mod process;
mod ranges;
pub mod real;
pub mod sandbox;
pub mod service;
pub mod signals;
pub mod soft_limit;
pub mod stack;
pub mod upcalls;

pub use rsocket_sys::clock;
