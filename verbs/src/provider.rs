//! The trait that a provider implements: the unchecked operations under this crate's safe types.

use std::sync::Arc;

use rsocket_sys::Descriptor;

use crate::attributes::{DeviceAttributes, PortAttributes};
use crate::error::{PostError, Result};
use crate::events::{ChannelEvent, DeviceEvent};
use crate::parameters::{Access, Capacities, DomainOptions, RegionKeys, Sharing};
use crate::path::Endpoint;
use crate::state::{Freeze, State, Transition};
use crate::window::Window;
use crate::work::{Completion, RemoteAddress, Segment, SendRequest};

/// One implementation of the verbs. Programs use the safe types instead, which document each
/// operation, check it against the device's limits and the state machine before it comes here, and
/// drop every object before those that it was made from.
///
/// The trait is implemented only in this workspace, and any release may add to it.
pub trait Provider: Sized + 'static {
    type Device: Send + Sync;
    type Domain: Send + Sync;
    type Region: Send + Sync;
    type Registration: Send + Sync;
    type Channel: Send + Sync;
    type Queue: Send + Sync;
    /// The part of a completion queue that only its one poller touches.
    type Poller: Send + Sync;
    type Pair: Send + Sync;

    fn query_device(device: &Self::Device) -> Result<DeviceAttributes>;
    fn query_port(device: &Self::Device, port: u8) -> Result<PortAttributes>;
    /// Never blocks, and acknowledges the event if the device needs that.
    fn next_device_event(device: &Self::Device) -> Result<Option<DeviceEvent>>;

    fn create_domain(device: &Self::Device, options: DomainOptions) -> Result<Self::Domain>;
    /// The memory is zeroed, and mapped shared so that a forked child sees the same pages.
    fn create_region(
        domain: &Self::Domain,
        len: usize,
        access: Access,
    ) -> Result<(Self::Region, RegionKeys)>;
    fn region_memory(region: &Self::Region) -> Window<'_>;
    fn register(
        domain: &Self::Domain,
        memory: Window<'static>,
        access: Access,
    ) -> Result<(Self::Registration, RegionKeys)>;

    fn create_channel(device: &Self::Device, sharing: Sharing) -> Result<Self::Channel>;
    fn channel_descriptor(channel: &Self::Channel) -> Option<&Arc<Descriptor>>;
    /// Never blocks, and acknowledges the event if the device needs that.
    fn next_event(channel: &Self::Channel) -> Result<Option<ChannelEvent>>;

    fn create_queue(
        device: &Self::Device,
        capacity: u32,
        channel: Option<(&Self::Channel, u64)>,
    ) -> Result<(Self::Queue, Self::Poller)>;
    fn poll(queue: &Self::Queue, poller: &mut Self::Poller) -> Option<Completion>;
    fn arm(queue: &Self::Queue, poller: &mut Self::Poller) -> Result<()>;

    /// Returns the capacities that the device gave, which are at least those asked for.
    fn create_pair(
        domain: &Self::Domain,
        send_queue: &Self::Queue,
        receive_queue: &Self::Queue,
        capacities: Capacities,
    ) -> Result<(Self::Pair, Capacities)>;
    fn number(pair: &Self::Pair) -> u32;
    fn endpoint(pair: &Self::Pair) -> Result<Endpoint>;
    fn state(pair: &Self::Pair) -> State;
    fn modify(pair: &mut Self::Pair, transition: Transition) -> Result<()>;
    fn post_send(pair: &mut Self::Pair, request: SendRequest<'_>) -> Result<(), PostError>;
    fn post_receive(pair: &mut Self::Pair, id: u64, into: &[Segment]) -> Result<(), PostError>;
    fn post_empty_receives(pair: &mut Self::Pair, count: u32) -> Result<(), PostError>;
    fn peer_memory(pair: &Self::Pair, at: RemoteAddress, len: u32) -> Option<Window<'_>>;
    fn freeze(pair: &mut Self::Pair) -> Freeze;
}
