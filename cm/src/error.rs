//! Why a call to the connection manager, or a connection attempt, failed.

use std::io;
use std::net::IpAddr;

use rustix::io::Errno;

use crate::address::Address;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot {action} an id that is {state}")]
    State {
        action: &'static str,
        state: &'static str,
    },
    #[error("{0:?} is in use")]
    AddressInUse(Address),
    #[error("two users listen on {0:?}, so one of them is an impostor")]
    Contested(Address),
    #[error("port {0} needs CAP_NET_BIND_SERVICE")]
    PrivilegedPort(u16),
    #[error("user {user} listens on the privileged port {port}, and has shown no right to it")]
    Unprivileged { user: u32, port: u16 },
    #[error("{0} is not an address of this host")]
    AddressNotAvailable(IpAddr),
    #[error("no device reaches {0}")]
    NoDevice(IpAddr),
    #[error(transparent)]
    Unusable(#[from] rsocket_providers::Unusable),
    #[error("{0} timed out")]
    TimedOut(&'static str),
    #[error("the private data has {bytes} bytes, and the limit is {limit}")]
    PrivateDataTooLong { bytes: usize, limit: usize },
    #[error("the other end belongs to user {found}, not to user {expected}")]
    Stranger { found: u32, expected: u32 },
    #[error("the peer must belong to a given user, and a device cannot tell whose it is")]
    UnknownUser,
    #[error("the kernel refuses an id after a fork or a change of credentials")]
    Disowned,
    #[error("the peer gave up before the connection was established")]
    Withdrawn,
    #[error("the peer's handshake has version {theirs}, and ours has {ours}")]
    Version { theirs: u16, ours: u16 },
    #[error("the peer broke the handshake: {0}")]
    Handshake(&'static str),
    #[error(transparent)]
    Verbs(#[from] rsocket_verbs::Error),
}

impl Error {
    pub(crate) fn from_call<E: Into<io::Error>>(call: &'static str) -> impl Fn(E) -> Self {
        move |source| rsocket_verbs::Error::from_call(call)(source).into()
    }

    /// The `errno` that a C caller should see.
    pub fn errno(&self) -> i32 {
        let errno = match self {
            Self::State { .. } | Self::PrivateDataTooLong { .. } => Errno::INVAL,
            Self::AddressInUse(_) => Errno::ADDRINUSE,
            Self::AddressNotAvailable(_) => Errno::ADDRNOTAVAIL,
            Self::NoDevice(_) | Self::Unusable(_) => Errno::NODEV,
            Self::TimedOut(_) => Errno::TIMEDOUT,
            Self::Stranger { .. }
            | Self::Contested(_)
            | Self::PrivilegedPort(_)
            | Self::Unprivileged { .. }
            | Self::UnknownUser
            | Self::Disowned => Errno::ACCESS,
            Self::Withdrawn => Errno::CONNRESET,
            Self::Version { .. } | Self::Handshake(_) => Errno::PROTO,
            Self::Verbs(error) => return error.errno(),
        };
        errno.raw_os_error()
    }
}

/// Why a connection was rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rejection {
    NobodyListens,
    /// The listener's backlog is full, or the peer's device lacks resources.
    Overloaded,
    /// The peer called [`crate::Id::reject`], or dropped the request. A kernel also says this when the
    /// port has a listener, but for another of its addresses.
    ByPeer,
    /// The peer stopped waiting for our answer.
    TimedOut,
    /// The peer still has an earlier connection with this queue pair's number.
    Stale,
    /// The peer cannot use the path: its addresses, MTU, rate or class.
    BadPath,
    /// Another of InfiniBand's reason codes.
    Other(u16),
}
