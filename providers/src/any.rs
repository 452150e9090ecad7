//! [`Any`], the provider that dispatches at run time to whichever provider an object came from.
//! Each call costs one `match`, and no allocation.

use std::sync::Arc;

use rsocket_sys::Descriptor;
use rsocket_verbs::{
    Access, Capacities, ChannelEvent, Completion, DeviceAttributes, DeviceEvent, DomainOptions,
    Endpoint, Freeze, PortAttributes, PostError, Provider, RegionKeys, RemoteAddress, Result,
    Segment, SendRequest, Sharing, State, Transition, Window,
};

use crate::ibverbs::Ibverbs;
use crate::rxe::Rxe;
use crate::shm::Shm;

/// The provider of the devices that [`crate::ProviderKind`] and [`crate::Selection`] open.
pub enum Any {}

/// An object of one of the providers.
pub enum OneOf<S, I, R> {
    Shm(S),
    Ibverbs(I),
    Rxe(R),
}

macro_rules! one_of {
    ($object:ident) => {
        OneOf<
            <Shm as Provider>::$object,
            <Ibverbs as Provider>::$object,
            <Rxe as Provider>::$object,
        >
    };
}

/// Runs `$call` with `$provider` naming the provider, `$wrap` its variant of [`OneOf`], and each
/// object unwrapped.
macro_rules! dispatch {
    (|$provider:ident, $wrap:tt, $($object:ident),+| $call:expr) => {
        dispatch!([Shm Ibverbs Rxe] $provider, $wrap, ($($object,)+), $call)
    };
    ([$($variant:ident)+] $provider:ident, $wrap:tt, $objects:tt, $call:expr) => {
        match $objects {
            $(dispatch!(@pattern $variant $objects) => {
                type $provider = $variant;
                #[allow(unused_imports)]
                use OneOf::$variant as $wrap;
                $call
            })+
            #[allow(unreachable_patterns)]
            _ => unreachable!("the safe types have checked that the objects share a device"),
        }
    };
    (@pattern $variant:ident ($($object:ident,)+)) => {
        ($(OneOf::$variant($object),)+)
    };
}

/// Defines methods that unwrap their first argument, and call the same method of its provider.
macro_rules! forward {
    ($(
        $(#[$inline:meta])?
        fn $name:ident($object:ident: $kind:ty $(, $rest:ident: $type:ty)*) -> $result:ty;
    )*) => {$(
        $(#[$inline])?
        fn $name($object: $kind $(, $rest: $type)*) -> $result {
            dispatch!(|P, _, $object| P::$name($object $(, $rest)*))
        }
    )*};
}

impl Provider for Any {
    type Device = one_of!(Device);
    type Domain = one_of!(Domain);
    type Region = one_of!(Region);
    type Registration = one_of!(Registration);
    type Channel = one_of!(Channel);
    type Queue = one_of!(Queue);
    type Poller = one_of!(Poller);
    type Pair = one_of!(Pair);

    forward! {
        fn query_device(device: &Self::Device) -> Result<DeviceAttributes>;
        fn query_port(device: &Self::Device, port: u8) -> Result<PortAttributes>;
        fn next_device_event(device: &Self::Device) -> Result<Option<DeviceEvent>>;
        #[inline(always)]
        fn region_memory(region: &Self::Region) -> Window<'_>;
        fn channel_descriptor(channel: &Self::Channel) -> Option<&Arc<Descriptor>>;
        fn next_event(channel: &Self::Channel) -> Result<Option<ChannelEvent>>;
        fn number(pair: &Self::Pair) -> u32;
        fn endpoint(pair: &Self::Pair) -> Result<Endpoint>;
        #[inline(always)]
        fn state(pair: &Self::Pair) -> State;
        fn modify(pair: &mut Self::Pair, transition: Transition) -> Result<()>;
        #[inline(always)]
        fn post_send(pair: &mut Self::Pair, request: SendRequest<'_>) -> Result<(), PostError>;
        fn post_receive(pair: &mut Self::Pair, id: u64, into: &[Segment]) -> Result<(), PostError>;
        #[inline]
        fn post_empty_receives(pair: &mut Self::Pair, count: u32) -> Result<(), PostError>;
        #[inline]
        fn peer_memory(pair: &Self::Pair, at: RemoteAddress, len: u32) -> Option<Window<'_>>;
        fn freeze(pair: &mut Self::Pair) -> Freeze;
    }

    fn create_domain(device: &Self::Device, options: DomainOptions) -> Result<Self::Domain> {
        dispatch!(|P, Wrap, device| P::create_domain(device, options).map(Wrap))
    }

    fn create_region(
        domain: &Self::Domain,
        len: usize,
        access: Access,
    ) -> Result<(Self::Region, RegionKeys)> {
        dispatch!(|P, Wrap, domain| {
            let (region, keys) = P::create_region(domain, len, access)?;
            Ok((Wrap(region), keys))
        })
    }

    fn register(
        domain: &Self::Domain,
        memory: Window<'static>,
        access: Access,
    ) -> Result<(Self::Registration, RegionKeys)> {
        dispatch!(|P, Wrap, domain| {
            let (registration, keys) = P::register(domain, memory, access)?;
            Ok((Wrap(registration), keys))
        })
    }

    fn create_channel(device: &Self::Device, sharing: Sharing) -> Result<Self::Channel> {
        dispatch!(|P, Wrap, device| P::create_channel(device, sharing).map(Wrap))
    }

    fn create_queue(
        device: &Self::Device,
        capacity: u32,
        channel: Option<(&Self::Channel, u64)>,
    ) -> Result<(Self::Queue, Self::Poller)> {
        let Some((channel, tag)) = channel else {
            return dispatch!(|P, Wrap, device| {
                let (queue, poller) = P::create_queue(device, capacity, None)?;
                Ok((Wrap(queue), Wrap(poller)))
            });
        };
        dispatch!(|P, Wrap, device, channel| {
            let (queue, poller) = P::create_queue(device, capacity, Some((channel, tag)))?;
            Ok((Wrap(queue), Wrap(poller)))
        })
    }

    #[inline(always)]
    fn poll(queue: &Self::Queue, poller: &mut Self::Poller) -> Option<Completion> {
        dispatch!(|P, _, queue, poller| P::poll(queue, poller))
    }

    fn arm(queue: &Self::Queue, poller: &mut Self::Poller) -> Result<()> {
        dispatch!(|P, _, queue, poller| P::arm(queue, poller))
    }

    fn create_pair(
        domain: &Self::Domain,
        sends: &Self::Queue,
        receives: &Self::Queue,
        wanted: Capacities,
    ) -> Result<(Self::Pair, Capacities)> {
        dispatch!(|P, Wrap, domain, sends, receives| {
            let (pair, given) = P::create_pair(domain, sends, receives, wanted)?;
            Ok((Wrap(pair), given))
        })
    }
}
