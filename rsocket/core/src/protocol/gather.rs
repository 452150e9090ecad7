//! A cursor over the bytes of one `send` or `writev`, which may lie in several buffers.

use std::io::IoSlice;

#[derive(Clone, Copy, Debug)]
pub struct Gather<'a> {
    first: &'a [u8],
    rest: &'a [IoSlice<'a>],
    len: usize,
}

impl<'a> Gather<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self {
            first: bytes,
            rest: &[],
            len: bytes.len(),
        }
    }

    #[inline]
    pub fn vectored(parts: &'a [IoSlice<'a>]) -> Self {
        let lengths = parts.iter().map(|part| part.len());
        Self {
            first: &[],
            rest: parts,
            len: lengths.fold(0, usize::saturating_add),
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn as_one_buffer(&self) -> Option<&'a [u8]> {
        self.rest.is_empty().then_some(self.first)
    }

    /// Takes up to `limit` contiguous bytes. The result is empty only if nothing is left.
    #[inline]
    pub fn take(&mut self, limit: usize) -> &'a [u8] {
        while let ([], [next, rest @ ..]) = (self.first, self.rest) {
            (self.first, self.rest) = (next, rest);
        }
        let taken;
        (taken, self.first) = self.first.split_at(limit.min(self.first.len()));
        self.len -= taken.len();
        taken
    }

    pub fn skip(&mut self, bytes: usize) {
        let target = self.len.saturating_sub(bytes);
        while self.len > target {
            self.take(self.len - target);
        }
    }

    /// The first `limit` bytes, as the `iovec`s of a system call.
    pub fn parts(mut self, mut limit: usize) -> impl Iterator<Item = IoSlice<'a>> {
        std::iter::from_fn(move || {
            let part = self.take(limit);
            limit -= part.len();
            (!part.is_empty()).then(|| IoSlice::new(part))
        })
    }
}
