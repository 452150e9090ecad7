//! C's pointers and lengths, as slices and values. A null that would be used gives `EFAULT`.
//!
//! # Safety
//! Each function needs its pointer to be null, or valid for its length while the result is used.

use std::io::{IoSlice, IoSliceMut};
use std::slice;

use libc::{c_int, c_void, iovec, socklen_t};
use rustix::io::{Errno, Result};

fn check<T>(start: *const T, count: usize) -> Result<()> {
    match start.is_null() || count > isize::MAX as usize / size_of::<T>() {
        true => Err(Errno::FAULT),
        false => Ok(()),
    }
}

#[inline]
pub unsafe fn items<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller answers for all that is not checked.
    check(start, count).map(|()| unsafe { slice::from_raw_parts(start, count) })
}

#[inline]
pub unsafe fn items_mut<'a, T>(start: *mut T, count: usize) -> Result<&'a mut [T]> {
    if count == 0 {
        return Ok(&mut []);
    }
    // SAFETY: the caller answers for all that is not checked.
    check(start, count).map(|()| unsafe { slice::from_raw_parts_mut(start, count) })
}

unsafe fn vectors<'a>(parts: *const iovec, count: usize) -> Result<&'a [iovec]> {
    if count > libc::UIO_MAXIOV as usize {
        return Err(Errno::INVAL);
    }
    // SAFETY: the caller's promise.
    let parts = unsafe { items(parts, count) }?;
    let add = |sum: isize, part: &iovec| sum.checked_add(part.iov_len.try_into().ok()?);
    parts.iter().try_fold(0, add).ok_or(Errno::INVAL)?;
    Ok(parts)
}

pub unsafe fn sources<'a>(parts: *const iovec, count: usize) -> Result<Vec<IoSlice<'a>>> {
    // SAFETY: the caller's promise covers the parts too.
    unsafe {
        let source = |part: &iovec| items(part.iov_base.cast(), part.iov_len).map(IoSlice::new);
        vectors(parts, count)?.iter().map(source).collect()
    }
}

pub unsafe fn targets<'a>(parts: *const iovec, count: usize) -> Result<Vec<IoSliceMut<'a>>> {
    // SAFETY: the caller's promise covers the parts too.
    unsafe {
        let target =
            |part: &iovec| items_mut(part.iov_base.cast(), part.iov_len).map(IoSliceMut::new);
        vectors(parts, count)?.iter().map(target).collect()
    }
}

/// Room for an answer, with a length that says how much there is and then how much was needed.
pub struct OutParameter<'a> {
    pub room: &'a mut [u8],
    length: &'a mut socklen_t,
}

impl OutParameter<'_> {
    pub unsafe fn new(start: *mut c_void, length: *mut socklen_t) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let length = length.as_mut().ok_or(Errno::FAULT)?;
            let count = i32::try_from(*length).map_err(|_| Errno::INVAL)?;
            let room = items_mut(start.cast(), count as usize)?;
            Ok(Self { room, length })
        }
    }

    /// For an answer that the program may decline with a null.
    pub unsafe fn if_wanted(start: *mut c_void, length: *mut socklen_t) -> Result<Option<Self>> {
        // SAFETY: the caller's promise.
        let answer = (!start.is_null()).then(|| unsafe { Self::new(start, length) });
        answer.transpose()
    }

    /// As for an option: the length is that of the part that fitted.
    pub fn write(self, bytes: &[u8]) {
        let fitted = bytes.len().min(self.room.len());
        self.room[..fitted].copy_from_slice(&bytes[..fitted]);
        *self.length = fitted as socklen_t;
    }

    /// As for an address: the length is that of the whole.
    pub fn write_with_full_length(self, bytes: &[u8]) {
        let Self { room, length } = self;
        OutParameter { room, length }.write(bytes);
        *length = bytes.len() as socklen_t;
    }
}

/// The `int` that an option's value starts with.
pub fn int_value(value: &[u8]) -> Result<c_int> {
    let bytes = value.first_chunk().ok_or(Errno::INVAL)?;
    Ok(c_int::from_ne_bytes(*bytes))
}
