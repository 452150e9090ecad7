//! The arena: a protection domain's memfd, mapped by its owner and by each peer, and the table of
//! memory keys in it.
//!
//! | offset | contents |
//! |---|---|
//! | 0 | magic number and layout version |
//! | 64 | the first rows of the key table. A row is a region's key and rights, then its offset and length |
//! | [`HEADER`] | regions and inboxes |
//! | [`TRAILER`] from the end | the other rows, whose page most domains never touch |
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use memmap2::MmapRaw;
use rsocket_sys::mapping::map_file_unlocked;
use rsocket_sys::{Descriptor, memfd};
use rsocket_verbs::{Access, Error, Result, Window};
use rustix::fs::{self, SealFlags};
use rustix::mm::{Advice, madvise};
use rustix::param::page_size;

const MAGIC: u32 = u32::from_be_bytes(*b"rshm");
/// The version of this layout and the inbox's. The word that holds it never moves.
const VERSION: u32 = 2;

pub const MAX_REGIONS: usize = 127;
const TABLE: usize = 64;
const ROW: usize = 16;
const FIRST_ROWS: usize = 4;
const HEADER: usize = TABLE + FIRST_ROWS * ROW;
const TRAILER: usize = ((MAX_REGIONS - FIRST_ROWS) * ROW).next_multiple_of(64);
const PAGE: usize = 4096;
/// The largest arena, which also bounds what a peer can make us map.
const MAX_SIZE: usize = 1 << 30;
const TMPFS_MAGIC: fs::FsWord = 0x0102_1994;

const _: () = assert!(MAX_REGIONS < 1 << 8 && MAX_SIZE <= u32::MAX as usize);

pub struct Arena(MmapRaw);

/// A range of an arena.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub offset: u32,
    pub len: u32,
}

impl Extent {
    #[inline]
    pub fn to_word(self) -> u64 {
        u64::from(self.offset) << 32 | u64::from(self.len)
    }

    #[inline]
    pub fn from_word(word: u64) -> Self {
        let (offset, len) = ((word >> 32) as u32, word as u32);
        Self { offset, len }
    }
}

/// A key's low byte is its row in the table. The rest tells it from the row's earlier keys.
pub fn make_key(row: usize, generation: u32) -> u32 {
    generation << 8 | row as u32
}

#[inline]
pub fn row_of(key: u32) -> usize {
    usize::from(key as u8)
}

impl Arena {
    /// Returns the arena, its memfd and the part that is free to allocate.
    pub fn create(capacity: usize) -> Result<(Self, Descriptor, Extent)> {
        let limit = MAX_SIZE - HEADER - TRAILER;
        Error::check_limit("the domain's capacity", capacity as u64, limit as u64)?;
        let size = (HEADER + capacity + TRAILER).next_multiple_of(PAGE);
        let largest = memfd::largest();
        Error::check_limit("the shared memory file's size", size as u64, largest)?;
        let memfd = memfd::sealed("rsocket", size)
            .map_err(|(call, errno)| Error::from_call(call)(errno))?;
        let arena = Self::map(&memfd, size)?;
        let identity =
            u64::from(MAGIC) << 32 | u64::from(rsocket_sys::fault_version!("layout", VERSION));
        arena.word(0).store(identity, Relaxed);
        let (offset, len) = (HEADER as u32, (size - HEADER - TRAILER) as u32);
        Ok((arena, memfd, Extent { offset, len }))
    }

    /// Maps a peer's arena, once sure that touching it can never raise SIGBUS.
    pub fn adopt(memfd: &Descriptor, limit: usize) -> Result<Self> {
        if !fs::fcntl_get_seals(memfd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return Err(Error::PeerMemory("it is not sealed against shrinking"));
        }
        // A memfd of huge pages faults when the pool runs dry.
        if !fs::fstatfs(memfd).is_ok_and(|system| system.f_type == TMPFS_MAGIC) {
            return Err(Error::PeerMemory("it is not made of ordinary pages"));
        }
        let size = fs::fstat(memfd).map_err(Error::from_call("fstat"))?.st_size;
        let size = usize::try_from(size)
            .ok()
            .filter(|size| (PAGE..=MAX_SIZE.min(limit)).contains(size) && size.is_multiple_of(PAGE))
            .ok_or(Error::PeerMemory("its size is out of range"))?;
        let arena = Self::map(memfd, size)?;
        let identity = arena.word(0).load(Relaxed);
        let ours = rsocket_sys::fault_version!("layout", VERSION);
        match ((identity >> 32) as u32, identity as u32) {
            (MAGIC, theirs) if theirs == ours => Ok(arena),
            (MAGIC, theirs) => Err(Error::Version { theirs, ours }),
            _ => Err(Error::PeerMemory("it is not a protection domain")),
        }
    }

    fn map(memfd: &Descriptor, size: usize) -> Result<Self> {
        let mapped = map_file_unlocked(memfd, 0, size, true);
        mapped.map(Self).map_err(Error::from_call("mmap"))
    }

    #[inline]
    fn memory(&self) -> Window<'_> {
        // SAFETY: a mapping is never null, lasts as long as `self`, is backed by a file that
        // cannot shrink, and is reached through windows and atomics alone.
        unsafe { Window::new(NonNull::new_unchecked(self.0.as_mut_ptr()), self.0.len()) }
    }

    #[inline]
    pub fn window(&self, extent: Extent) -> Option<Window<'_>> {
        self.memory()
            .slice(extent.offset as usize, extent.len as usize)
    }

    /// The word at `offset`, which the caller has checked to be aligned and inside the arena.
    #[inline(always)]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: as for `memory`, and a mapping starts on a page.
        let words = unsafe { slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / 8) };
        &words[offset / 8]
    }

    /// The offset of a key's row, which must be below [`MAX_REGIONS`].
    #[inline(always)]
    fn row(&self, key: u32) -> usize {
        match row_of(key).checked_sub(FIRST_ROWS) {
            None => TABLE + row_of(key) * ROW,
            Some(later) => self.0.len() - TRAILER + later * ROW,
        }
    }

    /// Enters a region in the key table, where peers find it.
    pub fn publish(&self, key: u32, access: Access, extent: Extent) {
        let row = self.row(key);
        self.word(row + 8).store(extent.to_word(), Relaxed);
        // Release: pairs with the Acquire in `resolve`.
        self.word(row)
            .store(u64::from(access.bits()) << 32 | u64::from(key), Release);
    }

    pub fn revoke(&self, key: u32) {
        // Release: a sender that `resolve` refuses also sees an earlier freeze.
        self.word(self.row(key)).store(0, Release);
    }

    /// The range at `address`, if the region that `key` names holds it and allows `needed`.
    #[inline(always)]
    pub fn resolve(&self, key: u32, address: u64, len: u32, needed: Access) -> Option<Extent> {
        if row_of(key) >= MAX_REGIONS {
            return None;
        }
        let row = self.row(key);
        let rights = self.word(row).load(Acquire);
        let region = Extent::from_word(self.word(row + 8).load(Relaxed));
        let access = Access::from_bits_retain((rights >> 32) as u32);
        let offset = u32::try_from(address).ok()?;
        let inside = offset >= region.offset
            && address + u64::from(len) <= u64::from(region.offset) + u64::from(region.len);
        // A revoked row holds zero, which is never a key.
        (key != 0 && rights as u32 == key && access.contains(needed) && inside)
            .then_some(Extent { offset, len })
    }
}

/// Frees the pages that start inside `memory`, a part of a region, for every process that maps
/// them. They read as zeros afterwards, so nothing of use may follow `memory` in its last page.
pub fn discard_pages(memory: Window<'_>) {
    let skipped = memory.as_ptr().align_offset(page_size());
    if let Some(len @ 1..) = memory.len().checked_sub(skipped) {
        let start = memory.as_ptr().wrapping_add(skipped).cast();
        // SAFETY: the kernel does this only to shared memory, which may change at any moment anyway.
        // If it refuses, the pages go with their last mapping.
        let _ = unsafe { madvise(start, len, Advice::LinuxRemove) };
    }
}
