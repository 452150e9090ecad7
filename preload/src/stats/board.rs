//! The process's status board: made when a socket first has something to show, or joined at
//! start-up under `rsocket run --summary`, where a whole tree of processes shares one.

use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use rsocket_core::config::settings::{self, SUMMARY};
use rsocket_core::config::stats::{Board, BoardError, Entry, Flag, Raised};
use rsocket_sys::Descriptor;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::coverage;
use crate::fd::tags;
use crate::runtime::clock::{self, MILLISECOND, Nanos};
use crate::runtime::lock::{Guard, Lock};
use crate::runtime::log::{Level, log};
use crate::runtime::{config, process};
use crate::sys::sandbox;

pub struct Place {
    open: Option<(Arc<Board>, Descriptor)>,
    /// Of that descriptor, when it was opened.
    inode: Option<u64>,
    /// The path of a summary's board.
    summary: Option<OsString>,
    /// Why there is no board, and that sockets have gone untracked.
    absence: Option<Raised>,
    shortage: Option<Raised>,
    /// A shortage that lasts must not slow every new connection.
    next_recovery: Nanos,
}

/// Held across `fork`. No call is made under it that a hook sees.
static PLACE: Lock<Place> = Lock::new(Place {
    open: None,
    inode: None,
    summary: None,
    absence: None,
    shortage: None,
    next_recovery: 0,
});
/// Grows whenever the board comes or goes, so that each socket looks for it again. These three
/// change only under the lock.
static ERA: AtomicU32 = AtomicU32::new(1);
static IS_SUMMARY: AtomicBool = AtomicBool::new(false);
/// A shortage has raised a flag, and may have cost sockets their records.
static WAS_SHORT: AtomicBool = AtomicBool::new(false);

pub fn lock() -> Guard<'static, Place> {
    PLACE.lock()
}

/// Locks the place to use or close the board's descriptor. Where a call may miss the hooks, the
/// program may have closed that, and have a file of its own under the number.
fn lock_verified() -> Guard<'static, Place> {
    let mut place = lock();
    let inode = place.inode;
    let is_lost = |(_, file): &mut (_, Descriptor)| {
        !coverage::is_complete()
            && !sandbox::is_deadly()
            && inode_of(file) != inode
            && process::owns_memory()
    };
    if let Some((_, file)) = place.open.take_if(is_lost) {
        tags::clear(file.as_raw_fd(), tags::PRIVATE);
        std::mem::forget(file);
        ERA.fetch_add(1, Relaxed);
    }
    place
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
pub fn era() -> u32 {
    ERA.load(Relaxed)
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
    let mut place = lock();
    match open_summary(&path) {
        Ok(open) => {
            place.summary = Some(path);
            IS_SUMMARY.store(true, Relaxed);
            place.replace(Ok(open));
        }
        Err(error) => {
            drop(place);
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
        .contains(rsocket_core::config::stats::NAME)
    {
        return Err(BoardError::Foreign);
    }
    let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK;
    let file = Descriptor::transient(rustix::fs::open(path, flags, Mode::empty())?);
    Ok((Board::open(&file, true)?, keep(file)?))
}

fn keep(file: Descriptor) -> Result<Descriptor, Errno> {
    file.keep().map_err(|_| Errno::MFILE)
}

impl Place {
    fn replace(&mut self, open: Result<(Board, Descriptor), Flag>) {
        let had_board = self.open.is_some();
        self.absence = open.as_ref().err().and_then(|flag| flag.raise());
        WAS_SHORT.fetch_or(
            open.as_ref().is_err_and(|&flag| flag != Flag::Unrecorded),
            Relaxed,
        );
        self.open = open.ok().map(|(board, file)| (Arc::new(board), file));
        self.inode = self.open.as_ref().and_then(|(_, file)| inode_of(file));
        if had_board || self.open.is_some() {
            ERA.fetch_add(1, Relaxed);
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
        if self.open.is_none() && sandbox::check_survival().is_ok() {
            let made = self.make();
            self.replace(made);
        }
        self.open.is_some()
    }

    fn make(&mut self) -> Result<(Board, Descriptor), Flag> {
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
            BoardError::System(Errno::MFILE | Errno::NFILE) => Flag::OutOfDescriptors,
            BoardError::System(Errno::NOMEM) => Flag::OutOfMemory,
            _ => Flag::Unrecorded,
        })
    }
}

/// The caller must own the process's memory.
pub fn claim() -> Option<Entry> {
    let mut place = lock_verified();
    place.ensure();
    let (board, file) = place.open.as_ref()?;
    board.claim(file)
}

/// Closes the board if that was its last record, since a descriptor so high slows every `fork`.
pub fn free(entry: Entry) {
    entry.free();
    drop(entry);
    lock_verified().close_if_unused();
}

/// For a moment when the program has been given a descriptor and no lock is held. If a shortage has
/// passed, this lowers its flag, and `show_again` puts the lost records back.
#[inline]
pub fn recover(show_again: fn()) {
    if !WAS_SHORT.load(Relaxed) || !process::owns_memory() {
        return;
    }
    let mut place = lock_verified();
    if clock::now() < place.next_recovery {
        return;
    }
    place.shortage = None;
    WAS_SHORT.store(false, Relaxed);
    if place.ensure() {
        drop(place);
        show_again();
        lock_verified().close_if_unused();
    } else {
        place.next_recovery = clock::now() + 100 * MILLISECOND;
    }
}

/// Gives up the board's descriptor, which the program needs. See [`recover`].
pub fn give_way() {
    let mut place = lock_verified();
    if place.open.is_some() {
        place.replace(Err(Flag::OutOfDescriptors));
    }
}

/// Records that have been claimed stay mapped.
pub fn close() {
    lock_verified().open = None;
    ERA.fetch_add(1, Relaxed);
}

/// A forked child may give up privileges, and must not be able to write its parent's board then.
pub fn leave_parent() {
    if !is_summary() {
        close();
    }
}

pub fn note_memory_is_short() {
    let mut place = lock();
    if place.shortage.is_none() {
        place.shortage = Flag::OutOfMemory.raise();
        WAS_SHORT.store(true, Relaxed);
    }
}
