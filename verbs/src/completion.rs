//! Completion queues, and the channels on which a program sleeps until one has work.

use std::sync::Arc;

use rsocket_sys::Descriptor;

use crate::device::Device;
use crate::error::{Error, Result};
use crate::events::ChannelEvent;
use crate::parameters::Sharing;
use crate::provider::Provider;
use crate::work::Completion;

/// A descriptor that becomes readable when an armed completion queue has work.
pub struct CompletionChannel<P: Provider>(Arc<Channel<P>>);

struct Channel<P: Provider> {
    raw: P::Channel,
    device: Device<P>,
}

impl<P: Provider> CompletionChannel<P> {
    pub fn new(device: &Device<P>, sharing: Sharing) -> Result<Self> {
        Ok(Self(Arc::new(Channel {
            raw: P::create_channel(device.raw(), sharing)?,
            device: device.clone(),
        })))
    }

    /// The descriptor to wait on. Clone it first, so that it stays open whatever other threads do.
    /// A [`Sharing::Dedicated`] channel may have none until its queue pair is ready to receive.
    pub fn descriptor(&self) -> Option<&Arc<Descriptor>> {
        P::channel_descriptor(&self.0.raw)
    }

    /// Takes one event without blocking.
    pub fn next_event(&self) -> Result<Option<ChannelEvent>> {
        P::next_event(&self.0.raw)
    }
}

/// Where the work requests of one or more queue pairs complete (`ibv_cq`).
pub struct CompletionQueue<P: Provider> {
    poller: P::Poller,
    pub(crate) shared: Arc<Queue<P>>,
}

pub(crate) struct Queue<P: Provider> {
    pub raw: P::Queue,
    _channel: Option<Arc<Channel<P>>>,
    pub device: Device<P>,
}

impl<P: Provider> CompletionQueue<P> {
    /// A queue that can only be polled.
    pub fn new(device: &Device<P>, capacity: u32) -> Result<Self> {
        Self::create(device, capacity, None)
    }

    /// A queue whose events appear on `channel` under `tag`.
    pub fn with_channel(channel: &CompletionChannel<P>, capacity: u32, tag: u64) -> Result<Self> {
        Self::create(&channel.0.device, capacity, Some((&channel.0, tag)))
    }

    fn create(
        device: &Device<P>,
        capacity: u32,
        channel: Option<(&Arc<Channel<P>>, u64)>,
    ) -> Result<Self> {
        if capacity == 0 {
            return Err(Error::Invalid("a completion queue needs a capacity"));
        }
        let limit = device.attributes().max_completions;
        Error::check_limit("the queue's capacity", capacity.into(), limit.into())?;
        let raw_channel = channel.map(|(channel, tag)| (&channel.raw, tag));
        let (raw, poller) = P::create_queue(device.raw(), capacity, raw_channel)?;
        let shared = Arc::new(Queue {
            raw,
            _channel: channel.map(|(channel, _)| Arc::clone(channel)),
            device: device.clone(),
        });
        Ok(Self { poller, shared })
    }

    /// Takes the oldest completion without blocking.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        P::poll(&self.shared.raw, &mut self.poller)
    }

    /// Asks for one event when the next completion is added. Those already in the queue raise
    /// none, so poll once more before sleeping.
    #[inline]
    pub fn arm(&mut self) -> Result<()> {
        P::arm(&self.shared.raw, &mut self.poller)
    }
}
