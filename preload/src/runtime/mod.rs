//! What it takes to live inside someone else's process: code here may run before `main`, inside
//! an allocator, in a signal handler, after `fork` and during exit.

pub mod config;
pub mod heap;
pub mod local;
pub mod lock;
pub mod log;
pub mod process;
mod ranges;
pub mod real;
pub mod signals;
pub mod sleeping;
pub mod stack;

pub use rsocket_sys::clock;
