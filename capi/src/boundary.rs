//! The one place where a result becomes a return value and `errno`.
//!
//! A cancelled thread unwinds through the calls that wait, so those are `C-unwind` and nothing here
//! may catch. A panic is a fault of ours, and aborts before it reaches the caller's frames.

use std::cell::Cell;
use std::ptr;

use libc::{c_int, nfds_t, pollfd, sigset_t, timespec};
use rsocket_core::config::settings::Level;
use rsocket_core::engine::api::{KernelPoll, set_sleep_function};
use rsocket_core::engine::native::{Error, Result};
use rustix::event::{PollFd, Timespec};
use rustix::io::Errno;

use crate::settings::log;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C-unwind" {
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
    safe fn pthread_testcancel();
    fn ppoll(
        watched: *mut pollfd,
        count: nfds_t,
        timeout: *const timespec,
        mask: *const sigset_t,
    ) -> c_int;
}

thread_local! {
    /// What the program had chosen when this thread's current call began.
    static CANCEL_STATE: Cell<c_int> = const { Cell::new(PTHREAD_CANCEL_DISABLE) };
}

/// Returns the previous state.
#[inline]
fn set_cancel_state(state: c_int) -> c_int {
    let mut before = 0;
    // SAFETY: the call concerns this thread alone, and fills a local.
    unsafe { pthread_setcancelstate(state, &mut before) };
    before
}

/// Aborts if a panic drops it. A call that returns forgets it.
struct AbortOnPanic;

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            std::process::abort();
        }
    }
}

/// Runs the body of the call `name`. A failure gives -1.
#[inline]
pub fn call<T: From<i8>>(name: &str, body: impl FnOnce() -> Result<T>) -> T {
    let guard = AbortOnPanic;
    // SAFETY: `errno` is this thread's, and lasts as long as it does.
    let (errno, mut value) = unsafe {
        let errno = libc::__errno_location();
        (errno, *errno)
    };
    // libibverbs has cancellation points, and we call it with locks held.
    let cancel_state = set_cancel_state(PTHREAD_CANCEL_DISABLE);
    CANCEL_STATE.set(cancel_state);
    let result = body().unwrap_or_else(|error| {
        log_cause(name, &error);
        value = error.errno().raw_os_error();
        T::from(-1)
    });
    set_cancel_state(cancel_state);
    // SAFETY: as above.
    unsafe { *errno = value };
    std::mem::forget(guard);
    result
}

/// As [`call`], for a cancellation point. Cancellation acts as the call begins, and while it sleeps.
#[inline]
pub fn waiting_call<T: From<i8>>(name: &str, body: impl FnOnce() -> Result<T>) -> T {
    pthread_testcancel();
    set_sleep_function(&(cancellable_poll as KernelPoll));
    call(name, body)
}

fn cancellable_poll(
    watched: &mut [PollFd<'_>],
    timeout: Option<&Timespec>,
) -> Result<usize, Errno> {
    let timeout = timeout.map(|&Timespec { tv_sec, tv_nsec }| timespec { tv_sec, tv_nsec });
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    let (start, count) = (watched.as_mut_ptr().cast(), watched.len() as nfds_t);
    set_cancel_state(CANCEL_STATE.get());
    // SAFETY: a `PollFd` is a `pollfd`, and both pointers outlast the call.
    let ready = checked(unsafe { ppoll(start, count, timeout, ptr::null()) });
    set_cancel_state(PTHREAD_CANCEL_DISABLE);
    Ok(ready.map_err(|error| error.errno())? as usize)
}

/// Logs the cause that an `errno` cannot carry, if there is one.
#[inline]
pub fn log_cause(name: &str, error: &Error) {
    if let Some(cause) = error.cause() {
        let errno = error.errno();
        log(Level::Error, format_args!("{name}: {cause}: {errno}"));
    }
}

/// The result of one of libc's calls.
pub fn checked(result: c_int) -> Result<c_int> {
    match result {
        -1 => {
            let errno = Errno::from_io_error(&std::io::Error::last_os_error());
            Err(errno.unwrap_or(Errno::IO).into())
        }
        _ => Ok(result),
    }
}
