//! Installing signal handlers. The program is always told of its own, never of our trampoline.

use std::ptr;

use libc::{c_int, c_long, sighandler_t};

use crate::fd::tags;
use crate::runtime::signals::InstalledHandler;
use crate::runtime::{config, real, signals};
use crate::sys::errno;

/// For the older calls, which choose their own flags.
fn install(signal: c_int, kernel: impl FnOnce() -> sighandler_t) -> sighandler_t {
    let before = InstalledHandler::of(signal);
    let previous = kernel();
    if previous != libc::SIG_ERR {
        errno::kept(|| signals::wrap_installed(signal));
    }
    before.unwrap_handler(previous)
}

/// `kernel` takes the action to install, if any, and fills in `old`.
unsafe fn exchange(
    signal: c_int,
    (action, old): (*const libc::sigaction, *mut libc::sigaction),
    kernel: impl FnOnce(*const libc::sigaction) -> c_int,
) -> c_int {
    let before = InstalledHandler::of(signal);
    // SAFETY: the program gave these two, if any.
    unsafe {
        let wrapped = action
            .as_ref()
            .and_then(|&action| errno::kept(|| signals::wrap_action(signal, action)));
        let result = kernel(wrapped.as_ref().map_or(action, ptr::from_ref));
        if let (0, Some(old)) = (result, old.as_mut()) {
            before.unwrap_action(old);
        }
        result
    }
}

/// The bare system call, whose structure starts with the handler and the flags.
pub unsafe fn rt_sigaction(
    signal: c_int,
    old: *mut [usize; 2],
    kernel: impl FnOnce() -> c_long,
) -> c_long {
    let before = InstalledHandler::of(signal);
    let result = kernel();
    if result == 0 {
        errno::kept(|| signals::wrap_installed(signal));
        // SAFETY: the kernel has just filled it, if it is there.
        if let Some([handler, flags]) = unsafe { old.as_mut() } {
            *flags &= !(before.added_flags(*handler) as usize);
            *handler = before.unwrap_handler(*handler);
        }
    }
    result
}

system_calls! {
    fn sigaction(signal: c_int, action: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
        exchange(signal, (action, old), |action| real::sigaction(signal, action, old))
    }

    fn __libc_sigaction(signal: c_int, action: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
        exchange(signal, (action, old), |action| real::__libc_sigaction(signal, action, old))
    }

    fn signal(number: c_int, handler: sighandler_t) -> sighandler_t {
        install(number, || real::signal(number, handler))
    }

    fn sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
        install(signal, || real::sysv_signal(signal, handler))
    }

    fn pthread_cancel(thread: libc::pthread_t) -> c_int {
        signals::note_cancel_request();
        // A process with no socket has no call of ours for it to interrupt.
        if config::is_on() && tags::highest_tracked() >= 0 && thread != libc::pthread_self() {
            signals::prepare_to_cancel();
        }
        real::pthread_cancel(thread)
    }
}

hooks! {
    /// It changes the mask too, which a signal guard would disturb.
    fn sigset(signal: c_int, handler: sighandler_t) -> sighandler_t {
        install(signal, || real::sigset(signal, handler))
    }
}
