//! Thin wrappers of system calls and of `/proc`. Nothing here goes through a hook, or uses another layer.
#![allow(unsafe_code)]

pub mod cgroup;
pub mod diag;
pub mod direct;
mod environment;
pub mod errno;
mod file;
pub mod label;
pub mod lines;
pub mod memory;
pub mod network;
pub mod option_table;
pub mod proc;
pub mod record_lock;
pub mod rlimit;
pub mod shared;
pub mod signal;
pub mod single_thread;
pub mod socket_filter;
pub mod socket_options;
pub mod subprocess;
pub mod syscall;
pub mod tcp;
pub mod thread;
pub mod tls;

pub use environment::{program_paths, publish_environment};
pub use file::*;
pub use memory::readable_length;
pub use single_thread::is_single_threaded;
