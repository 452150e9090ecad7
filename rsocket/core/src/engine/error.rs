//! Why a stream could not be made, and why one that was working has failed.

use rsocket_cm::Rejection;
use rsocket_verbs::{Failure, PostError};
use rustix::io::Errno;

use crate::protocol::Violation;
use crate::protocol::auth::AuthError;

/// Why a stream could not be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Manager(#[from] rsocket_cm::Error),
    #[error("the peer declined ({0:?})")]
    Rejected(Rejection),
    #[error(transparent)]
    Auth(#[from] AuthError),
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
            Self::Rejected(_) | Self::Auth(_) => Errno::CONNREFUSED,
            Self::Fault(Fault::Violation(_)) => Errno::PROTO,
            Self::Fault(_) => Errno::CONNRESET,
        };
        errno.raw_os_error()
    }
}

/// Why a stream can no longer be trusted to be intact.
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
