//! The receiving half of a stream: checks the peer's messages, and grants it windows and credits.
//!
//! The [parent module](super) defines the terms. The ring starts on small blocks, and this half
//! decides when they have proved too small.

use std::ops::Range;

use rsocket_verbs::RemoteAddress;

use super::hello::{GRANT_BYTES, Grant, Hello, SLOTS};
use super::lanes::{Lanes, Piece};
use super::message::{Dialect, Message, OFFSET_MASK, VALUE_BITS, Violation};
use super::ring::{Geometry, Ring};
use super::transport::{Transport, Written};

/// With more unread runs (stretches of ring bytes, each after a mark) the sender gets no more
/// credits, which bounds the memory that records them.
const MAX_RUNS: usize = 64;

#[derive(Debug, Default)]
pub struct Inbound {
    ring: Ring,
    lanes: Lanes,
    dialect: Dialect,
    geometry: Geometry,
    /// The addresses that the sender uses for the first small block and the first large one.
    small_start: RemoteAddress,
    large_start: RemoteAddress,
    /// The sender's table of windows.
    table: Grant,
    table_is_big_endian: bool,
    next_slot: u32,
    /// Whether the sender may be granted windows. Beside TCP that waits for [`Self::offer`].
    offering: bool,
    /// A block may have come free since the last grant.
    may_grant: bool,
    /// A copy of [`Geometry::growth_threshold`], for the hot path.
    growth_threshold: usize,
    is_too_small: bool,
    /// How many bytes we had sent when the last message of over half `growth_threshold` arrived.
    sent_at_large: Option<u64>,
    /// Messages that spent a credit: in all, and as of the last credit update. Both wrap.
    messages: u16,
    credited: u16,
    /// A credit update is due once this many credits have been spent.
    credit_batch: u16,
    /// The high bits of a mark whose low bits have yet to arrive.
    mark_high: u32,
    /// The first sequence of one-byte urgent sends on TCP: the low bits of its offset, and its length.
    urgent_start: u32,
    urgent_len: u32,
    received: u64,
    data_messages: u32,
    shut: bool,
    ended: bool,
    peer_received_all: bool,
}

impl Inbound {
    /// Makes the receiving half and our hello. `ring` is the address of our small blocks, and `table`
    /// that of our table of windows.
    pub fn new(
        dialect: Dialect,
        geometry: Geometry,
        ring: RemoteAddress,
        table: RemoteAddress,
    ) -> (Self, Hello) {
        let mut inbound = Self {
            ring: Ring::new(&geometry),
            dialect,
            geometry,
            small_start: ring,
            growth_threshold: geometry.growth_threshold(),
            credit_batch: geometry.credits / 4,
            ..Self::default()
        };
        let mut first_window = Grant::default();
        if dialect == Dialect::Native {
            inbound.offer(0);
            // Only a mark that goes backwards fails, and this is the first.
            let _ = inbound.lanes.set_mark(0);
            first_window = inbound.next_window(1).unwrap_or_default();
            inbound.next_slot = 1;
        }
        let (start, len) = (table, SLOTS);
        let table = Grant { start, len };
        let hello = Hello::new(dialect, geometry.credits, table, first_window);
        (inbound, hello)
    }

    #[inline]
    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    pub(super) fn set_peer(&mut self, peer: &Hello) {
        (self.table, self.table_is_big_endian) = (peer.table, peer.big_endian);
    }

    /// Starts granting windows. `tcp_read` is how many bytes the program has read from TCP so far.
    pub fn offer(&mut self, tcp_read: u64) {
        if !self.offering {
            (self.offering, self.may_grant) = (true, true);
            self.lanes.advance(Piece::Tcp(tcp_read as usize));
        }
    }

    #[inline]
    pub fn is_offering(&self) -> bool {
        self.offering
    }

    /// Whether the small blocks have proved too small.
    #[inline]
    pub fn wants_large_ring(&self) -> bool {
        self.is_too_small && !self.ring.is_large && self.geometry.large_blocks > 0
    }

    /// Stays on the small blocks until they prove too small again.
    pub fn keep_small_ring(&mut self) {
        self.is_too_small = false;
    }

    /// Grants the large blocks, which start at `start`, from now on.
    pub fn grow_ring(&mut self, start: RemoteAddress) {
        (self.ring.is_large, self.may_grant, self.large_start) = (true, true, start);
    }

    pub fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    #[inline]
    pub fn lanes(&self) -> &Lanes {
        &self.lanes
    }

    /// Bytes that have arrived on the ring.
    #[inline]
    pub fn received(&self) -> u64 {
        self.received
    }

    /// How many data messages have arrived. The count wraps.
    pub fn data_messages(&self) -> u32 {
        self.data_messages
    }

    /// How many credits the sender has spent. The count wraps.
    #[inline]
    pub fn messages(&self) -> u16 {
        self.messages
    }

    #[inline]
    pub fn unread(&self) -> usize {
        self.ring.unread()
    }

    /// Whether the sender has put urgent (`MSG_OOB`) data on TCP.
    #[inline]
    pub fn has_urgent(&self) -> bool {
        self.urgent_len > 0
    }

    /// How many of the next bytes of the stream were each sent alone, as urgent data.
    pub fn urgent_bytes_next(&self) -> u32 {
        let is_next_on_tcp = self.lanes.tcp_read() as u32 & OFFSET_MASK == self.urgent_start;
        let is_next = is_next_on_tcp && self.unread() == 0;
        if is_next { self.urgent_len } else { 0 }
    }

    /// Whether the sender has shut down its half of the stream.
    #[inline]
    pub fn is_shut(&self) -> bool {
        self.shut
    }

    /// Whether the peer has stopped using both rings for good.
    #[inline]
    pub fn is_ended(&self) -> bool {
        self.ended
    }

    /// Whether the peer has ended, and has confirmed that it received all that we sent.
    pub fn has_peer_received_all(&self) -> bool {
        self.peer_received_all
    }

    /// Accounts for a data message. `sent` is how many bytes this end has sent, which shows whether
    /// it has replied since the last one.
    #[inline(always)]
    pub(super) fn handle_data(&mut self, bytes: u32, sent: u64) -> Result<(), Violation> {
        if !self.lanes.is_on_ring() || self.shut {
            return Err(Violation::OutOfTurn(Message::Data { bytes }));
        }
        self.spend_credit()?;
        self.ring.fill(bytes as usize)?;
        self.lanes.extend(bytes as usize);
        self.received += u64::from(bytes);
        self.data_messages = self.data_messages.wrapping_add(1);
        self.is_too_small |= self.ring.unread() > self.growth_threshold || self.ring.is_full();
        if bytes as usize > self.growth_threshold / 2 {
            // A one-way sender of large messages waits for room after each, and so may never show a
            // backlog. Two with no reply between them are evidence enough.
            self.is_too_small |= self.sent_at_large.replace(sent) == Some(sent);
        }
        // A sender with few slots, such as librdmacm, may just have freed one.
        self.may_grant |= self.table.len < SLOTS;
        Ok(())
    }

    pub(super) fn handle_control(&mut self, message: Message) -> Result<(), Violation> {
        let may_mark = self.offering && !self.shut && !self.ended && !self.lanes.is_on_ring();
        match message {
            Message::MarkHigh(bits) if may_mark => {
                self.spend_credit()?;
                self.mark_high = bits;
            }
            Message::MarkLow(bits) if may_mark => {
                self.spend_credit()?;
                self.lanes
                    .set_mark(u64::from(self.mark_high) << VALUE_BITS | u64::from(bits))?;
            }
            Message::Urgent(offset) => {
                self.spend_credit()?;
                self.lanes.leave_ring();
                if !self.has_urgent() {
                    self.urgent_start = offset;
                }
                let follows =
                    offset.wrapping_sub(self.urgent_start) & OFFSET_MASK == self.urgent_len;
                self.urgent_len += u32::from(follows);
            }
            Message::Spill | Message::Detour if self.lanes.is_on_ring() => {
                self.spend_credit()?;
                self.lanes.leave_ring();
                self.is_too_small |= message == Message::Spill;
            }
            Message::KeepAlive => {}
            Message::Shutdown => self.shut = true,
            Message::Disconnect => (self.shut, self.ended) = (true, true),
            Message::End => {
                self.lanes.leave_ring();
                self.ended = true;
            }
            Message::AllReceived if self.ended => self.peer_received_all = true,
            _ => return Err(Violation::OutOfTurn(message)),
        }
        Ok(())
    }

    #[inline]
    pub(super) fn spend_credit(&mut self) -> Result<(), Violation> {
        if self.credits_spent() >= self.geometry.credits {
            return Err(Violation::NoCredit);
        }
        self.messages = self.messages.wrapping_add(1);
        Ok(())
    }

    #[inline]
    fn credits_spent(&self) -> u16 {
        self.messages.wrapping_sub(self.credited)
    }

    /// The ring offsets of the contiguous unread bytes that follow the first `skip`.
    #[inline]
    pub fn readable(&self, skip: usize) -> Range<usize> {
        self.ring.readable(skip)
    }

    /// The ring offset of the next byte to read, whether or not it has arrived.
    #[inline]
    pub fn read_offset(&self) -> Option<usize> {
        self.ring.read_offset()
    }

    /// Records that the program has read all or the start of what [`Lanes::next`] gave.
    #[inline(always)]
    pub fn consume(&mut self, piece: Piece) {
        self.lanes.advance(piece);
        if let Piece::Ring(len) = piece {
            self.may_grant |= self.ring.consume(len);
        }
    }

    #[inline(always)]
    pub fn is_grant_due(&self) -> bool {
        self.may_grant || self.credits_spent() >= self.credit_batch
    }

    /// Sends the windows and credits that are due. The caller must first have posted a new receive
    /// for each message that it has handled.
    pub fn grant(&mut self, transport: &mut impl Transport) -> Written {
        let is_open = self.offering && !self.shut && !self.ended;
        if !self.is_grant_due() || !is_open || self.lanes.runs() > MAX_RUNS {
            return Ok(());
        }
        let limit = self.messages.wrapping_add(self.geometry.credits);
        let credits = Some(Message::Credits { limit });
        while transport.is_ready()
            && let Some(window) = self.next_window(self.table.len.min(SLOTS))
        {
            let slot_offset = u64::from(self.next_slot) * GRANT_BYTES as u64;
            let slot = self.table.start.offset(slot_offset);
            self.next_slot = (self.next_slot + 1) % self.table.len;
            transport.write(slot, &window.to_slot(self.table_is_big_endian), credits)?;
            rsocket_sys::fault_point!("grant.window_sent");
            self.note_credits_sent();
        }
        self.may_grant = !transport.is_ready();
        if !self.may_grant && self.credits_spent() >= self.credit_batch {
            transport.write(RemoteAddress::default(), &[], credits)?;
            rsocket_sys::fault_point!("receive.credits_sent");
            self.note_credits_sent();
        }
        Ok(())
    }

    fn note_credits_sent(&mut self) {
        (self.credited, self.credit_batch) = (self.messages, self.geometry.credits / 4);
    }

    /// Makes the next grant return the credits that have been spent, however few.
    pub fn expedite_credits(&mut self) {
        self.credit_batch = 1;
    }

    fn next_window(&mut self, slots: u32) -> Option<Grant> {
        let block = self.ring.offer(slots as usize)?;
        let start = match block.start.checked_sub(self.geometry.small_bytes()) {
            Some(offset) => self.large_start.offset(offset as u64),
            None => self.small_start.offset(block.start as u64),
        };
        let len = block.len() as u32;
        Some(Grant { start, len })
    }
}
