//! `pthread_cancel`, which reaches a thread in a hook as one more deferred signal.
//!
//! A shielded thread has the deferred cancellation type, except while it sleeps: up to glibc 2.40,
//! no signal is sent to a thread of that type. glibc's handler would then unwind even from a system
//! call that has just taken bytes or events, so the trampoline stands before that handler too.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use libc::ucontext_t;
use rsocket_sys::thread::without_signals;

use super::{Shield, handlers};
use crate::runtime::local::local;
use crate::runtime::real;
use crate::sys::sandbox;

/// glibc keeps it for itself, and its `sigaction` refuses it.
pub(super) const SIGCANCEL: c_int = 32;
const DEFERRED: c_int = 0;
const ASYNCHRONOUS: c_int = 1;
const DISABLED: c_int = 1;

/// A forked child inherits it with the handler.
static IS_WRAPPED: AtomicBool = AtomicBool::new(false);
/// Most programs never cancel a thread, and their hooks need not ask libc.
static HAS_BEEN_REQUESTED: AtomicBool = AtomicBool::new(false);

unsafe extern "C-unwind" {
    safe fn pthread_setcanceltype(kind: c_int, before: Option<&mut c_int>) -> c_int;
    safe fn pthread_setcancelstate(state: c_int, before: Option<&mut c_int>) -> c_int;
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

#[cold]
pub(super) fn acts_after_side_effects() -> bool {
    // SAFETY: libc returns a static string.
    let version = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) };
    // The library needs a minor version of two digits.
    version < c"2.41"
}

/// For the trampoline: leaves glibc's handler nothing to do but record the request.
#[inline(always)]
pub(super) fn put_off(context: &mut ucontext_t) {
    if Shield::is_raised() {
        make_deferred();
        local().signals.note_deferred(SIGCANCEL, context);
    }
}

/// Puts the trampoline before glibc's handler. The first `pthread_cancel` installs that handler
/// and uses it at once, so a thread of ours, which has nothing to lose, is cancelled first.
pub fn prepare_to_cancel() {
    extern "C" fn cancel_itself(_: *mut c_void) -> *mut c_void {
        pthread_setcancelstate(DISABLED, None);
        // SAFETY: the thread is running.
        unsafe { real::pthread_cancel(libc::pthread_self()) };
        ptr::null_mut()
    }
    if IS_WRAPPED.load(Acquire) || sandbox::is_restricted() || wrap_glibcs_handler() {
        return;
    }
    let (mut thread, mut state) = (0, 0);
    pthread_setcancelstate(DISABLED, Some(&mut state));
    // SAFETY: libc fills the handle, and the thread is joined only if it was started.
    unsafe {
        let start =
            || libc::pthread_create(&mut thread, ptr::null(), cancel_itself, ptr::null_mut());
        if without_signals(start) == 0 {
            libc::pthread_join(thread, ptr::null_mut());
        }
    }
    pthread_setcancelstate(state, None);
    wrap_glibcs_handler();
}

/// Returns false if glibc has yet to install it.
fn wrap_glibcs_handler() -> bool {
    let (call, signal) = (libc::SYS_rt_sigaction, SIGCANCEL as usize);
    // The kernel's action: the handler, the flags, the restorer and the mask.
    let mut action = [0usize; 4];
    let size = size_of::<u64>();
    // SAFETY: the kernel fills the action, and then takes it back with another valid handler.
    let is_wrapped = unsafe {
        real::syscall(call, signal, 0, &raw mut action as usize, size, 0, 0) == 0
            && handlers::record(SIGCANCEL, action[0], 0).is_some()
            && {
                action[0] = handlers::trampoline_address();
                real::syscall(call, signal, &raw const action as usize, 0, size, 0, 0) == 0
            }
    };
    IS_WRAPPED.fetch_or(is_wrapped, Release) || is_wrapped
}
