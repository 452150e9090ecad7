//! Looks through `/proc` for the sockets and epoll sets that new programs have inherited.
//!
//! Every process is looked into, however old, since such a program may have sent the file on.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use rsocket_sys::generation::generation;
use rustix::io::{Errno, Result};
use rustix::time::{ClockId, clock_gettime};

use super::family;
use super::locks::{self, Mark, Marks};
use crate::runtime::clock::{self, Nanos};
use crate::runtime::lock::Lock;
use crate::sys::proc::{self, OpenFile, Status};
use crate::sys::sandbox;
use crate::{process, relay};

/// The unit of a process's start time.
const TICKS_PER_SECOND: u64 = 100;
/// The pause after a survey, as a multiple of what it took. It doubles while nothing changes.
const SHORTEST_PAUSE: Nanos = 16;
const LONGEST_PAUSE: Nanos = 256;
const MOST_PASSES: u32 = 8;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum File {
    /// By its inode.
    Socket(u64),
    /// By the base of its marks.
    Set(i64),
}

/// The new programs that may get one file. A forked child inherits this.
pub struct Heirs {
    /// Every one started at or after this, in ticks since boot.
    since: AtomicU64,
    /// The generation of the first holder, whose `/proc` shows all its descendants.
    first_holder: u32,
}

/// Zero if it cannot be known.
fn pid_namespace() -> u32 {
    let known = (!sandbox::may_kill()).then(proc::pid_namespace);
    known.and_then(Result::ok).unwrap_or(0)
}

impl Heirs {
    pub fn new() -> Self {
        let seconds = clock_gettime(ClockId::Boottime).tv_sec as u64;
        Self {
            since: AtomicU64::new(seconds * TICKS_PER_SECOND),
            first_holder: generation(),
        }
    }

    /// Notes that a program which keeps no lock may get the file.
    pub fn add(&self, marks: Marks) {
        if super::is_confined() {
            return;
        }
        if process::is_guest() {
            // A `vfork` child may have started long before its `exec` shows it to us.
            let own = (!sandbox::may_kill()).then(|| proc::status("self"));
            let start = own.and_then(Result::ok).map_or(0, |own| own.start);
            self.since.fetch_min(start, SeqCst);
        }
        marks.add(Mark::Bequeathed, pid_namespace());
        family::note_bequest();
    }

    /// False only if no new program has the file, nor has sent it to a process that still has it.
    pub fn may_hold(&self, file: File, marks: Marks) -> bool {
        if !marks.has(Mark::Bequeathed) {
            return false;
        }
        // Those that were started from another PID namespace may be missing from our `/proc`.
        if SPAWNS.load(SeqCst) > 0
            || self.first_holder != generation()
                && marks.has_other(Mark::Bequeathed, pid_namespace())
        {
            return true;
        }
        let (mut last, since) = (LAST.lock(), self.since.load(SeqCst));
        let is_due = |last: &Survey| !last.rules_out(file, since) && clock::now() >= last.next;
        if last.as_ref().is_none_or(is_due) {
            *last = Some(Survey::take(file, since, last.as_ref()));
        }
        !last
            .as_ref()
            .is_some_and(|last| last.rules_out(file, since))
    }
}

/// Calls that are starting a program, which a survey might not find yet. A forked child has none.
static SPAWNS: AtomicU32 = AtomicU32::new(0);

/// Lasts for a call that starts a program.
pub struct Spawn(());

impl Spawn {
    pub fn begin() -> Self {
        SPAWNS.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Spawn {
    fn drop(&mut self) {
        family::note_bequest();
        let _ = SPAWNS.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }
}

pub fn forget_spawns() {
    SPAWNS.store(0, SeqCst);
}

/// One serves all of a process's files.
struct Survey {
    since: u64,
    /// Reading about a set costs as much as it is large, so that waits until one is asked about.
    has_sets: bool,
    /// The generation of the process that took it.
    surveyor: u32,
    bequests: u64,
    /// Sorted. `None` if a process that may be a descendant could not be looked into.
    files: Option<Vec<File>>,
    pause: Nanos,
    next: Nanos,
}

/// Taken only under a socket's lock or the table's, so a fork finds it free.
static LAST: Lock<Option<Survey>> = Lock::new(None);

impl Survey {
    fn take(file: File, since: u64, last: Option<&Self>) -> Self {
        let (start, bequests) = (clock::now(), family::bequests());
        let last = last.filter(|last| last.bequests == bequests);
        let mut survey = Self {
            since,
            has_sets: matches!(file, File::Set(_)) || last.is_some_and(|last| last.has_sets),
            surveyor: generation(),
            bequests,
            files: None,
            pause: last.map_or(SHORTEST_PAUSE, |last| LONGEST_PAUSE.min(2 * last.pause)),
            next: 0,
        };
        survey.files = survey.held_files().ok();
        let end = clock::now();
        survey.next = end + (end - start) * survey.pause;
        survey
    }

    fn rules_out(&self, file: File, since: u64) -> bool {
        let lacks = |files: &Vec<File>| files.binary_search(&file).is_err();
        (self.surveyor, self.bequests) == (generation(), family::bequests())
            && self.since <= since
            && (self.has_sets || matches!(file, File::Socket(_)))
            && self.files.as_ref().is_some_and(lacks)
    }

    fn held_files(&self) -> Result<Vec<File>> {
        // This fails unless `/proc` is that of our PID namespace or one above it, whose pids are then used throughout.
        let own = proc::status("self")?;
        let (mut files, mut seen) = (Vec::new(), BTreeSet::new());
        // A holder may fork and end while we look, so the list is read until it has nothing new.
        for _ in 0..MOST_PASSES {
            let known = seen.len();
            proc::each_process(|name| {
                match seen.insert(name.to_owned()).then(|| proc::status(name)) {
                    Some(Ok(status)) => self.add_files(&status, &own, &mut files),
                    None | Some(Err(Errno::NOENT | Errno::SRCH | Errno::ACCESS | Errno::PERM)) => {
                        Ok(())
                    }
                    Some(Err(errno)) => Err(errno),
                }
            })?;
            if seen.len() == known {
                files.sort_unstable();
                return Ok(files);
            }
        }
        Err(Errno::BUSY)
    }

    fn add_files(&self, process: &Status, own: &Status, files: &mut Vec<File>) -> Result<()> {
        // A relay knows by itself whether it has other holders to serve.
        if process.id == own.id || process.name.as_bytes() == relay::NAME.to_bytes() {
            return Ok(());
        }
        let listed = process.each_file(|task, fd, file| {
            match file {
                OpenFile::Socket(inode) => files.push(File::Socket(inode)),
                OpenFile::EpollSet if self.has_sets => {
                    let bases = proc::lock_offsets(task, fd)?
                        .into_iter()
                        .map(locks::base_of);
                    files.extend(bases.map(File::Set));
                }
                OpenFile::EpollSet => {}
            }
            Ok(())
        });
        match listed {
            Err(Errno::ACCESS | Errno::PERM)
                if process.start < self.since || !may_descend(process, own) =>
            {
                Ok(())
            }
            Err(Errno::NOENT | Errno::SRCH) => Ok(()),
            listed => listed,
        }
    }
}

/// Whether another user's process could be a set-user-ID descendant of ours.
fn may_descend(process: &Status, own: &Status) -> bool {
    let parent_of = |id: &i32| Some(proc::status(&id.to_string()).ok()?.parent);
    let mut ancestors = std::iter::successors(Some(own.parent), parent_of).take(64);
    process.session == own.session
        && process.start >= own.start
        && ancestors.all(|id| id != process.id)
}
