//! Signal masks and actions, as the kernel has them. All of this is safe in a signal handler.

use std::{mem, ptr};

use libc::{c_int, siginfo_t};

use super::syscall::syscall;
use super::{direct, errno};

/// A signal's bit in the kernel's masks.
pub const fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

/// Returns the mask as it was, or `None` if a sandbox denies the call.
pub fn change_mask(how: c_int, signals: u64) -> Option<u64> {
    let mut before = 0u64;
    let (new, old) = (&raw const signals, &raw mut before);
    // SAFETY: the kernel reads 8 bytes at `new`, and writes as many at `old`.
    errno::kept(|| unsafe { syscall!(libc::SYS_rt_sigprocmask, how, new, old, 8) }).ok()?;
    Some(before)
}

/// Makes the signal pending for the calling thread. Returns whether the kernel took it.
pub fn queue_again(info: &siginfo_t) -> bool {
    let process = rustix::process::getpid().as_raw_pid();
    let thread = rustix::thread::gettid().as_raw_pid();
    let (signal, info) = (info.si_signo, ptr::from_ref(info));
    // SAFETY: the kernel only reads `info`.
    unsafe { syscall!(libc::SYS_rt_tgsigqueueinfo, process, thread, signal, info) }.is_ok()
}

/// The installed action, whose handler may be the library's trampoline.
pub fn action_of(signal: c_int) -> Option<libc::sigaction> {
    // SAFETY: zeros are a valid `sigaction`, and libc only writes to it.
    unsafe {
        let mut action = mem::zeroed();
        (direct::sigaction(signal, ptr::null(), &mut action) == 0).then_some(action)
    }
}
