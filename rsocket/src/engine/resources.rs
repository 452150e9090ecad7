//! The verbs objects of one stream, each in a protection domain of its own.

use rsocket_cm::Id;
use rsocket_providers::Any;
use rsocket_verbs::{
    Access, Capacities, CompletionChannel, CompletionQueue, DomainOptions, MemoryRegion, Operation,
    Payload, PostError, ProtectionDomain, QueuePair, RemoteAddress, SendRequest, Sharing, State,
};

use super::{Error, Fault};
use crate::protocol::{
    CONTROL_RECEIVES, GRANT_BYTES, Geometry, MAX_MESSAGE, Message, Refused, SLOTS, Transport,
};

/// The control region holds the table of windows, then our cursor, then a copy of the peer's.
/// Each has cache lines of its own.
pub const CURSOR: usize = SLOTS as usize * GRANT_BYTES;
pub const PEER_CURSOR: usize = CURSOR + 64;
const CONTROL_BYTES: usize = PEER_CURSOR + 64;
const SEND_REQUESTS: u32 = 16;

pub struct Resources {
    pub poster: Poster,
    pub queue: CompletionQueue<Any>,
    pub channel: CompletionChannel<Any>,
    pub control: MemoryRegion<Any>,
    pub ring: MemoryRegion<Any>,
}

impl Resources {
    pub fn new(id: &Id, geometry: &Geometry) -> Result<Self, Error> {
        let device = id
            .device()
            .ok_or(rsocket_verbs::Error::Invalid("the id has no device"))?;
        let receives = u32::from(geometry.credits) + CONTROL_RECEIVES;

        let mut options = DomainOptions::default();
        let queue_bytes = 1024 + 16 * receives as usize;
        options.capacity = queue_bytes + CONTROL_BYTES + geometry.bytes();
        options.single_peer = true;
        let domain = ProtectionDomain::new(device, options)?;
        let channel = CompletionChannel::new(device, Sharing::Dedicated)?;
        let queue = CompletionQueue::with_channel(&channel, receives + SEND_REQUESTS, 0)?;

        // Every write goes straight from the caller's buffer, unsignalled.
        let mut capacities = Capacities::default();
        capacities.send_requests = SEND_REQUESTS;
        capacities.receive_requests = receives;
        capacities.receive_segments = 0;
        capacities.inline_bytes = MAX_MESSAGE as u32;
        let mut pair = QueuePair::new(&domain, &queue, &queue, capacities)?;
        id.prepare(&mut pair)?;
        pair.post_empty_receives(receives).map_err(Fault::from)?;

        let writable = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        Ok(Self {
            control: MemoryRegion::allocate(&domain, CONTROL_BYTES, Access::all())?,
            ring: MemoryRegion::allocate(&domain, geometry.bytes(), writable)?,
            poster: Poster {
                pair,
                refusal: None,
            },
            queue,
            channel,
        })
    }
}

/// Turns the protocol's writes into work requests.
pub struct Poster {
    pub pair: QueuePair<Any>,
    /// Why a post was refused. A failed request leaves its cause in the completion queue instead.
    pub refusal: Option<PostError>,
}

impl Transport for Poster {
    /// Only a synchronous device takes whole messages inline, and its send queue never fills.
    #[inline]
    fn is_ready(&self) -> bool {
        true
    }

    #[inline]
    fn write(
        &mut self,
        to: RemoteAddress,
        bytes: &[u8],
        message: Option<Message>,
    ) -> Result<(), Refused> {
        let immediate = message.map(Message::encode);
        let request = SendRequest::new(Operation::Write { to, immediate }, Payload::Inline(bytes));
        match self.pair.post_send(request) {
            Ok(()) if self.pair.state() == State::ReadyToSend => Ok(()),
            posted => {
                self.refusal = self.refusal.or(posted.err());
                Err(Refused)
            }
        }
    }
}

impl Drop for Poster {
    fn drop(&mut self) {
        // The peer then hears that its writes were not delivered, where it would see them fail.
        let _ = self.pair.freeze();
    }
}
