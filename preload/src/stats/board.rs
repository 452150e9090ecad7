//! The process's status *board*: a memfd of per-socket records, which `rsocket ss` opens through `/proc`.
//!
//! It is made when a socket first needs a record, or joined at start-up under `rsocket run --summary`,
//! where a whole tree of processes shares one. What no record can tell is shown by a [`ProcessFlag`].

use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use rsocket_core::config::settings::{self, SUMMARY};
use rsocket_core::config::stats::{Board, BoardError, ClaimedRecord, FlagGuard, ProcessFlag};
use rsocket_sys::Descriptor;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::coverage;
use crate::fd::tags;
use crate::runtime::clock::{self, MILLISECOND, Nanos};
use crate::runtime::lock::{Lock, LockGuard};
use crate::runtime::log::{Level, log};
use crate::runtime::{config, process, sandbox};

pub struct BoardSlot {
    open: Option<(Arc<Board>, Descriptor)>,
    /// The inode of the board's fd, by which a file that has taken its number is told from it.
    inode: Option<u64>,
    /// The path of a summary's board.
    summary: Option<OsString>,
    /// Says why there is no board.
    no_board_flag: Option<FlagGuard>,
    /// Says that sockets have gone untracked.
    low_memory_flag: Option<FlagGuard>,
    /// A shortage that lasts must not slow every new connection.
    next_recovery: Nanos,
}

/// Held across `fork`. No call is made under it that a hook sees.
static SLOT: Lock<BoardSlot> = Lock::new(BoardSlot {
    open: None,
    inode: None,
    summary: None,
    no_board_flag: None,
    low_memory_flag: None,
    next_recovery: 0,
});
/// Grows whenever the board comes or goes, so that each socket looks for it again. These three
/// change only under the lock.
static GENERATION: AtomicU32 = AtomicU32::new(1);
static IS_SUMMARY: AtomicBool = AtomicBool::new(false);
/// A shortage has raised a flag, and may have cost sockets their records.
static WAS_SHORT: AtomicBool = AtomicBool::new(false);

pub fn lock() -> LockGuard<'static, BoardSlot> {
    SLOT.lock()
}

/// Locks the slot to use or close the board's descriptor. Where a call may miss the hooks, the
/// program may have closed that, and have a file of its own under the number.
fn lock_verified() -> LockGuard<'static, BoardSlot> {
    let mut slot = lock();
    let inode = slot.inode;
    let is_lost = |(_, file): &mut (_, Descriptor)| {
        !coverage::is_complete()
            && !sandbox::has_kill_filter()
            && inode_of(file) != inode
            && process::check_is_owner()
    };
    if let Some((_, file)) = slot.open.take_if(is_lost) {
        tags::clear(file.as_raw_fd(), tags::PRIVATE);
        std::mem::forget(file);
        GENERATION.fetch_add(1, Relaxed);
    }
    slot
}

/// Gives the board's number to the program, if the program has taken it unseen.
#[cold]
pub fn verify() {
    if !coverage::is_complete() && !process::is_forking() {
        drop(lock_verified());
    }
}

fn inode_of(file: &Descriptor) -> Option<u64> {
    rustix::fs::fstat(file).ok().map(|file| file.st_ino)
}

#[inline]
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Whether every connection is to be recorded, and its record left behind when it ends.
#[inline]
pub fn is_summary() -> bool {
    IS_SUMMARY.load(Relaxed)
}

/// For start-up: a server may be about to give up the privilege that lets it open the board.
pub fn join_summary() {
    let Some(path) = settings::variable(SUMMARY).filter(|_| config::is_on()) else {
        return;
    };
    let mut slot = lock();
    match open_summary(&path) {
        Ok(open) => {
            slot.summary = Some(path);
            IS_SUMMARY.store(true, Relaxed);
            slot.replace(Ok(open));
        }
        Err(error) => {
            drop(slot);
            log(
                Level::Warn,
                format_args!("left out of the summary, whose board cannot be opened: {error}"),
            );
        }
    }
}

fn open_summary(path: &OsString) -> Result<(Board, Descriptor), BoardError> {
    // If the command has gone, its path may have become another process's file.
    let link = rustix::fs::readlink(path, Vec::new())?;
    if !link
        .to_string_lossy()
        .contains(rsocket_core::config::stats::BOARD_NAME)
    {
        return Err(BoardError::Foreign);
    }
    let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK;
    let file = Descriptor::transient(rustix::fs::open(path, flags, Mode::empty())?);
    Ok((Board::open(&file, true)?, keep(file)?))
}

fn keep(file: Descriptor) -> Result<Descriptor, Errno> {
    file.into_long_lived().map_err(|_| Errno::MFILE)
}

impl BoardSlot {
    fn replace(&mut self, open: Result<(Board, Descriptor), ProcessFlag>) {
        let had_board = self.open.is_some();
        self.no_board_flag = open.as_ref().err().and_then(|flag| flag.publish());
        WAS_SHORT.fetch_or(
            open.as_ref()
                .is_err_and(|&flag| flag != ProcessFlag::Unrecorded),
            Relaxed,
        );
        self.open = open.ok().map(|(board, file)| (Arc::new(board), file));
        self.inode = self.open.as_ref().and_then(|(_, file)| inode_of(file));
        if had_board || self.open.is_some() {
            GENERATION.fetch_add(1, Relaxed);
        }
    }

    fn close_if_unused(&mut self) {
        let is_unused = |(board, _): &mut (Arc<Board>, _)| Arc::strong_count(board) == 1;
        if self.summary.is_none() {
            self.open.take_if(is_unused);
        }
    }

    /// Returns whether it has a board now.
    fn ensure(&mut self) -> bool {
        if self.open.is_none() && sandbox::probe_survival().is_ok() {
            let made = self.make();
            self.replace(made);
        }
        self.open.is_some()
    }

    fn make(&mut self) -> Result<(Board, Descriptor), ProcessFlag> {
        let own = || Board::create().and_then(|(board, file)| Ok((board, keep(file)?)));
        let made = match self.summary.as_ref().map(open_summary) {
            Some(
                opened @ (Ok(_)
                | Err(BoardError::System(Errno::MFILE | Errno::NFILE | Errno::NOMEM))),
            ) => opened,
            // The command has gone, or we have become another user.
            _ => {
                self.summary = None;
                IS_SUMMARY.store(false, Relaxed);
                own().map_err(BoardError::System)
            }
        };
        made.map_err(|error| match error {
            BoardError::System(Errno::MFILE | Errno::NFILE) => ProcessFlag::OutOfDescriptors,
            BoardError::System(Errno::NOMEM) => ProcessFlag::OutOfMemory,
            _ => ProcessFlag::Unrecorded,
        })
    }
}

/// The caller must own the process's memory.
pub fn claim() -> Option<ClaimedRecord> {
    let mut slot = lock_verified();
    slot.ensure();
    let (board, file) = slot.open.as_ref()?;
    board.claim(file)
}

/// Closes the board if that was its last record, since a descriptor so high slows every `fork`.
pub fn free(entry: ClaimedRecord) {
    entry.free();
    drop(entry);
    lock_verified().close_if_unused();
}

/// For a moment when the program has been given a descriptor and no lock is held. If a shortage has
/// passed, this lowers its flag, and `republish` puts the lost records back.
#[inline]
pub fn recover(republish: fn()) {
    if !WAS_SHORT.load(Relaxed) || !process::check_is_owner() {
        return;
    }
    let mut slot = lock_verified();
    if clock::now() < slot.next_recovery {
        return;
    }
    slot.low_memory_flag = None;
    WAS_SHORT.store(false, Relaxed);
    if slot.ensure() {
        drop(slot);
        republish();
        lock_verified().close_if_unused();
    } else {
        slot.next_recovery = clock::now() + 100 * MILLISECOND;
    }
}

/// Gives up the board's descriptor, which the program needs. See [`recover`].
pub fn release_fd() {
    let mut slot = lock_verified();
    if slot.open.is_some() {
        slot.replace(Err(ProcessFlag::OutOfDescriptors));
    }
}

/// Records that have been claimed stay mapped.
pub fn close() {
    lock_verified().open = None;
    GENERATION.fetch_add(1, Relaxed);
}

/// A forked child may give up privileges, and must not be able to write its parent's board then.
pub fn leave_parent() {
    if !is_summary() {
        close();
    }
}

pub fn note_memory_is_short() {
    let mut slot = lock();
    if slot.low_memory_flag.is_none() {
        slot.low_memory_flag = ProcessFlag::OutOfMemory.publish();
        WAS_SHORT.store(true, Relaxed);
    }
}
