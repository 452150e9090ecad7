//! What an id asks of the back end that carries its connection.

use std::fmt::Debug;
use std::net::SocketAddr;

use rsocket_providers::Any;
use rsocket_sys::Descriptor;
use rsocket_verbs::{Device, QueuePair};
use rustix::event::PollFlags;

use crate::options::Options;
use crate::{Error, Event, PathRecord, Result};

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

/// How far an id has come. The id keeps it, and calls its back end only in the right one.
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
    pub fn refuse(self, action: &'static str) -> Error {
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

    /// Names the step, if it is one that waits for the network or the peer.
    pub fn wait(self) -> Option<&'static str> {
        match self {
            Self::ResolvingAddress => Some("resolving the address"),
            Self::ResolvingRoute => Some("resolving the route"),
            Self::Connecting => Some("connecting"),
            Self::Accepted => Some("accepting"),
            _ => None,
        }
    }
}

/// What the manager has settled for a connection, besides our own queue pair's number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pairing {
    pub peer_number: u32,
    /// Of the first packet from each end. Both are zero on shared memory.
    pub peer_sequence: u32,
    pub own_sequence: u32,
}

/// What an id knows, whichever back end it has.
#[derive(Debug, Default)]
pub struct Details {
    pub options: Options,
    pub device: Option<Device<Any>>,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
}

/// One end of a connection, from its resolved address on. A step returns an event if that has
/// happened at once; [`crate::Id`] documents the steps.
pub trait Connection: Debug + Send + Sync {
    /// The device's port.
    fn port(&self) -> u8;
    fn set_type_of_service(&mut self, value: u8, phase: Phase) -> Result<()>;
    fn resolve_route(&mut self, options: Options) -> Option<Event>;
    fn set_path(&mut self, path: &PathRecord) -> Result<Option<Event>>;
    fn path(&self) -> Result<Option<PathRecord>>;
    fn pairing(&self) -> Result<Pairing>;

    /// An event says why connecting would fail. It may be called again.
    fn probe(&mut self, options: Options) -> Option<Event>;
    fn connect(&mut self, pair: &QueuePair<Any>, data: &[u8], details: &Details) -> Result<()>;
    fn establish(&mut self, pair: &mut QueuePair<Any>, details: &Details) -> Result<()>;
    fn accept(
        &mut self,
        pair: &mut QueuePair<Any>,
        data: &[u8],
        details: &Details,
    ) -> Result<Option<Event>>;
    fn reject(&mut self, data: &[u8]) -> Result<()>;
    fn disconnect(&mut self) -> Result<()>;

    fn next_event(&mut self, phase: Phase, details: &mut Details) -> Option<Event>;
    fn interest(&self, phase: Phase) -> Option<(&Descriptor, PollFlags)>;
}
