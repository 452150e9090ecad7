//! Turns the protocol's writes into work requests.

use rsocket_providers::Any;
use rsocket_sys::process_id::ProcessId;
use rsocket_verbs::{
    Operation, Payload, PostError, QueuePair, RemoteAddress, SendRequest, State, Window,
};

use super::control::Control;
use super::outbox::{Outbox, Position};
use crate::protocol::{MAX_MESSAGE, Message, Refused, Transport};

pub struct Poster {
    pub pair: QueuePair<Any>,
    /// `None` on a synchronous device, where each write goes straight from the caller's buffer.
    pub card: Option<Box<Card>>,
    pub control: Control,
    /// Why a post was refused. A failed request leaves its cause in the completion queue instead.
    pub refusal: Option<PostError>,
    maker: ProcessId,
}

/// What a device needs that works in its own time.
pub struct Card {
    pub outbox: Outbox,
    /// Ring bytes posted, if the peer may freeze.
    pub promised: Option<u64>,
    /// The last data that is not known to have landed.
    pub unconfirmed: Option<Position>,
}

impl Card {
    #[inline]
    pub fn complete(&mut self, id: u64) {
        self.outbox.complete(id);
        self.unconfirmed
            .take_if(|&mut last| self.outbox.has_completed(last));
    }
}

impl Poster {
    pub fn new(pair: QueuePair<Any>, card: Option<Box<Card>>, control: Control) -> Self {
        Self {
            pair,
            card,
            control,
            refusal: None,
            maker: ProcessId::current(),
        }
    }

    /// On a card the report is there once the read has completed, and otherwise at once.
    pub fn read_report(&mut self, from: RemoteAddress) -> Result<(), PostError> {
        let into = [self.control.room_for_report()];
        let request = SendRequest::new(Operation::Read { from }, Payload::Segments(&into));
        match &mut self.card {
            Some(card) => card.outbox.post(&mut self.pair, request, true),
            None => self.pair.post_send(request),
        }
    }

    #[inline(never)]
    fn write_on_card(
        &mut self,
        to: RemoteAddress,
        bytes: &[u8],
        message: Option<Message>,
    ) -> Result<(), PostError> {
        let Some(card) = &mut self.card else {
            return Ok(());
        };
        let Some(Message::Data { bytes: total }) = message else {
            return (card.outbox).write(&mut self.pair, to, bytes, message, message.is_some());
        };
        if let Some(promised) = &mut card.promised {
            *promised += u64::from(total);
            if !self.control.promise(*promised) {
                return Err(PostError::Frozen);
            }
        }
        let written = card.outbox.write(&mut self.pair, to, bytes, message, true);
        card.unconfirmed = Some(card.outbox.posted());
        written
    }

    /// A write that no message follows. It needs [`Transport::room`], unless it is short.
    pub fn write_alone(&mut self, to: RemoteAddress, bytes: &[u8]) -> Result<(), Refused> {
        let Some(card) = &mut self.card else {
            return self.write(to, bytes, None);
        };
        let posted = card.outbox.write(&mut self.pair, to, bytes, None, true);
        card.unconfirmed = Some(card.outbox.posted());
        self.check(posted)
    }

    /// Where to put up to `most` bytes that are meant for `to`: there, or in a card's send buffer.
    #[inline]
    pub fn vacancy(&self, to: RemoteAddress, most: usize) -> Option<Window<'_>> {
        match &self.card {
            Some(card) => card.outbox.vacancy(most),
            None => self.pair.peer_memory(to, most as u32),
        }
    }

    /// Sends the first `len` bytes of [`Self::vacancy`] as data, in the native dialect.
    #[inline]
    pub fn commit(&mut self, to: RemoteAddress, len: usize) -> Result<(), Refused> {
        let Some(card) = &mut self.card else {
            return self.write(to, &[], Some(Message::Data { bytes: len as u32 }));
        };
        let posted = card.outbox.commit(&mut self.pair, to, len);
        card.unconfirmed = Some(card.outbox.posted());
        self.check(posted)
    }

    #[inline(always)]
    fn check(&mut self, posted: Result<(), PostError>) -> Result<(), Refused> {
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

impl Transport for Poster {
    #[inline]
    fn is_ready(&self) -> bool {
        self.card.as_ref().is_none_or(|card| card.outbox.is_ready())
    }

    #[inline]
    fn room(&self) -> usize {
        self.card
            .as_ref()
            .map_or(MAX_MESSAGE, |card| card.outbox.room())
    }

    #[inline(always)]
    fn write(
        &mut self,
        to: RemoteAddress,
        bytes: &[u8],
        message: Option<Message>,
    ) -> Result<(), Refused> {
        let posted = if self.card.is_some() {
            self.write_on_card(to, bytes, message)
        } else {
            let immediate = message.map(Message::encode);
            let write = Operation::Write { to, immediate };
            self.pair
                .post_send(SendRequest::new(write, Payload::Inline(bytes)))
        };
        self.check(posted)
    }
}

impl Drop for Poster {
    fn drop(&mut self) {
        // The peer then hears that its writes were not delivered, where it would see them fail. A
        // forked child leaves its parent's connection alone.
        if self.maker.is_current() {
            let _ = self.pair.freeze();
        }
    }
}
