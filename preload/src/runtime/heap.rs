//! The library's own heap. The program's may be the very code that called the hook, or that a
//! signal interrupted.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout};
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use dlmalloc::Dlmalloc;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munlock, munmap};

use super::lock::Lock;

/// Enough for the connections that are tracked already to go on, once no more can be mapped.
const RESERVE_BYTES: usize = 2 << 20;

pub type Heap = Dlmalloc<Pages>;

/// Held across `fork`, and so never half-changed in the child.
pub static HEAP: Lock<Heap> = Lock::new(Dlmalloc::new_with_allocator(Pages));
/// Spare pages, which change hands only under the heap's lock.
static RESERVE: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());

/// Whether memory has run out, so that nothing new should be taken on.
pub fn is_short() -> bool {
    if !RESERVE.load(Relaxed).is_null() {
        return false;
    }
    let _heap = HEAP.lock();
    if RESERVE.load(Relaxed).is_null() {
        let pages = map(RESERVE_BYTES);
        let locked =
            pages.filter(|_| !crate::sys::inherited_filter::MEMORY_LOCKS.has_been_killed());
        // SAFETY: they are ours. After `mlockall` they would count against the program's limit.
        locked.inspect(|pages| _ = unsafe { munlock(pages.cast(), RESERVE_BYTES) });
        RESERVE.store(pages.unwrap_or_default(), Relaxed);
    }
    RESERVE.load(Relaxed).is_null()
}

fn map(bytes: usize) -> Option<*mut u8> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new.
    unsafe { mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE) }
        .ok()
        .map(<*mut _>::cast)
}

pub struct Pages;

// SAFETY: each region is a mapping of zeroed pages that nothing else uses.
unsafe impl dlmalloc::Allocator for Pages {
    fn alloc(&self, bytes: usize) -> (*mut u8, usize, u32) {
        match map(bytes) {
            Some(pages) => (pages, bytes, 0),
            None if bytes <= RESERVE_BYTES => {
                (RESERVE.swap(ptr::null_mut(), Relaxed), RESERVE_BYTES, 0)
            }
            None => (ptr::null_mut(), 0, 0),
        }
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        ptr::null_mut()
    }

    fn free_part(&self, start: *mut u8, bytes: usize, kept: usize) -> bool {
        self.free(start.wrapping_add(kept), bytes - kept)
    }

    /// With no reserve, pages that were given back might not be had again.
    #[allow(clippy::not_unsafe_ptr_arg_deref)]
    fn free(&self, start: *mut u8, bytes: usize) -> bool {
        // SAFETY: dlmalloc passes whole pages that it has done with.
        !RESERVE.load(Relaxed).is_null() && unsafe { munmap(start.cast(), bytes) }.is_ok()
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
        // SAFETY: see the impl.
        unsafe { HEAP.lock().free(memory, layout.size(), layout.align()) }
    }
}
