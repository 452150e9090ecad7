//! Memory mappings, descriptors that a driver was given, and noticing a fork.
#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use once_cell::race::OnceBox;
use rsocket_sys::Descriptor;
use rsocket_verbs::{Error, Result, Window};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Takes over a new descriptor for the long term, and makes it non-blocking and close-on-exec.
/// It is closed if that fails.
///
/// # Safety
/// `fd` must be open, and nothing else may close it.
pub unsafe fn adopt(fd: RawFd) -> Result<Descriptor> {
    // SAFETY: the caller gives it up.
    let descriptor = Descriptor::transient(unsafe { OwnedFd::from_raw_fd(fd) });
    fcntl_setfd(&descriptor, FdFlags::CLOEXEC)
        .and_then(|()| fcntl_setfl(&descriptor, OFlags::NONBLOCK))
        .map_err(Error::from_call("fcntl"))?;
    let kept = descriptor.keep();
    kept.map_err(Error::from_call("moving a descriptor"))
}

pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// Set if children do not get the mapping, and may have something else at its address.
    only_in: Option<Process>,
}

// SAFETY: the memory is reached only through windows and atomics.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed memory that a fork shares. It is never copied on write, so a device and both
    /// processes go on seeing the same pages.
    pub fn shared(len: usize) -> Result<Self> {
        let mapping = Self::anonymous(len, MapFlags::SHARED)?;
        if crate::mapping::may_be_locked() {
            // SAFETY: the range is ours. Locked, it would count against the program's limit.
            let _ = unsafe { rustix::mm::munlock(mapping.start.as_ptr().cast(), len) };
        }
        Ok(mapping)
    }

    /// A driver's queue. A child does not get it, since it would hold the device open.
    pub fn queue(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
        let process = Process::current()?;
        // SAFETY: a new mapping, at an address of the kernel's choice, disturbs nothing.
        let start = unsafe {
            mmap(
                ptr::null_mut(),
                len,
                READ_WRITE,
                MapFlags::SHARED,
                file,
                offset,
            )
        };
        let mut mapping = Self::new(start, len)?;
        mapping.only_in = Some(process);
        mapping.advise(Advice::LinuxDontFork)?;
        Ok(mapping)
    }

    fn anonymous(len: usize, flags: MapFlags) -> Result<Self> {
        // SAFETY: a new mapping, at an address of the kernel's choice, disturbs nothing.
        Self::new(
            unsafe { mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags) },
            len,
        )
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

    pub fn address(&self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }

    #[inline]
    pub fn window(&self) -> Window<'_> {
        // SAFETY: the range is mapped until `self` is dropped, and only atomics refer into it. No
        // driver is called in a child, where a queue is missing.
        unsafe { Window::new(self.start, self.len) }
    }

    /// The 32-bit word at `offset`, which must be aligned and inside the mapping.
    #[inline]
    pub fn index(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4) && offset < self.len / 4 * 4);
        // SAFETY: the word was just checked, and is mapped as `window` says.
        unsafe { self.start.add(offset).cast().as_ref() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.only_in.is_none_or(Process::is_current) {
            // SAFETY: the range is ours, and every borrow of it has ended.
            let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}

/// Tells a process from its descendants with one load, however they were forked.
#[derive(Clone, Copy)]
pub struct Process {
    word: &'static AtomicU64,
    generation: u64,
}

/// Holds the current generation. The kernel zeroes it in a child, and nothing here blocks.
static WIPED_PAGE: OnceBox<Mapping> = OnceBox::new();
/// Inherited, so that a child's generation is above those of all its ancestors.
static LAST_GENERATION: AtomicU64 = AtomicU64::new(0);

impl Process {
    pub fn current() -> Result<Self> {
        let page = WIPED_PAGE.get_or_try_init(|| {
            let page = Mapping::anonymous(size_of::<u64>(), MapFlags::PRIVATE)?;
            page.advise(Advice::LinuxWipeOnFork)?;
            Ok::<_, Error>(Box::new(page))
        })?;
        let word = page.window().word(0).expect("a page starts with a word");
        if word.load(Relaxed) == 0 {
            let next = LAST_GENERATION.fetch_add(1, Relaxed) + 1;
            let _ = word.compare_exchange(0, next, Relaxed, Relaxed);
        }
        let generation = word.load(Relaxed);
        Ok(Self { word, generation })
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.word.load(Relaxed) == self.generation
    }

    /// Never zero.
    pub fn generation(self) -> u64 {
        self.generation
    }
}
