//! Reading and writing a native socket, by copy or in place.
//!
//! A message needs room in the peer's ring and one of the *credits* that the peer grants. TCP's limit
//! is in bytes alone, so while credits are short, writes are gathered in a *batch* that takes one
//! message. A batch is sent when it is full, when credits return, and before anything that must follow it.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use rsocket_sys::clock::MILLISECOND;
use rsocket_verbs::Window;
use rustix::io::Errno;

use super::error::{Attempt, Result};
use super::socket::{NativeSocket, SocketPhase};
use crate::engine::stream::Stream;
use crate::protocol::{Gather, MAX_MESSAGE, Piece};

/// One attempt sends no more, so that its owner unlocks the socket and a reader gets its turn.
const LONGEST_ATTEMPT: usize = 256 << 10;

impl NativeSocket {
    /// Takes in what the peer has sent.
    #[inline]
    pub fn poll(&mut self) {
        if let Some(stream) = self.open_stream() {
            stream.poll();
            if stream.is_over() || self.batch.len > 0 {
                self.finish_poll();
            }
        }
    }

    #[inline(never)]
    fn finish_poll(&mut self) {
        let has_credits = |stream: &mut Stream| !stream.outbound().is_short_of_credits();
        if (self.open_stream()).is_some_and(|stream| !stream.is_over() && has_credits(stream)) {
            self.send_batch();
        }
        self.notice_end();
    }

    #[inline]
    pub fn unread(&self) -> usize {
        match &self.stream {
            Some(stream) => stream.inbound().unread(),
            None => self.leftover.0.len() - self.leftover.1,
        }
    }

    /// How many bytes have arrived, read or not.
    #[inline]
    pub fn bytes_arrived(&self) -> u64 {
        self.counters.bytes_read + self.unread() as u64
    }

    /// Polls unless `wanted` bytes are there, since each poll takes a cache line from the sender.
    #[inline]
    pub fn poll_for(&mut self, wanted: usize) {
        if self.unread() < wanted {
            if let Some(stream) = &mut self.stream {
                stream.pace_polling();
                stream.prefetch_next();
            }
            self.poll();
        }
    }

    /// Polls as [`Self::poll_for`] does, and gives how many bytes can be read, or zero at end of file.
    #[inline]
    pub fn try_fill(&mut self, wanted: usize) -> Attempt<usize> {
        self.poll_for(wanted);
        match self.unread() {
            _ if self.is_lent => Attempt::Blocked,
            0 if !self.is_input_over() => Attempt::Blocked,
            0 => self.take_end_of_input(),
            unread => Attempt::Done(Ok(unread)),
        }
    }

    /// Whether no more bytes will come.
    #[inline]
    pub fn is_input_over(&self) -> bool {
        match (&self.phase, &self.stream) {
            (SocketPhase::Open, Some(stream)) => self.read_shut || stream.inbound().is_shut(),
            (SocketPhase::Connecting(_), _) => false,
            // Whether the input ends cleanly or by a reset is not known yet.
            (SocketPhase::Closing(..), _) => self.read_shut,
            _ => true,
        }
    }

    /// The result of a read that finds no bytes, once [`Self::is_input_over`].
    #[cold]
    pub fn take_end_of_input(&mut self) -> Attempt<usize> {
        self.check_usable().and_then(|()| {
            Attempt::Done(match self.phase {
                SocketPhase::Idle | SocketPhase::Listening(_) => Err(Errno::NOTCONN.into()),
                // `EPIPE` is for a write to report.
                _ => (self.error.take_if(|error| error.errno() != Errno::PIPE)).map_or(Ok(0), Err),
            })
        })
    }

    /// Keeps a forked child and an exiting process from taking their own doing for the peer's.
    fn check_usable(&self) -> Attempt<()> {
        if self.is_another_thread_exiting() {
            Attempt::Blocked
        } else if self.is_orphaned() || self.is_closed && self.exiting_thread.is_some() {
            Attempt::Done(Err(Errno::CONNABORTED.into()))
        } else {
            Attempt::Done(Ok(()))
        }
    }

    /// A call that has `moved` bytes returns their count, so this keeps its reset for the next call.
    #[inline]
    pub fn keep_reset(&mut self, attempt: &Attempt<usize>, moved: usize) {
        if let (1.., Attempt::Done(Err(error))) = (moved, attempt)
            && error.errno() == Errno::CONNRESET
        {
            self.error = Some(error.clone());
        }
    }

    /// Copies unread bytes, after the first `skip`, and leaves them unread.
    #[inline]
    pub fn copy_unread(&self, skip: usize, into: &mut [u8]) -> usize {
        if let Some(stream) = &self.stream {
            return stream.peek(skip, into);
        }
        let (bytes, read) = &self.leftover;
        let rest = bytes.get(read + skip..).unwrap_or_default();
        let len = rest.len().min(into.len());
        into[..len].copy_from_slice(&rest[..len]);
        len
    }

    /// Counts `len` of the unread bytes as read.
    #[inline]
    pub fn consume(&mut self, len: usize) {
        self.counters.bytes_read += len as u64;
        match &mut self.stream {
            _ if len == 0 => {}
            Some(stream) => {
                stream.consume(Piece::Ring(len));
                self.notice_end();
            }
            None if self.leftover.1 + len < self.leftover.0.len() => self.leftover.1 += len,
            None => self.leftover = Default::default(),
        }
    }

    /// The stream, if it may be written now, room aside.
    #[inline]
    pub(super) fn writable_stream(&mut self) -> Option<&mut Stream> {
        let may_write = !self.write_shut && !self.is_reserved;
        self.open_stream().filter(|_| may_write)
    }

    /// The result of a write that has moved nothing: it waits, or it fails.
    #[inline(never)]
    pub(super) fn stall_or_fail<T>(&mut self) -> Attempt<T> {
        self.notice_end();
        if self.is_open() && !self.write_shut || self.is_connecting() {
            self.stalls += 1;
            return Attempt::Blocked;
        }
        (self.check_usable()).and_then(|()| Attempt::Done(self.refuse_write()))
    }

    fn refuse_write<T>(&mut self) -> Result<T> {
        self.write_shut |= matches!(self.phase, SocketPhase::Ended);
        Err(self.error.take().unwrap_or(Errno::PIPE.into()))
    }

    /// Sends what there is room for, and takes that off `data`.
    #[inline]
    pub fn try_send(&mut self, data: &mut Gather<'_>) -> Attempt<usize> {
        self.try_send_checked(data, |_| true)
    }

    /// As [`Self::try_send`]. It stops with `EFAULT` unless `is_readable` allows the next message.
    #[inline]
    pub fn try_send_checked(
        &mut self,
        data: &mut Gather<'_>,
        is_readable: impl Fn(&Gather<'_>) -> bool,
    ) -> Attempt<usize> {
        // On shared memory a post fails if the peer has closed, so only a NIC needs a poll first.
        if self.is_on_nic {
            self.poll();
        }
        let mut sent = 0;
        while !data.is_empty() && sent < LONGEST_ATTEMPT {
            let has_batch = self.batch.len > 0;
            let Some(stream) = self.writable_stream() else {
                break;
            };
            if !is_readable(data) {
                match sent {
                    0 => return Attempt::Done(Err(Errno::FAULT.into())),
                    _ => break,
                }
            }
            let needs_poll = has_batch || stream.outbound().is_short_of_credits();
            if !needs_poll && let len @ 1.. = stream.send(data) {
                self.counters.messages_sent += 1;
                sent += len;
            } else if let len @ 1.. = self.poll_and_send(data) {
                sent += len;
            } else {
                break;
            }
        }
        if sent == 0 {
            return self.conclude_empty_send(data);
        }
        self.counters.bytes_written += sent as u64;
        if !data.is_empty() {
            self.stalls += 1;
        }
        Attempt::Done(Ok(sent))
    }

    /// Sends one message, or adds to the batch. Returns how many bytes that took.
    #[inline(never)]
    fn poll_and_send(&mut self, data: &mut Gather<'_>) -> usize {
        self.poll();
        let start = self.batch.len;
        let Some(stream) = self.writable_stream().filter(|stream| stream.room() > 0) else {
            return 0;
        };
        if !stream.outbound().is_short_of_credits() {
            let len = stream.send(data);
            self.counters.messages_sent += u64::from(len > 0);
            return len;
        }
        let Some(room) = stream.reserve(MAX_MESSAGE) else {
            return 0;
        };
        let mut end = start;
        while let part @ [_, ..] = data.take(room.len().saturating_sub(end))
            && room.write(end, part).is_some()
        {
            end += part.len();
        }
        let is_full = end >= room.len();
        stream.note_uncommitted(end);
        self.batch.len = end;
        if is_full {
            self.send_batch();
        } else if start == 0 {
            // The program may make no further call, so the service thread must poll for credits.
            self.batch.is_recent = true;
            if (self.service.poll_delay).is_none_or(|delay| delay > 2 * MILLISECOND) {
                self.service.poll_delay = Some(MILLISECOND);
                self.request_service();
            }
        }
        end - start
    }

    pub(super) fn send_batch(&mut self) {
        if let len @ 1.. = std::mem::take(&mut self.batch.len)
            && self.open_stream().is_some_and(|stream| stream.commit(len))
        {
            self.counters.messages_sent += 1;
        }
    }

    #[inline(never)]
    fn conclude_empty_send(&mut self, data: &mut Gather<'_>) -> Attempt<usize> {
        self.notice_end();
        let has_peer_closed = matches!(self.phase, SocketPhase::Ended) && !self.write_shut;
        if data.is_empty() && (has_peer_closed || self.writable_stream().is_some()) {
            return Attempt::Done(Ok(0));
        }
        if !has_peer_closed {
            return self.stall_or_fail();
        }
        // TCP takes the first write after the peer's close, and the peer's kernel answers with a reset.
        let len = data.len().min(LONGEST_ATTEMPT);
        data.skip(len);
        (self.error, self.write_shut) = (Some(Errno::PIPE.into()), true);
        Attempt::Done(Ok(len))
    }

    /// Sets room aside for up to `most` bytes, until [`Self::commit`].
    ///
    /// # Safety
    /// The window must not be used after that call, or after the socket is closed.
    #[inline]
    pub unsafe fn try_reserve<'a>(&mut self, most: usize) -> Attempt<Window<'a>> {
        self.send_batch();
        if self.is_on_nic || self.open_stream().is_some_and(|stream| stream.room() == 0) {
            self.poll();
        }
        let stream = self.writable_stream().filter(|stream| stream.room() > 0);
        let Some(room) = stream.and_then(|stream| stream.reserve(most)) else {
            return self.stall_or_fail();
        };
        // SAFETY: `release_stream` keeps the stream while `is_reserved` is set.
        let room = unsafe { outlive(room) };
        self.is_reserved = true;
        Attempt::Done(Ok(room))
    }

    /// Ends the reservation, and sends its first `len` bytes.
    #[inline]
    pub fn commit(&mut self, len: usize) -> Result<()> {
        self.is_reserved = false;
        if len > 0 && (self.writable_stream()).is_some_and(|stream| stream.commit(len)) {
            self.counters.bytes_written += len as u64;
            self.counters.messages_sent += 1;
            return Ok(());
        }
        self.notice_end();
        self.release_stream();
        match len {
            0 => Ok(()),
            _ => self.refuse_write(),
        }
    }

    /// Lends the first unread bytes that lie together, until [`Self::end_loan`]. `None` at end of file.
    ///
    /// # Safety
    /// The window must not be used after that call, or after the socket is closed.
    #[inline]
    pub unsafe fn try_lend<'a>(&mut self) -> Attempt<Option<Window<'a>>> {
        self.try_fill(usize::MAX).map(|unread| {
            // SAFETY: while `is_lent` is set, the stream is kept and the leftover bytes are not freed.
            let bytes = unsafe {
                match &self.stream {
                    _ if unread == 0 => None,
                    Some(stream) => stream.unread_bytes().map(|bytes| outlive(bytes)),
                    None => {
                        let rest = NonNull::from(&mut self.leftover.0[self.leftover.1..]);
                        Some(Window::new(rest.cast(), unread))
                    }
                }
            };
            self.is_lent = bytes.is_some();
            bytes
        })
    }

    /// Ends the loan, of which `len` bytes have been read.
    #[inline]
    pub fn end_loan(&mut self, len: usize) {
        self.is_lent = false;
        self.consume(len);
        if !self.is_open() {
            self.release_stream();
        }
    }
}

/// # Safety
/// The memory must stay mapped for as long as the new window is used.
unsafe fn outlive<'a>(window: Window<'_>) -> Window<'a> {
    // SAFETY: the range is that of a window, and the caller answers for the rest.
    unsafe { Window::new(NonNull::new_unchecked(window.as_ptr()), window.len()) }
}
