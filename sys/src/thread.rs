//! Starts a thread that the program's signals never reach.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::{mem, ptr};

use rustix::io::{Errno, Result};

type Work = Box<dyn FnOnce() + Send>;

/// Runs `work` on a detached thread. `std::thread` would use thread-local destructors and the
/// signal stack, which are the program's.
pub fn spawn(work: Work) -> Result<()> {
    extern "C" fn start(work: *mut c_void) -> *mut c_void {
        let _ = rustix::thread::set_name(c"rsocket");
        // SAFETY: `spawn` made this pointer from a box, and gave it to this thread alone.
        unsafe { Box::from_raw(work.cast::<Work>())() };
        ptr::null_mut()
    }
    let work = Box::into_raw(Box::new(work));
    // SAFETY: the handle is a local that libc fills. The box is the new thread's if there is one,
    // and ours again if not.
    unsafe {
        let mut thread = mem::zeroed();
        let error =
            without_signals(|| libc::pthread_create(&mut thread, ptr::null(), start, work.cast()));
        if error != 0 {
            drop(Box::from_raw(work));
            return Err(Errno::from_raw_os_error(error));
        }
        libc::pthread_detach(thread);
    }
    Ok(())
}

/// Runs `start` with every signal blocked, so that a thread or process that it makes inherits that.
pub fn without_signals<T>(start: impl FnOnce() -> T) -> T {
    // SAFETY: the sets are locals that libc fills, and the mask is put back as it was.
    unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let started = start();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        started
    }
}
