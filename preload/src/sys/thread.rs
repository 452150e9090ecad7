//! What a forked child does about its parent's other threads.

use std::os::fd::RawFd;

use crate::fd::tags;

/// Closes a descriptor whose owner was another thread, and is never dropped.
pub fn close_orphan(fd: RawFd) {
    tags::clear(fd, tags::PRIVATE | tags::GHOST);
    // SAFETY: nothing uses or closes it again.
    unsafe { rustix::io::close(fd) }
}

/// Sends a signal to the calling thread.
pub fn raise(signal: i32) {
    let process = rustix::process::getpid().as_raw_pid() as usize;
    let thread = rustix::thread::gettid().as_raw_pid() as usize;
    // SAFETY: it takes no pointers.
    unsafe {
        crate::runtime::real::syscall(libc::SYS_tgkill, process, thread, signal as usize, 0, 0, 0)
    };
}

/// Whether this process has a thread with the kernel's id `thread`.
pub fn exists(thread: i32) -> bool {
    let (process, thread) = (
        rustix::process::getpid().as_raw_pid() as usize,
        thread as usize,
    );
    // SAFETY: signal 0 only asks.
    unsafe { crate::runtime::real::syscall(libc::SYS_tgkill, process, thread, 0, 0, 0, 0) == 0 }
}
