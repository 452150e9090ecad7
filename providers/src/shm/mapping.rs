//! Mapping shared memory without `mlockall` locking it, and freeing its pages early.
#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use memmap2::{MmapOptions, MmapRaw, RemapOptions};
use rsocket_sys::Descriptor;
use rsocket_verbs::Window;
use rustix::mm::{Advice, madvise};
use rustix::param::page_size;

/// Never cleared: a forked child, which locks nothing, only makes two needless calls for each mapping.
static MAY_BE_LOCKED: AtomicBool = AtomicBool::new(false);

/// Call this before `mlockall` with `MCL_FUTURE`.
pub fn expect_future_locks() {
    MAY_BE_LOCKED.store(true, SeqCst);
}

/// Whether the kernel may lock a new mapping, fill it, and count it against `RLIMIT_MEMLOCK`.
pub fn may_be_locked() -> bool {
    MAY_BE_LOCKED.load(SeqCst)
}

/// Under `MCL_FUTURE` it maps one page, unlocks that and grows it, since growing keeps a mapping's flags.
pub fn map_unlocked(
    file: &Descriptor,
    offset: u64,
    len: usize,
    is_writable: bool,
) -> io::Result<MmapRaw> {
    let mut options = MmapOptions::new();
    let first_len = if may_be_locked() { 1 } else { len };
    options.offset(offset).len(first_len);
    let mut mapping = match is_writable {
        true => options.map_raw(file),
        false => options.map_raw_read_only(file),
    }?;
    // Asked again, since another thread may have called `mlockall` meanwhile.
    if may_be_locked() {
        mapping.unlock()?;
        // SAFETY: nothing points into the mapping yet, and it ends where the caller asked.
        unsafe { mapping.remap(len, RemapOptions::new().may_move(true)) }?;
    }
    Ok(mapping)
}

/// Frees, for every process that maps them, the pages that start inside `memory`. They read as zeros
/// afterwards, so nothing of use may follow `memory` in its last page.
pub fn discard(memory: Window<'_>) {
    let skipped = memory.as_ptr().align_offset(page_size());
    if let Some(len @ 1..) = memory.len().checked_sub(skipped) {
        // SAFETY: the kernel does this only to shared memory, which may change at any moment anyway.
        // If it refuses, the pages go with their last mapping.
        let _ = unsafe {
            madvise(
                memory.as_ptr().add(skipped).cast(),
                len,
                Advice::LinuxRemove,
            )
        };
    }
}
