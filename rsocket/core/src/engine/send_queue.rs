//! The send queue of a stream on a NIC, which reads each write from registered memory some time after
//! the post.
//!
//! Writes are copied into a circular buffer, and adjacent ones become one work request. Only one
//! request in many is signalled, and its completion frees all before it. Whenever room is short, a
//! signalled request is in flight, so a caller that waits for room is woken.

use rsocket_providers::Any;
use rsocket_verbs::{
    Access, Capacities, MemoryRegion, Operation, Payload, PostError, ProtectionDomain, QueuePair,
    RemoteAddress, Result, SendRequest, Window,
};

use crate::protocol::{MAPPING_BYTES, Message, SLOTS};

type Pair = QueuePair<Any>;
pub type Posted = Result<(), PostError>;

/// The buffer starts small, because registered memory is locked and many connections stay small.
pub const SMALL_BUFFER: usize = 16 << 10;
pub const LARGE_BUFFER: usize = 256 << 10;
/// The requests that must be free before a message starts. A message may span every window and the buffer's end.
/// The rest are for requests that never wait: a spill, a read of the peer's report, and the close messages.
const SPARE_REQUESTS: u32 = SLOTS + 12;
/// The longest write that is not data. Such writes bypass the buffer, where they would overwrite
/// bytes that a caller is filling in place.
const SHORT_WRITE: usize = MAPPING_BYTES;

/// A point in the queue: the counts of requests posted and of bytes buffered, which both wrap. A position is
/// also a signalled request's id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    requests: u32,
    bytes: u32,
}

impl Position {
    fn to_id(self) -> u64 {
        u64::from(self.requests) << 32 | u64::from(self.bytes)
    }

    fn from_id(id: u64) -> Self {
        let (requests, bytes) = ((id >> 32) as u32, id as u32);
        Self { requests, bytes }
    }
}

pub struct NicSendQueue {
    buffer: MemoryRegion<Any>,
    /// The buffer's size, which is a power of two.
    size: usize,
    /// The previous, smaller buffer, which the NIC may still be reading.
    _previous_buffer: Option<MemoryRegion<Any>>,
    depth: u32,
    /// The longest write that fits inside its work request.
    inline: usize,
    /// On a NIC that cannot take short writes inline, room for one for each request.
    short_writes: Option<MemoryRegion<Any>>,
    posted: Position,
    signalled: Position,
    completed: Position,
    /// The newest bytes in the buffer, which no request has taken yet, and where they are going.
    held: usize,
    held_for: RemoteAddress,
    /// Beside TCP, the ring bytes posted so far. See `ControlRegion::promise`.
    pub promised: Option<u64>,
    /// The position of the last data, until the peer's NIC has acknowledged it.
    pub unconfirmed: Option<Position>,
}

impl NicSendQueue {
    pub fn new(
        domain: &ProtectionDomain<Any>,
        queue: Capacities,
        size: usize,
        promised: Option<u64>,
    ) -> Result<Self> {
        let allocate = |len| MemoryRegion::allocate(domain, len, Access::empty());
        let (depth, inline) = (queue.send_requests, queue.inline_bytes as usize);
        Ok(Self {
            buffer: allocate(size)?,
            size,
            _previous_buffer: None,
            depth,
            inline,
            short_writes: (inline < SHORT_WRITE)
                .then(|| allocate(depth.next_power_of_two() as usize * SHORT_WRITE))
                .transpose()?,
            posted: Position::default(),
            signalled: Position::default(),
            completed: Position::default(),
            held: 0,
            held_for: RemoteAddress::default(),
            promised,
            unconfirmed: None,
        })
    }

    /// Whether a message of this size could wait for ever for its room.
    #[inline]
    pub fn is_too_small_for(&self, message: usize) -> bool {
        message > self.size / 2
    }

    pub fn grow(&mut self, domain: &ProtectionDomain<Any>) -> Result<()> {
        let larger = MemoryRegion::allocate(domain, LARGE_BUFFER, Access::empty())?;
        self._previous_buffer = Some(std::mem::replace(&mut self.buffer, larger));
        self.size = LARGE_BUFFER;
        Ok(())
    }

    #[inline]
    fn free_bytes(&self) -> usize {
        self.size - self.posted.bytes.wrapping_sub(self.completed.bytes) as usize
    }

    #[inline]
    fn outstanding(&self) -> u32 {
        self.posted.requests.wrapping_sub(self.completed.requests)
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        self.outstanding() + SPARE_REQUESTS <= self.depth
    }

    #[inline]
    pub fn room(&self) -> usize {
        let free = self.free_bytes();
        if self.is_ready() { free } else { 0 }
    }

    pub fn posted(&self) -> Position {
        self.posted
    }

    /// Whether the peer's NIC has acknowledged everything up to `position`, which must be too recent
    /// to have wrapped.
    pub fn has_completed(&self, position: Position) -> bool {
        self.posted.requests.wrapping_sub(position.requests) >= self.outstanding()
    }

    /// Whether a completion, or a failure, is sure to come.
    pub fn expects_completion(&self) -> bool {
        self.signalled != self.completed
    }

    /// Handles the completion of the signalled request with this id.
    #[inline]
    pub fn complete(&mut self, id: u64) {
        self.completed = Position::from_id(id);
        self.unconfirmed = self.unconfirmed.filter(|&last| !self.has_completed(last));
    }

    #[inline]
    pub fn note_data_posted(&mut self) {
        self.unconfirmed = Some(self.posted);
    }

    /// Up to `most` contiguous free bytes of the buffer. They stay free until data is written or committed.
    #[inline]
    pub fn free_space(&self, most: usize) -> Option<Window<'_>> {
        let len = most.min(self.room()).min(self.size - self.offset());
        self.buffer.memory().slice(self.offset(), len)
    }

    /// Sends the first `len` bytes of [`Self::free_space`] as one message.
    #[inline]
    pub fn commit(&mut self, pair: &mut Pair, to: RemoteAddress, len: usize) -> Posted {
        (self.held, self.held_for) = (len, to);
        self.posted.bytes = self.posted.bytes.wrapping_add(len as u32);
        self.post_held(pair, Some(Message::Data { bytes: len as u32 }))
    }

    /// Queues a write. Unless `is_last`, the write may be held back to merge with the next.
    #[inline]
    pub fn write(
        &mut self,
        pair: &mut Pair,
        mut to: RemoteAddress,
        mut bytes: &[u8],
        message: Option<Message>,
        is_last: bool,
    ) -> Posted {
        if self.held > 0 && to != self.held_for.offset(self.held as u64) {
            self.post_held(pair, None)?;
        }
        if self.held == 0 && is_last && bytes.len() <= self.inline.max(SHORT_WRITE) {
            return self.post_short(pair, to, bytes, message);
        }
        while !bytes.is_empty() {
            let offset = self.offset();
            if offset == 0 && self.held > 0 {
                self.post_held(pair, None)?;
            }
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(self.size - offset));
            if part.len() > self.free_bytes() || self.buffer.memory().write(offset, part).is_none()
            {
                return Err(PostError::QueueFull);
            }
            if self.held == 0 {
                self.held_for = to;
            }
            self.held += part.len();
            self.posted.bytes = self.posted.bytes.wrapping_add(part.len() as u32);
            to = to.offset(part.len() as u64);
        }
        match is_last {
            true => self.post_held(pair, message),
            false => Ok(()),
        }
    }

    #[inline]
    fn post_short(
        &mut self,
        pair: &mut Pair,
        to: RemoteAddress,
        bytes: &[u8],
        message: Option<Message>,
    ) -> Posted {
        let room = self.short_writes.as_ref();
        let Some(room) = room.filter(|_| bytes.len() > self.inline) else {
            return self.post_write(pair, to, Payload::Inline(bytes), message);
        };
        let at = (self.posted.requests % self.depth.next_power_of_two()) as usize * SHORT_WRITE;
        (room.memory().write(at, bytes)).ok_or(PostError::QueueFull)?;
        let list = [room.segment(at, bytes.len() as u32)];
        self.post_write(pair, to, Payload::Segments(&list), message)
    }

    #[inline]
    fn offset(&self) -> usize {
        self.posted.bytes as usize & (self.size - 1)
    }

    fn post_held(&mut self, pair: &mut Pair, message: Option<Message>) -> Posted {
        let len = std::mem::take(&mut self.held);
        let start = self.offset().wrapping_sub(len) & (self.size - 1);
        let list = [self.buffer.segment(start, len as u32)];
        self.post_write(pair, self.held_for, Payload::Segments(&list), message)
    }

    #[inline]
    fn post_write(
        &mut self,
        pair: &mut Pair,
        to: RemoteAddress,
        payload: Payload<'_>,
        message: Option<Message>,
    ) -> Posted {
        use Message::{Credits, Data, MarkHigh, MarkLow};
        // The rarer messages are always signalled, because a caller waits for their acknowledgement.
        let is_routine = matches!(
            message,
            None | Some(Data { .. } | Credits { .. } | MarkHigh(_) | MarkLow(_))
        );
        let is_due = self.posted.requests.wrapping_sub(self.signalled.requests) >= self.depth / 4
            || self.posted.bytes.wrapping_sub(self.signalled.bytes) as usize >= self.size / 4;
        let immediate = message.map(Message::encode);
        let request = SendRequest::new(Operation::Write { to, immediate }, payload);
        self.post(pair, request, is_due || !is_routine)
    }

    /// Forces a completion with an empty write, which the peer's program never sees.
    pub fn ping(&mut self, pair: &mut Pair) -> Posted {
        let (to, immediate) = (RemoteAddress::default(), None);
        let nothing = SendRequest::new(Operation::Write { to, immediate }, Payload::Inline(&[]));
        self.post(pair, nothing, true)
    }

    #[inline]
    pub fn post(
        &mut self,
        pair: &mut Pair,
        request: SendRequest<'_>,
        is_signalled: bool,
    ) -> Posted {
        self.posted.requests = self.posted.requests.wrapping_add(1);
        if !is_signalled {
            return pair.post_send(request);
        }
        self.signalled = self.posted;
        pair.post_send(request.signalled(self.posted.to_id()))
    }
}
