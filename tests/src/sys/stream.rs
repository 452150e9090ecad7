//! stdio streams, whose system calls libc makes without passing any hook.

use super::{Errno, Fd, Result, status};
use libc::{FILE, c_int};
use std::ffi::{CStr, CString};
use std::mem::ManuallyDrop;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

unsafe extern "C" {
    static stdin: *mut FILE;
}

pub struct Stream(*mut FILE);

impl Fd {
    pub fn fdopen(self) -> Stream {
        // SAFETY: the mode is a C string, and the stream takes over the descriptor.
        let stream = unsafe { libc::fdopen(self.leak(), c"r+".as_ptr()) };
        assert!(!stream.is_null(), "fdopen failed");
        Stream(stream)
    }
}

impl Stream {
    pub fn standard_input() -> ManuallyDrop<Self> {
        // SAFETY: libc sets the variable before `main`, and the stream is never closed.
        ManuallyDrop::new(Self(unsafe { stdin }))
    }

    /// Starts a shell, and reads its output.
    pub fn popen(command: &str) -> Self {
        let command = CString::new(command).expect("a command without NUL");
        // SAFETY: both arguments are C strings.
        let stream = unsafe { libc::popen(command.as_ptr(), c"r".as_ptr()) };
        assert!(!stream.is_null(), "popen failed");
        Self(stream)
    }

    /// For a stream from [`Self::popen`].
    pub fn pclose(self) -> ExitStatus {
        // SAFETY: the stream is open, and never used again.
        ExitStatus::from_raw(unsafe { libc::pclose(ManuallyDrop::new(self).0) })
    }

    pub fn fileno(&self) -> c_int {
        // SAFETY: the stream is open.
        unsafe { libc::fileno(self.0) }
    }

    pub fn put_and_flush(&self, text: &CStr) -> Result<()> {
        // SAFETY: the stream is open and the text is a C string.
        status(unsafe { libc::fputs(text.as_ptr(), self.0) })?;
        // SAFETY: the stream is open.
        status(unsafe { libc::fflush(self.0) })
    }

    pub fn fgets(&self) -> Option<String> {
        let mut line = [0; 256];
        // SAFETY: the stream is open, and the length is the buffer's.
        let filled = unsafe { libc::fgets(line.as_mut_ptr(), line.len() as c_int, self.0) };
        // SAFETY: on success `fgets` leaves a C string in the buffer.
        (!filled.is_null()).then(|| unsafe { CStr::from_ptr(filled) }.to_string_lossy().into())
    }

    /// Fills `buffer`, unless the stream ends first.
    pub fn fread(&self, buffer: &mut [u8]) -> Result<usize> {
        // SAFETY: the stream is open, and the pointer and length come from one slice.
        unsafe {
            libc::clearerr(self.0);
            match libc::fread(buffer.as_mut_ptr().cast(), 1, buffer.len(), self.0) {
                0 if libc::ferror(self.0) != 0 => Err(Errno::current()),
                filled => Ok(filled),
            }
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is open, and never used again.
        unsafe { libc::fclose(self.0) };
    }
}
