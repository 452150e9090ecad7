//! The one way to touch memory that a peer or a device can also write.
#![allow(unsafe_code)]

use std::arch::asm;
use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicU8, AtomicU64};

use crate::copy;

/// A bounds-checked view of shared memory. It copies in and out, and never lends a `&[u8]`:
/// the bytes may change at any moment. Every method returns `None` for a range outside the view.
#[derive(Clone, Copy, Debug)]
pub struct Window<'a> {
    start: NonNull<u8>,
    len: usize,
    memory: PhantomData<&'a [AtomicU64]>,
}

// SAFETY: every access is an atomic or a copy of plain bytes that tolerates a concurrent writer.
unsafe impl Send for Window<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Window<'_> {}

impl<'a> Window<'a> {
    /// # Safety
    /// `len` bytes at `start` must stay mapped for reading and writing during `'a`, and no Rust
    /// reference other than to an atomic may point into them.
    #[inline]
    pub unsafe fn new(start: NonNull<u8>, len: usize) -> Self {
        Self {
            start,
            len,
            memory: PhantomData,
        }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The address of the first byte, for a system call or a driver.
    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[inline]
    #[must_use]
    pub fn slice(self, offset: usize, len: usize) -> Option<Self> {
        if offset > self.len || len > self.len - offset {
            return None;
        }
        // SAFETY: the range was just checked to lie inside this window.
        Some(unsafe { Self::new(self.start.add(offset), len) })
    }

    #[inline(always)]
    #[must_use]
    pub fn read(self, offset: usize, into: &mut [u8]) -> Option<()> {
        let from = self.slice(offset, into.len())?;
        // SAFETY: both ranges are valid for this length, and no slice points into a window.
        unsafe { copy::cached(from.start.as_ptr(), into.as_mut_ptr(), from.len) };
        from.assume_shared();
        Some(())
    }

    #[inline(always)]
    #[must_use]
    pub fn write(self, offset: usize, bytes: &[u8]) -> Option<()> {
        let to = self.slice(offset, bytes.len())?;
        // SAFETY: both ranges are valid for this length, and no slice points into a window.
        unsafe { copy::cached(bytes.as_ptr(), to.start.as_ptr(), to.len) };
        to.assume_shared();
        Some(())
    }

    /// As [`Self::write`], but with non-temporal stores where the processor has them. That is
    /// faster for large writes whose reader shares no cache with this core.
    #[must_use]
    pub fn write_uncached(self, offset: usize, bytes: &[u8]) -> Option<()> {
        let to = self.slice(offset, bytes.len())?;
        // SAFETY: both ranges are valid for this length, and no slice points into a window.
        unsafe { copy::uncached(bytes.as_ptr(), to.start.as_ptr(), to.len) };
        Some(())
    }

    /// Copies the whole of `from` to `offset`.
    #[inline]
    #[must_use]
    pub fn copy(self, offset: usize, from: Window<'_>) -> Option<()> {
        let to = self.slice(offset, from.len)?;
        // SAFETY: both ranges are valid for this length, and `copy` lets them overlap.
        unsafe { ptr::copy(from.start.as_ptr(), to.start.as_ptr(), to.len) };
        to.assume_shared();
        Some(())
    }

    /// As [`Self::copy`], for a reader that watches the end of the range, as it might with a NIC.
    /// The last word, or the last byte if that is not aligned, is stored once and after the rest.
    #[must_use]
    pub fn copy_in_order(self, offset: usize, from: Window<'_>) -> Option<()> {
        let to = self.slice(offset, from.len)?;
        let last_word = to.len.checked_sub(8).and_then(|at| to.word(at));
        let tail_len = last_word.map_or(to.len.min(1), |_| 8);
        let (body, mut tail) = (to.len - tail_len, [0; 8]);
        to.copy(0, from.slice(0, body)?)?;
        from.read(body, &mut tail[..tail_len])?;
        // Release: pairs with whatever the reader uses to watch.
        match last_word {
            Some(word) => word.store(u64::from_ne_bytes(tail), Release),
            None if to.is_empty() => {}
            // SAFETY: the byte is inside the window, and every value of it is valid.
            None => unsafe { AtomicU8::from_ptr(to.as_ptr().add(body)) }.store(tail[0], Release),
        }
        Some(())
    }

    /// Tells the compiler that any shared byte may be read or written here. Otherwise it could take
    /// a copy out of a loop that watches the bytes, or fetch them again in place of a checked copy.
    #[inline(always)]
    fn assume_shared(self) {
        // SAFETY: there is no instruction.
        unsafe { asm!("/* {} */", in(reg) self.as_ptr(), options(nostack, preserves_flags)) };
    }

    pub fn clear(self) {
        // SAFETY: the window is writable for its whole length.
        unsafe { self.start.write_bytes(0, self.len) }
    }

    /// The word at `offset`, which must be aligned.
    #[inline]
    pub fn word(self, offset: usize) -> Option<&'a AtomicU64> {
        let word: NonNull<AtomicU64> = self.slice(offset, size_of::<u64>())?.start.cast();
        if !word.is_aligned() {
            return None;
        }
        // SAFETY: the word is inside the window and aligned, and every value of it is valid.
        Some(unsafe { word.as_ref() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window_on(words: &[AtomicU64]) -> Window<'_> {
        // SAFETY: atomics may be written through a shared reference, for as long as that lasts.
        unsafe { Window::new(NonNull::from(words).cast(), size_of_val(words)) }
    }

    #[test]
    fn a_copy_in_order_fills_exactly_its_range_at_every_alignment() {
        let words = || [const { AtomicU64::new(0) }; 8];
        let (source, bytes) = (words(), Vec::from_iter(1..=64));
        window_on(&source).write(0, &bytes).unwrap();
        for (offset, len) in (0..16).flat_map(|offset| (0..40).map(move |len| (offset, len))) {
            let (target, mut copied) = (words(), [0; 64]);
            let (from, to) = (window_on(&source), window_on(&target));
            to.copy_in_order(offset, from.slice(0, len).unwrap())
                .unwrap();
            to.read(0, &mut copied).unwrap();
            let zeros = |count| vec![0; count];
            let expected = [zeros(offset), bytes[..len].into(), zeros(64 - offset - len)];
            assert_eq!(copied[..], expected.concat());
            assert_eq!(to.copy_in_order(offset + 1, from), None);
        }
    }
}
