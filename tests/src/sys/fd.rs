//! Descriptors: making, copying, controlling and closing them.

use super::{Result, count, status};
use libc::{c_char, c_int};
use std::ffi::CStr;
use std::fs::File;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::process::Stdio;

unsafe extern "C" {
    fn dprintf(fd: c_int, format: *const c_char, ...) -> c_int;
    safe fn sockatmark(fd: c_int) -> c_int;
}

/// An owned descriptor, closed with `close`.
#[derive(Debug)]
pub struct Fd(pub(super) c_int);

impl Fd {
    pub(super) fn adopt(returned: c_int) -> Result<Self> {
        status(returned).map(|()| Self(returned))
    }

    /// Takes over a number that came through `exec`, or whose `Fd` this process will never drop.
    pub fn inherited(number: c_int) -> Self {
        Self(number)
    }

    pub fn number(&self) -> c_int {
        self.0
    }

    /// Gives up ownership without closing.
    pub fn leak(self) -> c_int {
        std::mem::ManuallyDrop::new(self).0
    }

    /// Returns the reading end, then the writing end.
    pub fn pipe() -> (Self, Self) {
        let mut ends = [0; 2];
        // SAFETY: `ends` has room for two descriptors.
        status(unsafe { libc::pipe2(ends.as_mut_ptr(), libc::O_CLOEXEC) }).expect("pipe2");
        (Self(ends[0]), Self(ends[1]))
    }

    /// An anonymous file that holds `contents`, positioned at its start.
    pub fn file_with(contents: &[u8]) -> Self {
        // SAFETY: the name is a C string.
        let made = unsafe { libc::memfd_create(c"contents".as_ptr(), libc::MFD_CLOEXEC) };
        let file = Self::adopt(made).expect("memfd_create");
        // SAFETY: the pointer and length come from one slice.
        let written = unsafe { libc::pwrite(made, contents.as_ptr().cast(), contents.len(), 0) };
        assert_eq!(count(written), Ok(contents.len()));
        file
    }

    pub fn position(&self) -> Result<usize> {
        // SAFETY: takes no pointers.
        count(unsafe { libc::lseek(self.0, 0, libc::SEEK_CUR) })
    }

    pub fn dup(&self) -> Result<Self> {
        // SAFETY: takes no pointers.
        Self::adopt(unsafe { libc::dup(self.0) })
    }

    /// `number` must not belong to another `Fd`.
    pub fn dup2(&self, number: c_int) -> Result<Self> {
        // SAFETY: takes no pointers.
        Self::adopt(unsafe { libc::dup2(self.0, number) })
    }

    /// `number` must not belong to another `Fd`.
    pub fn dup3(&self, number: c_int, flags: c_int) -> Result<Self> {
        // SAFETY: takes no pointers.
        Self::adopt(unsafe { libc::dup3(self.0, number, flags) })
    }

    /// `command` is `F_DUPFD` or `F_DUPFD_CLOEXEC`.
    pub fn dup_by_fcntl(&self, command: c_int, lowest: c_int) -> Result<Self> {
        self.fcntl(command, lowest).map(Self)
    }

    /// Closes this descriptor and every higher one, none of which may belong to another `Fd`.
    pub fn close_range_upwards(self) -> Result<()> {
        // SAFETY: takes no pointers.
        status(unsafe { libc::close_range(self.leak() as u32, u32::MAX, 0) })
    }

    /// For commands that take an integer or nothing.
    pub fn fcntl(&self, command: c_int, argument: c_int) -> Result<c_int> {
        // SAFETY: the argument is no address of ours, so the kernel writes to none.
        let returned = unsafe { libc::fcntl(self.0, command, argument) };
        status(returned).map(|()| returned)
    }

    pub fn keep_across_exec(&self) {
        self.fcntl(libc::F_SETFD, 0).expect("F_SETFD");
    }

    pub fn set_status_flag(&self, flag: c_int, on: bool) {
        let others = self.fcntl(libc::F_GETFL, 0).expect("F_GETFL") & !flag;
        let flags = if on { others | flag } else { others };
        self.fcntl(libc::F_SETFL, flags).expect("F_SETFL");
    }

    pub fn fionbio(&self, on: bool) -> Result<()> {
        // SAFETY: the request reads one `int`.
        status(unsafe { libc::ioctl(self.0, libc::FIONBIO, &c_int::from(on)) })
    }

    /// For a request that writes one `int`.
    fn ask(&self, request: libc::Ioctl) -> Result<usize> {
        let mut answer: c_int = 0;
        // SAFETY: the request writes one `int`.
        status(unsafe { libc::ioctl(self.0, request, &mut answer) })?;
        count(answer)
    }

    pub fn fionread(&self) -> Result<usize> {
        self.ask(libc::FIONREAD)
    }

    pub fn siocoutq(&self) -> Result<usize> {
        self.ask(libc::TIOCOUTQ)
    }

    /// Asks by `SIOCATMARK` and by `sockatmark`, which must agree.
    pub fn is_at_mark(&self) -> Result<bool> {
        const SIOCATMARK: libc::Ioctl = 0x8905;
        let answer = self.ask(SIOCATMARK);
        assert_eq!(count(sockatmark(self.0)), answer, "sockatmark");
        answer.map(|answer| answer != 0)
    }

    /// Takes the lock, `LOCK_SH` or `LOCK_EX`, until the descriptor closes.
    pub fn flock(&self, kind: c_int) -> Result<()> {
        // SAFETY: takes no pointers.
        status(unsafe { libc::flock(self.0, kind) })
    }

    /// Prints `label=value`.
    pub fn dprintf(&self, label: &CStr, value: c_int) -> Result<usize> {
        // SAFETY: the arguments match the format.
        count(unsafe { dprintf(self.0, c"%s=%d".as_ptr(), label.as_ptr(), value) })
    }
}

impl From<File> for Fd {
    fn from(file: File) -> Self {
        Self(file.into_raw_fd())
    }
}

impl From<Fd> for Stdio {
    fn from(fd: Fd) -> Self {
        // SAFETY: the descriptor is open, and its only owner gives it up.
        unsafe { Self::from_raw_fd(fd.leak()) }
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        // SAFETY: the descriptor is owned, and never used again.
        let closed = status(unsafe { libc::close(self.0) });
        assert!(
            closed.is_ok() || std::thread::panicking(),
            "close: {closed:?}"
        );
    }
}
