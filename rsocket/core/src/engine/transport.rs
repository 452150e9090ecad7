//! The protocol's [`Transport`] on a queue pair (QP): turns its RDMA writes into work requests.
//!
//! On shared memory a write is done, straight from the caller's buffer, when its post returns. On a
//! NIC it goes through a [`NicSendQueue`].

use rsocket_providers::Any;
use rsocket_sys::process_id::ProcessId;
use rsocket_verbs::{
    Operation, Payload, PostError, QueuePair, RemoteAddress, SendRequest, State, Window,
};

use super::control::ControlRegion;
use super::send_queue::{NicSendQueue, Posted};
use crate::protocol::{MAX_MESSAGE, Message, Refused, Transport, Written};

pub struct QpTransport {
    pub pair: QueuePair<Any>,
    /// `None` on shared memory.
    pub nic: Option<Box<NicSendQueue>>,
    pub control: ControlRegion,
    /// Why a post was refused. A failed request leaves its cause in the completion queue instead.
    pub refusal: Option<PostError>,
    /// The process that made the queue pair.
    pub owner: ProcessId,
}

impl QpTransport {
    #[inline(never)]
    fn write_on_nic(
        &mut self,
        to: RemoteAddress,
        bytes: &[u8],
        message: Option<Message>,
    ) -> Posted {
        let Some(nic) = &mut self.nic else {
            return Ok(());
        };
        let Some(Message::Data { bytes: total }) = message else {
            return nic.write(&mut self.pair, to, bytes, message, message.is_some());
        };
        // Beside TCP, publish the total before posting, so that a peer that is leaving waits for these bytes.
        if let Some(promised) = &mut nic.promised {
            *promised += u64::from(total);
            if !self.control.promise(*promised) {
                return Err(PostError::Frozen);
            }
        }
        let written = nic.write(&mut self.pair, to, bytes, message, true);
        nic.note_data_posted();
        written
    }

    /// Posts a write that no message follows. Unless the write is short, it needs
    /// [`Transport::room`].
    pub fn write_without_message(&mut self, to: RemoteAddress, bytes: &[u8]) -> Written {
        let Some(nic) = &mut self.nic else {
            return self.write(to, bytes, None);
        };
        let posted = nic.write(&mut self.pair, to, bytes, None, true);
        nic.note_data_posted();
        self.check(posted)
    }

    /// Memory for up to `most` bytes that are meant for `to`: the peer's own, or a NIC's send buffer.
    #[inline]
    pub fn free_space(&self, to: RemoteAddress, most: usize) -> Option<Window<'_>> {
        match &self.nic {
            Some(nic) => nic.free_space(most),
            None => self.pair.peer_memory(to, most as u32),
        }
    }

    /// Sends the first `len` bytes of [`Self::free_space`] as data, in the native dialect.
    #[inline]
    pub fn commit(&mut self, to: RemoteAddress, len: usize) -> Written {
        let Some(nic) = &mut self.nic else {
            return self.write(to, &[], Some(Message::Data { bytes: len as u32 }));
        };
        let posted = nic.commit(&mut self.pair, to, len);
        nic.note_data_posted();
        self.check(posted)
    }

    #[inline(always)]
    fn check(&mut self, posted: Posted) -> Written {
        if posted.is_ok() && self.pair.state() == State::ReadyToSend {
            return Ok(());
        }
        Err(self.note_refusal(posted.err()))
    }

    #[cold]
    fn note_refusal(&mut self, error: Option<PostError>) -> Refused {
        self.refusal = self.refusal.or(error);
        Refused
    }
}

impl Transport for QpTransport {
    #[inline]
    fn is_ready(&self) -> bool {
        self.nic.as_ref().is_none_or(|nic| nic.is_ready())
    }

    #[inline]
    fn room(&self) -> usize {
        self.nic.as_deref().map_or(MAX_MESSAGE, NicSendQueue::room)
    }

    #[inline(always)]
    fn write(&mut self, to: RemoteAddress, bytes: &[u8], message: Option<Message>) -> Written {
        let posted = if self.nic.is_some() {
            self.write_on_nic(to, bytes, message)
        } else {
            let immediate = message.map(Message::encode);
            let write = Operation::Write { to, immediate };
            self.pair
                .post_send(SendRequest::new(write, Payload::Inline(bytes)))
        };
        self.check(posted)
    }
}

impl Drop for QpTransport {
    fn drop(&mut self) {
        // Freezing tells the peer that its writes were not delivered, where it would otherwise see
        // them fail. A forked child leaves its parent's connection alone.
        if self.owner.is_current() {
            let _ = self.pair.freeze();
        }
    }
}
