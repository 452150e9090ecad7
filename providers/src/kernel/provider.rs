//! Implements the verbs' `Provider` trait on top of any [`Driver`] of the kernel's RDMA devices.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use rsocket_sys::Descriptor;
use rsocket_verbs::{
    Access, Capacities, ChannelEvent, Completion, DeviceAttributes, DeviceEvent, DomainOptions,
    Endpoint, Freeze, PortAttributes, PostError, Provider, RegionKeys, RemoteAddress, Result,
    Segment, SendRequest, Sharing, State, Transition, Window,
};

use super::device::{self, Device};
use super::driver::Driver;
use super::pair::Pair;
use super::sys::Mapping;
use super::sysfs::Listing;
use super::work::{self, Receives};

/// The provider for the driver `D`.
pub struct Kernel<D>(PhantomData<D>);

/// A driver's object, with the device that it was made on.
pub struct Object<D: Driver, T> {
    raw: T,
    device: Arc<Device<D>>,
}

impl<D: Driver, T> Object<D, T> {
    fn new(device: &Arc<Device<D>>, raw: T) -> Self {
        let device = Arc::clone(device);
        Self { raw, device }
    }
}

pub struct Region<D: Driver> {
    // Dropped first, so that the keys never outlive the memory.
    _registration: D::Region,
    memory: Mapping,
}

impl<D: Driver> Kernel<D> {
    pub const NAME: &str = D::NAME;

    pub fn open(listing: &Listing) -> Result<Arc<Device<D>>> {
        Device::open(listing).map(Arc::new)
    }
}

impl<D: Driver> Provider for Kernel<D> {
    type Device = Arc<Device<D>>;
    type Domain = Object<D, D::Domain>;
    type Region = Region<D>;
    type Registration = D::Region;
    type Channel = Object<D, (D::Channel, Arc<Descriptor>)>;
    type Queue = Object<D, D::Queue>;
    /// Whether the queue is broken.
    type Poller = bool;
    type Pair = Box<Pair<D>>;

    fn query_device(device: &Self::Device) -> Result<DeviceAttributes> {
        Ok(device.attributes.clone())
    }

    fn query_port(device: &Self::Device, port: u8) -> Result<PortAttributes> {
        device.query_port(port)
    }

    fn next_device_event(device: &Self::Device) -> Result<Option<DeviceEvent>> {
        device.next_event()
    }

    fn create_domain(device: &Self::Device, _: DomainOptions) -> Result<Self::Domain> {
        Ok(Object::new(device, device.driver()?.create_domain()?))
    }

    fn create_region(
        domain: &Self::Domain,
        len: usize,
        access: Access,
    ) -> Result<(Self::Region, RegionKeys)> {
        let memory = Mapping::shared(len)?;
        let (registration, keys) = domain.register(memory.window(), access)?;
        // With RDMAV_FORK_SAFE libibverbs hides regions from children, which shared memory does not need.
        memory.keep_in_children()?;
        let region = Region {
            _registration: registration,
            memory,
        };
        Ok((region, keys))
    }

    #[inline]
    fn region_memory(region: &Self::Region) -> Window<'_> {
        region.memory.window()
    }

    fn register(
        domain: &Self::Domain,
        memory: Window<'static>,
        access: Access,
    ) -> Result<(D::Region, RegionKeys)> {
        domain.register(memory, access)
    }

    fn create_channel(device: &Self::Device, _: Sharing) -> Result<Self::Channel> {
        Ok(Object::new(device, device.driver()?.create_channel()?))
    }

    fn channel_descriptor(channel: &Self::Channel) -> Option<&Arc<Descriptor>> {
        Some(&channel.raw.1)
    }

    fn next_event(channel: &Self::Channel) -> Result<Option<ChannelEvent>> {
        let tag = channel.device.driver()?.next_tag(&channel.raw.0)?;
        Ok(tag.map(|tag| ChannelEvent::Completions { tag }))
    }

    fn create_queue(
        device: &Self::Device,
        capacity: u32,
        channel: Option<(&Self::Channel, u64)>,
    ) -> Result<(Self::Queue, bool)> {
        let channel = channel.map(|(channel, tag)| (&channel.raw.0, tag));
        let queue = device.driver()?.create_queue(capacity, channel);
        let queue = queue
            .map_err(|error| device::as_queue_memlock_error(&device.attributes, error, capacity))?;
        Ok((Object::new(device, queue), false))
    }

    #[inline(never)]
    fn poll(queue: &Self::Queue, is_broken: &mut bool) -> Option<Completion> {
        let device = &queue.device;
        let Ok(entry) = device.own_driver()?.poll(&queue.raw) else {
            if !std::mem::replace(is_broken, true) {
                device.has_broken_queue.store(true, Ordering::Relaxed);
            }
            return None;
        };
        let completion = work::completion(&entry?);
        // The driver has ordered the device's writes before the entry. The fence keeps our reads of
        // those bytes after the entry too.
        fence(Ordering::Acquire);
        if completion.outcome.is_err() {
            device.fail_pair(completion.queue_pair);
        }
        Some(completion)
    }

    fn arm(queue: &Self::Queue, _: &mut bool) -> Result<()> {
        queue.device.driver()?.arm(&queue.raw)?;
        // A NIC is armed by a store, which the caller's last poll must not overtake.
        fence(Ordering::SeqCst);
        Ok(())
    }

    fn create_pair(
        domain: &Self::Domain,
        sends: &Self::Queue,
        receives: &Self::Queue,
        wanted: Capacities,
    ) -> Result<(Self::Pair, Capacities)> {
        let queues = [&sends.raw, &receives.raw];
        let (pair, given) = Pair::new(&domain.device, &domain.raw, queues, wanted)?;
        Ok((Box::new(pair), given))
    }

    fn number(pair: &Self::Pair) -> u32 {
        pair.number
    }

    fn endpoint(pair: &Self::Pair) -> Result<Endpoint> {
        pair.endpoint()
    }

    #[inline]
    fn state(pair: &Self::Pair) -> State {
        pair.state()
    }

    fn modify(pair: &mut Self::Pair, transition: Transition) -> Result<()> {
        pair.modify(&transition)
    }

    #[inline(never)]
    fn post_send(pair: &mut Self::Pair, request: SendRequest<'_>) -> Result<(), PostError> {
        pair.post_send(&request)
    }

    fn post_receive(pair: &mut Self::Pair, id: u64, into: &[Segment]) -> Result<(), PostError> {
        pair.post_receives(Receives { id, into, count: 1 })
    }

    fn post_empty_receives(pair: &mut Self::Pair, count: u32) -> Result<(), PostError> {
        let (id, into) = (0, &[]);
        pair.post_receives(Receives { id, into, count })
    }

    #[inline]
    fn peer_memory(_: &Self::Pair, _: RemoteAddress, _: u32) -> Option<Window<'_>> {
        None
    }

    fn freeze(_: &mut Self::Pair) -> Freeze {
        Freeze::Pending
    }
}

impl<D: Driver> Object<D, D::Domain> {
    fn register(&self, memory: Window<'_>, access: Access) -> Result<(D::Region, RegionKeys)> {
        let registered = self.device.driver()?.register(&self.raw, memory, access);
        registered.map_err(|error| device::as_memlock_error(error, memory.len()))
    }
}
