//! Measures and compares C strings without `strlen` or `memcmp`. Until our references to libc have
//! been bound, those may be the program's own, whose constructor has not run. Volatile reads keep the
//! compiler from calling them.
#![allow(unsafe_code)]

use std::ffi::c_char;

/// # Safety
/// `start` must be a C string that outlives the result.
pub(crate) unsafe fn from_c<'a>(start: *const c_char) -> &'a [u8] {
    // SAFETY: nothing past the NUL is read.
    unsafe {
        let len = (0..).take_while(|&index| start.add(index).read_volatile() != 0);
        std::slice::from_raw_parts(start.cast(), len.count())
    }
}

pub(crate) fn starts_with(text: &[u8], prefix: &[u8]) -> bool {
    // SAFETY: a reference is valid for reads.
    let read = |byte: &u8| unsafe { std::ptr::read_volatile(byte) };
    text.len() >= prefix.len() && text.iter().zip(prefix).all(|(a, b)| read(a) == *b)
}

pub(crate) fn is_same(one: &[u8], other: &[u8]) -> bool {
    one.len() == other.len() && starts_with(one, other)
}
