//! Checks the program's buffers and `iovec` arrays as the kernel would. When a check fails, the hook passes
//! the call to the kernel, which gives the right error.

use std::borrow::Cow;
use std::io::IoSlice;
use std::slice;

use libc::{c_void, iovec};
use rustix::io::Errno;

use crate::connection::LONGEST_CALL;
use crate::runtime::real;
use crate::sys::errno;
use crate::sys::errno::from_c;

/// The buffers, unless the kernel would refuse them before it checks the socket. Some may be null.
///
/// # Safety
/// `count` entries at `parts` must be readable during `'a`, unless it is null.
pub unsafe fn importable<'a>(
    parts: *const iovec,
    count: impl TryInto<usize>,
) -> Option<&'a [iovec]> {
    let count = count.try_into().ok()?;
    if count > libc::UIO_MAXIOV as usize {
        return None;
    } else if count == 0 {
        return Some(&[]);
    }
    // SAFETY: the caller vouches for the array.
    let parts = unsafe { slice::from_raw_parts(parts.as_ref()?, count) };
    // Linux caps the length of a single buffer before it checks the range.
    let most = if count == 1 { LONGEST_CALL } else { usize::MAX };
    let is_valid = |part: &iovec| {
        part.iov_len <= isize::MAX as usize
            && is_in_user_space(part.iov_base, part.iov_len.min(most))
    };
    parts.iter().all(is_valid).then_some(parts)
}

/// As [`importable`], and none is null.
///
/// # Safety
/// As for [`importable`].
pub unsafe fn checked<'a>(parts: *const iovec, count: impl TryInto<usize>) -> Option<&'a [iovec]> {
    let is_usable = |part: &iovec| part.iov_len == 0 || !part.iov_base.is_null();
    // SAFETY: the caller vouches for the array.
    unsafe { importable(parts, count) }.filter(|parts| parts.iter().all(is_usable))
}

#[inline]
pub fn is_in_user_space(start: *const c_void, len: usize) -> bool {
    /// Asks the kernel, since the limit depends on the machine. `recvfrom` checks its buffer before its fd.
    #[cold]
    fn is_below_limit(end: usize) -> bool {
        // SAFETY: with no socket, nothing is written.
        let probe =
            || unsafe { real::syscall(libc::SYS_recvfrom, usize::MAX, end - 1, 1, 0, 0, 0) };
        errno::kept(|| from_c(probe())) != Err(Errno::FAULT)
    }
    // User space reaches this far on any 64-bit machine with four levels of page tables.
    const USUAL_BITS: u32 = if cfg!(target_arch = "x86_64") { 47 } else { 48 };
    let end = start.addr().saturating_add(len);
    end < 1 << USUAL_BITS || is_below_limit(end)
}

pub fn total_len(parts: &[iovec]) -> usize {
    let lengths = parts.iter().map(|part| part.iov_len);
    lengths.fold(0, usize::saturating_add)
}

#[inline]
pub fn is_plausible(start: *const c_void, len: usize) -> bool {
    is_in_user_space(start, len) && (len == 0 || !start.is_null())
}

/// # Safety
/// The buffers must be readable during `'a`.
pub unsafe fn as_slices<'a>(parts: &'a [iovec]) -> Cow<'a, [IoSlice<'a>]> {
    // SAFETY: `IoSlice` has the layout of `iovec`. Only those that are not null are ever read.
    let slices = unsafe { slice::from_raw_parts(parts.as_ptr().cast(), parts.len()) };
    let is_set = |part: &iovec| !part.iov_base.is_null();
    if parts.iter().all(is_set) {
        return Cow::Borrowed(slices);
    }
    let kept = parts.iter().zip(slices).filter(|(part, _)| is_set(part));
    kept.map(|(_, &slice)| slice).collect()
}
