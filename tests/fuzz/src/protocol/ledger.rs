//! A transport that keeps its own account of windows and credits, in counts that do not wrap, and
//! holds every write and every accepted message against it.

use std::collections::VecDeque;
use std::ops::Range;

use rsocket_core::protocol::{
    GRANT_BYTES, Geometry, Hello, Inbound, MAX_MESSAGE, Message, Refused, SLOTS, STAGING_BYTES,
    Transport,
};
use rsocket_verbs::RemoteAddress;

use super::{Greeting, Window};
use crate::target::{reach, reach_if};

pub const RING: RemoteAddress = RemoteAddress {
    address: 0x7000_0000,
    key: 1,
};

pub struct Ledger {
    pub room: Option<usize>,
    peer: Greeting,
    geometry: Geometry,
    /// Writes since the last audit.
    writes: usize,

    /// What we have granted of our ring and not yet read.
    offered: VecDeque<Range<usize>>,
    granted: usize,
    received: usize,
    consumed: usize,
    heard: u64,
    peer_limit: u64,
    has_peer_finished: bool,

    windows: VecDeque<Window>,
    /// Bytes written since the last message.
    pending: usize,
    sent: u64,
    said: u64,
    limit: u64,
    /// Records in the peer's staging ring, each with the count of messages before its own.
    staged: VecDeque<(Range<usize>, u64)>,
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

/// The first count from `count` on that has these low bits.
fn widen(low: u16, count: u64) -> u64 {
    count + u64::from(low.wrapping_sub(count as u16))
}

fn read_window(slot: [u8; GRANT_BYTES], is_big_endian: bool) -> Window {
    let (address, len) = (*slot.first_chunk().unwrap(), *slot.last_chunk().unwrap());
    let (address, len) = match is_big_endian {
        true => (u64::from_be_bytes(address), u32::from_be_bytes(len)),
        false => (u64::from_le_bytes(address), u32::from_le_bytes(len)),
    };
    Window { address, len }
}

impl Ledger {
    pub fn new(geometry: Geometry, ours: &Hello, peer: Greeting) -> Self {
        let mut ledger = Self {
            room: Some(MAX_MESSAGE),
            peer,
            geometry,
            writes: 0,
            offered: VecDeque::new(),
            granted: 0,
            received: 0,
            consumed: 0,
            heard: 0,
            peer_limit: geometry.credits.into(),
            has_peer_finished: false,
            windows: VecDeque::from_iter(Some(peer.first_window).filter(|first| first.len > 0)),
            pending: 0,
            sent: 0,
            said: 0,
            limit: peer.credits.into(),
            staged: VecDeque::new(),
        };
        let first = read_window(*ours.encode().last_chunk().unwrap(), true);
        if first.len > 0 {
            ledger.offer(first);
        }
        ledger
    }

    pub fn unfilled(&self) -> usize {
        self.granted - self.received
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// The endpoint has found nothing wrong with `message`.
    pub fn accept(&mut self, message: Message, slot: Option<[u8; GRANT_BYTES]>) {
        match message {
            Message::Credits { limit } => {
                self.limit = widen(limit, self.said);
                assert!(self.limit - self.said <= self.peer.credits.into());
                // A peer that takes credits back has still given up these records.
                let handled = self.limit.saturating_sub(self.peer.credits.into());
                while (self.staged.pop_front_if(|(_, before)| *before < handled)).is_some() {}
                let window = slot.map(|slot| read_window(slot, cfg!(target_endian = "big")));
                self.windows.extend(window);
                assert!(self.windows.len() <= SLOTS as usize);
                return;
            }
            Message::KeepAlive | Message::AllReceived => return,
            Message::Shutdown | Message::Disconnect | Message::End => {
                return self.has_peer_finished = true;
            }
            Message::Data { bytes } => {
                assert!(!self.has_peer_finished, "data came after the last of it");
                self.received += bytes as usize;
                assert!(self.received <= self.granted, "data came without a window");
            }
            _ => {}
        }
        self.heard += 1;
        assert!(self.heard <= self.peer_limit, "{message:?} had no credit");
    }

    pub fn read(&mut self, range: Range<usize>) {
        let oldest = self.offered.front_mut().expect("nothing was granted");
        assert!(range.start == oldest.start && range.end <= oldest.end);
        oldest.start = range.end;
        self.offered.pop_front_if(|oldest| Range::is_empty(oldest));
        self.consumed += range.len();
        let is_large = range.start >= self.geometry.small_bytes();
        reach_if(is_large, "a large block is read");
    }

    pub fn stage(&mut self, place: usize, len: usize) {
        let record = place..place + len;
        assert!(record.end <= STAGING_BYTES);
        let mut unread = self.staged.iter();
        assert!(!unread.any(|(unread, _)| overlap(unread, &record)));
        reach_if(place == 0 && self.said > 8, "the staging ring wraps");
        self.staged.push_back((record, self.said));
        self.spend_credit();
    }

    pub fn audit(&mut self, inbound: &Inbound) {
        assert_eq!(inbound.received(), self.received as u64);
        assert_eq!(inbound.unread(), self.received - self.consumed);
        assert!(inbound.unread() <= self.geometry.bytes());
        // A message that spans every window, then a grant of every slot.
        assert!(std::mem::take(&mut self.writes) <= 2 * SLOTS as usize + 1);
    }

    fn offer(&mut self, window: Window) {
        let start = (window.address - RING.address) as usize;
        let block = start..start + window.len as usize;
        assert!(block.end <= self.geometry.bytes(), "{block:?} is not ours");
        let mut unread = self.offered.iter();
        assert!(!unread.any(|unread| overlap(unread, &block)));
        reach_if(start == 0 && self.granted > 0, "a block is granted again");
        self.granted += block.len();
        self.offered.push_back(block);
    }

    fn spend_credit(&mut self) {
        self.said += 1;
        assert!(self.said <= self.limit, "a message went without a credit");
    }

    fn fill_window(&mut self, to: RemoteAddress, len: usize) {
        let window = self.windows.front_mut().expect("there is no window");
        assert_eq!(to.address, window.address);
        window.address = window.address.wrapping_add(len as u64);
        window.len -= len as u32;
        self.windows.pop_front_if(|window| window.len == 0);
        reach_if(self.pending > 0, "a message spans windows");
        self.pending += len;
    }
}

impl Transport for Ledger {
    fn is_ready(&self) -> bool {
        self.room() > 0
    }

    fn room(&self) -> usize {
        self.room.unwrap_or(MAX_MESSAGE)
    }

    fn write(
        &mut self,
        to: RemoteAddress,
        bytes: &[u8],
        message: Option<Message>,
    ) -> Result<(), Refused> {
        self.room.ok_or(Refused)?;
        self.writes += 1;
        match message {
            None => self.fill_window(to, bytes.len()),
            Some(Message::Data { bytes: total }) => {
                self.fill_window(to, bytes.len());
                assert_eq!(std::mem::take(&mut self.pending), total as usize);
                assert!(total as usize <= MAX_MESSAGE.min(self.room()));
                self.sent += u64::from(total);
                self.spend_credit();
            }
            Some(Message::Credits { limit }) => {
                self.peer_limit = widen(limit, self.heard);
                assert!(self.peer_limit - self.heard <= self.geometry.credits.into());
                if let Ok(slot) = bytes.try_into() {
                    let index = to.address.wrapping_sub(self.peer.table) / GRANT_BYTES as u64;
                    assert!(index < self.peer.slots.into(), "the table has no such slot");
                    self.offer(read_window(slot, self.peer.flags & 1 != 0));
                }
            }
            Some(Message::MarkHigh(_) | Message::MarkLow(_)) => self.spend_credit(),
            Some(Message::Spill) => {
                reach("a spill");
                self.spend_credit();
            }
            Some(_) => assert!(bytes.is_empty()),
        }
        Ok(())
    }
}
