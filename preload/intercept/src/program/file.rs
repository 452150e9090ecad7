//! Finds and opens the files of a program that is about to be executed, without allocating or blocking, and
//! without releasing the process's record locks on them.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::mem;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{Access, AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::{Errno, FdFlags};
use rustix::path::DecInt;

use crate::sys;

/// The last fd that was left open to keep a record lock, for use again. It may since have been closed
/// or reused, or be a `vfork` child's, so its file is checked each time.
static LEFT_OPEN: AtomicI32 = AtomicI32::new(-1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileId {
    device: u64,
    inode: u64,
}

/// The identity and mode of a regular file. Opening any other kind may block, or act on a device.
pub fn regular(dir: BorrowedFd<'_>, path: &CStr) -> Option<(FileId, Mode)> {
    let stat = rustix::fs::statat(dir, path, AtFlags::EMPTY_PATH).ok()?;
    let (device, inode) = (stat.st_dev, stat.st_ino);
    let is_regular = FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile;
    is_regular.then(|| (FileId { device, inode }, Mode::from_raw_mode(stat.st_mode)))
}

/// The identity of a file that somebody may execute, or with `by_caller` one that the caller may.
pub fn executable(dir: BorrowedFd<'_>, path: &CStr, by_caller: bool) -> Option<FileId> {
    let (id, mode) = regular(dir, path)?;
    let access = || rustix::fs::accessat(dir, path, Access::EXEC_OK, AtFlags::EACCESS);
    let is_denied = !mode.intersects(Mode::XUSR | Mode::XGRP | Mode::XOTH)
        || by_caller && access() == Err(Errno::ACCESS);
    (!is_denied).then_some(id)
}

pub struct File<'a> {
    pub id: FileId,
    fd: BorrowedFd<'a>,
    is_owned: bool,
}

impl<'a> File<'a> {
    /// `id` is what [`regular`] gave for the same path.
    pub fn open(dir: BorrowedFd<'a>, path: &CStr, id: FileId) -> Option<Self> {
        // SAFETY: the fd is not -1, and calls on it merely fail if it is closed.
        let borrow = |fd| unsafe { BorrowedFd::borrow_raw(fd) };
        let left_open = Some(LEFT_OPEN.load(Relaxed)).filter(|&fd| fd >= 0);
        let is_usable = |&fd: &BorrowedFd<'_>| {
            regular(fd, c"").is_some_and(|file| file.0 == id)
                && rustix::io::pread(fd, &mut [0], 0).is_ok()
        };
        let open_already = [path.is_empty().then_some(dir), left_open.map(borrow)];
        if let Some(fd) = open_already.into_iter().flatten().find(is_usable) {
            let is_owned = false;
            return Some(Self { id, fd, is_owned });
        }
        let mut link = [0; 32];
        // A descriptor with `O_PATH` can be executed, but not read.
        let path = match path.is_empty() {
            true => proc_link(dir, &mut link)?,
            false => path,
        };
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let fd = rustix::fs::openat(dir, path, flags, Mode::empty()).ok()?;
        let (fd, is_owned) = (borrow(fd.into_raw_fd()), true);
        Some(Self { id, fd, is_owned })
    }

    /// The file's path with no symbolic links.
    pub fn real_path<'b>(&self, buffer: &'b mut [u8]) -> Option<&'b [u8]> {
        let mut link = [0; 32];
        let link = proc_link(self.fd, &mut link)?;
        let len = rustix::fs::readlinkat_raw(CWD, link, &mut *buffer).ok()?;
        (len < buffer.len()).then(|| &buffer[..len])
    }
}

impl AsFd for File<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd
    }
}

impl Drop for File<'_> {
    fn drop(&mut self) {
        if !self.is_owned {
            return;
        }
        // Closing any descriptor of a file, even at `exec`, releases the process's locks on it.
        if is_locked_by_caller(self.fd) {
            let _ = rustix::io::fcntl_setfd(self.fd, FdFlags::empty());
            return LEFT_OPEN.store(self.fd.as_raw_fd(), Relaxed);
        }
        // SAFETY: `open` made this descriptor, and nothing uses it after this.
        unsafe { rustix::io::close(self.fd.as_raw_fd()) };
    }
}

fn proc_link<'a>(fd: BorrowedFd<'_>, buffer: &'a mut [u8]) -> Option<&'a CStr> {
    join(buffer, &[b"/proc/self/fd/", DecInt::from_fd(fd).as_bytes()])
}

/// Whether this process has a record lock on the file. Only `F_OFD_GETLK` reports those. rustix lacks
/// it, and libc's `fcntl` is hooked.
fn is_locked_by_caller(fd: BorrowedFd<'_>) -> bool {
    // SAFETY: zeros are a lock on the whole file.
    let mut lock: libc::flock = unsafe { mem::zeroed() };
    lock.l_type = libc::F_WRLCK as _;
    let (fd, command) = (fd.as_raw_fd() as usize, libc::F_OFD_GETLK as usize);
    let into = (&raw mut lock).expose_provenance();
    // SAFETY: the call writes only to `lock`.
    unsafe { sys::raw_call(libc::SYS_fcntl, [fd, command, into, 0]) };
    lock.l_pid > 0 && lock.l_pid == rustix::process::getpid().as_raw_pid()
}

/// The path by which the object at `address` was loaded. That object must never be unloaded.
pub fn object_name(address: *const ()) -> Option<&'static CStr> {
    // SAFETY: `dladdr` only compares the address, and the name lasts as long as its object.
    unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        libc::dladdr(address.cast(), &mut found);
        (!found.dli_fname.is_null()).then(|| CStr::from_ptr(found.dli_fname))
    }
}

pub fn own_loader() -> Option<&'static CStr> {
    // SAFETY: `getauxval` has no preconditions.
    object_name(unsafe { libc::getauxval(libc::AT_BASE) } as *const ())
}

/// Concatenates `parts` into a C string in `buffer`, if they fit.
pub fn join<'a>(buffer: &'a mut [u8], parts: &[&[u8]]) -> Option<&'a CStr> {
    let mut len = 0;
    for part in parts.iter().chain([&&b"\0"[..]]) {
        buffer.get_mut(len..len + part.len())?.copy_from_slice(part);
        len += part.len();
    }
    CStr::from_bytes_until_nul(buffer).ok()
}

const DEFAULT_PATH: &[u8] = b"/bin:/usr/bin";

/// Enough for nearly every path. The caller may be on a small signal stack.
const SHORT_PATH: usize = 256;

/// Repeats the search of `PATH` that glibc's `execvp` and `posix_spawnp` make.
/// Tries each path that `name` may stand for, until one gives a result. `list` is the value of `PATH`.
pub fn search_path<T>(
    name: &CStr,
    list: Option<&[u8]>,
    mut attempt: impl FnMut(&CStr) -> Option<T>,
) -> Option<T> {
    if name.to_bytes().contains(&b'/') {
        return attempt(name);
    }
    let mut directories = list.unwrap_or(DEFAULT_PATH).split(|&byte| byte == b':');
    directories.find_map(|directory| {
        // An empty entry is the working directory.
        let slash: &[u8] = if directory.is_empty() { b"" } else { b"/" };
        let parts = [directory, slash, name.to_bytes()];
        match parts.iter().map(|part| part.len()).sum() {
            ..SHORT_PATH => with_joined::<SHORT_PATH, T>(&parts, &mut attempt),
            _ => with_joined::<{ libc::PATH_MAX as usize }, T>(&parts, &mut attempt),
        }
    })
}

#[inline(never)]
fn with_joined<const BYTES: usize, T>(
    parts: &[&[u8]],
    attempt: &mut dyn FnMut(&CStr) -> Option<T>,
) -> Option<T> {
    attempt(join(&mut [0; BYTES], parts)?)
}
