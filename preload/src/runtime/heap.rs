//! The library's own heap, since a hook may be called from the program's allocator, or interrupt it.
//!
//! A *reserve* of mapped pages lets existing connections go on once `mmap` fails.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout};
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use dlmalloc::Dlmalloc;
use rsocket_sys::mapping;
use rustix::mm::{MapFlags, ProtFlags, munmap};
use rustix::process::Resource;

use super::lock::Lock;
use super::ranges::Ranges;
use super::sandbox;
use crate::sys::memory;

/// The reserve's size when the process has no memory limit.
const LARGEST_RESERVE: usize = 2 << 20;
/// Under a limit the reserve is one part in this many of what is left, in dlmalloc's units.
const RESERVE_PARTS: usize = 32;
const RESERVE_UNIT: usize = 64 << 10;
/// The largest block whose pages stay for the next, as those of `sendfile`'s buffer must.
const LARGEST_KEPT_BLOCK: usize = 64 << 10;

pub type Heap = Dlmalloc<PageSource>;

/// Held across `fork`, and so never half-changed in the child.
pub static HEAP: Lock<Heap> = Lock::new(Dlmalloc::new_with_allocator(PageSource));
/// The reserve's start and length, which change only under the heap's lock.
static RESERVE: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());
static RESERVE_BYTES: AtomicUsize = AtomicUsize::new(0);
/// Whether `RLIMIT_AS` or `RLIMIT_DATA` is set. Cached, to spare the first socket a system call.
static IS_LIMITED: AtomicBool = AtomicBool::new(false);
/// Where the heap and the reserve are. It is locked only inside the heap's lock.
static MAPPED: Lock<Ranges> = Lock::new(Ranges::new());

/// Maps the reserve if there is none. Returns true if that fails, so that nothing new should be tracked.
pub fn check_exhausted() -> bool {
    if !RESERVE.load(Relaxed).is_null() {
        return false;
    }
    let bytes = IS_LIMITED.load(Relaxed).then(|| reserve_to_keep(0));
    let bytes = bytes.flatten().unwrap_or(LARGEST_RESERVE);
    let _heap = HEAP.lock();
    if RESERVE.load(Relaxed).is_null() {
        RESERVE_BYTES.store(bytes, Relaxed);
        RESERVE.store(map(bytes).unwrap_or_default(), Relaxed);
    }
    RESERVE.load(Relaxed).is_null()
}

/// The reserve's size under the limits. `None` with no limit, or if one is exceeded even without `held`.
fn reserve_to_keep(held: usize) -> Option<usize> {
    let limits = [Resource::As, Resource::Data].into_iter();
    let left = limits.filter_map(|limit| memory::left_under(limit, held));
    let part = left.min().filter(|&left| left > 0)? / RESERVE_PARTS;
    Some((part / RESERVE_UNIT * RESERVE_UNIT).clamp(2 * RESERVE_UNIT, LARGEST_RESERVE))
}

/// Shrinks the reserve to fit the limits. Call this at start-up, and when a limit has changed.
pub fn fit_reserve_to_limits() {
    let kept = reserve_to_keep(RESERVE_BYTES.load(Relaxed));
    IS_LIMITED.store(kept.is_some(), Relaxed);
    let Some(kept) = kept else {
        return;
    };
    let _heap = HEAP.lock();
    let (start, bytes) = (RESERVE.load(Relaxed), RESERVE_BYTES.load(Relaxed));
    // SAFETY: nothing uses the reserve.
    if !start.is_null() && kept < bytes && unsafe { unmap(start.add(kept), bytes - kept) } {
        RESERVE_BYTES.store(kept, Relaxed);
    }
}

/// The addresses of the heap and the reserve.
pub fn ranges() -> Vec<Range<usize>> {
    // Allocated first, since allocating takes both locks.
    let mut ranges = Vec::with_capacity(Ranges::CAPACITY);
    let _heap = HEAP.lock();
    ranges.extend(MAPPED.lock().iter());
    ranges
}

fn map(bytes: usize) -> Option<*mut u8> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let unlocks = mapping::may_be_locked() && !sandbox::may_have_kill_filter();
    let pages = mapping::map_anonymous_unlocked(bytes, access, MapFlags::empty(), unlocks).ok()?;
    MAPPED.lock().insert(pages.addr()..pages.addr() + bytes);
    Some(pages.cast())
}

/// # Safety
/// The range must be whole pages from [`map`] that nothing uses.
unsafe fn unmap(start: *mut u8, bytes: usize) -> bool {
    // SAFETY: the caller's promise.
    let is_unmapped = unsafe { munmap(start.cast(), bytes) }.is_ok();
    if is_unmapped {
        MAPPED.lock().remove(start.addr()..start.addr() + bytes);
    }
    is_unmapped
}

/// Where dlmalloc gets its pages: `mmap`, or else the reserve.
pub struct PageSource;

// SAFETY: each region is a mapping of zeroed pages that nothing else uses.
unsafe impl dlmalloc::Allocator for PageSource {
    fn alloc(&self, bytes: usize) -> (*mut u8, usize, u32) {
        let reserved = RESERVE_BYTES.load(Relaxed);
        match map(bytes) {
            Some(pages) => (pages, bytes, 0),
            None if bytes <= reserved => (RESERVE.swap(ptr::null_mut(), Relaxed), reserved, 0),
            None => (ptr::null_mut(), 0, 0),
        }
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        ptr::null_mut()
    }

    fn free_part(&self, start: *mut u8, bytes: usize, kept: usize) -> bool {
        self.free(start.wrapping_add(kept), bytes - kept)
    }

    /// Keeps the pages while there is no reserve, since they might not be had again.
    #[allow(clippy::not_unsafe_ptr_arg_deref)]
    fn free(&self, start: *mut u8, bytes: usize) -> bool {
        // SAFETY: dlmalloc passes whole pages that it has done with.
        !RESERVE.load(Relaxed).is_null() && unsafe { unmap(start, bytes) }
    }

    fn can_release_part(&self, _: u32) -> bool {
        true
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        rustix::param::page_size()
    }
}

struct Allocator;

#[cfg_attr(not(test), global_allocator)]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: each method hands its caller's guarantees on to dlmalloc, under the lock.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: see the impl.
        unsafe { HEAP.lock().malloc(layout.size(), layout.align()) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: see the impl. The block is still ours while its pages are discarded.
        unsafe {
            if layout.size() > LARGEST_KEPT_BLOCK {
                discard(memory, layout.size());
            }
            HEAP.lock().free(memory, layout.size(), layout.align());
        }
    }
}

/// Frees the pages inside a block. dlmalloc gives back only the end of its heap, so the process would
/// otherwise stay as large as its rarest burst of unread ring bytes.
#[cold]
unsafe fn discard(block: *mut u8, bytes: usize) {
    if !sandbox::may_have_kill_filter() {
        // SAFETY: the caller has done with the block.
        unsafe { memory::discard(block.addr()..block.addr() + bytes) };
    }
}
