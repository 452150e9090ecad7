//! The program's buffers for one read, which are filled in order and may fault.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use libc::iovec;
use rsocket_core::protocol::MAX_MESSAGE;

use crate::runtime::signals::{PAGE, catch_truncation, is_readable};

/// The most that Linux moves in one call.
pub const LONGEST_CALL: usize = 0x7fff_f000;

/// The type is `Copy` so that a peek can start again; only one copy is written through at a time.
#[derive(Clone, Copy)]
pub struct Scatter<'a> {
    first: iovec,
    rest: &'a [iovec],
    room: usize,
    /// `first` is a scratch buffer, used again and again.
    discards: bool,
    /// A buffer could not be written, and nothing more is copied.
    pub has_faulted: bool,
    buffers: PhantomData<&'a mut [u8]>,
}

impl<'a> Scatter<'a> {
    #[inline]
    pub fn new(buffer: &'a mut [u8]) -> Self {
        // SAFETY: the slice is valid for its own length and lifetime.
        unsafe { Self::from_raw(buffer.as_mut_ptr().cast(), buffer.len()) }
    }

    /// # Safety
    /// `len` bytes at `start` must be writable during `'a`.
    #[inline]
    pub unsafe fn from_raw(start: *mut libc::c_void, len: usize) -> Self {
        Self {
            first: iovec {
                iov_base: start,
                iov_len: len,
            },
            rest: &[],
            room: len.min(LONGEST_CALL),
            discards: false,
            has_faulted: false,
            buffers: PhantomData,
        }
    }

    /// # Safety
    /// Each of the buffers must be writable during `'a`.
    pub unsafe fn vectored(parts: &'a [iovec]) -> Self {
        let add = |room, part: &iovec| part.iov_len.saturating_add(room).min(LONGEST_CALL);
        Self {
            rest: parts,
            room: parts.iter().fold(0, add),
            ..Self::new(&mut [])
        }
    }

    /// Room for `room` bytes that nobody wants, as for `MSG_TRUNC`.
    pub fn discarding(scratch: &'a mut [u8], room: usize) -> Self {
        Self {
            room,
            discards: true,
            ..Self::new(scratch)
        }
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.room
    }

    /// Faults now if the next `len` bytes would, up to one message. Linux takes a segment whole or
    /// not at all, where we may copy it in several pieces.
    #[inline(always)]
    pub fn probe(&mut self, len: usize) {
        // Within one page, the first byte faults if any does.
        let left_in_page = PAGE - self.first.iov_base.addr() % PAGE;
        if len > self.first.iov_len.min(left_in_page) {
            self.touch(len);
        }
    }

    fn touch(&mut self, len: usize) {
        let (mut ahead, mut left) = (*self, len.min(MAX_MESSAGE));
        let touch = |buffer: &mut [u8]| is_readable(buffer).then_some(buffer.len());
        while let len @ 1.. = ahead.fill(left, touch) {
            left -= len;
        }
        self.has_faulted = ahead.has_faulted;
    }

    /// Lets `fill` write to the start of the next buffer, up to `limit` bytes, and returns its count.
    /// `fill` may be [abandoned](catch_truncation) there, and gives `None` if the kernel met a fault.
    #[inline(always)]
    pub fn fill(&mut self, limit: usize, fill: impl FnOnce(&mut [u8]) -> Option<usize>) -> usize {
        while let (0, [next, rest @ ..]) = (self.first.iov_len, self.rest) {
            (self.first, self.rest) = (*next, rest);
        }
        let len = limit.min(self.first.iov_len).min(self.room);
        if len == 0 || self.has_faulted {
            return 0;
        }
        // SAFETY: the constructor's caller vouched for this buffer, and the slice ends with `fill`.
        let buffer = unsafe { std::slice::from_raw_parts_mut(self.first.iov_base.cast(), len) };
        let filled = catch_truncation(|| fill(buffer)).flatten();
        self.has_faulted = filled.is_none();
        let filled = filled.unwrap_or(0).min(len);
        self.room -= filled;
        if !self.discards {
            self.first.iov_base = self.first.iov_base.wrapping_byte_add(filled);
            self.first.iov_len -= filled;
        }
        filled
    }
}
