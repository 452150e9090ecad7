//! What happens to an id.

use crate::{Error, Id};

#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// The id now has a device and a local address.
    AddressResolved,
    RouteResolved,
    /// On a listener. Accept or reject the new id; dropping it rejects too.
    #[non_exhaustive]
    ConnectRequest {
        id: Box<Id>,
        private_data: Vec<u8>,
    },
    /// On a listener, which goes on listening: a caller was sent away for this reason.
    TurnedAway(Error),
    /// The peer has accepted. Call [`Id::establish`].
    #[non_exhaustive]
    ConnectResponse {
        private_data: Vec<u8>,
    },
    /// On the side that accepted: the peer is ready too.
    Established,
    #[non_exhaustive]
    Rejected {
        reason: Rejection,
        private_data: Vec<u8>,
    },
    /// Resolving or connecting has failed, or the kernel has disowned the id, and it is of no more use.
    Failed(Error),
    /// The peer has disconnected or died. On the side that accepted it may come instead of
    /// [`Self::Established`]. The queue pair is left as it is, until [`Id::disconnect`].
    Disconnected,
    /// The device has gone. Drop the id and all that was made from the device: its removal waits.
    DeviceRemoved,
}

impl Event {
    pub(crate) fn rejected(reason: Rejection, private_data: Vec<u8>) -> Self {
        Self::Rejected {
            reason,
            private_data,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rejection {
    NobodyListens,
    /// The listener's backlog is full, or the peer's device lacks resources.
    Overloaded,
    /// The peer called [`Id::reject`], or dropped the request. A kernel also says this when the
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
