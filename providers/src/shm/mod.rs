//! The shared-memory provider.
//!
//! A protection domain is one sealed memfd, the *arena*, which holds its regions, their key table
//! and an *inbox* for each queue pair. Connected pairs map each other's arenas, and the thread
//! that posts a request does the device's work: it checks the keys, copies the bytes and commits
//! one entry to the peer's inbox.
//!
//! Keys and rights therefore stop mistakes, not malice. A hostile peer can write anywhere in the
//! domain that it was given, and nowhere else; nothing read from an arena is trusted.

mod allocator;
pub(crate) mod arena;
mod channel;
mod domain;
mod inbox;
mod large_write;
mod pair;
mod queue;
mod receiver;
mod sender;

use std::sync::Arc;

use rsocket_sys::Descriptor;
use rsocket_verbs::{
    Access, Capacities, ChannelEvent, Completion, Device, DeviceAttributes, DeviceEvent,
    DomainOptions, Endpoint, Error, Freeze, Gid, LinkLayer, PortAttributes, PortState, PostError,
    Provider, RegionKeys, RemoteAddress, Result, Segment, SendRequest, Sharing, State, Transition,
    Window,
};

/// The shared-memory provider, for code that needs no other and so can skip [`crate::Any`]'s
/// dispatch.
pub enum Shm {}

impl Shm {
    pub(crate) const NAME: &str = "shm";
    pub(crate) const DEVICE: &str = "shm0";

    /// Opens the one device, which needs no hardware or privilege.
    pub fn device() -> Result<Device<Self>> {
        Device::new(())
    }
}

impl Provider for Shm {
    type Device = ();
    type Domain = Arc<domain::Domain>;
    type Region = domain::Region;
    type Registration = ();
    type Channel = Arc<channel::Channel>;
    type Queue = Arc<queue::Queue>;
    type Poller = queue::Poller;
    type Pair = pair::Pair;

    fn query_device((): &()) -> Result<DeviceAttributes> {
        let mut device = DeviceAttributes::default();
        device.name = Self::DEVICE.to_owned();
        device.provider = Self::NAME;
        device.ports = 1;
        device.max_requests = inbox::MAX_REQUESTS;
        device.max_segments = inbox::MAX_SEGMENTS;
        device.max_inline = inbox::MAX_MESSAGE;
        device.max_completions = 1 << 22;
        device.max_regions = arena::MAX_REGIONS as u32;
        device.max_reads = u8::MAX;
        device.writes_with_immediate = true;
        device.synchronous = true;
        Ok(device)
    }

    fn query_port((): &(), _port: u8) -> Result<PortAttributes> {
        let mut port = PortAttributes::default();
        port.state = PortState::Active;
        port.link_layer = LinkLayer::SharedMemory;
        port.mtu = inbox::MAX_MESSAGE;
        port.max_message = inbox::MAX_MESSAGE;
        port.gids = vec![Some(Gid(std::net::Ipv6Addr::LOCALHOST.octets()))];
        Ok(port)
    }

    fn next_device_event((): &()) -> Result<Option<DeviceEvent>> {
        Ok(None)
    }

    fn create_domain((): &(), options: DomainOptions) -> Result<Self::Domain> {
        domain::Domain::new(options).map(Arc::new)
    }

    fn create_region(
        domain: &Self::Domain,
        len: usize,
        access: Access,
    ) -> Result<(Self::Region, RegionKeys)> {
        domain::Region::new(domain, len, access)
    }

    #[inline]
    fn region_memory(region: &Self::Region) -> Window<'_> {
        region.memory()
    }

    fn register(_: &Self::Domain, _: Window<'static>, _: Access) -> Result<((), RegionKeys)> {
        let cause = "shm reaches only memory that it has allocated";
        Err(Error::Invalid(cause))
    }

    fn create_channel((): &(), sharing: Sharing) -> Result<Self::Channel> {
        channel::Channel::new(sharing).map(Arc::new)
    }

    fn channel_descriptor(channel: &Self::Channel) -> Option<&Arc<Descriptor>> {
        channel.descriptor()
    }

    fn next_event(channel: &Self::Channel) -> Result<Option<ChannelEvent>> {
        channel.next_event()
    }

    fn create_queue(
        (): &(),
        capacity: u32,
        channel: Option<(&Self::Channel, u64)>,
    ) -> Result<(Self::Queue, Self::Poller)> {
        let channel = channel.map(|(channel, tag)| (Arc::clone(channel), tag));
        let queue = queue::Queue::new(capacity, channel);
        Ok((Arc::new(queue), queue::Poller::default()))
    }

    #[inline(always)]
    fn poll(queue: &Self::Queue, poller: &mut Self::Poller) -> Option<Completion> {
        poller.poll(queue)
    }

    fn arm(queue: &Self::Queue, poller: &mut Self::Poller) -> Result<()> {
        poller.arm(queue);
        Ok(())
    }

    fn create_pair(
        domain: &Self::Domain,
        send_queue: &Self::Queue,
        receive_queue: &Self::Queue,
        capacities: Capacities,
    ) -> Result<(Self::Pair, Capacities)> {
        let pair = pair::Pair::new(domain, send_queue, receive_queue, capacities)?;
        Ok((pair, capacities))
    }

    fn number(pair: &Self::Pair) -> u32 {
        pair.receiver.number
    }

    fn endpoint(pair: &Self::Pair) -> Result<Endpoint> {
        pair.endpoint()
    }

    #[inline]
    fn state(pair: &Self::Pair) -> State {
        pair.receiver.state()
    }

    fn modify(pair: &mut Self::Pair, transition: Transition) -> Result<()> {
        pair.modify(transition)
    }

    #[inline(always)]
    fn post_send(pair: &mut Self::Pair, request: SendRequest<'_>) -> Result<(), PostError> {
        pair.post_send(request)
    }

    fn post_receive(pair: &mut Self::Pair, id: u64, into: &[Segment]) -> Result<(), PostError> {
        pair.receiver.post(id, into)
    }

    #[inline]
    fn post_empty_receives(pair: &mut Self::Pair, count: u32) -> Result<(), PostError> {
        pair.receiver.post_empty(count)
    }

    #[inline]
    fn peer_memory(pair: &Self::Pair, at: RemoteAddress, len: u32) -> Option<Window<'_>> {
        pair.sender.as_ref()?.writable(at, len)
    }

    fn freeze(pair: &mut Self::Pair) -> Freeze {
        pair.receiver.freeze();
        Freeze::Done
    }
}
