//! Runs the protocol on a queue pair. No call here sleeps: waiting is the caller's job.

mod acceptor;
mod control;
mod dial;
mod handshake;
mod id_options;
pub mod native;
mod outbox;
mod plan;
mod poster;
mod proof;
mod resources;
mod stream;
pub mod wait;

pub use acceptor::{Acceptor, LONGEST_BACKLOG};
pub use control::Cursor;
pub use dial::Dial;
pub use handshake::{Handshake, Step};
pub use id_options::{IdOptions, in_family};
pub use plan::Plan;
use rsocket_cm::Rejection;
use rsocket_verbs::{Failure, PostError};
use rustix::io::Errno;
pub use stream::{MapError, Stream};

use crate::protocol::Violation;
use crate::protocol::introduction::Distrust;

/// Why a stream could not be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Manager(#[from] rsocket_cm::Error),
    #[error("the peer declined ({0:?})")]
    Rejected(Rejection),
    #[error(transparent)]
    Distrust(#[from] Distrust),
    #[error(transparent)]
    Fault(#[from] Fault),
}

impl From<rsocket_verbs::Error> for Error {
    fn from(error: rsocket_verbs::Error) -> Self {
        Self::Manager(error.into())
    }
}

impl Error {
    /// The `errno` that `connect` should give.
    pub fn errno(&self) -> i32 {
        let errno = match self {
            Self::Manager(error) => return error.errno(),
            Self::Rejected(_) | Self::Distrust(_) => Errno::CONNREFUSED,
            Self::Fault(Fault::Violation(_)) => Errno::PROTO,
            Self::Fault(_) => Errno::CONNRESET,
        };
        errno.raw_os_error()
    }
}

/// Why a stream can no longer be trusted to be whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("the peer broke the protocol: {0}")]
    Violation(#[from] Violation),
    #[error("a request failed: {0}")]
    Request(#[from] Failure),
    #[error("a request could not be posted: {0}")]
    Post(#[from] PostError),
    #[error("the RDMA device has failed or been removed")]
    DeviceLost,
    #[error("the kernel no longer reports on the connection, as after a change of credentials")]
    ManagerLost,
}
