//! `librsocket_preload.so`: moves a program's busy TCP connections onto rsockets.
//!
//! Every descriptor stays a real kernel socket, and the rings are a shortcut beside it. The library
//! never starts a thread, writes to standard output, uses the program's allocator, or changes
//! `errno` on success.
//!
//! Locks are taken in this order: the descriptor table, an epoll set's scan, a socket's turn to
//! send, a socket's state, an epoll set's membership, the heap.

// Unit tests leave the hooks out, or they would hook the test runner.
#![cfg_attr(test, allow(dead_code, unused_imports))]

mod descriptors;
mod epoll;
#[cfg(not(test))]
mod hooks;
mod process;
mod reason;
mod runtime;
mod socket;
mod sys;
mod wait;
