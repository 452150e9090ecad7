//! The state machine of one TCP connection, and of the RDMA rings beside it.
//!
//! A [`Connection`] starts on TCP. Once it is busy it finds its peer and *upgrades*: each direction
//! moves to a *ring*, a receive buffer that the sender writes directly. A sender whose ring is full
//! *spills* to TCP, and either end can *fall back* to TCP without its peer's help.
//!
//! A *doorbell* is the fd by which the peer wakes us, and a *tick* is one step of the coarse clock. A
//! *holder* is a process that has the socket open. A *relay* is a process of ours that delivers unread
//! ring bytes through a *proxy socket*, to a reader that the hooks cannot follow.
//!
//! Nothing here takes a lock, sleeps on the peer's program or knows the fd table. All else is reached
//! through [`Host`], so `preload/tests/pair` can run two connections on a fake.

pub mod closing;
mod fall_back;
mod host;
pub mod idle;
mod kernel_socket;
mod leftover;
mod link;
mod machines;
mod merge;
pub mod options;
#[cfg(test)]
#[path = "../../tests/pair/mod.rs"]
mod pair_tests;
mod readiness;
mod receive;
mod request;
mod ring_totals;
mod scatter;
mod search;
mod send;
pub mod sharing;
mod state;
mod upgrade;

pub use host::{Ends, Host, ProxyBytes, Route};
pub use kernel_socket::{KernelSocket, OptionCache, TcpFd};
pub use leftover::Backlog;
pub use link::{RoomWait, is_near_spill, is_next_message_readable, would_spill_wait};
pub use machines::{Life, Owner};
pub use readiness::Waiter;
pub use receive::LONG_READ;
pub use request::{HARMLESS_SEND_FLAGS, ReceiveRequest, SendRequest, Syscall, partial};
pub use ring_totals::{HeldBytes, RingTotals};
pub use scatter::{LONGEST_CALL, Scatter};
pub use search::Found;
pub use send::{PIECE, RoomCheck, SendStart, WhenFull};
pub use state::{Calls, Connection};
