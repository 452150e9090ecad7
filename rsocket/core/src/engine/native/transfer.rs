//! Attempts at reading and writing. With no TCP to spill to, a full ring waits for credits.
#![allow(unsafe_code)]

use std::io::IoSliceMut;
use std::ptr::NonNull;

use rsocket_verbs::Window;
use rustix::io::Errno;

use super::state::Stage;
use super::{Attempt, Result, State, service};
use crate::protocol::{Gather, Piece};

/// A long write lets go of the lock after so many bytes, so that a reader gets its turn.
const TURN: usize = 256 << 10;

impl State {
    /// How many bytes can be read, or zero at the end. It looks for more unless it has `wanted`.
    #[inline]
    pub fn try_fill(&mut self, wanted: usize) -> Attempt<usize> {
        if self.unread() < wanted {
            if let Some(stream) = &mut self.stream {
                stream.prepare_to_read();
                stream.anticipate();
            }
            self.poll();
        }
        match self.unread() {
            _ if self.is_lent => Attempt::Blocked,
            0 if !self.is_input_over() => Attempt::Blocked,
            0 => self.explain_end(),
            unread => Attempt::Done(Ok(unread)),
        }
    }

    /// Whether no more bytes will come.
    #[inline]
    pub(super) fn is_input_over(&self) -> bool {
        match (&self.stage, &self.stream) {
            (Stage::Open, Some(stream)) => self.read_shut || stream.inbound().is_shut(),
            (Stage::Connecting(_), _) => false,
            // It is not yet known whether this is an end or a reset.
            (Stage::Leaving(_), _) => self.read_shut,
            _ => true,
        }
    }

    #[cold]
    fn explain_end(&mut self) -> Attempt<usize> {
        if service::is_another_thread_exiting() {
            return Attempt::Blocked;
        }
        Attempt::Done(match self.stage {
            Stage::New | Stage::Bound(_) | Stage::Listening(_) => Err(Errno::NOTCONN.into()),
            _ => self.error.take().map_or(Ok(0), Err),
        })
    }

    /// Copies unread bytes, after the first `skip`, and leaves them unread.
    #[inline]
    pub fn copy_unread(&self, skip: usize, into: &mut [u8]) -> usize {
        (self.stream.as_ref()).map_or(0, |stream| stream.peek(skip, into))
    }

    /// As [`Self::copy_unread`], into what follows the first `filled` bytes of `parts`.
    #[inline]
    pub(super) fn scatter_unread(&self, parts: &mut [IoSliceMut<'_>], mut filled: usize) -> usize {
        let mut copied = 0;
        for part in parts {
            let start = filled.min(part.len());
            filled -= start;
            copied += self.copy_unread(copied, &mut part[start..]);
            if copied == self.unread() {
                break;
            }
        }
        copied
    }

    #[inline]
    pub fn consume(&mut self, len: usize) {
        let Some(stream) = self.stream.as_mut().filter(|_| len > 0) else {
            return;
        };
        stream.consume(Piece::Ring(len));
        self.counters.bytes_read += len as u64;
        if stream.is_over() {
            self.notice_end();
            self.release_stream();
        }
    }

    /// `Done(Ok(()))` if the stream may be written now, room aside.
    #[inline]
    pub(super) fn check_writable(&mut self) -> Attempt<()> {
        // Shared memory needs a poll only when room is short, and tells of a close as it is written.
        if (self.stream.as_ref()).is_some_and(|stream| stream.is_on_nic() || stream.room() == 0) {
            self.poll();
        }
        match self.stage {
            Stage::Open if !self.write_shut && self.is_reserved => self.stall(),
            Stage::Open if !self.write_shut => Attempt::Done(Ok(())),
            Stage::Connecting(_) => Attempt::Blocked,
            _ if service::is_another_thread_exiting() => Attempt::Blocked,
            _ => Attempt::Done(self.refuse_write()),
        }
    }

    #[cold]
    fn refuse_write<T>(&mut self) -> Result<T> {
        self.write_shut |= matches!(self.stage, Stage::Over);
        Err(self.error.take().unwrap_or(Errno::PIPE.into()))
    }

    /// What comes of a write that has moved nothing.
    pub(super) fn stall<T>(&mut self) -> Attempt<T> {
        self.notice_end();
        if !matches!(self.stage, Stage::Open) {
            return Attempt::Done(self.refuse_write());
        }
        self.stalls += 1;
        Attempt::Blocked
    }

    /// Sends what there is room for, and takes that off `data`.
    #[inline]
    pub fn try_send(&mut self, data: &mut Gather<'_>) -> Attempt<usize> {
        self.check_writable().and_then(|()| {
            let mut sent = 0;
            while !data.is_empty()
                && sent < TURN
                && let Some(stream) = &mut self.stream
                && let len @ 1.. = stream.send(data)
            {
                sent += len;
                self.counters.messages_sent += 1;
            }
            self.counters.bytes_written += sent as u64;
            match (sent, data.is_empty()) {
                (0, false) => return self.stall(),
                (_, false) => self.stalls += 1,
                _ => {}
            }
            self.notice_end();
            Attempt::Done(Ok(sent))
        })
    }

    /// Sets room aside for up to `most` bytes, until [`Self::commit`].
    ///
    /// # Safety
    /// The window must not be used after that call, or after the socket is closed.
    #[inline]
    pub unsafe fn try_reserve<'a>(&mut self, most: usize) -> Attempt<Window<'a>> {
        self.check_writable().and_then(|()| {
            let stream = self.stream.as_mut().filter(|stream| stream.room() > 0);
            let Some(room) = stream.and_then(|stream| stream.reserve(most)) else {
                return self.stall();
            };
            // SAFETY: `release_stream` keeps the stream while this flag is set.
            let room = unsafe { outlive(room) };
            self.is_reserved = true;
            Attempt::Done(Ok(room))
        })
    }

    /// Ends the reservation, and sends its first `len` bytes.
    #[inline]
    pub fn commit(&mut self, len: usize) -> Result<()> {
        self.is_reserved = false;
        let is_shut = self.write_shut;
        let stream = self.open_stream().filter(|_| !is_shut && len > 0);
        if stream.is_some_and(|stream| stream.commit(len)) {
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

    /// Lends the first unread bytes that lie together, until [`Self::give_back`]. `None` at the end.
    ///
    /// # Safety
    /// As for [`Self::try_reserve`].
    #[inline]
    pub unsafe fn try_lend<'a>(&mut self) -> Attempt<Option<Window<'a>>> {
        self.try_fill(usize::MAX).and_then(|unread| {
            let stream = self.stream.as_ref().filter(|_| unread > 0);
            let bytes = stream.and_then(|stream| stream.unread_bytes());
            // SAFETY: `release_stream` keeps the stream while this flag is set.
            let bytes = bytes.map(|bytes| unsafe { outlive(bytes) });
            self.is_lent = bytes.is_some();
            Attempt::Done(Ok(bytes))
        })
    }

    /// Ends the loan, of which `len` bytes have been read.
    #[inline]
    pub fn give_back(&mut self, len: usize) {
        self.is_lent = false;
        self.consume(len);
    }
}

/// # Safety
/// The memory must stay mapped for as long as the new window is used.
unsafe fn outlive<'a>(window: Window<'_>) -> Window<'a> {
    // SAFETY: the range is that of a window, and the caller answers for the rest.
    unsafe { Window::new(NonNull::new_unchecked(window.as_ptr()), window.len()) }
}
