//! The one place where a result becomes a return value and `errno`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use libc::c_int;
use rsocket::settings::Level;
use rsocket::socket::{Error, Result};
use rustix::io::Errno;

use crate::settings::log;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
}

/// Runs the body of the call `name`. A failure gives -1.
#[inline]
pub fn call<T: From<i8>>(name: &str, body: impl FnOnce() -> Result<T>) -> T {
    // SAFETY: both calls concern this thread alone, and `errno` lasts as long as it does.
    let (errno, mut value, mut cancelling) = unsafe {
        let (errno, mut cancelling) = (libc::__errno_location(), 0);
        // libibverbs has cancellation points, and unwinding from one would end the process here.
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancelling);
        (errno, *errno, cancelling)
    };
    let explained = || body().inspect_err(|error| explain(name, error));
    let result = catch_unwind(AssertUnwindSafe(explained))
        .unwrap_or_else(|_| Err(Errno::NOTRECOVERABLE.into()))
        .unwrap_or_else(|error| {
            value = error.errno().raw_os_error();
            T::from(-1)
        });
    // SAFETY: as above.
    unsafe {
        pthread_setcancelstate(cancelling, &mut cancelling);
        *errno = value;
    }
    result
}

/// Logs the cause that an `errno` cannot carry, if there is one.
#[inline]
pub fn explain(name: &str, error: &Error) {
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
