//! The unsafe system calls of the kernel providers: mapping regions and queues, and taking over the
//! fds that a driver opens.
#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU32;

use rsocket_sys::Descriptor;
use rsocket_sys::generation::ForkGeneration;
use rsocket_sys::mapping::may_be_locked;
use rsocket_verbs::{Error, Result, Window};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Takes over a new fd as a long-lived, non-blocking, close-on-exec descriptor, or else closes it.
///
/// # Safety
/// `fd` must be open, and nothing else may close it.
pub unsafe fn adopt(fd: RawFd) -> Result<Descriptor> {
    // SAFETY: the caller gives it up.
    let descriptor = Descriptor::transient(unsafe { OwnedFd::from_raw_fd(fd) });
    fcntl_setfd(&descriptor, FdFlags::CLOEXEC)
        .and_then(|()| fcntl_setfl(&descriptor, OFlags::NONBLOCK))
        .map_err(Error::from_call("fcntl"))?;
    let kept = descriptor.into_long_lived();
    kept.map_err(Error::from_call("moving a descriptor"))
}

/// Shared memory that a device also reads or writes: a region, or one of Soft-RoCE's queues.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// Set if children do not get the mapping, and so must not unmap whatever is at its address.
    only_in: Option<ForkGeneration>,
}

// SAFETY: the memory is reached only through windows and atomics.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed memory that a fork shares. It is never copied on write, so a device and both
    /// processes go on seeing the same pages.
    pub fn shared(len: usize) -> Result<Self> {
        // SAFETY: a new mapping, at an address of the kernel's choice, disturbs nothing.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED) };
        let mapping = Self::new(start, len)?;
        if may_be_locked() {
            // SAFETY: the range is ours. Locked, it would count against the program's limit.
            let _ = unsafe { rustix::mm::munlock(mapping.start.as_ptr().cast(), len) };
        }
        Ok(mapping)
    }

    /// Maps a driver's queue. A child does not get the mapping, which would hold the device open.
    pub fn queue(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
        let flags = MapFlags::SHARED;
        // SAFETY: a new mapping, at an address of the kernel's choice, disturbs nothing.
        let start = unsafe { mmap(ptr::null_mut(), len, READ_WRITE, flags, file, offset) };
        let mut mapping = Self::new(start, len)?;
        mapping.only_in = Some(ForkGeneration::current());
        mapping.advise(Advice::LinuxDontFork)?;
        Ok(mapping)
    }

    fn new(start: rustix::io::Result<*mut std::ffi::c_void>, len: usize) -> Result<Self> {
        let start = NonNull::new(start.map_err(Error::from_call("mmap"))?.cast());
        Ok(Self {
            start: start.ok_or(Error::Invalid("memory was mapped at address zero"))?,
            len,
            only_in: None,
        })
    }

    /// Undoes a library's `MADV_DONTFORK`.
    pub fn keep_in_children(&self) -> Result<()> {
        self.advise(Advice::LinuxDoFork)
    }

    fn advise(&self, advice: Advice) -> Result<()> {
        // SAFETY: the range is ours, and advice about forks changes nothing in this process.
        unsafe { madvise(self.start.as_ptr().cast(), self.len, advice) }
            .map_err(Error::from_call("madvise"))
    }

    #[inline]
    pub fn window(&self) -> Window<'_> {
        // SAFETY: the range is mapped until `self` is dropped, and only atomics refer into it. No
        // driver is called in a child, where a queue is missing.
        unsafe { Window::new(self.start, self.len) }
    }

    /// The 32-bit word at `offset`, which must be aligned and inside the mapping.
    #[inline]
    pub fn word32(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4) && offset < self.len / 4 * 4);
        // SAFETY: the word was just checked, and is mapped as `window` says.
        unsafe { self.start.add(offset).cast().as_ref() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.only_in.is_none_or(ForkGeneration::is_current) {
            // SAFETY: the range is ours, and every borrow of it has ended.
            let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}
