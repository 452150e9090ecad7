//! The program's registrations of sockets in epoll sets, and what the kernel's sets hold for them.
//!
//! The program's own kernel set stays the thing that threads sleep on. While a socket is on TCP its
//! entry there is the program's, and we only record it. Once the socket is read from a ring we *adopt*
//! the registration: the kernel's entry becomes an edge-triggered one that carries a [`Token`], the
//! ring's *doorbell* (the fd by which the peer wakes us) joins the set too, and `epoll_ctl` changes our
//! record with no system call.
//!
//! An adopted registration is *hot* or *cold*. Each wait polls the rings of the hot ones. One that
//! stays idle is armed and goes cold until the kernel reports it, so a wait costs only what is active.
//!
//! This layer knows a socket only by its fd.

mod entry;
mod events;
mod kernel_set;
mod list;
pub mod listing;
mod set_sharing;
mod token;

pub use entry::{HAS_WITHDRAWN, Registration};
pub use events::{Interest, OUTPUT};
pub use kernel_set::{Adoption, KernelSet, Members, Operation};
pub use list::{PendingWake, Registrations};
pub use token::Token;
