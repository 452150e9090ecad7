//! Opens a program's files without blocking, and without releasing the process's record locks.
#![allow(unsafe_code)]

use std::arch::asm;
use std::ffi::CStr;
use std::mem;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{Access, AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::{Errno, FdFlags};
use rustix::path::DecInt;

use super::join;

/// The last descriptor that had to stay open, for use again. The number may have been closed or
/// reused, or be a `vfork` child's, so its file is checked each time.
static LEFT_OPEN: AtomicI32 = AtomicI32::new(-1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileId {
    device: u64,
    inode: u64,
}

/// Opening anything but a regular file may block, or act on a device.
pub fn regular(dir: BorrowedFd<'_>, path: &CStr) -> Option<(FileId, Mode)> {
    let stat = rustix::fs::statat(dir, path, AtFlags::EMPTY_PATH).ok()?;
    let (device, inode) = (stat.st_dev, stat.st_ino);
    let is_regular = FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile;
    is_regular.then(|| (FileId { device, inode }, Mode::from_raw_mode(stat.st_mode)))
}

/// A file that somebody may execute, or with `by_caller` one that the caller may.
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
        // SAFETY: the number is not -1, and calls on it merely fail if it is closed.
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

    /// Its path with no symbolic links.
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

/// Only `F_OFD_GETLK` reports the caller's own locks. rustix lacks it, and libc's `fcntl` is hooked.
fn is_locked_by_caller(fd: BorrowedFd<'_>) -> bool {
    // SAFETY: zeros are a lock on the whole file.
    let mut lock: libc::flock = unsafe { mem::zeroed() };
    lock.l_type = libc::F_WRLCK as _;
    let (fd, command) = (i64::from(fd.as_raw_fd()), i64::from(libc::F_OFD_GETLK));
    // SAFETY: this is the kernel's calling convention, and the call writes only to `lock`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "syscall",
            inout("rax") libc::SYS_fcntl => _, in("rdi") fd, in("rsi") command, in("rdx") &raw mut lock,
            out("rcx") _, out("r11") _,
            options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "svc 0",
            in("x8") libc::SYS_fcntl, inout("x0") fd => _, in("x1") command, in("x2") &raw mut lock,
            options(nostack),
        );
    }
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
    // SAFETY: it has no preconditions.
    object_name(unsafe { libc::getauxval(libc::AT_BASE) } as *const ())
}
