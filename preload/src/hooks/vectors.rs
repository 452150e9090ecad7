//! Checks the program's buffers as the kernel would. `None` leaves the call, and its error, to it.

use std::borrow::Cow;
use std::io::IoSlice;
use std::slice;

use libc::{c_int, c_void, iovec, msghdr};
use rustix::io::Errno;

use crate::connection::LONGEST_CALL;
use crate::runtime::real;
use crate::sys::errno;
use crate::sys::errno::from_c;

/// The buffers, unless the kernel would refuse them before it looks at the socket. Some may be null.
///
/// # Safety
/// `count` entries at `parts` must be readable during `'a`, unless it is null.
pub unsafe fn importable<'a>(
    parts: *const iovec,
    count: impl TryInto<usize>,
) -> Option<&'a [iovec]> {
    let count = count
        .try_into()
        .ok()
        .filter(|&count| count <= libc::UIO_MAXIOV as usize)?;
    if count == 0 {
        return Some(&[]);
    }
    // SAFETY: the caller vouches for the array.
    let parts = unsafe { slice::from_raw_parts(parts.as_ref()?, count) };
    // Linux cuts a lone buffer before it checks the range.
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
    /// The limit depends on the machine. `recv` checks its buffer before its descriptor.
    #[cold]
    fn is_below_limit(end: usize) -> bool {
        // SAFETY: with no socket, nothing is written.
        let probe =
            || unsafe { real::syscall(libc::SYS_recvfrom, usize::MAX, end - 1, 1, 0, 0, 0) };
        errno::kept(|| from_c(probe())) != Err(Errno::FAULT)
    }
    // User space reaches this far on any 64-bit machine with four levels of page tables.
    const USUAL_END: usize = if cfg!(target_arch = "x86_64") {
        1 << 47
    } else {
        1 << 48
    };
    let end = start.addr().saturating_add(len);
    end < USUAL_END || is_below_limit(end)
}

pub fn total_len(parts: &[iovec]) -> usize {
    parts
        .iter()
        .fold(0, |total, part| total.saturating_add(part.iov_len))
}

#[inline]
pub fn is_plausible(start: *const c_void, len: usize) -> bool {
    is_in_user_space(start, len) && (len == 0 || !start.is_null())
}

/// # Safety
/// The buffers must be readable during `'a`.
pub unsafe fn as_slices<'a>(parts: &'a [iovec]) -> Cow<'a, [IoSlice<'a>]> {
    // SAFETY: `IoSlice` has the layout of `iovec`. Only those that are not null are ever looked at.
    let slices =
        unsafe { slice::from_raw_parts(parts.as_ptr().cast::<IoSlice<'a>>(), parts.len()) };
    if parts.iter().all(|part| !part.iov_base.is_null()) {
        return Cow::Borrowed(slices);
    }
    let kept = parts
        .iter()
        .zip(slices)
        .filter(|(part, _)| !part.iov_base.is_null());
    kept.map(|(_, &slice)| slice).collect()
}

/// Visits each descriptor in a message's `SCM_RIGHTS`.
///
/// # Safety
/// The header and its control buffer must be readable, unless they are null.
pub unsafe fn each_passed(message: *const msghdr, mut visit: impl FnMut(c_int)) {
    // SAFETY: the caller vouches for the header, and each length is checked against its buffer.
    unsafe {
        let Some(header) = message
            .as_ref()
            .filter(|header| !header.msg_control.is_null())
        else {
            return;
        };
        let end = header
            .msg_control
            .addr()
            .saturating_add(header.msg_controllen);
        let mut next = libc::CMSG_FIRSTHDR(header);
        while !next.is_null() {
            let (control, first) = (next.read_unaligned(), libc::CMSG_DATA(next).cast::<c_int>());
            if (control.cmsg_level, control.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                let bytes = end
                    .min(next.addr().saturating_add(control.cmsg_len))
                    .saturating_sub(first.addr());
                (0..bytes / size_of::<c_int>())
                    .for_each(|index| visit(first.add(index).read_unaligned()));
            }
            next = libc::CMSG_NXTHDR(header, next);
        }
    }
}
