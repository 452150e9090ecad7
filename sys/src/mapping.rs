//! Mappings that the program's `mlockall(MCL_FUTURE)` does not lock. A locked mapping would be
//! filled at once, and count against the program's `RLIMIT_MEMLOCK`.
//!
//! Both functions map one page, unlock it and grow it, since `mremap` keeps a mapping's flags.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::{io, ptr};

use memmap2::{MmapOptions, MmapRaw, RemapOptions};
use rustix::mm::{MapFlags, MremapFlags, ProtFlags, mmap_anonymous, mremap, munlock, munmap};

use crate::descriptor::Descriptor;

/// Never cleared: a forked child, which locks nothing, only makes two needless calls for each mapping.
static MAY_BE_LOCKED: AtomicBool = AtomicBool::new(false);

/// Call this before `mlockall` with `MCL_FUTURE`.
pub fn expect_future_locks() {
    MAY_BE_LOCKED.store(true, SeqCst);
}

/// Whether the kernel may lock a new mapping.
pub fn may_be_locked() -> bool {
    MAY_BE_LOCKED.load(SeqCst)
}

/// Maps `len` private bytes, unlocked if `unlocks` is set, as it should be when [`may_be_locked`].
/// It never allocates, sets `errno` or calls libc, so an allocator may use it.
pub fn map_anonymous_unlocked(
    len: usize,
    protection: ProtFlags,
    flags: MapFlags,
    unlocks: bool,
) -> rustix::io::Result<*mut c_void> {
    let first_len = if unlocks { 1 } else { len };
    let flags = (flags | MapFlags::PRIVATE) - MapFlags::FIXED;
    // SAFETY: the mapping is new, at an address of the kernel's choice, and nothing points into it.
    unsafe {
        let start = mmap_anonymous(ptr::null_mut(), first_len, protection, flags)?;
        if !unlocks {
            return Ok(start);
        }
        // If a sandbox refuses this, a locked mapping is better than none.
        let _ = munlock(start, first_len);
        mremap(start, first_len, len, MremapFlags::MAYMOVE)
            .inspect_err(|_| _ = munmap(start, first_len))
    }
}

/// Maps `len` bytes of `file`, shared and unlocked.
pub fn map_file_unlocked(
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

#[test]
fn an_anonymous_mapping_has_its_whole_length_whether_or_not_it_is_grown() {
    const LEN: usize = 1 << 20;
    for unlocks in [false, true] {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let start = map_anonymous_unlocked(LEN, protection, MapFlags::empty(), unlocks).unwrap();
        // SAFETY: the mapping has `LEN` bytes, and only this test uses it.
        unsafe {
            assert_eq!(start.cast::<u8>().add(LEN - 1).replace(1), 0);
            munmap(start, LEN).unwrap();
        }
    }
}
