//! The few questions that the runtime asks of higher layers, as functions that start-up registers.

use std::os::fd::RawFd;

use once_cell::race::OnceRef;

pub struct Upcalls {
    /// Whether an fd is a socket that the library tracks. The log never writes to one.
    pub is_socket: fn(RawFd) -> bool,
    /// Called in the signal trampoline. Returns whether the signal is about relays alone, and is to be dropped.
    pub filter_sigchld: fn(&mut libc::siginfo_t) -> bool,
    /// Whether children are known to start in another PID namespace. It must make no system call.
    pub has_sent_children_elsewhere: fn() -> bool,
}

/// Set once and lock-free, and so safe under signals and across `fork`.
static UPCALLS: OnceRef<'static, Upcalls> = OnceRef::new();

pub fn register(upcalls: &'static Upcalls) {
    let _ = UPCALLS.set(upcalls);
}

pub(super) fn get() -> Option<&'static Upcalls> {
    UPCALLS.get()
}
