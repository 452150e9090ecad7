//! The *board*: a sealed memfd with one statistics [`Record`] for each busy socket, which `rsocket
//! ss` reads from outside the process. It is mapped a chunk at a time, and its header takes the place
//! of record 0.
//!
//! Several processes may write to one board, so every number that is read from it is checked.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::MmapRaw;
use once_cell::race::OnceBox;
use rsocket_sys::mapping::map_file_unlocked;
use rsocket_sys::{Descriptor, memfd};
use rustix::fs::{self, SealFlags};
use rustix::io::Errno;

use super::record::Record;

/// The memfd's name, by which a reader finds the board among a process's fds.
pub const BOARD_NAME: &str = "status of rsocket";

const MAGIC: u64 = u64::from_le_bytes(*b"rsstatus");
const VERSION: u32 = 1;
/// This many records fill whole pages of any size up to 64 KiB.
const CHUNK_RECORDS: usize = 1024;
const CHUNK_BYTES: usize = CHUNK_RECORDS * size_of::<Record>();
const CHUNKS: usize = 256;
/// How many records a claim tries before it takes one that has never been used.
const PROBES: usize = 16;

#[repr(C)]
struct Header {
    magic: AtomicU64,
    version: AtomicU32,
    /// The highest index that has been claimed, and where the search for a free one goes on.
    last: AtomicU32,
    cursor: AtomicU32,
    /// Nonzero once nobody will collect ended records, which may then be claimed again.
    is_uncollected: AtomicU32,
}

const _: () = assert!(size_of::<Header>() <= size_of::<Record>());

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BoardError {
    #[error(transparent)]
    System(#[from] Errno),
    #[error("it is not rsocket's")]
    Foreign,
    #[error("it has version {0}, and this release reads version {VERSION}")]
    Version(u32),
}

pub struct Board {
    first: MmapRaw,
    others: Box<[OnceBox<MmapRaw>]>,
    is_writable: bool,
}

/// A record that this process writes. Dropping the handle does not free the record, since in a forked
/// child it is the parent's.
pub struct ClaimedRecord {
    record: NonNull<Record>,
    _board: Arc<Board>,
}

// SAFETY: a record is all atomics, and the board keeps it mapped.
unsafe impl Send for ClaimedRecord {}

impl Deref for ClaimedRecord {
    type Target = Record;

    #[inline(always)]
    fn deref(&self) -> &Record {
        // SAFETY: `_board` keeps the record mapped.
        unsafe { self.record.as_ref() }
    }
}

impl Board {
    /// Makes an empty board. Only the pages that are used take memory.
    pub fn create() -> Result<(Self, Descriptor), Errno> {
        let chunks = (memfd::largest() / CHUNK_BYTES as u64).min(CHUNKS as u64) as usize;
        if chunks == 0 {
            return Err(Errno::FBIG);
        }
        let file = memfd::sealed(BOARD_NAME, chunks * CHUNK_BYTES).map_err(|(_, errno)| errno)?;
        let board = Self::map(&file, chunks, true)?;
        board.header().version.store(VERSION, Relaxed);
        board.header().magic.store(MAGIC, Relaxed);
        Ok((board, file))
    }

    pub fn open(file: &Descriptor, is_writable: bool) -> Result<Self, BoardError> {
        // A file that could shrink would let its owner fault whoever has mapped it.
        let is_sealed = fs::fcntl_get_seals(file).is_ok_and(|all| all.contains(SealFlags::SHRINK));
        let chunks = (fs::fstat(file)?.st_size as usize / CHUNK_BYTES).min(CHUNKS);
        if !is_sealed || chunks == 0 {
            return Err(BoardError::Foreign);
        }
        let board = Self::map(file, chunks, is_writable)?;
        let header = board.header();
        match (header.magic.load(Relaxed), header.version.load(Relaxed)) {
            (MAGIC, VERSION) => Ok(board),
            (MAGIC, version) => Err(BoardError::Version(version)),
            _ => Err(BoardError::Foreign),
        }
    }

    fn map(file: &Descriptor, chunks: usize, is_writable: bool) -> Result<Self, Errno> {
        Ok(Self {
            first: map_chunk(file, 0, is_writable)?,
            others: (1..chunks).map(|_| OnceBox::new()).collect(),
            is_writable,
        })
    }

    fn header(&self) -> &Header {
        // SAFETY: the chunk is aligned and lasts as long as `self`, and any bytes are valid atomics.
        unsafe { &*self.first.as_ptr().cast() }
    }

    fn record(&self, file: &Descriptor, index: usize) -> Option<&Record> {
        let chunk = match index / CHUNK_RECORDS {
            0 => &self.first,
            number => (self.others.get(number - 1)?)
                .get_or_try_init(|| map_chunk(file, number, self.is_writable).map(Box::new))
                .ok()?,
        };
        // SAFETY: as for the header, and the record is inside the chunk.
        Some(unsafe { &*chunk.as_ptr().cast::<Record>().add(index % CHUNK_RECORDS) })
    }

    fn last_index(&self) -> usize {
        let capacity = (1 + self.others.len()) * CHUNK_RECORDS;
        (self.header().last.load(Relaxed) as usize).min(capacity - 1)
    }

    /// Every record that has ever been claimed.
    pub fn records<'a>(&'a self, file: &'a Descriptor) -> impl Iterator<Item = &'a Record> {
        // Reading a hole would take memory at our expense, and records are claimed in order.
        let blocks = fs::fstat(file).map_or(0, |file| file.st_blocks as usize);
        let filled = blocks.saturating_mul(512) / size_of::<Record>();
        (1..=self.last_index().min(filled)).map_while(|index| self.record(file, index))
    }

    /// Lets ended records be reused, once the summary has been printed. Daemons may go on using the board.
    pub fn stop_collecting(&self) {
        self.header().is_uncollected.store(1, Relaxed);
    }

    /// Claims a free record. `None` if the board is full, or no more of it can be mapped.
    pub fn claim(self: &Arc<Self>, file: &Descriptor) -> Option<ClaimedRecord> {
        let (header, last) = (self.header(), self.last_index());
        let old =
            (0..PROBES.min(last)).map(|_| header.cursor.fetch_add(1, Relaxed) as usize % last);
        let new = (0..PROBES).map_while(|_| {
            let next = |last: u32| last.checked_add(1);
            Some(header.last.fetch_update(Relaxed, Relaxed, next).ok()? as usize)
        });
        let is_uncollected = header.is_uncollected.load(Relaxed) != 0;
        let mut records = old.chain(new).filter_map(|at| self.record(file, at + 1));
        let record = records.find(|record| record.try_claim(is_uncollected))?;
        Some(ClaimedRecord {
            record: record.into(),
            _board: Arc::clone(self),
        })
    }
}

fn map_chunk(file: &Descriptor, number: usize, is_writable: bool) -> Result<MmapRaw, Errno> {
    let offset = (number * CHUNK_BYTES) as u64;
    let mapped = map_file_unlocked(file, offset, CHUNK_BYTES, is_writable);
    mapped.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::NOMEM))
}
