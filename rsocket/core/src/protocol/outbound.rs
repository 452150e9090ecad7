//! The sending half of a stream: spends the windows and credits that the peer has granted.
//!
//! The [parent module](super) defines the terms.

use std::collections::VecDeque;

use rsocket_verbs::RemoteAddress;

use super::gather::Gather;
use super::hello::{GRANT_BYTES, Grant, Hello, SLOTS};
use super::message::{Dialect, MAX_MESSAGE, Message, VALUE_BITS, Violation};
use super::transport::{Transport, Written};

/// Credits count as low from here. The count is more than any `reserve`, and enough to spill and mark a few times.
const FEW_CREDITS: u16 = 16;
/// Room on a small ring counts as low below this, which is just over one small block.
const LITTLE_ROOM: usize = 2 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum SendState {
    /// The next ring bytes need a mark.
    #[default]
    OnTcp,
    OnRing,
    Shut,
    Ended,
}

#[derive(Debug, Default)]
pub struct Outbound {
    state: SendState,
    windows: VecDeque<Grant>,
    /// The total length of `windows`.
    room: usize,
    /// The most room that there has been since the last small window. The peer's ring holds at least that.
    capacity: usize,
    /// See [`Self::low_water_mark`].
    low_water_mark: usize,
    next_slot: usize,
    /// How many messages have spent a credit. The count wraps.
    messages: u16,
    /// The value of `messages` at which credits run out.
    limit: u16,
    max_credits: u16,
    /// Credits that data leaves unused. Beside TCP, one is kept for the spill. librdmacm posts no
    /// receives beyond its credits, so some are kept for the messages that take none.
    reserve: u16,
    is_native: bool,
    sent: u64,
    data_messages: u32,
}

impl Outbound {
    pub(super) fn new(peer: &Hello) -> Self {
        let windows = VecDeque::from_iter(Some(peer.first_window).filter(|first| first.len > 0));
        let mut outbound = Self {
            room: peer.first_window.len as usize,
            low_water_mark: 1,
            next_slot: windows.len(),
            windows,
            limit: peer.credits,
            max_credits: peer.credits,
            reserve: 1,
            is_native: peer.extension == Dialect::Native as u8,
            ..Self::default()
        };
        if outbound.is_native {
            (outbound.state, outbound.reserve) = (SendState::OnRing, (peer.credits / 2).min(8));
        }
        outbound
    }

    /// Bytes sent on the ring.
    #[inline]
    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// How many data messages have been sent. The count wraps.
    pub fn data_messages(&self) -> u32 {
        self.data_messages
    }

    /// Whether the peer has ever offered its ring.
    #[inline]
    pub fn is_granted(&self) -> bool {
        self.room > 0 || self.sent > 0
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.state, SendState::OnRing | SendState::OnTcp)
    }

    /// Whether [`Self::mark`] must come before the next [`Self::send`].
    #[inline]
    pub fn needs_mark(&self) -> bool {
        self.state == SendState::OnTcp
    }

    /// How much the next message can carry.
    #[inline]
    pub fn room(&self) -> usize {
        let room = self.room.min(MAX_MESSAGE);
        if self.has_credit() { room } else { 0 }
    }

    /// Whether the peer's latest window was one of its large blocks.
    pub fn is_ring_large(&self) -> bool {
        self.low_water_mark > 1
    }

    /// With less [`Self::room`] than this, the ring counts as full.
    #[inline]
    pub fn low_water_mark(&self) -> usize {
        self.low_water_mark
    }

    /// Bytes that are known to lie in large blocks which the peer has not freed.
    pub fn backlog(&self) -> usize {
        self.capacity.saturating_sub(self.room)
    }

    /// Whether `len` more bytes would leave few credits, or little of a small ring.
    pub fn is_running_low(&self, len: usize) -> bool {
        self.credits() <= FEW_CREDITS
            || !self.is_ring_large() && self.room.saturating_sub(len) < LITTLE_ROOM
    }

    /// The free bytes in the peer's windows, credits aside.
    #[inline]
    pub fn window_bytes(&self) -> usize {
        self.room
    }

    /// Whether so many credits are spent that any peer, once it has read, is sure to return some.
    #[inline]
    pub fn is_short_of_credits(&self) -> bool {
        self.credits() < self.max_credits / 8
    }

    #[inline]
    fn credits(&self) -> u16 {
        self.limit.wrapping_sub(self.messages)
    }

    #[inline]
    pub fn has_credit(&self) -> bool {
        let credits_needed = match self.state {
            SendState::OnRing => 1,
            SendState::OnTcp => 3,
            SendState::Shut | SendState::Ended => return false,
        };
        self.credits() >= credits_needed + self.reserve
    }

    /// Spends a credit, for a message that the caller posts itself.
    #[inline]
    pub fn spend_credit(&mut self) {
        self.messages = self.messages.wrapping_add(1);
    }

    /// How many credits have been spent. The count wraps.
    pub fn messages(&self) -> u16 {
        self.messages
    }

    /// How many of [`Self::messages`] the peer is known to have handled.
    pub fn handled(&self) -> u16 {
        self.limit.wrapping_sub(self.max_credits)
    }

    /// Where the next bytes go, and how many of them fit there in one message.
    #[inline]
    pub fn next_window(&self) -> Option<(RemoteAddress, usize)> {
        let window = self.windows.front()?;
        Some((window.start, self.room().min(window.len as usize)))
    }

    /// Accounts for a message of `len` bytes that the caller has put in [`Self::next_window`].
    #[inline]
    pub fn note_sent(&mut self, len: usize) {
        self.fill_window(len);
        self.count_message(len);
    }

    #[inline]
    fn fill_window(&mut self, len: usize) {
        if let Some(window) = self.windows.front_mut() {
            window.start = window.start.offset(len as u64);
            window.len -= len as u32;
            if window.len == 0 {
                self.windows.pop_front();
            }
        }
    }

    #[inline]
    fn count_message(&mut self, len: usize) {
        self.room -= len;
        self.sent += len as u64;
        self.data_messages = self.data_messages.wrapping_add(1);
        self.spend_credit();
    }

    pub(super) fn handle_credits(&mut self, limit: u16) -> Result<(), Violation> {
        let credits = limit.wrapping_sub(self.messages);
        if credits > self.max_credits {
            let limit = self.max_credits;
            return Err(Violation::TooManyCredits { credits, limit });
        }
        self.limit = limit;
        Ok(())
    }

    pub(super) fn handle_window(
        &mut self,
        read_slot: impl FnOnce(usize) -> [u8; GRANT_BYTES],
    ) -> Result<(), Violation> {
        let window = Grant::from_slot(read_slot(self.next_slot));
        let (bytes, held) = (window.len, self.windows.len());
        if bytes == 0 || held >= SLOTS as usize {
            return Err(Violation::BadWindow { bytes, held });
        }
        self.next_slot = (self.next_slot + 1) % SLOTS as usize;
        self.room += window.len as usize;
        self.windows.push_back(window);
        (self.capacity, self.low_water_mark) = match window.len as usize {
            MAX_MESSAGE.. => (self.capacity.max(self.room), MAX_MESSAGE),
            _ => (0, 1),
        };
        Ok(())
    }

    /// The fast path, for a message that fits in the first window with room and credits to spare.
    /// Sends all of `bytes`, or nothing and returns false.
    #[inline(always)]
    pub fn send_short(&mut self, bytes: &[u8], transport: &mut impl Transport) -> Written<bool> {
        let len = bytes.len();
        let may_send = self.state == SendState::OnRing && self.credits() > FEW_CREDITS;
        let fits = |window: &&mut Grant| {
            may_send
                && len < window.len as usize
                && (1..=transport.room().min(MAX_MESSAGE)).contains(&len)
        };
        let Some(window) = self.windows.front_mut().filter(fits) else {
            return Ok(false);
        };
        let to = window.start;
        (window.start, window.len) = (to.offset(len as u64), window.len - len as u32);
        transport
            .write(to, bytes, Some(Message::Data { bytes: len as u32 }))
            .inspect_err(|_| self.state = SendState::Ended)?;
        self.count_message(len);
        Ok(true)
    }

    /// Sends as much of `data` as one message has room for, and takes that off `data`. The peer
    /// gets all of it at once or, on an error, none of it.
    #[inline(always)]
    pub fn send(
        &mut self,
        data: &mut Gather<'_>,
        transport: &mut impl Transport,
    ) -> Written<usize> {
        if let Some(bytes) = data.as_one_buffer()
            && self.send_short(bytes, transport)?
        {
            *data = Gather::new(&[]);
            return Ok(bytes.len());
        }
        self.send_in_parts(data, transport)
    }

    #[inline(never)]
    fn send_in_parts(
        &mut self,
        data: &mut Gather<'_>,
        transport: &mut impl Transport,
    ) -> Written<usize> {
        self.send_up_to(self.room().min(transport.room()), data, transport)
    }

    /// As [`Self::send`], for a message of up to `most` bytes, which may be more than [`MAX_MESSAGE`]
    /// if the transport has no send buffer to fill.
    pub fn send_up_to(
        &mut self,
        most: usize,
        data: &mut Gather<'_>,
        transport: &mut impl Transport,
    ) -> Written<usize> {
        let len = data.len().min(self.room).min(most);
        if len == 0 || self.needs_mark() || !self.has_credit() {
            return Ok(0);
        }
        let (mut rest, mut left) = (*data, len);
        while let (Some(window), 1..) = (self.windows.front(), left) {
            let to = window.start;
            let part = rest.take(left.min(window.len as usize).min(MAX_MESSAGE));
            self.fill_window(part.len());
            left -= part.len();
            let message = (left == 0).then_some(Message::Data { bytes: len as u32 });
            let written = transport.write(to, part, message);
            written.inspect_err(|_| self.state = SendState::Ended)?;
        }
        *data = rest;
        self.count_message(len);
        Ok(len)
    }

    /// Sends a mark, which moves the stream onto the ring after `tcp_bytes` in all on TCP. Does
    /// nothing without room.
    pub fn mark(&mut self, tcp_bytes: u64, transport: &mut impl Transport) -> Written {
        if !self.needs_mark() || self.room() == 0 || !transport.is_ready() {
            return Ok(());
        }
        self.messages = self.messages.wrapping_add(2);
        let high = Message::MarkHigh((tcp_bytes >> VALUE_BITS) as u32);
        self.post_control(high, transport)?;
        rsocket_sys::fault_point!("mark.half_sent");
        self.post_control(Message::MarkLow(tcp_bytes as u32), transport)
    }

    /// Moves the stream to TCP, and tells the reader that its ring was too small. On a NIC, earlier
    /// writes must complete before any byte goes to TCP, or that byte could overtake their mark.
    pub fn spill(&mut self, transport: &mut impl Transport) -> Written {
        self.leave_ring(Message::Spill, transport)
    }

    /// As [`Self::spill`], but does not ask for a larger ring.
    pub fn detour(&mut self, transport: &mut impl Transport) -> Written {
        self.leave_ring(Message::Detour, transport)
    }

    fn leave_ring(&mut self, why: Message, transport: &mut impl Transport) -> Written {
        if self.state != SendState::OnRing || self.is_native {
            return Ok(());
        }
        self.spend_credit();
        self.post_control(why, transport)
    }

    /// As [`Self::spill`], and reports an urgent byte at this TCP offset. If the stream is on TCP
    /// already, the report is sent only with a credit to spare.
    pub fn urgent(&mut self, offset: u64, transport: &mut impl Transport) -> Written {
        let has_spare_credit = self.is_open() && self.limit != self.messages;
        if self.state != SendState::OnRing && !(has_spare_credit && transport.is_ready()) {
            return Ok(());
        }
        self.spend_credit();
        self.post_control(Message::Urgent(offset as u32), transport)
    }

    pub fn shutdown(&mut self, transport: &mut impl Transport) -> Written {
        if !self.is_open() {
            return Ok(());
        }
        self.post_control(Message::Shutdown, transport)
    }

    /// Sends the close message, which says that this end has left both rings for good.
    pub fn end(&mut self, transport: &mut impl Transport) -> Written {
        if self.state == SendState::Ended {
            return Ok(());
        }
        match self.is_native {
            true => self.post_control(Message::Disconnect, transport),
            false => self.post_control(Message::End, transport),
        }
    }

    /// Stops sending, for a caller that posts the close message itself.
    pub fn close(&mut self) {
        self.state = SendState::Ended;
    }

    /// Posts a message with no bytes, and enters the state that follows it.
    #[inline(never)]
    fn post_control(&mut self, message: Message, transport: &mut impl Transport) -> Written {
        let written = transport.write(RemoteAddress::default(), &[], Some(message));
        self.state = match message {
            _ if written.is_err() => SendState::Ended,
            Message::End | Message::Disconnect => SendState::Ended,
            Message::Shutdown => SendState::Shut,
            Message::MarkLow(_) => SendState::OnRing,
            _ => SendState::OnTcp,
        };
        written
    }
}
