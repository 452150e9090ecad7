//! The *hooks*: the functions that replace libc's. Each converts its arguments, delegates, and sets `errno`.
//!
//! For an fd that the library does not track, a hook does one lock-free look-up and calls libc. Pointers
//! are trusted as libc's contract allows, except that a null one gives the kernel's own error.
//! Throughout, a closure named `kernel` makes the real call.
#![allow(unsafe_code)]

#[macro_use]
mod define;

mod addresses;
mod children;
mod confinement;
mod descriptors;
mod epoll;
mod exec;
mod fortified;
mod internal;
mod io_uring;
mod liburing;
mod listing;
mod opening;
mod options;
mod polling;
mod processes;
mod receive;
mod record_locks;
mod scm_rights;
mod send;
mod signals;
mod sleeps;
mod sockets;
mod stdio;
mod syscall;
mod variadic;
mod vectors;

pub use define::{Group, in_groups};
pub use liburing::resolve as resolve_liburing;
pub use opening::resolve_functions as resolve_opening;
