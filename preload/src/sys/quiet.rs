//! Writes that are ours, and so must not bring the program a signal.

use std::os::fd::AsFd;
use std::{mem, ptr};

use libc::{SIGPIPE, SIGXFSZ, c_int, sigset_t};
use rustix::event::Timespec;
use rustix::io::{Errno, Result};

use super::errno;
use crate::runtime::real;

fn set_of(signals: impl IntoIterator<Item = c_int>) -> sigset_t {
    // SAFETY: zeros are an empty set.
    let mut set = unsafe { mem::zeroed() };
    for signal in signals {
        // SAFETY: the set is ours.
        unsafe { libc::sigaddset(&mut set, signal) };
    }
    set
}

fn has(set: &sigset_t, signal: c_int) -> bool {
    // SAFETY: it only reads the set.
    unsafe { libc::sigismember(set, signal) == 1 }
}

/// Only fails where `write` would also signal: on a pipe with no reader, or past `RLIMIT_FSIZE`.
pub fn write(file: impl AsFd, bytes: &[u8]) -> Result<usize> {
    const SIGNALS: [c_int; 2] = [SIGPIPE, SIGXFSZ];
    let (mut blocked, mut pending) = (set_of([]), set_of([]));
    // SAFETY: the sets and the time-out are ours, and the mask ends as it began.
    errno::kept(|| unsafe {
        libc::pthread_sigmask(libc::SIG_BLOCK, &set_of(SIGNALS), &mut blocked);
        libc::sigpending(&mut pending);
        let written = rustix::io::write(file, bytes);
        let raised = match written {
            Err(Errno::PIPE) => Some(SIGPIPE),
            Err(Errno::FBIG) => Some(SIGXFSZ),
            _ => None,
        };
        if let Some(raised) = raised.filter(|&signal| !has(&pending, signal)) {
            // libc's is a cancellation point.
            let (set, at_once) = (1u64 << (raised - 1), Timespec::default());
            let (set, at_once) = (&raw const set as usize, &raw const at_once as usize);
            real::syscall(libc::SYS_rt_sigtimedwait, set, 0, at_once, 8, 0, 0);
        }
        let ours = SIGNALS.into_iter().filter(|&signal| !has(&blocked, signal));
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set_of(ours), ptr::null_mut());
        written
    })
}
