//! The sending half: the peer's windows and credits.

use std::collections::VecDeque;

use rsocket_verbs::RemoteAddress;

use super::wire::{GRANT_BYTES, Grant, VALUE_BITS};
use super::{Dialect, Gather, Hello, MAX_MESSAGE, Message, Refused, SLOTS, Transport, Violation};

/// More than any reserve, and enough to leave the ring and return a few times.
const FEW_CREDITS: u16 = 16;
/// Just over one small block.
const LITTLE_ROOM: usize = 2 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The next ring bytes need a mark.
    OnTcp,
    OnRing,
    Shut,
    Ended,
}

#[derive(Debug)]
pub struct Outbound {
    state: State,
    windows: VecDeque<Grant>,
    /// The sum of `windows`.
    room: usize,
    /// The most room that there has been since the last small window, which the ring is sure to hold.
    capacity: usize,
    /// See [`Self::low_water_mark`].
    low_water_mark: usize,
    next_slot: usize,
    /// Messages that took a credit, and the count at which credits run out. Both wrap.
    messages: u16,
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
        let native = peer.extension == Dialect::Native as u8;
        let windows: VecDeque<_> = Some(peer.first_window)
            .filter(|w| w.len > 0)
            .into_iter()
            .collect();
        Self {
            state: if native { State::OnRing } else { State::OnTcp },
            room: peer.first_window.len as usize,
            capacity: 0,
            low_water_mark: 1,
            next_slot: windows.len(),
            windows,
            messages: 0,
            limit: peer.credits,
            max_credits: peer.credits,
            reserve: if native { (peer.credits / 2).min(8) } else { 1 },
            is_native: native,
            sent: 0,
            data_messages: 0,
        }
    }

    /// Bytes sent on the ring.
    #[inline]
    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// How many messages those bytes took. It wraps.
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
        matches!(self.state, State::OnRing | State::OnTcp)
    }

    /// Whether [`Self::mark`] must come before the next [`Self::send`].
    #[inline]
    pub fn needs_mark(&self) -> bool {
        self.state == State::OnTcp
    }

    /// How much the next message can carry.
    #[inline]
    pub fn room(&self) -> usize {
        if self.has_credit() {
            self.room.min(MAX_MESSAGE)
        } else {
            0
        }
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
    pub fn is_nearly_spent(&self, len: usize) -> bool {
        self.credits() <= FEW_CREDITS
            || !self.is_ring_large() && self.room.saturating_sub(len) < LITTLE_ROOM
    }

    #[inline]
    fn credits(&self) -> u16 {
        self.limit.wrapping_sub(self.messages)
    }

    #[inline]
    pub fn has_credit(&self) -> bool {
        let credits_needed = match self.state {
            State::OnRing => 1,
            State::OnTcp => 3,
            State::Shut | State::Ended => return false,
        };
        self.credits() >= credits_needed + self.reserve
    }

    /// For a message that the caller posts itself.
    #[inline]
    pub fn spend_credit(&mut self) {
        self.messages = self.messages.wrapping_add(1);
    }

    /// How many credits have been spent. It wraps.
    pub fn messages(&self) -> u16 {
        self.messages
    }

    /// How many of those messages the peer is known to have handled.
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
        let held = self.windows.len();
        if window.len == 0 || held >= SLOTS as usize {
            return Err(Violation::BadWindow {
                bytes: window.len,
                held,
            });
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

    /// The usual message, which fits in the first window with room and credits to spare. It sends
    /// all of `bytes`, or returns false.
    #[inline(always)]
    pub fn send_short(
        &mut self,
        bytes: &[u8],
        transport: &mut impl Transport,
    ) -> Result<bool, Refused> {
        let (len, may_send) = (
            bytes.len(),
            self.state == State::OnRing && self.credits() > FEW_CREDITS,
        );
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
            .inspect_err(|_| self.state = State::Ended)?;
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
    ) -> Result<usize, Refused> {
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
    ) -> Result<usize, Refused> {
        self.send_up_to(self.room().min(transport.room()), data, transport)
    }

    /// As [`Self::send`], for a message of up to `most` bytes, which may be more than [`MAX_MESSAGE`]
    /// if the transport has no send buffer to fill.
    pub fn send_up_to(
        &mut self,
        most: usize,
        data: &mut Gather<'_>,
        transport: &mut impl Transport,
    ) -> Result<usize, Refused> {
        let len = data.len().min(self.room).min(most);
        if len == 0 || self.needs_mark() || !self.has_credit() {
            return Ok(0);
        }
        let (mut rest, mut left) = (*data, len);
        while let (Some(window), 1..) = (self.windows.front(), left) {
            let (to, part) = (
                window.start,
                rest.take(left.min(window.len as usize).min(MAX_MESSAGE)),
            );
            self.fill_window(part.len());
            left -= part.len();
            let message = (left == 0).then_some(Message::Data { bytes: len as u32 });
            transport
                .write(to, part, message)
                .inspect_err(|_| self.state = State::Ended)?;
        }
        *data = rest;
        self.count_message(len);
        Ok(len)
    }

    /// Returns to the ring, after `tcp_bytes` in all on TCP. Does nothing without room.
    pub fn mark(&mut self, tcp_bytes: u64, transport: &mut impl Transport) -> Result<(), Refused> {
        if !self.needs_mark() || self.room() == 0 || !transport.is_ready() {
            return Ok(());
        }
        self.messages = self.messages.wrapping_add(2);
        self.announce(
            Message::MarkHigh((tcp_bytes >> VALUE_BITS) as u32),
            State::OnTcp,
            transport,
        )?;
        rsocket_sys::fault_point!("mark.half_sent");
        self.announce(Message::MarkLow(tcp_bytes as u32), State::OnRing, transport)
    }

    /// Leaves the ring. On a device that is not synchronous, earlier writes must complete before
    /// any byte goes to TCP, or that byte could overtake their mark.
    pub fn spill(&mut self, transport: &mut impl Transport) -> Result<(), Refused> {
        self.leave_ring(Message::Spill, transport)
    }

    /// As [`Self::spill`], for bytes that the ring has room for.
    pub fn detour(&mut self, transport: &mut impl Transport) -> Result<(), Refused> {
        self.leave_ring(Message::Detour, transport)
    }

    fn leave_ring(&mut self, why: Message, transport: &mut impl Transport) -> Result<(), Refused> {
        if self.state != State::OnRing || self.is_native {
            return Ok(());
        }
        self.spend_credit();
        self.announce(why, State::OnTcp, transport)
    }

    /// As [`Self::spill`], after an urgent byte at this TCP offset. Once off the ring it needs a credit to spare.
    pub fn urgent(&mut self, offset: u64, transport: &mut impl Transport) -> Result<(), Refused> {
        let has_spare_credit = self.is_open() && self.limit != self.messages;
        if self.state != State::OnRing && !(has_spare_credit && transport.is_ready()) {
            return Ok(());
        }
        self.spend_credit();
        self.announce(Message::Urgent(offset as u32), State::OnTcp, transport)
    }

    pub fn shutdown(&mut self, transport: &mut impl Transport) -> Result<(), Refused> {
        if !self.is_open() {
            return Ok(());
        }
        self.announce(Message::Shutdown, State::Shut, transport)
    }

    /// Says that this end has left both rings.
    pub fn end(&mut self, transport: &mut impl Transport) -> Result<(), Refused> {
        if self.state == State::Ended {
            return Ok(());
        }
        let farewell = if self.is_native {
            Message::Disconnect
        } else {
            Message::End
        };
        self.announce(farewell, State::Ended, transport)
    }

    /// Sends nothing more. The caller says the farewell.
    pub fn close(&mut self) {
        self.state = State::Ended;
    }

    #[inline(never)]
    fn announce(
        &mut self,
        message: Message,
        next: State,
        transport: &mut impl Transport,
    ) -> Result<(), Refused> {
        let written = transport.write(RemoteAddress::default(), &[], Some(message));
        self.state = if written.is_ok() { next } else { State::Ended };
        written
    }
}
