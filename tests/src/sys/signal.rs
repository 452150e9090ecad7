//! Signal handlers, and signals to a test's own threads and processes.

use super::status;
use libc::{c_int, pid_t, sighandler_t};
use std::ptr;

/// Must do only what is safe in a signal handler.
pub type Handler = extern "C" fn(c_int);

/// Returns the former action.
fn exchange(signal: c_int, action: Option<&libc::sigaction>) -> libc::sigaction {
    // SAFETY: zero is a valid `sigaction`.
    let mut former = unsafe { std::mem::zeroed() };
    let action = action.map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the action is null or borrowed, and the result is a local.
    status(unsafe { libc::sigaction(signal, action, &mut former) }).expect("sigaction");
    former
}

/// Installs `handler`, and returns the address of the former one.
pub fn sigaction(signal: c_int, handler: Handler, flags: c_int) -> sighandler_t {
    // SAFETY: zero is a valid `sigaction`, with an empty mask.
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    (action.sa_sigaction, action.sa_flags) = (handler as sighandler_t, flags);
    exchange(signal, Some(&action)).sa_sigaction
}

/// Installs `handler`, and returns the address of the former one.
pub fn signal(signal: c_int, handler: Handler) -> sighandler_t {
    // SAFETY: the handler has the right signature and lives for ever.
    unsafe { libc::signal(signal, handler as sighandler_t) }
}

/// The handler's address and the flags, as `sigaction` reports them.
pub fn installed(signal: c_int) -> (sighandler_t, c_int) {
    let action = exchange(signal, None);
    (action.sa_sigaction, action.sa_flags)
}

pub fn send_to_thread(thread: pid_t, signal: c_int) {
    let process = std::process::id() as pid_t;
    // SAFETY: takes no pointers.
    let sent = unsafe { libc::syscall(libc::SYS_tgkill, process, thread, signal) };
    status(sent as c_int).expect("tgkill");
}

pub fn send_to_process(process: u32, signal: c_int) {
    // SAFETY: takes no pointers.
    status(unsafe { libc::kill(process as pid_t, signal) }).expect("kill");
}
