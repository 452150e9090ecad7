//! The pool of memory for the stacks that hooks run on, one for each thread.
//!
//! Stacks are mapped in chunks, since a mapping for each thread would spend the program's
//! `vm.max_map_count`. The pool takes no lock, so a signal handler or a forked child can use it.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use rsocket_sys::mapping::{map_anonymous_unlocked, may_be_locked};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, MprotectFlags, ProtFlags, madvise, mprotect, munmap};
use rustix::process::Resource;

use crate::runtime::sandbox;
use crate::sys::memory;
use crate::sys::rlimit::getrlimit;
use crate::sys::syscall::syscall;

/// The deepest hook, which moves a connection onto rings, takes 18 KiB. The rest is for libibverbs, and for
/// signals that arrive together.
const STACK: usize = 124 << 10;
/// A guard is one page of the largest size that the processor has.
const GUARD: usize = (if cfg!(target_arch = "x86_64") { 4 } else { 64 }) << 10;
const SLOT: usize = (GUARD + STACK).next_multiple_of(GUARD);
/// The first chunks keep their pages, so that a short-lived thread costs no system call.
const WARM_CHUNKS: usize = 3;
/// Before Linux 6.13 a guard page splits its mapping, so chunks past this many get only their lowest.
const SPLIT_CHUNKS: usize = 36;
/// The stacks take at most one part in this many of `RLIMIT_AS` and `RLIMIT_DATA`.
const SHARE_OF_LIMIT: u64 = 32;
const MADV_GUARD_INSTALL: usize = 102;

struct Chunk {
    /// Zero while the chunk is not mapped. Only a thread that has taken one of its slots changes it.
    start: AtomicUsize,
    /// A bit for each slot.
    taken: AtomicU32,
}

static CHUNKS: [Chunk; 1024] = [const {
    Chunk {
        start: AtomicUsize::new(0),
        taken: AtomicU32::new(0),
    }
}; _];
/// No chunk from this one on has ever been used.
static CHUNKS_USED: AtomicUsize = AtomicUsize::new(0);

/// The first chunks double in size, so that a program with few threads maps little.
fn slots_in(chunk: usize) -> usize {
    1 << chunk.min(5)
}

fn every_slot_of(chunk: usize) -> u32 {
    u32::MAX >> (32 - slots_in(chunk))
}

/// A stack, and the guard page below it. All zero stands for none.
#[derive(Clone, Copy, Default)]
pub struct PooledStack {
    start: usize,
    chunk: u16,
    index: u8,
}

impl PooledStack {
    /// `None` if none is free and none can be mapped.
    pub fn take() -> Option<Self> {
        let (chunk, index) = CHUNKS.iter().enumerate().find_map(|(number, chunk)| {
            let take = |taken: u32| (taken != every_slot_of(number)).then(|| taken | (taken + 1));
            let before = chunk.taken.fetch_update(SeqCst, SeqCst, take).ok()?;
            Some((number, before.trailing_ones() as usize))
        })?;
        CHUNKS_USED.fetch_max(chunk + 1, SeqCst);
        let Some(start) = ensure_mapped(chunk) else {
            CHUNKS[chunk].taken.fetch_and(!(1 << index), SeqCst);
            return None;
        };
        Some(Self {
            start: start + index * SLOT,
            chunk: chunk as u16,
            index: index as u8,
        })
    }

    pub fn is_some(self) -> bool {
        self.start != 0
    }

    pub fn stack(self) -> Range<usize> {
        match self.start {
            0 => 0..0,
            start => start + GUARD..start + SLOT,
        }
    }

    /// # Safety
    /// Nothing may use the stack again.
    pub unsafe fn release(self) {
        let (number, bit) = (usize::from(self.chunk), 1 << self.index);
        let taken = &CHUNKS[number].taken;
        let frees_memory = number >= WARM_CHUNKS && !sandbox::may_have_kill_filter();
        if frees_memory {
            // SAFETY: the caller's promise.
            unsafe { memory::discard(self.stack()) };
        }
        taken.fetch_and(!bit, SeqCst);
        let take_all = || taken.compare_exchange(0, every_slot_of(number), SeqCst, SeqCst);
        if frees_memory && take_all().is_ok() {
            // SAFETY: no slot was in use, and this thread now has them all.
            unsafe { unmap(number) };
        }
    }
}

fn ensure_mapped(number: usize) -> Option<usize> {
    let start = &CHUNKS[number].start;
    if let known @ 1.. = start.load(SeqCst) {
        return Some(known);
    }
    if sandbox::may_have_kill_filter() || number > 0 && !is_within_share(number) {
        return None;
    }
    let new = map(number)?;
    let Err(other) = start.compare_exchange(0, new.addr(), SeqCst, SeqCst) else {
        return Some(new.addr());
    };
    // SAFETY: no other thread knows of it.
    let _ = unsafe { munmap(new, slots_in(number) * SLOT) };
    Some(other)
}

fn is_within_share(last_chunk: usize) -> bool {
    let bytes = (0..=last_chunk).map(slots_in).sum::<usize>() * SLOT;
    let limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    (limits.into_iter().flatten()).all(|limit| bytes as u64 <= limit / SHARE_OF_LIMIT)
}

fn map(number: usize) -> Option<*mut c_void> {
    let bytes = slots_in(number) * SLOT;
    let (flags, unlocks) = (MapFlags::NORESERVE | MapFlags::STACK, may_be_locked());
    let start = map_anonymous_unlocked(bytes, ProtFlags::empty(), flags, unlocks).ok()?;
    // SAFETY: the mapping is new, and every range lies in it.
    unsafe {
        let access = MprotectFlags::READ | MprotectFlags::WRITE;
        let opened = mprotect(start.byte_add(GUARD), bytes - GUARD, access);
        opened.inspect_err(|_| _ = munmap(start, bytes)).ok()?;
        if number > 0 {
            // `MAP_STACK` rules out huge pages only from Linux 6.7.
            let _ = madvise(start, bytes, Advice::LinuxNoHugepage);
        }
        let _ = (1..slots_in(number))
            .try_for_each(|index| install_guard(start.byte_add(index * SLOT), number));
        Some(start)
    }
}

unsafe fn install_guard(page: *mut c_void, chunk: usize) -> Result<(), Errno> {
    // SAFETY: the caller has just mapped the page.
    unsafe {
        match syscall!(libc::SYS_madvise, page, GUARD, MADV_GUARD_INSTALL) {
            Ok(_) => Ok(()),
            _ if chunk < SPLIT_CHUNKS => mprotect(page, GUARD, MprotectFlags::empty()),
            _ => Err(Errno::NOMEM),
        }
    }
}

/// The caller must have every slot of the chunk, and use none.
unsafe fn unmap(number: usize) {
    if let start @ 1.. = CHUNKS[number].start.swap(0, SeqCst) {
        // SAFETY: the caller's promise.
        let _ = unsafe { munmap(start as *mut c_void, slots_in(number) * SLOT) };
    }
    CHUNKS[number].taken.store(0, SeqCst);
}

/// Frees every slot but `kept`.
///
/// # Safety
/// The caller must be the only thread, as in a forked child.
pub unsafe fn release_all_but(kept: PooledStack) {
    for (number, chunk) in CHUNKS[..CHUNKS_USED.load(SeqCst)].iter().enumerate() {
        let is_kept = kept.is_some() && usize::from(kept.chunk) == number;
        chunk.taken.store(u32::from(is_kept) << kept.index, SeqCst);
        if !is_kept && number >= WARM_CHUNKS && !sandbox::may_have_kill_filter() {
            // SAFETY: the threads that had its slots do not exist here.
            unsafe { unmap(number) };
        }
    }
}

/// The addresses of every stack.
pub fn ranges() -> impl Iterator<Item = Range<usize>> {
    (0..CHUNKS_USED.load(SeqCst)).filter_map(|number| match CHUNKS[number].start.load(SeqCst) {
        0 => None,
        start => Some(start..start + slots_in(number) * SLOT),
    })
}
