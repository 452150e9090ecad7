//! What an id asks of the back end that carries its connection, and what that reports. The back
//! ends are `local`, over shared memory, and `kernel`, over a NIC.

use std::fmt::Debug;
use std::net::SocketAddr;

use rsocket_providers::Any;
use rsocket_sys::Descriptor;
use rsocket_verbs::{Device, QueuePair};
use rustix::event::PollFlags;

use crate::error::{Error, Rejection, Result};
use crate::options::Options;
use crate::path::PathRecord;

/// InfiniBand's limits on private data. Both back ends keep them, so what works on one works on both.
pub const REQUEST_DATA: usize = 56;
pub const REPLY_DATA: usize = 196;
pub const REJECTION_DATA: usize = 148;

pub fn check_private_data(private_data: &[u8], limit: usize) -> Result<()> {
    match private_data.len() {
        bytes if bytes > limit => Err(Error::PrivateDataTooLong { bytes, limit }),
        _ => Ok(()),
    }
}

/// How far an id has come. The id calls each method of its back end only in the right phase.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    New,
    Bound,
    Listening,
    ResolvingAddress,
    AddressResolved,
    ResolvingRoute,
    RouteResolved,
    Connecting,
    Responded,
    Requested,
    Accepted,
    Connected,
    Closed,
}

impl Phase {
    /// The error for trying `action` in this phase.
    pub fn error(self, action: &'static str) -> Error {
        let state = match self {
            Self::New => "new",
            Self::Bound => "bound",
            Self::Listening => "listening",
            Self::ResolvingAddress | Self::ResolvingRoute => "being resolved",
            Self::AddressResolved => "without a route",
            Self::RouteResolved => "resolved",
            Self::Connecting | Self::Responded => "connecting",
            Self::Requested => "a request",
            Self::Accepted | Self::Connected => "connected",
            Self::Closed => "closed",
        };
        Error::State { action, state }
    }

    /// The name of the step under way, if it waits for the network or the peer and can time out.
    pub fn pending_step(self) -> Option<&'static str> {
        match self {
            Self::ResolvingAddress => Some("resolving the address"),
            Self::ResolvingRoute => Some("resolving the route"),
            Self::Connecting => Some("connecting"),
            Self::Accepted => Some("accepting"),
            _ => None,
        }
    }
}

/// The numbers that the two ends exchanged in the handshake, besides our own queue pair's. A
/// protocol can tie its authentication to them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HandshakeNumbers {
    /// The number of the peer's queue pair.
    pub peer_number: u32,
    /// The peer's first packet sequence number. Zero on shared memory.
    pub peer_sequence: u32,
    /// Our first packet sequence number. Zero on shared memory.
    pub own_sequence: u32,
}

/// What an id knows, whichever back end it has. The back ends read it, and fill it in.
#[derive(Debug, Default)]
pub struct IdDetails {
    pub options: Options,
    pub device: Option<Device<Any>>,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
}

/// A [`crate::Event`], as a back end reports it: a request has no id yet. Bytes are private data.
#[derive(Debug)]
pub enum BackendEvent {
    AddressResolved,
    RouteResolved,
    /// The back end and the details of the new id.
    ConnectRequest(Box<dyn Backend>, Box<IdDetails>, Vec<u8>),
    TurnedAway(Error),
    ConnectResponse(Vec<u8>),
    Established,
    Rejected(Rejection, Vec<u8>),
    Failed(Error),
    Disconnected,
    DeviceRemoved,
}

/// The outcome of a step, with an event if that has happened at once.
pub type StepResult = Result<Option<BackendEvent>>;
pub type Pair = QueuePair<Any>;

/// One end of a connection, from its resolved address on.  [`crate::Id`] documents the steps.
pub trait Backend: Debug + Send + Sync {
    // The defaults suit a back end with one port and no route, as shared memory is.
    fn port(&self) -> u8 {
        1
    }
    fn set_type_of_service(&mut self, _value: u8, _: Phase) -> Result<()> {
        Ok(())
    }
    fn resolve_route(&mut self, _: Options) -> Option<BackendEvent> {
        Some(BackendEvent::RouteResolved)
    }
    fn set_path(&mut self, _: &PathRecord) -> StepResult {
        Ok(Some(BackendEvent::RouteResolved))
    }
    fn path(&self) -> Result<Option<PathRecord>> {
        Ok(None)
    }

    fn handshake_numbers(&self) -> Result<HandshakeNumbers>;

    /// Returns an event that says why connecting would fail, if it would. It may be called again.
    fn probe(&mut self, options: Options) -> Option<BackendEvent>;
    fn connect(&mut self, pair: &Pair, data: &[u8], details: &IdDetails) -> Result<()>;
    fn establish(&mut self, pair: &mut Pair, details: &IdDetails) -> Result<()>;
    fn accept(&mut self, pair: &mut Pair, data: &[u8], details: &IdDetails) -> StepResult;
    fn reject(&mut self, data: &[u8]) -> Result<()>;
    fn disconnect(&mut self) -> Result<()>;

    fn next_event(&mut self, phase: Phase, details: &mut IdDetails) -> Option<BackendEvent>;
    fn interest(&self, phase: Phase) -> Option<(&Descriptor, PollFlags)>;
}
