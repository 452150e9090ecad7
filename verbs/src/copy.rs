//! The memory copies behind a [`crate::Window`]: one through the cache, and one that bypasses it.
#![allow(unsafe_code)]

use std::ptr;

/// Above this, libc copies with a string instruction. Some processors run that several times
/// slower unless both ends are aligned alike, which the bytes of a stream seldom are.
const VECTOR_LIMIT: usize = 2048;
/// libc copies backwards to a target that is less than this far past its source, within a page.
/// The steps must then go backwards too, or the processor cannot prefetch.
const BACKWARD_DISTANCE: usize = 256;

/// An ordinary copy, split into steps where that is faster.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(always)]
pub unsafe fn cached(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        match len <= VECTOR_LIMIT || !cfg!(target_arch = "x86_64") {
            true => ptr::copy_nonoverlapping(from, to, len),
            false => in_steps(from, to, len),
        }
    }
}

#[inline(never)]
unsafe fn in_steps(from: *const u8, to: *mut u8, len: usize) {
    let distance = to.addr().wrapping_sub(from.addr());
    if distance.is_multiple_of(64) {
        // SAFETY: the caller vouches for both ranges.
        return unsafe { ptr::copy_nonoverlapping(from, to, len) };
    }
    let copy_step = |start: usize| {
        let part = VECTOR_LIMIT.min(len - start);
        // SAFETY: this is a part of the caller's ranges.
        unsafe { ptr::copy_nonoverlapping(from.add(start), to.add(start), part) };
    };
    let steps = (0..len).step_by(VECTOR_LIMIT);
    match distance % 4096 < BACKWARD_DISTANCE {
        true => steps.rev().for_each(copy_step),
        false => steps.for_each(copy_step),
    }
}

/// Copies with non-temporal stores, which other processors see before any later store.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[cfg(target_arch = "x86_64")]
pub unsafe fn uncached(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    let head = to.align_offset(64).min(len);
    let tail = head + (len - head) / 64 * 64;
    // SAFETY: the three parts make up the caller's ranges, and the middle one is whole cache lines.
    // Every x86-64 processor has these instructions, and the fence follows the stores.
    unsafe {
        ptr::copy_nonoverlapping(from, to, head);
        for line in (head..tail).step_by(64) {
            for offset in [0, 16, 32, 48].map(|part| line + part) {
                let part = _mm_loadu_si128(from.add(offset).cast());
                _mm_stream_si128(to.add(offset).cast(), part);
            }
        }
        ptr::copy_nonoverlapping(from.add(tail), to.add(tail), len - tail);
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub use cached as uncached;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_copy_exactly_their_range_at_every_alignment() {
        let source: Vec<u8> = (0..9000).map(|at| (at % 251) as u8 + 1).collect();
        for copy in [cached, uncached] {
            let lengths = [0, 1, 63, 64, 129, 2049, 8192];
            for (skip, len) in (0..70).flat_map(|skip| lengths.map(|len| (skip, len))) {
                let mut target = vec![0; 9000];
                // SAFETY: both vectors are longer than `skip + len`.
                unsafe { copy(source.as_ptr(), target.as_mut_ptr().add(skip), len) };
                let expected = [&vec![0; skip], &source[..len], &vec![0; 9000 - skip - len]];
                assert_eq!(target, expected.concat());
            }
        }
    }
}
