//! The queue pair state machine: its states, and the transitions between them.

use crate::parameters::Access;
use crate::path::{Path, Retries};

/// The state of a queue pair (`ibv_qp_state`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    Reset,
    Init,
    ReadyToReceive,
    ReadyToSend,
    Error,
}

/// A step of the queue pair's state machine, with what that step needs.
#[derive(Debug)]
#[non_exhaustive]
pub enum Transition {
    /// Drops the path and every posted request, without completions. Poll earlier failures first:
    /// one that is polled later counts against the next connection.
    Reset,
    /// `access` is what the peer may do through this queue pair.
    Init {
        port: u8,
        access: Access,
    },
    ReadyToReceive(Path),
    ReadyToSend(Retries),
    /// Flushes every posted request. What has already arrived can still be polled.
    Error,
}

impl Transition {
    pub fn target(&self) -> State {
        match self {
            Self::Reset => State::Reset,
            Self::Init { .. } => State::Init,
            Self::ReadyToReceive(_) => State::ReadyToReceive,
            Self::ReadyToSend(_) => State::ReadyToSend,
            Self::Error => State::Error,
        }
    }
}

/// The result of [`crate::QueuePair::freeze`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub enum Freeze {
    /// Each of the peer's requests has either completed here already or is refused at its post.
    Done,
    /// The device cannot freeze. Requests keep arriving until the peer agrees to stop.
    Pending,
}
