//! The command's `unsafe` system calls: changing the environment, `exec`, and a supervised child.
//!
//! The command has one thread whenever it changes the environment.

#![allow(unsafe_code)]

mod child;

use std::ffi::{CStr, CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::{env, io};

pub use child::{Child, mirror_exit};

pub fn set_variable(name: &str, value: impl AsRef<OsStr>) {
    // SAFETY: no other thread exists to read the environment.
    unsafe { env::set_var(name, value) }
}

pub fn remove_variable(name: &str) {
    // SAFETY: no other thread exists to read the environment.
    unsafe { env::remove_var(name) }
}

pub fn libc_version() -> String {
    // SAFETY: glibc returns a constant string.
    let version = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) };
    version.to_string_lossy().into()
}

/// Replaces this process, searching `PATH` as a shell does. Returns only on failure.
///
/// `std::process::Command` would reset `SIGPIPE` on the way.
pub fn exec(command: &[OsString]) -> io::Error {
    let c_string = |word: &OsString| CString::new(word.as_bytes());
    match command.iter().map(c_string).collect::<Result<Vec<_>, _>>() {
        Ok(words) if !words.is_empty() => {
            nix::unistd::execvp(&words[0], &words).unwrap_err().into()
        }
        _ => io::ErrorKind::InvalidInput.into(),
    }
}
