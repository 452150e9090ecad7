//! Converts between C's `errno` and `Result`, and keeps the library's own calls from changing `errno`.

use std::cell::Cell;
use std::ptr::NonNull;

use libc::c_int;
use rustix::io::{Errno, Result};

use super::tls;

/// The thread's `errno`. Its address is cached: every hook needs it, and libc's way to find it is a call.
#[inline]
pub fn location() -> *mut c_int {
    #[cold]
    fn find(cache: &Cell<Option<NonNull<c_int>>>) -> NonNull<c_int> {
        // SAFETY: the function has no preconditions, and never returns null.
        let found = unsafe { NonNull::new_unchecked(libc::__errno_location()) };
        cache.set(Some(found));
        found
    }
    // SAFETY: this is the slot's only use, and zero is `None`.
    let cache: &Cell<Option<NonNull<c_int>>> = unsafe { tls::block().errno.get() };
    cache.get().unwrap_or_else(|| find(cache)).as_ptr()
}

#[inline]
pub fn get() -> c_int {
    // SAFETY: the location is this thread's, and always valid.
    unsafe { *location() }
}

#[inline]
pub fn set(value: c_int) {
    // SAFETY: the location is this thread's, and always valid.
    unsafe { *location() = value }
}

/// Runs `work`, and leaves `errno` as it was.
#[inline(always)]
pub fn kept<T>(work: impl FnOnce() -> T) -> T {
    let errno = location();
    // SAFETY: the location is this thread's, and always valid.
    let before = unsafe { *errno };
    let result = work();
    // SAFETY: as above.
    unsafe { *errno = before };
    result
}

/// Reads the result of a libc call that has just returned.
#[inline]
pub fn from_c(returned: impl TryInto<usize>) -> Result<usize> {
    let failure = |_| Errno::from_raw_os_error(get());
    returned.try_into().map_err(failure)
}

/// Runs `work` for a C caller: -1 and `errno` on failure, and `errno` untouched on success.
#[inline]
pub fn to_c(work: impl FnOnce() -> Result<usize>) -> isize {
    match kept(work) {
        Ok(value) => value as isize,
        Err(errno) => {
            set(errno.raw_os_error());
            -1
        }
    }
}
