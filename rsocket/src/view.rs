//! Checked access to memory that the peer can write too, and that so cannot be a slice.
#![allow(unsafe_code)]

use std::ops::{Bound, RangeBounds};
use std::os::fd::{AsFd, AsRawFd};
use std::{fmt, io};

use rsocket_verbs::Window;

/// A range of memory that the peer can reach: part of a ring, or a mapped region.
///
/// A faulty or hostile peer can change these bytes at any moment, so they are never lent as a
/// `&[u8]`. Copy out what you need, check the copy, and use the copy. Bytes that only pass through
/// can go straight between a view and a file, a pipe or another view.
///
/// As with a slice, a method panics if it is given a range that is not inside the view.
#[derive(Clone, Copy)]
pub struct View<'a>(pub(crate) Window<'a>);

impl<'a> View<'a> {
    /// How many bytes it has.
    #[inline]
    pub fn len(self) -> usize {
        self.0.len()
    }

    /// Whether it has none.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// A part of it.
    #[inline]
    #[must_use]
    #[track_caller]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        let len = end.wrapping_sub(start);
        Self(self.inside(start, len, self.0.slice(start, len)))
    }

    /// Fills `into` with the bytes from `offset` on.
    #[inline]
    #[track_caller]
    pub fn read_at(self, offset: usize, into: &mut [u8]) {
        self.inside(offset, into.len(), self.0.read(offset, into));
    }

    /// Stores `bytes` from `offset` on.
    #[inline]
    #[track_caller]
    pub fn write_at(self, offset: usize, bytes: &[u8]) {
        self.inside(offset, bytes.len(), self.0.write(offset, bytes));
    }

    /// Stores the whole of another view from `offset` on.
    #[inline]
    #[track_caller]
    pub fn copy_at(self, offset: usize, from: View<'_>) {
        self.inside(offset, from.len(), self.0.copy(offset, from.0));
    }

    /// Fills its start by one `read` of a file, pipe or socket, and returns how many bytes came.
    pub fn read_from(self, source: impl AsFd) -> io::Result<usize> {
        let (fd, start) = (source.as_fd().as_raw_fd(), self.0.as_ptr());
        // SAFETY: the range is mapped for writing, and no reference points into it.
        count(unsafe { libc::read(fd, start.cast(), self.len()) })
    }

    /// Gives it to one `write` of a file, pipe or socket, and returns how many bytes went.
    pub fn write_to(self, sink: impl AsFd) -> io::Result<usize> {
        let (fd, start) = (sink.as_fd().as_raw_fd(), self.0.as_ptr());
        // SAFETY: the range is mapped for reading.
        count(unsafe { libc::write(fd, start.cast(), self.len()) })
    }

    #[inline]
    #[track_caller]
    fn inside<T>(self, offset: usize, len: usize, outcome: Option<T>) -> T {
        match outcome {
            Some(value) => value,
            None => panic!(
                "{offset}..{} is not inside a view of {} bytes",
                offset.wrapping_add(len),
                self.len()
            ),
        }
    }
}

fn count(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("View").field("len", &self.len()).finish()
    }
}
