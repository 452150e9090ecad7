//! System calls about the threads of this process.

use rustix::io::Result;

use super::errno;
use super::syscall::syscall;

fn signal(thread: i32, signal: i32) -> Result<usize> {
    let process = rustix::process::getpid().as_raw_pid();
    // SAFETY: the call takes no pointers.
    unsafe { syscall!(libc::SYS_tgkill, process, thread, signal) }
}

/// Sends a signal to the calling thread.
pub fn raise(number: i32) {
    let _ = signal(rustix::thread::gettid().as_raw_pid(), number);
}

/// Whether this process has a thread with the kernel's id `thread`.
pub fn exists(thread: i32) -> bool {
    signal(thread, 0).is_ok()
}

/// libc gives each of its threads a robust futex list, and the kernel starts every new task without one.
pub fn has_robust_list() -> Result<bool> {
    let (mut head, mut len) = (0usize, 0usize);
    // SAFETY: the kernel writes one word to each.
    errno::kept(|| unsafe { syscall!(libc::SYS_get_robust_list, 0, &raw mut head, &raw mut len) })?;
    Ok(head != 0)
}
