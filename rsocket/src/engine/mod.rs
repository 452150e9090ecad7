//! Runs the protocol on a queue pair. No call here blocks or locks: waiting is the caller's job.

mod handshake;
mod resources;
mod stream;

pub use handshake::{Handshake, Step};
use rsocket_cm::Rejection;
use rsocket_verbs::{Failure, PostError};
pub use stream::{Cursor, Stream};

use crate::protocol::Violation;

/// Why a stream could not be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Manager(#[from] rsocket_cm::Error),
    #[error("the peer declined ({0:?})")]
    Rejected(Rejection),
    #[error(transparent)]
    Fault(#[from] Fault),
}

impl From<rsocket_verbs::Error> for Error {
    fn from(error: rsocket_verbs::Error) -> Self {
        Self::Manager(error.into())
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
}
