//! Between C's `errno` and `Result`.

use libc::c_int;
use rustix::io::{Errno, Result};

#[inline]
pub fn location() -> *mut c_int {
    // SAFETY: it has no preconditions.
    unsafe { libc::__errno_location() }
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
