//! Our own system calls. None goes through a hook.
#![allow(unsafe_code)]

pub mod alone;
pub mod cgroup;
pub mod diag;
pub mod errno;
pub mod filter;
pub mod helper;
pub mod inherited_filter;
pub mod label;
pub mod lease;
pub mod lines;
pub mod memory;
pub mod network;
pub mod option_table;
pub mod pair;
pub mod pipe;
pub mod probed_calls;
pub mod proc;
pub mod records;
pub mod rlimit;
pub mod sandbox;
mod select;
pub mod settings;
pub mod shared;
pub mod sleep;
pub mod table;
pub mod tcp;
pub mod thread;

use std::ffi::{CStr, c_char};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU8};

use rsocket_sys::Descriptor;
use rustix::fs::{FileType, OFlags};
use rustix::io::{Errno, FdFlags, Result, fcntl_getfd};
use rustix::process::{Resource, Rlimit};

use crate::runtime::real::{self, Strings};

/// Moves a new descriptor of ours out of the program's way.
pub fn keep(fd: OwnedFd) -> Result<Descriptor> {
    Descriptor::transient(fd).keep().map_err(|_| Errno::MFILE)
}

/// A limit that a seccomp filter keeps from us counts as none. rustix takes the call never to fail.
pub fn getrlimit(resource: Resource) -> Rlimit {
    let mut limit = [libc::RLIM_INFINITY; 2];
    let (call, place) = (libc::SYS_prlimit64, limit.as_mut_ptr().expose_provenance());
    // SAFETY: the kernel writes two words there.
    errno::kept(|| unsafe { real::syscall(call, 0, resource as usize, 0, place, 0, 0) });
    let [current, maximum] = limit.map(|value| (value != libc::RLIM_INFINITY).then_some(value));
    Rlimit { current, maximum }
}

/// One of the program's descriptors. If the program has closed it, calls on it merely fail.
#[inline]
pub fn borrow(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: the number goes to the kernel and nowhere else, and `max` keeps it from being -1.
    unsafe { BorrowedFd::borrow_raw(if fd < 0 { RawFd::MAX } else { fd }) }
}

unsafe extern "C" {
    safe static environ: AtomicPtr<*const c_char>;
    safe static program_invocation_name: AtomicPtr<c_char>;
}

/// Sets the two variables that we read, and that libc's own constructor has yet to set.
///
/// # Safety
/// The lists must be those that the process was started with.
pub unsafe fn publish_environment(arguments: Strings, environment: Strings) {
    if environ.load(Relaxed).is_null() {
        environ.store(environment.cast_mut(), Relaxed);
        // SAFETY: the list has at least the null that ends it.
        if let Some(name) = unsafe { arguments.read().as_ref() } {
            program_invocation_name.store(std::ptr::from_ref(name).cast_mut(), Relaxed);
        }
    }
}

/// The paths that this program goes by: the one that was executed, its first argument, and its file.
pub fn program_paths() -> Vec<String> {
    // SAFETY: each is null, or a string that lasts as long as the process.
    let given = unsafe {
        let executed = libc::getauxval(libc::AT_EXECFN) as *const c_char;
        [executed, program_invocation_name.load(Relaxed)]
            .map(|path| (!path.is_null()).then(|| CStr::from_ptr(path)))
    };
    let file = rustix::fs::readlink(c"/proc/self/exe", Vec::new()).ok();
    let paths = given.into_iter().chain([file.as_deref()]).flatten();
    paths.map(|path| path.to_string_lossy().into()).collect()
}

/// False once the process has ever had a second thread.
#[inline(always)]
pub fn is_single_threaded() -> bool {
    unsafe extern "C" {
        safe static __libc_single_threaded: AtomicU8;
    }
    __libc_single_threaded.load(Relaxed) != 0
}

/// How many of the `len` bytes at `start` can be read, up to the first page that cannot.
pub fn readable_length(start: *const u8, len: usize) -> usize {
    let (page, start) = (rustix::param::page_size(), start.addr());
    let is_unreadable = |&address: &usize| {
        // SAFETY: the kernel reads the mask first, and then refuses the operation.
        let refusal = errno::from_c(unsafe {
            real::syscall(
                libc::SYS_rt_sigprocmask,
                usize::MAX,
                address,
                0,
                size_of::<u64>(),
                0,
                0,
            )
        });
        refusal != Err(Errno::INVAL)
    };
    let mut later_pages = ((start + 1).next_multiple_of(page)..start + len).step_by(page);
    later_pages
        .find(is_unreadable)
        .map_or(len, |address| address - start)
}

pub fn is_nonblocking(fd: RawFd) -> bool {
    has_flag(fd, OFlags::NONBLOCK)
}

pub fn has_flag(fd: RawFd, flag: OFlags) -> bool {
    rustix::fs::fcntl_getfl(borrow(fd)).is_ok_and(|flags| flags.contains(flag))
}

/// Tells open sockets apart.
pub fn inode(fd: RawFd) -> Option<u64> {
    let file = rustix::fs::fstat(borrow(fd)).ok()?;
    (FileType::from_raw_mode(file.st_mode) == FileType::Socket).then_some(file.st_ino)
}

pub fn duplicate(fd: RawFd) -> Result<Descriptor> {
    rustix::io::fcntl_dupfd_cloexec(borrow(fd), 0).map(Descriptor::transient)
}

/// Makes `target` another number for `file`, and leaves its close-on-exec flag as it is.
pub fn replace(target: RawFd, file: impl AsFd) {
    let closes = fcntl_getfd(borrow(target)).is_ok_and(|flags| flags.contains(FdFlags::CLOEXEC));
    let flags = if closes { libc::O_CLOEXEC } else { 0 };
    // SAFETY: `target` is the program's, and stays open.
    errno::kept(|| unsafe { real::dup3(file.as_fd().as_raw_fd(), target, flags) });
}
