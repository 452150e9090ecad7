//! `librsocket_preload.so`: moves a program's busy TCP connections onto rsockets.
//!
//! Every fd stays a real kernel socket, and a pair of *rings*, in shared memory or over RDMA, carries its
//! bytes while it is busy. The library never writes to standard output or changes `errno` on success. Unless
//! it is told to use a NIC or native mode, it starts a thread only to close fds that a peer has sent it, or
//! for a moment at the first `pthread_cancel`. It enters the program's allocator only for those and where
//! stdio's own calls would.
//!
//! Locks are taken in this order: the service thread's tasks and its step, the fd table, an epoll set's
//! hot list, a socket's writer, a socket's state, a listener, an epoll set's members, the served
//! sockets, the service thread's queue, the status board, the scanner, the heap.

// Unit tests leave the hooks out, or they would hook the test runner.
#![cfg_attr(test, allow(dead_code, unused_imports))]

// Each module uses only those above it.
mod sys;

mod runtime;

mod fd;

mod stats;

mod budget;

mod connection;

mod share;

mod eligibility;

mod registration;

mod registry;

mod socket;

mod epoll;

mod poll;

mod lifecycle;

#[cfg(not(test))]
mod hooks;

#[cfg(not(test))]
mod startup;
