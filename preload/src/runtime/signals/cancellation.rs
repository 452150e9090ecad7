//! The thread's cancellation type, by which `pthread_cancel` reaches a hook as one more deferred signal.
//!
//! A thread that holds a signal guard has the deferred type, except while it sleeps. There it must be
//! asynchronous, since up to glibc 2.40 no signal is sent to a thread of the deferred type.

use std::ffi::{CStr, c_int};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

/// The signal that `pthread_cancel` sends. glibc keeps it for itself, and its `sigaction` refuses it.
pub(super) const SIGCANCEL: c_int = 32;
const DEFERRED: c_int = 0;
const ASYNCHRONOUS: c_int = 1;

/// Most programs never cancel a thread, and their hooks need not ask libc.
static HAS_BEEN_REQUESTED: AtomicBool = AtomicBool::new(false);

unsafe extern "C-unwind" {
    safe fn pthread_setcanceltype(kind: c_int, before: Option<&mut c_int>) -> c_int;
    safe fn pthread_testcancel();
}

/// Returns whether the type was asynchronous.
#[inline(always)]
pub(super) fn make_deferred() -> bool {
    let mut before = DEFERRED;
    pthread_setcanceltype(DEFERRED, Some(&mut before));
    before == ASYNCHRONOUS
}

/// This unwinds if a cancellation is pending, and so may any instruction after it.
#[inline(always)]
pub(super) fn make_asynchronous() {
    pthread_setcanceltype(ASYNCHRONOUS, None);
}

#[inline(always)]
pub(super) fn act_if_pending() {
    if HAS_BEEN_REQUESTED.load(Acquire) {
        pthread_testcancel();
    }
}

/// Call this before any thread is cancelled.
pub fn note_cancel_request() {
    HAS_BEEN_REQUESTED.store(true, Release);
}

/// Whether this glibc cancels a thread even though its system call has already moved bytes.
#[cold]
pub(super) fn acts_after_side_effects() -> bool {
    // SAFETY: libc returns a static string.
    let version = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) };
    // Comparing strings is enough: every glibc that the library runs on has a minor version of two digits.
    version < c"2.41"
}
