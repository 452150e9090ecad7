//! The verbs objects of one stream, each in a protection domain of its own.

use rsocket_cm::Id;
use rsocket_providers::Any;
use rsocket_verbs::{
    Access, Capacities, CompletionChannel, CompletionQueue, DomainOptions, MemoryRegion,
    ProtectionDomain, QueuePair, RemoteAddress, Sharing, Window,
};

use super::control::Control;
use super::outbox::{Outbox, SMALL_BUFFER};
use super::poster::{Card, Poster};
use super::{Error, Fault, Plan};
use crate::protocol::{CONTROL_RECEIVES, Dialect, MAX_MESSAGE, STAGING_BYTES};

pub const WRITABLE: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE);
/// A synchronous device's send queue never fills.
const SYNCHRONOUS_REQUESTS: u32 = 16;
/// A card that allows fewer requests on a queue than this refuses the queue pair.
const FEWEST_REQUESTS: u32 = 64;

pub struct Resources {
    pub poster: Poster,
    pub queue: CompletionQueue<Any>,
    pub channel: CompletionChannel<Any>,
    pub small_blocks: MemoryRegion<Any>,
    /// Registered only for bulk traffic, since a card locks every page.
    pub large_blocks: Option<MemoryRegion<Any>>,
    pub domain: ProtectionDomain<Any>,
    pub plan: Box<Plan>,
}

impl Resources {
    /// Lowers the plan's credits if the device's queues are too short for them.
    pub fn new(id: &Id, dialect: Dialect, mut plan: Plan) -> Result<Self, Error> {
        let geometry = &mut plan.geometry;
        let device = id
            .device()
            .ok_or(rsocket_verbs::Error::Invalid("the id has no device"))?;
        let limits = device.attributes();
        let longest = limits
            .max_requests
            .min(limits.max_completions / 2)
            .max(FEWEST_REQUESTS);
        let receives = (u32::from(geometry.credits) + CONTROL_RECEIVES).min(longest);
        geometry.credits = (receives - CONTROL_RECEIVES) as u16;

        let mut capacities = Capacities::default();
        (capacities.receive_requests, capacities.receive_segments) = (receives, 0);
        (capacities.send_requests, capacities.inline_bytes) = if limits.synchronous {
            (SYNCHRONOUS_REQUESTS, MAX_MESSAGE as u32)
        } else {
            (
                plan.send_requests.clamp(FEWEST_REQUESTS, longest),
                plan.inline_bytes.min(limits.max_inline),
            )
        };
        let depth = capacities.send_requests;

        let mut options = DomainOptions::default();
        let queue_bytes = 1024 + 16 * receives as usize;
        options.capacity = queue_bytes + Control::bytes(plan.mapping_slots) + geometry.bytes();
        if plan.mapping_slots > 0 {
            // Twice the room, so that regions which come and go seldom leave it in useless pieces.
            options.capacity += STAGING_BYTES + 2 * plan.mappable_bytes;
        }
        options.single_peer = true;
        let domain = ProtectionDomain::new(device, options)?;
        let channel = CompletionChannel::new(device, Sharing::Dedicated)?;
        let queue = CompletionQueue::with_channel(&channel, receives + depth, 0)?;
        let mut pair = QueuePair::new(&domain, &queue, &queue, capacities)?;
        id.prepare(&mut pair)?;
        pair.post_empty_receives(receives).map_err(Fault::from)?;

        let card = if limits.synchronous {
            None
        } else {
            let (size, promised) = match dialect {
                Dialect::Native => (plan.send_buffer, None),
                Dialect::BesideTcp => (SMALL_BUFFER, Some(0)),
            };
            Some(Box::new(Card {
                outbox: Outbox::new(&domain, capacities, size)?,
                promised,
                unconfirmed: None,
            }))
        };
        Ok(Self {
            poster: Poster::new(pair, card, Control::new(&domain, plan.mapping_slots)?),
            queue,
            channel,
            small_blocks: MemoryRegion::allocate(&domain, geometry.small_bytes(), WRITABLE)?,
            large_blocks: None,
            domain,
            plan: Box::new(plan),
        })
    }

    pub fn add_large_blocks(&mut self, bytes: usize) -> rsocket_verbs::Result<RemoteAddress> {
        let blocks = match self.large_blocks.take() {
            Some(blocks) => blocks,
            None => MemoryRegion::allocate(&self.domain, bytes, WRITABLE)?,
        };
        Ok(self.large_blocks.insert(blocks).remote_address())
    }

    /// The memory that holds an offset of the ring, and the offset in that.
    #[inline]
    pub fn ring_at(&self, offset: usize) -> (Window<'_>, usize) {
        let small = self.small_blocks.memory();
        match (&self.large_blocks, offset.checked_sub(small.len())) {
            (Some(large), Some(offset)) => (large.memory(), offset),
            _ => (small, offset),
        }
    }
}
