//! Checks the program's buffers as the kernel would. `None` leaves the call, and its error, to it.

use std::borrow::Cow;
use std::io::IoSlice;
use std::slice;

use libc::{c_int, c_void, iovec, msghdr};

use crate::socket::LONGEST_CALL;

/// Linux refuses a buffer that ends beyond this, however few bytes the call would move.
const ADDRESS_SPACE: usize = 1 << if cfg!(target_arch = "x86_64") { 47 } else { 48 };

/// # Safety
/// `count` entries at `parts` must be readable during `'a`, unless it is null.
pub unsafe fn checked<'a>(parts: *const iovec, count: impl TryInto<usize>) -> Option<&'a [iovec]> {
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
    let cut = |len: usize| match (count, len as isize) {
        (1, 0..) => len.min(LONGEST_CALL),
        _ => len,
    };
    parts
        .iter()
        .all(|part| is_plausible(part.iov_base, cut(part.iov_len)))
        .then_some(parts)
}

#[inline]
pub fn is_plausible(start: *const c_void, len: usize) -> bool {
    (len <= LONGEST_CALL || start.addr().saturating_add(len) < ADDRESS_SPACE)
        && (len == 0 || !start.is_null())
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
