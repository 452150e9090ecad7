//! The process's entry point, its environment, and `exec`.
//!
//! The command has one thread whenever it changes the environment.

#![allow(unsafe_code)]

mod child;

use std::ffi::{CStr, CString, OsStr, OsString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::{env, io, ptr};

pub use child::{Child, end_like};

// SAFETY: the crate is `no_main`, so nothing else defines this symbol.
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, expect(dead_code))]
extern "C" fn main() -> c_int {
    crate::dispatch().into()
}

pub fn set_variable(name: &str, value: impl AsRef<OsStr>) {
    // SAFETY: no other thread exists to read the environment.
    unsafe { env::set_var(name, value) }
}

pub fn remove_variable(name: &str) {
    // SAFETY: no other thread exists to read the environment.
    unsafe { env::remove_var(name) }
}

pub fn libc_version() -> String {
    // SAFETY: it returns a constant string.
    unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) }
        .to_string_lossy()
        .into()
}

/// Replaces this process, searching `PATH` as a shell does. Returns only on failure.
///
/// `std::process::Command` would reset `SIGPIPE` on the way.
pub fn exec(command: &[OsString]) -> io::Error {
    let words: Result<Vec<_>, _> = command
        .iter()
        .map(|word| CString::new(word.as_bytes()))
        .collect();
    let words = match words {
        Ok(words) if !words.is_empty() => words,
        _ => return io::ErrorKind::InvalidInput.into(),
    };
    let mut pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();
    pointers.push(ptr::null());
    // SAFETY: `pointers` is a null-terminated array of C strings, which `words` keeps alive.
    unsafe { libc::execvp(pointers[0], pointers.as_ptr()) };
    io::Error::last_os_error()
}
