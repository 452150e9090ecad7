//! The process's status *board*: a memfd of per-socket records, which `rsocket ss` opens through `/proc`.
//!
//! The board is made when a socket first needs a record. Under `rsocket run --summary` a whole tree of
//! processes shares the command's board instead, so that records outlast a process that is killed.
//! A condition of the whole process, such as having no board, is shown by a [`ProcessFlag`].

use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use rsocket_core::config::settings::{self, SUMMARY};
use rsocket_core::config::stats::{
    BOARD_NAME, Board, BoardError, ClaimedRecord, FlagGuard, ProcessFlag,
};
use rsocket_sys::Descriptor;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::coverage;
use crate::fd::tags;
use crate::runtime::clock::{self, MILLISECOND, Nanos};
use crate::runtime::lock::{Lock, LockGuard};
use crate::runtime::log::{Level, log};
use crate::runtime::{config, process, sandbox};

/// The process's board, if it has one, and the flags that it shows for want of one.
pub struct BoardSlot {
    open: Option<(Arc<Board>, Descriptor)>,
    /// The inode of the board's fd, to notice if the program has put another file at that fd.
    inode: Option<u64>,
    /// The path of a summary's board.
    summary: Option<OsString>,
    /// Tells `rsocket ss` why there is no board.
    no_board_flag: Option<FlagGuard>,
    /// Tells `rsocket ss` that sockets have gone untracked for lack of memory.
    low_memory_flag: Option<FlagGuard>,
    /// When [`recover`] may try again, so that a lasting shortage does not slow every new connection.
    next_recovery: Nanos,
}

/// This lock is held across `fork`. No hooked call is made under it.
static SLOT: Lock<BoardSlot> = Lock::new(BoardSlot {
    open: None,
    inode: None,
    summary: None,
    no_board_flag: None,
    low_memory_flag: None,
    next_recovery: 0,
});
/// Grows whenever the board is opened or closed, so that each socket claims its record again.
/// This and the next two statics change only under the lock.
static GENERATION: AtomicU32 = AtomicU32::new(1);
static IS_SUMMARY: AtomicBool = AtomicBool::new(false);
/// A shortage has raised a flag, and may have cost sockets their records.
static WAS_SHORT: AtomicBool = AtomicBool::new(false);

pub fn lock() -> LockGuard<'static, BoardSlot> {
    SLOT.lock()
}

/// Locks the slot, and forgets the board's fd if it is no longer ours: a call that no hook saw may
/// have closed it, and put a file of the program's there.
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

/// Forgets the board's fd if the program has replaced it by a call that no hook saw.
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

/// Opens a summary's board. Call this at start-up, before a server gives up the privilege to open it.
pub fn join_summary() {
    let Some(path) = settings::variable(SUMMARY).filter(|_| config::is_on()) else {
        return;
    };
    match open_summary(&path) {
        Ok(open) => {
            let mut slot = lock();
            slot.summary = Some(path);
            IS_SUMMARY.store(true, Relaxed);
            slot.replace(Ok(open));
        }
        Err(error) => {
            let why = "left out of the summary, whose board cannot be opened";
            log(Level::Warn, format_args!("{why}: {error}"));
        }
    }
}

fn open_summary(path: &OsString) -> Result<(Board, Descriptor), BoardError> {
    // If the command has gone, its path may have become another process's file.
    let link = rustix::fs::readlink(path, Vec::new())?;
    if !link.to_string_lossy().contains(BOARD_NAME) {
        return Err(BoardError::Foreign);
    }
    let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK;
    let file = Descriptor::transient(rustix::fs::open(path, flags, Mode::empty())?);
    Ok((Board::open(&file, true)?, into_private(file)?))
}

fn into_private(file: Descriptor) -> Result<Descriptor, Errno> {
    file.into_long_lived().map_err(|_| Errno::MFILE)
}

impl BoardSlot {
    fn replace(&mut self, open: Result<(Board, Descriptor), ProcessFlag>) {
        let had_board = self.open.is_some();
        self.no_board_flag = open.as_ref().err().and_then(|flag| flag.publish());
        let is_short = matches!(open, Err(flag) if flag != ProcessFlag::Unrecorded);
        WAS_SHORT.fetch_or(is_short, Relaxed);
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

    /// Opens or makes a board if there is none, and returns whether there is one now.
    fn ensure(&mut self) -> bool {
        if self.open.is_none() && sandbox::probe_survival().is_ok() {
            let made = self.make();
            self.replace(made);
        }
        self.open.is_some()
    }

    fn make(&mut self) -> Result<(Board, Descriptor), ProcessFlag> {
        let flag_for = |error| match error {
            BoardError::System(Errno::MFILE | Errno::NFILE) => ProcessFlag::OutOfDescriptors,
            BoardError::System(Errno::NOMEM) => ProcessFlag::OutOfMemory,
            _ => ProcessFlag::Unrecorded,
        };
        if let Some(path) = &self.summary {
            match open_summary(path).map_err(flag_for) {
                // The command has gone, or we have become another user.
                Err(ProcessFlag::Unrecorded) => self.summary = None,
                opened => return opened,
            }
            IS_SUMMARY.store(false, Relaxed);
        }
        let own = Board::create().and_then(|(board, file)| Ok((board, into_private(file)?)));
        own.map_err(|errno| flag_for(errno.into()))
    }
}

/// Claims a record, and makes the board if there is none. The caller must not be a `vfork` child.
pub fn claim() -> Option<ClaimedRecord> {
    let mut slot = lock_verified();
    slot.ensure();
    let (board, file) = slot.open.as_ref()?;
    board.claim(file)
}

/// Frees a record, and closes the board if that was its last, since an fd so high slows every `fork`.
pub fn free(record: ClaimedRecord) {
    record.free();
    drop(record);
    lock_verified().close_if_unused();
}

/// If a shortage of fds or memory has passed, withdraws its flag and has `republish` claim the lost
/// records again. Call this with no lock held, when the program has just been given an fd.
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

/// Closes the board because the program needs its fd. [`recover`] opens one again.
pub fn release_fd() {
    let mut slot = lock_verified();
    if slot.open.is_some() {
        slot.replace(Err(ProcessFlag::OutOfDescriptors));
    }
}

/// Closes the board's fd. Records that have been claimed stay mapped.
pub fn close() {
    lock_verified().open = None;
    GENERATION.fetch_add(1, Relaxed);
}

/// Closes the parent's own board in a forked child, which must not write there once it drops privileges.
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
