//! Thin safe wrappers, each over the libc function that it is named for.
//!
//! The wrappers never retry and never bypass libc, so a preloaded library sees what a C program would call.
#![allow(unsafe_code)]

pub mod family;
mod fd;
pub mod process;
pub mod signal;
mod socket;
mod stream;
mod transfer;
mod wait;

use std::{fmt, io};

pub use fd::Fd;
use libc::c_int;
pub use stream::Stream;
pub use transfer::{RecvCall, SendCall};
pub use wait::{Epoll, WaitCall};

/// A value of `errno`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T> = std::result::Result<T, Errno>;

impl Errno {
    pub fn current() -> Self {
        // SAFETY: the location is valid for as long as this thread lives.
        Self(unsafe { *libc::__errno_location() })
    }

    pub fn make_current(self) {
        // SAFETY: the location is valid for as long as this thread lives.
        unsafe { *libc::__errno_location() = self.0 }
    }
}

impl fmt::Debug for Errno {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", io::Error::from_raw_os_error(self.0))
    }
}

/// Reads a C return value that is a count, or negative with `errno` set.
fn count(returned: impl TryInto<usize>) -> Result<usize> {
    returned.try_into().map_err(|_| Errno::current())
}

fn status(returned: c_int) -> Result<()> {
    count(returned).map(drop)
}
