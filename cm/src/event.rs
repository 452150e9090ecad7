//! The events that an [`Id`] gives its owner.

use crate::backend::BackendEvent;
use crate::error::{Error, Rejection};
use crate::id::Id;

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
    /// On a listener, which goes on listening: a connection request was refused for this reason.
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
    /// Resolving or connecting has failed, or the kernel refuses the id after a fork or a change of
    /// credentials. The id is of no more use.
    Failed(Error),
    /// The peer has disconnected or died. On the side that accepted it may come instead of
    /// [`Self::Established`]. The queue pair is left as it is, until [`Id::disconnect`].
    Disconnected,
    /// The device has gone. Drop the id and all that was made from the device: its removal waits.
    DeviceRemoved,
}

impl Event {
    pub(crate) fn new(event: BackendEvent) -> Self {
        match event {
            BackendEvent::AddressResolved => Self::AddressResolved,
            BackendEvent::RouteResolved => Self::RouteResolved,
            BackendEvent::ConnectRequest(request, private_data) => {
                let id = Box::new(Id::requested(*request));
                Self::ConnectRequest { id, private_data }
            }
            BackendEvent::TurnedAway(error) => Self::TurnedAway(error),
            BackendEvent::ConnectResponse(private_data) => Self::ConnectResponse { private_data },
            BackendEvent::Established => Self::Established,
            BackendEvent::Rejected(reason, private_data) => Self::Rejected {
                reason,
                private_data,
            },
            BackendEvent::Failed(error) => Self::Failed(error),
            BackendEvent::Disconnected => Self::Disconnected,
            BackendEvent::DeviceRemoved => Self::DeviceRemoved,
        }
    }
}
