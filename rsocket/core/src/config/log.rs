//! Writes the log that `RSOCKET_LOG` asks for, from inside someone else's process.
//!
//! Each message is one line and one `write`. No fd stays open, no signal is raised, and `errno` is kept.
#![allow(unsafe_code)]

use std::fmt::Arguments;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use libc::{SIGPIPE, SIGXFSZ, c_int, sigset_t};
use rsocket_sys::Descriptor;
use rustix::event::Timespec;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::net::AddressFamily;
use rustix::net::sockopt::socket_domain;

use super::settings::{Level, Settings};

static HAS_REPORTED_BAD_FILE: AtomicBool = AtomicBool::new(false);

/// The log. Its function says whether an fd is one of our sockets: if standard error is, nothing is
/// written there, since a peer must never get a byte of ours.
pub struct Log(pub fn(c_int) -> bool);

impl Log {
    pub fn write(&self, settings: &Settings, level: Level, message: Arguments<'_>) {
        if level > settings.log_level {
            return;
        }
        let process = rustix::process::getpid().as_raw_pid();
        let line = format!("rsocket[{process}]: {message}\n");
        let Some(path) = &settings.log_file else {
            return self.to_standard_error(&line);
        };
        let flags =
            OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::CLOEXEC | OFlags::NOCTTY;
        let written = rustix::fs::open(path, flags, Mode::from_raw_mode(0o666))
            .and_then(|file| write_without_signal(Descriptor::transient(file), line.as_bytes()));
        if let Err(errno) = written {
            if !HAS_REPORTED_BAD_FILE.swap(true, Relaxed) {
                let file = format_args!("{}, which RSOCKET_LOG names", path.display());
                self.write_always(format_args!("cannot write to {file}: {errno}"));
            }
            self.to_standard_error(&line);
        }
    }

    /// Writes to standard error, even if the log is off.
    pub fn write_always(&self, message: Arguments<'_>) {
        self.to_standard_error(&format!("rsocket: {message}\n"));
    }

    fn to_standard_error(&self, text: &str) {
        // SAFETY: if fd 2 is closed, the calls fail, and there is nowhere left to report that.
        let standard_error = unsafe { BorrowedFd::borrow_raw(libc::STDERR_FILENO) };
        // A program that inetd starts has a connection as its standard error. journald's socket,
        // which is a Unix one, is written to.
        let is_on_a_network = socket_domain(standard_error)
            .is_ok_and(|family| [AddressFamily::INET, AddressFamily::INET6].contains(&family));
        if !is_on_a_network && !self.0(libc::STDERR_FILENO) {
            let _ = write_without_signal(standard_error, text.as_bytes());
        }
    }
}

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
    // SAFETY: `sigismember` only reads the set.
    unsafe { libc::sigismember(set, signal) == 1 }
}

/// A `write` that only fails where it would also signal: on a pipe with no reader, or past `RLIMIT_FSIZE`.
fn write_without_signal(file: impl AsFd, bytes: &[u8]) -> Result<usize> {
    const SIGNALS: [c_int; 2] = [SIGPIPE, SIGXFSZ];
    let (mut blocked, mut pending) = (set_of([]), set_of([]));
    // SAFETY: the sets and the time-out are ours, and the mask ends as it began.
    unsafe {
        let errno = *libc::__errno_location();
        libc::pthread_sigmask(libc::SIG_BLOCK, &set_of(SIGNALS), &mut blocked);
        libc::sigpending(&mut pending);
        let written = rustix::io::write(file, bytes);
        let raised = match written {
            Err(Errno::PIPE) => Some(SIGPIPE),
            Err(Errno::FBIG) => Some(SIGXFSZ),
            _ => None,
        };
        if let Some(raised) = raised.filter(|&signal| !has(&pending, signal)) {
            // Discards the signal. libc's `sigtimedwait` is a cancellation point, so it is not used.
            let (set, at_once) = (1u64 << (raised - 1), Timespec::default());
            let (set, at_once, no_details) = (&raw const set, &raw const at_once, 0usize);
            libc::syscall(libc::SYS_rt_sigtimedwait, set, no_details, at_once, 8usize);
        }
        let ours = SIGNALS.into_iter().filter(|&signal| !has(&blocked, signal));
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set_of(ours), ptr::null_mut());
        *libc::__errno_location() = errno;
        written
    }
}
