//! `librsocket.so`: librdmacm's rsocket calls, as `include/rsocket.h` declares them.
//!
//! Each call checks its arguments and hands them to `rsocket_core::engine::api`. None hooks libc,
//! panics into its caller, raises `SIGPIPE`, writes to standard output, or changes `errno` when it succeeds.
//!
//! # Safety
//! Every exported call asks what its libc namesake does: a pointer is null, or valid for the
//! length that comes with it.
#![allow(unsafe_code, reason = "every call takes C's pointers")]

mod address;
mod arguments;
mod boundary;
mod connection;
mod epoll;
mod mapping;
mod options;
mod poll;
mod settings;
mod table;
mod transfer;
