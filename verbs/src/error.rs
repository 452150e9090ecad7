//! Errors of set-up calls and of posts. A request that fails later gives a [`crate::Failure`].

use std::io;

use rustix::io::Errno;

use crate::state::State;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{what} is {requested}, and the limit is {limit}")]
    Limit {
        what: &'static str,
        requested: u64,
        limit: u64,
    },
    #[error("port {port} does not exist: the device has {ports}")]
    NoSuchPort { port: u8, ports: u8 },
    #[error("a queue pair cannot go from {from:?} to {to:?}")]
    Transition { from: State, to: State },
    #[error("invalid argument: {0}")]
    Invalid(&'static str),
    /// The two ends lay out their shared memory differently.
    #[error("the peer's layout has version {theirs}, and ours has {ours}")]
    Version { theirs: u32, ours: u32 },
    #[error("the peer's memory cannot be used: {0}")]
    PeerMemory(&'static str),
    #[error("locking {bytes} more bytes of memory would exceed RLIMIT_MEMLOCK (ulimit -l)")]
    LockedMemory { bytes: usize },
    /// The provider's library, or its driver for the device, is missing or cannot be used.
    #[error("{0}")]
    Driver(String),
    #[error("the device was opened before a fork, and belongs to the parent")]
    Inherited,
    #[error("{call} failed: {source}")]
    System {
        call: &'static str,
        source: io::Error,
    },
}

impl Error {
    /// For `map_err` on the result of a system call.
    pub fn from_call<E: Into<io::Error>>(call: &'static str) -> impl Fn(E) -> Self {
        move |source| Self::System {
            call,
            source: source.into(),
        }
    }

    /// Fails when `requested` is past `limit`.
    pub fn check_limit(what: &'static str, requested: u64, limit: u64) -> Result<()> {
        if requested > limit {
            return Err(Self::Limit {
                what,
                requested,
                limit,
            });
        }
        Ok(())
    }

    /// The `errno` that a C caller should see.
    pub fn errno(&self) -> i32 {
        let errno = match self {
            Self::Limit { .. } | Self::LockedMemory { .. } => Errno::NOMEM,
            Self::Driver(_) => Errno::NODEV,
            Self::Inherited => Errno::ACCESS,
            Self::NoSuchPort { .. } | Self::Transition { .. } | Self::Invalid(_) => Errno::INVAL,
            Self::Version { .. } | Self::PeerMemory(_) => Errno::PROTO,
            Self::System { source, .. } => Errno::from_io_error(source).unwrap_or(Errno::IO),
        };
        errno.raw_os_error()
    }
}

/// Why a request was not posted. Nothing was delivered, and no completion follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PostError {
    #[error("the queue pair is in state {0:?}")]
    State(State),
    /// A NIC frees a request's place only when its completion, or a later one, has been polled.
    #[error("the queue is full")]
    QueueFull,
    #[error("the scatter list has {count} entries, and the limit is {limit}")]
    TooManySegments { count: usize, limit: u32 },
    #[error("the inline payload has {bytes} bytes, and the limit is {limit}")]
    InlineTooLong { bytes: usize, limit: u32 },
    #[error("a read needs registered memory to land in")]
    InlineRead,
    /// The peer called [`crate::QueuePair::freeze`]. It will see no completion for this request,
    /// though the bytes of a write may have reached the memory that it had offered.
    #[error("the peer has frozen its queue pair")]
    Frozen,
    /// The driver or the kernel refused, as it does in a forked child. Unlike the other errors,
    /// this may leave the request in the queue, so stop using the queue pair.
    #[error("the device refused the request: {}", io::Error::from_raw_os_error(*errno))]
    Device { errno: i32 },
}
