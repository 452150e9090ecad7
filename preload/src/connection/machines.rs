//! Three small state machines of a connection: who holds its socket, whether that is open, and
//! whether it may *upgrade* from TCP to shared rings. Each is independent of the other two.

use rustix::io::Errno;

use crate::runtime::clock::Nanos;
use crate::stats::reason::Reason;

/// Who holds the socket. A ring has one reader and one writer, so only a sole holder may upgrade.
///
/// Unread ring bytes reach a reader that no hook follows through a *relay* process, which gives
/// every holder a *proxy socket* in place of the real one. `T` is the ticket for that relay.
#[derive(Clone, Copy)]
pub enum Owner<T> {
    Sole,
    /// Another process may hold the socket, or may have moved bytes that we have not counted.
    Shared,
    /// A relay has taken over, and this process has yet to fetch the proxy socket.
    ProxyPending(T),
    /// The program's fds name the proxy socket.
    Proxied(T),
    /// The proxy socket could not be fetched. The next read, write or wait resets the connection.
    ProxyLost(T, Errno),
}

impl<T: Copy> Owner<T> {
    /// The ticket, if the program holds a proxy socket.
    #[inline]
    pub fn proxy(self) -> Option<T> {
        match self {
            Self::Proxied(ticket) => Some(ticket),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Life {
    Open,
    /// The process is exiting, though other threads and later destructors may still make calls.
    Exiting,
    /// The program has closed its last fd. A private one keeps the socket open for the calls that
    /// wait on it, or until its last bytes have crossed the NIC.
    ClosedInUse {
        /// Until when the `close` itself waits, because of `SO_LINGER`.
        linger_until: Option<Nanos>,
    },
    Closed,
}

impl Life {
    #[inline]
    pub fn is_closed(self) -> bool {
        matches!(self, Self::ClosedInUse { .. } | Self::Closed)
    }
}

/// Whether the connection may upgrade.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Policy {
    Eligible,
    /// The connection tries again, less and less often.
    BackingOff(Obstacle),
    Never,
}

/// What a connection that is backing off waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    /// The scan of the program's code for inline system calls.
    Scan,
    /// The program to turn a socket option off again.
    Option,
    /// The program to set `SO_RCVLOWAT` back to 1.
    LowWaterMark,
    /// A route to the peer, which is unlikely to come.
    Route,
    Other,
}

impl Policy {
    /// The policy once `event` has kept the connection on TCP.
    pub fn after(self, event: &Reason) -> Self {
        match event {
            _ if self == Self::Never || event.is_permanent() => Self::Never,
            Reason::NotBusy => Self::Eligible,
            Reason::Scanning => Self::BackingOff(Obstacle::Scan),
            Reason::Option(_) => Self::BackingOff(Obstacle::Option),
            Reason::LowWaterMark => Self::BackingOff(Obstacle::LowWaterMark),
            Reason::PeerElsewhere | Reason::NoProvider => Self::BackingOff(Obstacle::Route),
            _ => Self::BackingOff(Obstacle::Other),
        }
    }
}
