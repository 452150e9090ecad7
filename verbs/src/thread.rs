//! Starts a thread that the program's signals never reach.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::{mem, ptr};

use rustix::io::{Errno, Result};

type Work = Box<dyn FnOnce() + Send>;

/// `std::thread` would use thread-local destructors and the signal stack, which are the program's.
pub fn spawn(work: Work) -> Result<()> {
    extern "C" fn start(work: *mut c_void) -> *mut c_void {
        let _ = rustix::thread::set_name(c"rsocket");
        // SAFETY: `spawn` made this pointer from a box, and gave it to this thread alone.
        unsafe { Box::from_raw(work.cast::<Work>())() };
        ptr::null_mut()
    }
    let work = Box::into_raw(Box::new(work));
    // SAFETY: the sets and the handle are locals that libc fills. The box is the new thread's if
    // there is one, and ours again if not.
    unsafe {
        let (mut all, mut before, mut thread) = (mem::zeroed(), mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let error = libc::pthread_create(&mut thread, ptr::null(), start, work.cast());
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        if error != 0 {
            drop(Box::from_raw(work));
            return Err(Errno::from_raw_os_error(error));
        }
        libc::pthread_detach(thread);
    }
    Ok(())
}
