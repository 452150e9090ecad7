//! The *native socket*: a stream socket in the RDMA port space, with no TCP connection under it. It
//! speaks librdmacm's rsocket protocol, and answers each call as Linux's TCP would.
//!
//! [`NativeSocket`] is a state machine with no lock, thread or global, and none of its calls waits.
//! Its *owner* supplies those, and acts on its [`SocketEvent`]s. One owner is [`super::api`], and the
//! other is the preloaded library's native mode.

mod backlog;
mod binding;
mod closing;
mod dial;
mod error;
mod mapping;
mod options;
mod readiness;
mod setup;
mod socket;
mod transfer;

pub use binding::{IdOptions, in_family};
pub use closing::{UnreadBytes, parse_shutdown};
pub use error::{Attempt, Error, Result};
pub use options::Options;
pub use readiness::{MAPPED_ROOM, Progress, SEND_ROOM};
pub use socket::{Counters, NativeSocket, SocketEvent};
