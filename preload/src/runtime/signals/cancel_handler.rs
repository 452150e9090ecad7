//! Puts the signal trampoline in front of glibc's handler for `pthread_cancel`.
//!
//! That handler would otherwise unwind even from a system call that has just taken bytes or events.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use rsocket_sys::thread::without_signals;

use super::cancellation::SIGCANCEL;
use super::handlers;
use crate::runtime::sandbox;
use crate::sys::direct;
use crate::sys::syscall::syscall;

const DISABLED: c_int = 1;

/// Whether the trampoline is in place. A forked child inherits this with the handler.
static IS_WRAPPED: AtomicBool = AtomicBool::new(false);

unsafe extern "C-unwind" {
    safe fn pthread_setcancelstate(state: c_int, before: Option<&mut c_int>) -> c_int;
}

/// Call this before `pthread_cancel`. glibc installs its handler at the first such call and uses it at once, so
/// this may start a thread, which has nothing to lose, and cancel that first.
pub fn prepare_to_cancel() {
    extern "C" fn cancel_itself(_: *mut c_void) -> *mut c_void {
        pthread_setcancelstate(DISABLED, None);
        // SAFETY: the thread is running.
        unsafe { direct::pthread_cancel(libc::pthread_self()) };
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

/// Returns false if glibc has yet to install its handler.
fn wrap_glibcs_handler() -> bool {
    // The kernel's action: the handler, the flags, the restorer and the mask.
    let mut action = [0usize; 4];
    // SAFETY: the kernel fills the action, and then takes it back with another valid handler.
    let is_wrapped = unsafe {
        syscall!(libc::SYS_rt_sigaction, SIGCANCEL, 0, &raw mut action, 8).is_ok()
            && handlers::record(SIGCANCEL, action[0], 0).is_some()
            && {
                action[0] = handlers::trampoline_address();
                syscall!(libc::SYS_rt_sigaction, SIGCANCEL, &raw const action, 0, 8).is_ok()
            }
    };
    IS_WRAPPED.fetch_or(is_wrapped, Release) || is_wrapped
}
