//! Creates and owns the verbs objects of one stream, in the sizes of its [`StreamParams`]. Each
//! stream has its own protection domain, so that a peer can reach no other stream's memory.

use rsocket_cm::{Id, PathRecord};
use rsocket_providers::Any;
use rsocket_sys::process_id::ProcessId;
use rsocket_verbs::{
    Access, Capacities, CompletionChannel, CompletionQueue, DomainOptions, MemoryRegion,
    ProtectionDomain, QueuePair, Sharing, Window,
};

use super::control::ControlRegion;
use super::error::{Error, Fault};
use super::send_queue::{LARGE_BUFFER, NicSendQueue, SMALL_BUFFER};
use super::transport::QpTransport;
use crate::protocol::{CONTROL_RECEIVES, Dialect, Geometry, MAX_MESSAGE, STAGING_BYTES};

pub const WRITABLE: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE);
/// The send queue's length on shared memory, where a request is done when posted and the queue never fills.
const SYNCHRONOUS_REQUESTS: u32 = 16;
/// The shortest queue that we ask for. A NIC that allows fewer requests refuses the queue pair.
const FEWEST_REQUESTS: u32 = 64;

pub struct Resources {
    pub transport: QpTransport,
    pub queue: CompletionQueue<Any>,
    pub channel: CompletionChannel<Any>,
    pub small_blocks: MemoryRegion<Any>,
    /// Registered only once the small blocks prove too small, since a NIC locks every page.
    pub large_blocks: Option<MemoryRegion<Any>>,
    pub domain: ProtectionDomain<Any>,
    pub params: Box<StreamParams>,
}

impl Resources {
    /// Creates the objects on the device of `id`. Lowers the credits in `params` if the device's
    /// queues are too short for them.
    pub fn new(id: &Id, dialect: Dialect, mut params: StreamParams) -> Result<Self, Error> {
        let geometry = &mut params.geometry;
        let no_device = rsocket_verbs::Error::Invalid("the id has no device");
        let device = id.device().ok_or(no_device)?;
        let limits = device.attributes();
        let longest = limits.max_requests.min(limits.max_completions / 2);
        let longest = longest.max(FEWEST_REQUESTS);
        let receives = (u32::from(geometry.credits) + CONTROL_RECEIVES).min(longest);
        geometry.credits = (receives - CONTROL_RECEIVES) as u16;

        let mut capacities = Capacities::default();
        (capacities.receive_requests, capacities.receive_segments) = (receives, 0);
        (capacities.send_requests, capacities.inline_bytes) = if limits.synchronous {
            (SYNCHRONOUS_REQUESTS, MAX_MESSAGE as u32)
        } else {
            let requests = params.send_requests.clamp(FEWEST_REQUESTS, longest);
            (requests, params.inline_bytes.min(limits.max_inline))
        };
        let depth = capacities.send_requests;

        let mut options = DomainOptions::default();
        let queue_bytes = 1024 + 16 * receives as usize;
        options.capacity =
            queue_bytes + ControlRegion::bytes(params.mapping_slots) + geometry.bytes();
        if params.mapping_slots > 0 {
            // Twice the room, so that regions which come and go seldom leave it in useless pieces.
            options.capacity += STAGING_BYTES + 2 * params.mappable_bytes;
        }
        options.single_peer = true;
        let domain = ProtectionDomain::new(device, options)?;
        let channel = CompletionChannel::new(device, Sharing::Dedicated)?;
        let queue = CompletionQueue::with_channel(&channel, receives + depth, 0)?;
        let mut pair = QueuePair::new(&domain, &queue, &queue, capacities)?;
        id.prepare(&mut pair)?;
        pair.post_empty_receives(receives).map_err(Fault::from)?;

        let (size, promised) = match dialect {
            Dialect::Native => (params.send_buffer, None),
            Dialect::BesideTcp => (SMALL_BUFFER, Some(0)),
        };
        let send_queue = || NicSendQueue::new(&domain, capacities, size, promised).map(Box::new);
        let nic = (!limits.synchronous).then(send_queue).transpose()?;
        Ok(Self {
            transport: QpTransport {
                pair,
                nic,
                control: ControlRegion::new(&domain, params.mapping_slots)?,
                refusal: None,
                owner: ProcessId::current(),
            },
            queue,
            channel,
            small_blocks: MemoryRegion::allocate(&domain, geometry.small_bytes(), WRITABLE)?,
            large_blocks: None,
            domain,
            params: Box::new(params),
        })
    }

    /// The region that holds an offset of the ring, and the offset within that region.
    #[inline]
    pub fn ring_at(&self, offset: usize) -> (Window<'_>, usize) {
        let small = self.small_blocks.memory();
        match (&self.large_blocks, offset.checked_sub(small.len())) {
            (Some(large), Some(offset)) => (large.memory(), offset),
            _ => (small, offset),
        }
    }
}

/// The sizes of the ring, queues and buffers of one end of a stream, chosen before it connects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamParams {
    pub geometry: Geometry,
    /// On a NIC, the length of the send queue, as far as the NIC allows.
    pub send_requests: u32,
    /// On a NIC, the longest write that goes inside its request. More makes every request larger.
    pub inline_bytes: u32,
    /// On a NIC and in the native dialect, the send buffer: a power of two, and two messages or more.
    pub send_buffer: usize,
    /// How many regions the peer may map, in the native dialect.
    pub mapping_slots: u16,
    /// Room for the regions that this end maps. On shared memory it is address space alone.
    pub mappable_bytes: usize,
    /// The route to connect by, in place of the one that would be resolved.
    pub path: Option<PathRecord>,
}

impl From<Geometry> for StreamParams {
    fn from(geometry: Geometry) -> Self {
        Self {
            geometry,
            send_requests: 256,
            inline_bytes: 128,
            send_buffer: LARGE_BUFFER,
            mapping_slots: 0,
            mappable_bytes: 0,
            path: None,
        }
    }
}
