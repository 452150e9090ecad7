//! The process's status board: made when a socket first has something to show, or joined at
//! start-up under `rsocket run --summary`, where a whole tree of processes shares one.

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use rsocket::settings::{self, SUMMARY};
use rsocket::status::{Board, BoardError, Entry, Flag, Raised};
use rsocket_verbs::Descriptor;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::runtime::config;
use crate::runtime::lock::{Guard, Lock};
use crate::runtime::log::{Level, log};
use crate::sys::sandbox;

pub struct Place {
    open: Option<(Arc<Board>, Descriptor)>,
    /// The path of a summary's board.
    summary: Option<OsString>,
    /// Why there is no board, and that sockets have gone untracked.
    absence: Option<Raised>,
    shortage: Option<Raised>,
}

/// Held across `fork`. No call is made under it that a hook sees.
static PLACE: Lock<Place> = Lock::new(Place {
    open: None,
    summary: None,
    absence: None,
    shortage: None,
});
/// Grows whenever the board comes or goes, so that each socket looks for it again. Both of these
/// change only under the lock.
static ERA: AtomicU32 = AtomicU32::new(1);
static IS_SUMMARY: AtomicBool = AtomicBool::new(false);

pub fn lock() -> Guard<'static, Place> {
    PLACE.lock()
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
    if !link.to_string_lossy().contains(rsocket::status::NAME) {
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
        self.open = open.ok().map(|(board, file)| (Arc::new(board), file));
        if had_board || self.open.is_some() {
            ERA.fetch_add(1, Relaxed);
        }
    }

    fn make(&self) -> Result<(Board, Descriptor), Flag> {
        let made = match &self.summary {
            Some(path) => open_summary(path),
            None => Board::create()
                .and_then(|(board, file)| Ok((board, keep(file)?)))
                .map_err(BoardError::System),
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
    let mut place = lock();
    if place.open.is_none() && !sandbox::is_deadly() {
        let made = place.make();
        place.replace(made);
    }
    let (board, file) = place.open.as_ref()?;
    board.claim(file)
}

/// Gives up the board's descriptor, which the program needs. A busy socket makes another board.
pub fn give_way() {
    let mut place = lock();
    if place.open.is_some() {
        place.replace(Err(Flag::OutOfDescriptors));
    }
}

/// Records that have been claimed stay mapped.
pub fn close() {
    lock().open = None;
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
    }
}
