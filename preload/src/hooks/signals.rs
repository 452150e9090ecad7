//! Calls that install signal handlers, and `pthread_cancel`. The library wraps each handler in a trampoline,
//! so that it can [defer signals](signals) during a hook. The program is always told its own handler.

use std::ptr;

use libc::{c_int, c_long, sigaction as Action, sighandler_t};

use crate::fd::tags;
use crate::runtime::signals::InstalledHandler;
use crate::runtime::{config, real, signals};
use crate::sys::errno;

/// Runs a call like `signal`, which chooses its own flags, and then wraps the handler that it has installed.
fn install(signal: c_int, kernel: impl FnOnce() -> sighandler_t) -> sighandler_t {
    let before = InstalledHandler::of(signal);
    let previous = kernel();
    if previous != libc::SIG_ERR {
        errno::kept(|| signals::wrap_installed(signal));
    }
    before.unwrap_handler(previous)
}

/// Runs `sigaction` with the handler wrapped. `kernel` takes the action to install, if any, and fills in `old`.
unsafe fn exchange(
    signal: c_int,
    (action, old): (*const Action, *mut Action),
    kernel: impl FnOnce(*const Action) -> c_int,
) -> c_int {
    let before = InstalledHandler::of(signal);
    // SAFETY: the program gave these two, if any.
    unsafe {
        let wrap = |&action: &Action| errno::kept(|| signals::wrap_action(signal, action));
        let wrapped = action.as_ref().and_then(wrap);
        let result = kernel(wrapped.as_ref().map_or(action, ptr::from_ref));
        if let (0, Some(old)) = (result, old.as_mut()) {
            before.unwrap_action(old);
        }
        result
    }
}

/// Runs the raw `rt_sigaction` system call, whose structure starts with the handler and the flags.
pub unsafe fn rt_sigaction(
    signal: c_int,
    old: *mut [usize; 2],
    kernel: impl FnOnce() -> c_long,
) -> c_long {
    let before = InstalledHandler::of(signal);
    let result = kernel();
    if result == 0 {
        errno::kept(|| signals::wrap_installed(signal));
        // SAFETY: the kernel has just filled `old`, unless it is null.
        if let Some([handler, flags]) = unsafe { old.as_mut() } {
            *flags &= !(before.added_flags(*handler) as usize);
            *handler = before.unwrap_handler(*handler);
        }
    }
    result
}

system_calls!(
    fn sigaction(signal: c_int, action: *const Action, old: *mut Action) -> c_int {
        let kernel = |action| real::sigaction(signal, action, old);
        exchange(signal, (action, old), kernel)
    }

    fn __libc_sigaction(signal: c_int, action: *const Action, old: *mut Action) -> c_int {
        let kernel = |action| real::__libc_sigaction(signal, action, old);
        exchange(signal, (action, old), kernel)
    }

    fn signal(number: c_int, handler: sighandler_t) -> sighandler_t {
        install(number, || forward!())
    }

    fn sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
        install(signal, || forward!())
    }

    fn pthread_cancel(thread: libc::pthread_t) -> c_int {
        signals::note_cancel_request();
        // In a process that has never had a socket, the thread cannot be asleep in the library.
        if config::is_on() && tags::highest_tracked() >= 0 && thread != libc::pthread_self() {
            signals::prepare_to_cancel();
        }
        forward!()
    }
);

hooks!(
    /// `sigset` changes the signal mask too, which deferring signals would disturb.
    fn sigset(signal: c_int, handler: sighandler_t) -> sighandler_t {
        install(signal, || forward!())
    }
);
