//! Runs a function in a short-lived child, which raises no `SIGCHLD` and which `wait` does not see.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use libc::c_int;
use rsocket_verbs::thread::without_signals;
use rustix::io::{Errno, Result};

use super::errno;
use crate::runtime::real;

const STACK: usize = 256 << 10;

pub fn new_stack() -> Box<[MaybeUninit<u128>]> {
    Box::new_uninit_slice(STACK / size_of::<u128>())
}

/// The child shares our memory, and what the `clone` flags add. `work` runs with every signal
/// blocked. It must not allocate or take any lock, since a seccomp filter may kill it.
pub fn run<T, Work: FnMut() -> Result<T>>(
    stack: &mut [MaybeUninit<u128>],
    flags: c_int,
    work: Work,
) -> Result<T> {
    unsafe extern "C" fn start<T, Work: FnMut() -> Result<T>>(call: *mut c_void) -> c_int {
        // SAFETY: `run` passed its own local, and waits.
        let (work, result) = unsafe { &mut *call.cast::<(Work, Result<T>)>() };
        *result = work();
        0
    }
    let mut call: (Work, Result<T>) = (work, Err(Errno::CHILD));
    let top = stack.as_mut_ptr_range().end.cast();
    let (flags, null) = (flags | libc::CLONE_VM | libc::CLONE_VFORK, ptr::null_mut());
    // SAFETY: this thread is suspended while the child uses its memory, and the stack is the child's own.
    without_signals(|| unsafe {
        let (start, call) = (Some(start::<T, Work> as _), (&raw mut call).cast());
        let child = errno::from_c(real::clone(
            start,
            top,
            flags,
            call,
            null,
            null.cast(),
            null,
        ))?;
        real::syscall(libc::SYS_wait4, child, 0, libc::__WCLONE as usize, 0, 0, 0);
        Ok(())
    })
    .and(call.1)
}
