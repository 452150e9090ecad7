//! What the APIs need of the process: locks that survive a panic, its signal dispositions,
//! and the last moment before it exits.
#![allow(unsafe_code)]

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{mem, ptr};

use once_cell::race::OnceRef;
use rustix::io::Errno;

use crate::engine::native::Error;

/// What [`at_exit`] has set. Setting it never blocks. A forked child runs it too, on its own sockets.
static AT_EXIT: OnceRef<'static, fn()> = OnceRef::new();

/// A destructor, which runs after the program's `atexit` handlers and destructors, which may still use sockets.
#[used]
#[unsafe(link_section = ".fini_array")]
static FINI: extern "C" fn() = {
    extern "C" fn fini() {
        AT_EXIT.get().inspect(|work| work());
    }
    fini
};

/// Nothing that a user supplies runs under the APIs' locks, so poison tells nothing new.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The error for a forked child that uses a socket or a poll set of its parent's.
#[cold]
pub fn inherited_error() -> Error {
    let cause = "it was made before a fork, and only the parent can use it";
    Error::caused(Errno::CONNABORTED, cause)
}

/// Has `work` run as the process exits. Only the first call counts.
pub fn at_exit(work: &'static fn()) {
    let _ = AT_EXIT.set(work);
}

/// Whether the handler that has just interrupted a sleep has `SA_RESTART`. Nothing tells which
/// signal it was, so this holds only if every handler that it could have been has that flag.
#[cold]
pub fn do_handlers_restart_calls() -> bool {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    const FAULTS: [i32; 7] = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP];
    // SAFETY: these calls only fill locals, for which zeros are valid.
    unsafe {
        let (errno, mut blocked) = (*libc::__errno_location(), mem::zeroed());
        libc::pthread_sigmask(libc::SIG_SETMASK, ptr::null(), &mut blocked);
        let interrupts = |signal| {
            let mut action: libc::sigaction = mem::zeroed();
            !FAULTS.contains(&signal)
                && libc::sigismember(&blocked, signal) == 0
                && libc::sigaction(signal, ptr::null(), &mut action) == 0
                && action.sa_flags & libc::SA_RESTART == 0
                // A handler with `SA_RESETHAND` has gone by now.
                && (action.sa_flags & libc::SA_RESETHAND != 0
                    || ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction))
        };
        let restarts = !(1..=libc::SIGRTMAX()).any(interrupts);
        *libc::__errno_location() = errno;
        restarts
    }
}
