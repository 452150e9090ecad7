//! Joins the two halves of one end of a stream, and routes each incoming message to the half that it is for.

use super::hello::{GRANT_BYTES, Hello};
use super::inbound::Inbound;
use super::message::{Message, Violation};
use super::outbound::Outbound;

/// One end of a stream: its sending half and its receiving half.
#[derive(Debug)]
pub struct Endpoint {
    pub outbound: Outbound,
    pub inbound: Inbound,
}

impl Endpoint {
    /// Checks the peer's hello. `inbound` is the half that made our own.
    pub fn new(mut inbound: Inbound, peer: &Hello) -> Result<Self, Violation> {
        peer.expect(inbound.dialect())?;
        inbound.set_peer(peer);
        let outbound = Outbound::new(peer);
        Ok(Self { outbound, inbound })
    }

    /// The fast path of [`Self::handle`], for data. Returns false, and does nothing, for other messages.
    #[inline(always)]
    pub fn handle_if_data(&mut self, immediate: u32) -> Result<bool, Violation> {
        let Some(bytes) = Message::data_bytes(immediate) else {
            return Ok(false);
        };
        self.inbound.handle_data(bytes, self.outbound.sent())?;
        Ok(true)
    }

    /// Handles the immediate data of an incoming write of `bytes` bytes. `read_slot` reads our table
    /// of windows. A message about mapped regions is charged its credit and returned, for the caller
    /// to act on.
    #[inline]
    pub fn handle(
        &mut self,
        immediate: u32,
        bytes: u32,
        read_slot: impl FnOnce(usize) -> [u8; GRANT_BYTES],
    ) -> Result<Option<Message>, Violation> {
        match Message::parse(immediate, self.inbound.dialect())? {
            Message::Data { bytes } => self.inbound.handle_data(bytes, self.outbound.sent()),
            Message::Credits { limit } => {
                if bytes != 0 {
                    self.outbound.handle_window(read_slot)?;
                }
                self.outbound.handle_credits(limit)
            }
            message @ (Message::Mapping { .. } | Message::Staged { .. }) => {
                return self.inbound.spend_credit().map(|()| Some(message));
            }
            control => self.inbound.handle_control(control),
        }
        .map(|()| None)
    }
}
