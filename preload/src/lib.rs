//! `librsocket_preload.so`: moves a program's busy TCP connections onto rsockets.
//!
//! Every descriptor stays a real kernel socket, and the rings are a shortcut beside it. The library
//! never writes to standard output or changes `errno` on success. Unless it is told to use a card or
//! native mode, it starts a thread only to close what a peer has left in a socket, or for a moment at the
//! first `pthread_cancel`. It enters the program's allocator only for those and where stdio's own calls would.
//!
//! Locks are taken in this order: the service's tasks and its step, the descriptor table and what
//! is under it, an epoll set's scan, a socket's turn to send, a socket's state, the family of nested
//! sets or the last survey, an epoll set's membership, the service's desk, the board, the scanner, the heap.

// Unit tests leave the hooks out, or they would hook the test runner.
#![cfg_attr(test, allow(dead_code, unused_imports))]

mod confinement;
mod connection;
mod coverage;
mod descriptors;
mod epoll;
mod exec;
mod exit;
mod fd;
mod fork;
#[cfg(not(test))]
mod hooks;
mod inherited;
mod limits;
mod memory_limits;
mod namespaces;
mod runtime;
mod service;
mod share;
mod socket;
#[cfg(not(test))]
mod startup;
mod stats;
mod sys;
mod wait;
