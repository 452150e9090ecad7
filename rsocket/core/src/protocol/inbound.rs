//! The receiving half: what the peer has sent, and what it is granted next.

use std::ops::Range;

use rsocket_verbs::RemoteAddress;

use super::ring::Ring;
use super::wire::{GRANT_BYTES, Grant, OFFSET_MASK, VALUE_BITS};
use super::{
    Dialect, Geometry, Hello, Lanes, Message, Piece, Refused, SLOTS, Transport, Violation,
};

/// Past this many unread runs the sender gets no more credits, which bounds what we keep of them.
const MAX_RUNS: usize = 64;

#[derive(Debug)]
pub struct Inbound {
    ring: Ring,
    lanes: Lanes,
    dialect: Dialect,
    geometry: Geometry,
    /// Where the small blocks and the large ones start.
    small_start: RemoteAddress,
    large_start: RemoteAddress,
    /// The sender's table of windows.
    table: Grant,
    table_is_big_endian: bool,
    next_slot: u32,
    offering: bool,
    /// A block may have come free since the last grant.
    may_grant: bool,
    /// See [`Geometry::crowd`].
    crowd: usize,
    crowded: bool,
    /// How much we had sent when the last message came of which two would be a crowd.
    sent_at_large: Option<u64>,
    /// Messages that took a credit: in all, and when credits were last sent. Both wrap.
    messages: u16,
    credited: u16,
    /// Credits go back once so many have been spent.
    credit_batch: u16,
    mark_high: u32,
    /// The first run of lone urgent bytes on TCP: the low bits of its offset, and its length.
    urgent_start: u32,
    urgent_len: u32,
    received: u64,
    data_messages: u32,
    shut: bool,
    ended: bool,
    settled: bool,
}

impl Inbound {
    /// Takes the addresses of our small blocks and of our table of windows, and makes our greeting.
    pub fn new(
        dialect: Dialect,
        geometry: Geometry,
        ring: RemoteAddress,
        table: RemoteAddress,
    ) -> (Self, Hello) {
        let mut inbound = Self {
            ring: Ring::new(&geometry),
            lanes: Lanes::default(),
            dialect,
            geometry,
            small_start: ring,
            large_start: RemoteAddress::default(),
            table: Grant::default(),
            table_is_big_endian: false,
            next_slot: 0,
            offering: false,
            may_grant: false,
            crowd: geometry.crowd(),
            crowded: false,
            sent_at_large: None,
            messages: 0,
            credited: 0,
            credit_batch: geometry.credits / 4,
            mark_high: 0,
            urgent_start: 0,
            urgent_len: 0,
            received: 0,
            data_messages: 0,
            shut: false,
            ended: false,
            settled: false,
        };
        let mut first_window = Grant::default();
        if dialect == Dialect::Native {
            inbound.offer(0);
            // The first mark cannot go back.
            let _ = inbound.lanes.set_mark(0);
            first_window = inbound.next_window(1).unwrap_or_default();
            inbound.next_slot = 1;
        }
        let table = Grant {
            start: table,
            len: SLOTS,
        };
        (
            inbound,
            Hello::new(dialect, geometry.credits, table, first_window),
        )
    }

    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    pub(super) fn meet(&mut self, peer: &Hello) {
        (self.table, self.table_is_big_endian) = (peer.table, peer.big_endian);
    }

    /// Starts to offer the ring, to a reader that has taken `tcp_read` bytes from TCP so far.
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
    pub fn wants_bulk(&self) -> bool {
        self.crowded && !self.ring.bulk && self.geometry.large_blocks > 0
    }

    /// Stays on the small blocks, until they prove too small again.
    pub fn refuse_bulk(&mut self) {
        self.crowded = false;
    }

    /// Offers the large blocks, which start at `start`, from now on.
    pub fn go_bulk(&mut self, start: RemoteAddress) {
        (self.ring.bulk, self.may_grant, self.large_start) = (true, true, start);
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

    /// How many messages those bytes took. It wraps.
    pub fn data_messages(&self) -> u32 {
        self.data_messages
    }

    /// How many credits the sender has spent. It wraps.
    #[inline]
    pub fn messages(&self) -> u16 {
        self.messages
    }

    #[inline]
    pub fn unread(&self) -> usize {
        self.ring.unread()
    }

    /// The sender has put urgent data on TCP.
    #[inline]
    pub fn has_urgent(&self) -> bool {
        self.urgent_len > 0
    }

    /// How many of the next bytes of the stream were each sent alone, as urgent data.
    pub fn urgent_bytes_next(&self) -> u32 {
        let is_next = self.lanes.tcp_read() as u32 & OFFSET_MASK == self.urgent_start;
        if is_next && self.unread() == 0 {
            self.urgent_len
        } else {
            0
        }
    }

    /// The sender has shut down its half.
    #[inline]
    pub fn is_shut(&self) -> bool {
        self.shut
    }

    /// The peer has left both rings.
    #[inline]
    pub fn is_ended(&self) -> bool {
        self.ended
    }

    /// The peer has left, and has all that we sent.
    pub fn is_settled(&self) -> bool {
        self.settled
    }

    /// `sent` counts our own bytes.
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
        self.crowded |= self.ring.unread() > self.crowd || self.ring.is_full();
        if bytes as usize > self.crowd / 2 {
            // A stream of these waits for room after each, and so may never show a backlog.
            self.crowded |= self.sent_at_large.replace(sent) == Some(sent);
        }
        // A sender with few slots, as librdmacm is, may just have freed one.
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
                self.crowded |= message == Message::Spill;
            }
            Message::KeepAlive => {}
            Message::Shutdown => self.shut = true,
            Message::Disconnect => (self.shut, self.ended) = (true, true),
            Message::End => {
                self.lanes.leave_ring();
                self.ended = true;
            }
            Message::Settled if self.ended => self.settled = true,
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

    /// Offsets in the ring of unread bytes that lie together, after the first `skip`.
    #[inline]
    pub fn readable(&self, skip: usize) -> Range<usize> {
        self.ring.readable(skip)
    }

    /// The offset in the ring at which the next bytes will arrive, if all before them have been read.
    #[inline]
    pub fn read_offset(&self) -> Option<usize> {
        self.ring.read_offset()
    }

    /// Records the reading of what [`Lanes::next`] gave, or of the start of it.
    #[inline(always)]
    pub fn consume(&mut self, piece: Piece) {
        self.lanes.advance(piece);
        if let Piece::Ring(len) = piece {
            self.may_grant |= self.ring.consume(len);
        }
    }

    /// Sends the windows and credits that are due. The caller has posted a receive again for each
    /// message that it has handled.
    #[inline]
    pub fn grant(&mut self, transport: &mut impl Transport) -> Result<(), Refused> {
        if self.is_grant_due() {
            return self.send_grants(transport);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn is_grant_due(&self) -> bool {
        self.may_grant || self.credits_spent() >= self.credit_batch
    }

    fn send_grants(&mut self, transport: &mut impl Transport) -> Result<(), Refused> {
        if !self.offering || self.shut || self.ended || self.lanes.runs() > MAX_RUNS {
            return Ok(());
        }
        let limit = self.messages.wrapping_add(self.geometry.credits);
        let credits = Some(Message::Credits { limit });
        while transport.is_ready()
            && let Some(window) = self.next_window(self.table.len.min(SLOTS))
        {
            let slot = self
                .table
                .start
                .offset(u64::from(self.next_slot) * GRANT_BYTES as u64);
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

    /// Has the next grant return the credits that have been spent, however few.
    pub fn hurry_credits(&mut self) {
        self.credit_batch = 1;
    }

    fn next_window(&mut self, slots: u32) -> Option<Grant> {
        let block = self.ring.offer(slots as usize)?;
        let start = match block.start.checked_sub(self.geometry.small_bytes()) {
            Some(offset) => self.large_start.offset(offset as u64),
            None => self.small_start.offset(block.start as u64),
        };
        Some(Grant {
            start,
            len: block.len() as u32,
        })
    }
}
