//! Between C's `errno` and `Result`.

use std::ptr::NonNull;

use libc::c_int;
use rustix::io::{Errno, Result};

use crate::runtime::local::local;

#[inline]
pub fn location() -> *mut c_int {
    #[cold]
    fn find() -> NonNull<c_int> {
        // SAFETY: it has no preconditions, and never returns null.
        let found = unsafe { NonNull::new_unchecked(libc::__errno_location()) };
        local().errno.set(Some(found));
        found
    }
    local().errno.get().unwrap_or_else(find).as_ptr()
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
    returned
        .try_into()
        .map_err(|_| Errno::from_raw_os_error(get()))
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
