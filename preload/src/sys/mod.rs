//! Our own system calls. None goes through a hook.
#![allow(unsafe_code)]

pub mod bell;
pub mod diag;
pub mod errno;
pub mod shared;
pub mod sleep;
pub mod tcp;
pub mod thread;

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU8};

use rsocket_verbs::Descriptor;
use rustix::io::{Errno, Result};

/// Moves a new descriptor of ours out of the program's way.
pub fn keep(fd: OwnedFd) -> Result<Descriptor> {
    Descriptor::transient(fd).keep().map_err(|_| Errno::MFILE)
}

/// One of the program's descriptors. If the program has closed it, calls on it merely fail.
#[inline]
pub fn borrow(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: the number goes to the kernel and nowhere else, and `max` keeps it from being -1.
    unsafe { BorrowedFd::borrow_raw(if fd < 0 { RawFd::MAX } else { fd }) }
}

/// Whether the process gained privileges at its `exec`.
pub fn is_privileged() -> bool {
    // SAFETY: it has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

pub fn has_environment() -> bool {
    unsafe extern "C" {
        safe static environ: AtomicPtr<()>;
    }
    !environ.load(Relaxed).is_null()
}

/// False once the process has ever had a second thread.
#[inline]
pub fn is_single_threaded() -> bool {
    unsafe extern "C" {
        safe static __libc_single_threaded: AtomicU8;
    }
    __libc_single_threaded.load(Relaxed) != 0
}

/// Acts on a pending `pthread_cancel`, as the libc call that we stand in for would.
#[inline]
pub fn cancellation_point() {
    unsafe extern "C-unwind" {
        safe fn pthread_testcancel();
    }
    pthread_testcancel();
}

/// Makes `target` another number for `fd`'s file, open across `exec`.
pub fn replace(target: RawFd, fd: RawFd) {
    // SAFETY: `target` is the program's, and stays open.
    errno::kept(|| unsafe { crate::runtime::real::dup2(fd, target) });
}
