//! Why a connection is on TCP: each [`Reason`] has a text and a code for users, and says whether the
//! connection may try again to upgrade to rings. A *holder* is a process that has the socket open,
//! and a *relay* is the helper process that passes unread ring bytes to a reader that no hook sees.

use std::os::fd::RawFd;

use rsocket_core::config::key_file::KeyFileError;
use rsocket_core::config::stats::{FallbackCause, NOT_BUSY, UNSEEN_CALLS};
use rsocket_core::engine::{self, Fault};
use rsocket_core::protocol::Violation;
use rsocket_core::protocol::auth::AuthError;
use rsocket_intercept::loader::WatchError;
use rustix::io::Errno;

use super::coverage::{self, BlindSpot};
use crate::fd::streams;
use crate::runtime::config;
use crate::runtime::log::Level;
use crate::runtime::sandbox::Denial;
use crate::sys::option_table::OptionId;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Reason {
    #[error("{}", NOT_BUSY.1)]
    NotBusy,
    #[error("the peer has not answered; it may not have the library")]
    NoAnswer,
    #[error(
        "the peer is on another host or in another network namespace, and neither RSOCKET_NETWORKS nor RSOCKET_KEY_FILE admits it"
    )]
    PeerElsewhere,
    #[error("RSOCKET_PROVIDERS has no provider that reaches the peer")]
    NoProvider,
    #[error("the peer went back to TCP, or closed")]
    PeerLeft,
    #[error("the peer died")]
    PeerDied,
    #[error("the peer left its RDMA connection without a close message, or did not answer ours")]
    NoCloseMessage,
    #[error("the process {0}")]
    Interrupted(&'static str),
    #[error(
        "the peer cannot be identified, because a netlink socket failed: {0}; in a service, RestrictAddressFamilies= must have AF_NETLINK"
    )]
    NoNetlink(Errno),
    #[error(
        "the peer's user is not mapped in this user namespace; in a service, PrivateUsers= must be off"
    )]
    UnmappedUser,
    #[error("the peer cannot be identified, because its address is translated on the way")]
    Translated,
    #[error("it belongs to another network namespace than the thread that uses it")]
    OtherNetwork,
    #[error(
        "the process starts its children in another PID namespace, where a relay could not last"
    )]
    ChildrenElsewhere,
    #[error(
        "the process's threads are in several network namespaces, and could not all reach a relay"
    )]
    ThreadsElsewhere,
    #[error("it came from outside this PID namespace, whose end would kill its relay")]
    OlderThanNamespace,
    #[error("{0}")]
    Sandbox(Denial),
    #[error("{0}")]
    KeyFile(&'static KeyFileError),
    #[error("{0}")]
    Distrust(AuthError),
    #[error("the peer has another release of the library: {0}")]
    OtherRelease(String),
    #[error("the upgrade failed: {0}")]
    Failed(String),
    #[error("{0}")]
    Fault(Fault),
    #[error("the process has used its budget of {0}")]
    Budget(&'static str),
    #[error("RSOCKET_PORTS leaves out port {0}")]
    Port(u16),
    #[error("it is not a TCP socket")]
    NotTcp,
    #[error("another process holds it too, since a fork")]
    Forked,
    #[error("another program may have inherited it")]
    Inherited,
    #[error("another holder passed it on, or set it up in a way that the rings cannot follow")]
    Barred,
    #[error("its other holders cannot be counted: {0}")]
    NoLocks(Errno),
    #[error("it passes through a relay, since a reader beyond the library needed its unread bytes")]
    Proxied,
    #[error("it has a low-water mark")]
    LowWaterMark,
    #[error("the program shut it down for reading")]
    ShutForReading,
    #[error("it was sent over a Unix socket")]
    Passed,
    #[error("it is standard input, output or error")]
    StandardStream,
    #[error("{}", UNSEEN_CALLS.1)]
    UnseenCalls,
    #[error("the program's code is still being searched for inline system calls")]
    Scanning,
    #[error("{0}")]
    BlindSpot(&'static BlindSpot),
    /// The socket was named in a submission queue, such as io_uring's.
    #[error("the program uses {0} on it")]
    Submitted(&'static str),
    #[error("the program uses {0} on it")]
    Feature(&'static str),
    #[error("the program uses {0} on it")]
    Option(OptionId),
    #[error("the program made ioctl {0:#x} on it")]
    Ioctl(u32),
}

/// How long a reason keeps a socket on TCP.
#[derive(PartialEq, Eq)]
enum Lifetime {
    Temporary,
    /// Another try in this process would be pointless or unsafe.
    Permanent,
    /// The reason is permanent and about the socket itself, so it applies to the other holders too.
    AllHolders,
}

impl Reason {
    pub const NO_REGISTRATIONS: Self = Self::Budget("epoll registrations");
    pub const NO_FDS: Self = Self::Budget("descriptors");
    pub const DISCONNECT: Self = Self::Feature("a disconnect");
    pub const SIGNAL_DRIVEN_IO: Self = Self::Feature("signal-driven I/O");
    pub const URGENT_DATA: Self = Self::Feature("urgent data");
    pub const STDIO: Self = Self::Feature("stdio");

    /// The reason's code, lifetime and log level. Programs match on the codes, so each keeps its
    /// meaning. `docs/troubleshooting.md` lists them.
    fn properties(&self) -> (&'static str, Lifetime, Option<Level>) {
        use Lifetime::*;
        let [debug, warn, error] = [Level::Debug, Level::Warn, Level::Error].map(Some);
        match self {
            Self::NotBusy => (NOT_BUSY.0, Temporary, None),
            // Every upgrade starts with these two, and the line at `close` repeats one that has lasted.
            Self::NoAnswer => ("no-answer", Temporary, debug),
            Self::Scanning => ("scanning", Temporary, debug),
            Self::PeerElsewhere => ("peer-elsewhere", Temporary, None),
            Self::NoProvider => ("no-provider", Temporary, None),
            Self::PeerLeft => ("peer-left", Temporary, None),
            Self::PeerDied => ("peer-died", Permanent, None),
            Self::NoCloseMessage => ("peer-died", Permanent, error),
            Self::Interrupted(_) => ("interrupted", Temporary, None),
            Self::NoNetlink(_) => ("no-netlink", Permanent, warn),
            Self::UnmappedUser => ("unmapped-user", Permanent, warn),
            Self::Translated => ("translated", Temporary, None),
            Self::OtherNetwork | Self::ThreadsElsewhere => ("namespace", Temporary, None),
            Self::ChildrenElsewhere => ("namespace", Temporary, None),
            Self::OlderThanNamespace => ("namespace", Permanent, None),
            Self::Sandbox(_) => ("sandbox", Permanent, warn),
            Self::KeyFile(_) => ("key-file", Permanent, warn),
            Self::Distrust(_) => ("distrust", Temporary, warn),
            Self::OtherRelease(_) => ("other-release", Permanent, warn),
            Self::Failed(_) => ("failed", Temporary, warn),
            Self::Fault(_) => ("fault", Permanent, error),
            Self::Budget(_) => ("budget", Temporary, warn),
            Self::Port(_) => ("port", Permanent, None),
            Self::Forked => ("forked", Temporary, None),
            Self::Inherited => ("inherited", Permanent, None),
            Self::Barred => ("barred", Permanent, None),
            Self::NoLocks(_) => ("no-locks", Permanent, warn),
            Self::Proxied => ("stand-in", Temporary, None),
            Self::LowWaterMark => ("low-water-mark", Temporary, None),
            Self::ShutForReading => ("shut-for-reading", AllHolders, None),
            Self::Passed => ("passed", AllHolders, None),
            Self::StandardStream => ("standard-stream", Permanent, None),
            Self::UnseenCalls => (UNSEEN_CALLS.0, Permanent, None),
            Self::BlindSpot(blind_spot) => (blind_spot.flag().cause().0, AllHolders, None),
            Self::Feature(_) | Self::NotTcp => ("feature", Permanent, None),
            Self::Submitted(_) => ("feature", AllHolders, None),
            Self::Option(id) if id.is_reversible() => ("option", Temporary, None),
            Self::Option(_) => ("option", AllHolders, None),
            Self::Ioctl(_) => ("ioctl", AllHolders, None),
        }
    }

    pub fn cause(&self) -> FallbackCause {
        (self.properties().0, &*self.to_string()).into()
    }

    /// Why a socket under this fd must stay on TCP, if stdio can reach it there.
    pub fn for_streams_on(fd: RawFd) -> Option<Self> {
        match fd {
            ..=libc::STDERR_FILENO => Some(Self::StandardStream),
            _ => streams::is_open(fd).then_some(Self::STDIO),
        }
    }

    /// Fails unless `RSOCKET_PORTS` allows this server port.
    pub fn check_port(port: u16) -> Result<(), Self> {
        let is_chosen = config::settings().ports.allows(&[port]);
        is_chosen.then_some(()).ok_or(Self::Port(port))
    }

    /// Whether trying again is pointless, or unsafe.
    pub fn is_permanent(&self) -> bool {
        self.properties().1 != Lifetime::Temporary
    }

    /// Whether the reason is about the socket itself, and so holds for its other holders too.
    pub fn outlasts_holder(&self) -> bool {
        self.properties().1 == Lifetime::AllHolders
    }

    /// Fails if the process has a way to the kernel that no hook sees.
    #[inline]
    pub fn check_coverage() -> Result<(), Self> {
        coverage::blind_spot().map_or(Ok(()), |spot| Err(Self::BlindSpot(spot)))
    }

    /// The level at which the reason is logged. `None` for one that is routine.
    pub fn log_level(&self) -> Option<Level> {
        self.properties().2
    }

    pub fn from_netlink(errno: Errno) -> Self {
        Self::from_shortage(errno).unwrap_or(Self::NoNetlink(errno))
    }

    /// The reason for a failure to start the library's service thread.
    pub fn from_service(errno: Errno) -> Self {
        Self::from_shortage(errno)
            .unwrap_or_else(|| Self::Failed(format!("no thread can be started: {errno}")))
    }

    fn from_shortage(errno: Errno) -> Option<Self> {
        match errno {
            Errno::MFILE | Errno::NFILE => Some(Self::NO_FDS),
            Errno::NOMEM | Errno::NOBUFS => Some(Self::Budget("memory")),
            _ => None,
        }
    }
}

impl From<WatchError> for Reason {
    fn from(error: WatchError) -> Self {
        match error {
            WatchError::System(errno) => Self::from_shortage(errno),
            WatchError::Occupied => None,
        }
        .unwrap_or_else(|| Self::Failed(error.to_string()))
    }
}

impl From<rsocket_cm::Error> for Reason {
    fn from(error: rsocket_cm::Error) -> Self {
        use rsocket_cm::Error::{Verbs, Version};
        let shortage = match error {
            Version { .. } | Verbs(rsocket_verbs::Error::Version { .. }) => {
                return Self::OtherRelease(error.to_string());
            }
            Verbs(rsocket_verbs::Error::System { .. }) => {
                Self::from_shortage(Errno::from_raw_os_error(error.errno()))
            }
            _ => None,
        };
        shortage.unwrap_or_else(|| Self::Failed(error.to_string()))
    }
}

impl From<engine::Error> for Reason {
    fn from(error: engine::Error) -> Self {
        match error {
            engine::Error::Manager(error) => error.into(),
            engine::Error::Auth(distrust) => Self::Distrust(distrust),
            engine::Error::Fault(Fault::Violation(version @ Violation::Version { .. })) => {
                Self::OtherRelease(version.to_string())
            }
            other => Self::Failed(other.to_string()),
        }
    }
}

/// The reason, if any, that passes from a listener to the connections that it accepts.
#[derive(Clone, Default)]
pub struct InheritedReason(Option<Reason>);

impl InheritedReason {
    pub fn get(&self) -> Option<&Reason> {
        self.0.as_ref()
    }

    /// Keeps `reason` if it is of a kind that is inherited, unless there is a permanent one already.
    pub fn note(&mut self, reason: &Reason) {
        use Reason::{BlindSpot, NotTcp, Option, Port};
        if matches!(reason, NotTcp | Option(_) | Port(_) | BlindSpot(_)) {
            self.forget_reversible();
            self.0.get_or_insert_with(|| reason.clone());
        }
    }

    /// Forgets a temporary reason, and returns whether there was one.
    pub fn forget_reversible(&mut self) -> bool {
        self.0.take_if(|reason| !reason.is_permanent()).is_some()
    }
}

/// Why an upgraded connection's input is still on TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Hindrance {
    #[error("the program has made no call on it since the upgrade")]
    NoCallYet,
    #[error("a thread is waiting for it in the kernel")]
    KernelWaiter,
    #[error(
        "it is in an epoll set that is nested, that another process holds or that io_uring waits on, or has a one-shot registration that may have fired"
    )]
    Registration,
    #[error("its count of bytes read keeps changing")]
    Uncounted,
    #[error("the peer had stopped sending before the upgrade")]
    TooLate,
}

impl Hindrance {
    pub fn cause(self) -> FallbackCause {
        let text = format!("its input is still on TCP, because {self}");
        ("input-on-tcp", &*text).into()
    }
}
