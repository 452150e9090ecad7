//! The state machine of one TCP connection, and of the RDMA rings beside it.
//!
//! A [`Connection`] starts on TCP. Once it is busy it finds its peer and *upgrades*: each direction
//! moves to a ring. A sender whose ring is full *spills* to TCP, and either end can *fall back* to
//! TCP for good without its peer's help.
//!
//! Nothing here takes a lock, sleeps on the peer's program or knows the fd table. All else is reached
//! through [`Host`], so `pair_tests` can run two connections on a fake.

mod backlog;
pub mod closing;
mod fall_back;
mod history;
mod host;
pub mod idle;
mod kernel_socket;
mod leftover;
mod link;
mod machines;
mod merge;
mod option_cache;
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
mod waiter;

pub use backlog::Backlog;
pub use host::{Ends, Host, Route};
pub use kernel_socket::{KernelSocket, TcpFd};
pub use link::{RoomWait, is_near_spill, is_next_message_readable, would_spill_wait};
pub use machines::{Life, Owner};
pub use option_cache::OptionCache;
pub use receive::LONG_READ;
pub use request::{HARMLESS_SEND_FLAGS, ReceiveRequest, SendRequest, partial};
pub use ring_totals::{Totals, Waiting};
pub use scatter::{LONGEST_CALL, Scatter};
pub use search::Outcome;
pub use send::{PIECE, RoomCheck, SendStart, WhenFull};
pub use state::Connection;
pub use waiter::Waiter;
