//! What happens to an id.

use crate::{Error, Id};

#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// The id now has a device and a local address.
    AddressResolved,
    RouteResolved,
    /// On a listener. Accept or reject the new id; dropping it rejects too.
    ConnectRequest {
        id: Box<Id>,
        private_data: Vec<u8>,
    },
    /// On a listener, which goes on listening: a caller was sent away for this reason.
    TurnedAway(Error),
    /// The peer has accepted. Call [`Id::establish`].
    ConnectResponse {
        private_data: Vec<u8>,
    },
    /// On the side that accepted: the peer is ready too.
    Established,
    Rejected {
        reason: Rejection,
        private_data: Vec<u8>,
    },
    /// Resolving or connecting has failed, and the id is of no more use.
    Failed(Error),
    /// The peer has disconnected or died.
    Disconnected,
    /// The device has gone. Drop the id and all that was made from the device: its removal waits.
    DeviceRemoved,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rejection {
    NobodyListens,
    /// The listener's backlog is full.
    Overloaded,
    /// The peer called [`Id::reject`], or dropped the request.
    ByPeer,
}
