//! The library's own heap. The program's may be the very code that called the hook, or that a
//! signal interrupted.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout};

use dlmalloc::Dlmalloc;

use super::lock::Lock;

/// Held across `fork`, and so never half-changed in the child.
pub static HEAP: Lock<Dlmalloc> = Lock::new(Dlmalloc::new());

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
