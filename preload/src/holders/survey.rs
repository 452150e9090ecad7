//! Looks through `/proc` for the sockets that recently started programs hold.

use std::collections::BTreeSet;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::{Errno, Result};
use rustix::time::{ClockId, clock_gettime};

use super::family;
use crate::process::this_process;
use crate::relay;
use crate::runtime::clock::{self, Nanos};
use crate::runtime::lock::Lock;
use crate::sys::inode;
use crate::sys::proc::{self, Status};

/// The unit of a process's start time.
const TICKS_PER_SECOND: u64 = 100;
/// A `vfork` child started some time before its `exec` shows it to us.
const SLACK: u64 = 10 * TICKS_PER_SECOND;
/// The pause after a survey, as a multiple of what it took. It doubles while nothing changes.
const SHORTEST_PAUSE: Nanos = 16;
const LONGEST_PAUSE: Nanos = 256;
const MOST_PASSES: u32 = 8;

/// A time since boot.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Start(u64);

impl Start {
    pub fn lately() -> Self {
        let seconds = clock_gettime(ClockId::Boottime).tv_sec as u64;
        Self((seconds * TICKS_PER_SECOND).saturating_sub(SLACK))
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

/// One serves all of a process's connections.
struct Survey {
    since: Start,
    surveyor: i32,
    bequests: u64,
    /// Sorted. `None` if a process that may be a descendant could not be looked into.
    inodes: Option<Vec<u64>>,
    pause: Nanos,
    next: Nanos,
}

/// Taken only under a socket's lock, so a fork finds it free.
static LAST: Lock<Option<Survey>> = Lock::new(None);

impl Survey {
    fn take(since: Start, last: Option<&Self>) -> Self {
        let (start, bequests) = (clock::now(), family::bequests());
        let inodes = held_sockets(since).ok();
        let pause = last
            .filter(|last| last.bequests == bequests)
            .map_or(SHORTEST_PAUSE, |last| LONGEST_PAUSE.min(2 * last.pause));
        let end = clock::now();
        Self {
            since,
            surveyor: this_process(),
            bequests,
            inodes,
            pause,
            next: end + (end - start) * pause,
        }
    }

    fn rules_out(&self, socket: u64, since: Start) -> bool {
        let lacks = |inodes: &Vec<u64>| inodes.binary_search(&socket).is_err();
        (self.surveyor, self.bequests) == (this_process(), family::bequests())
            && self.since <= since
            && self.inodes.as_ref().is_some_and(lacks)
    }
}

/// False only if the socket is held by no other process that started after `since`, nor by `elder`.
pub fn may_be_held(fd: RawFd, since: Start, elder: i32) -> bool {
    let Some(socket) = inode(fd).filter(|_| SPAWNS.load(SeqCst) == 0) else {
        return true;
    };
    let mut last = LAST.lock();
    let is_due = |last: &Survey| !last.rules_out(socket, since) && clock::now() >= last.next;
    if last.as_ref().is_none_or(is_due) {
        *last = Some(Survey::take(since, last.as_ref()));
    }
    !last
        .as_ref()
        .is_some_and(|last| last.rules_out(socket, since))
        || may_hold(elder, socket)
}

/// One that cannot be looked into is left to its lock.
fn may_hold(process: i32, socket: u64) -> bool {
    let mut is_found = false;
    if process != this_process() {
        let _ = proc::status(&process.to_string())
            .and_then(|status| status.each_socket(|inode| is_found |= inode == socket));
    }
    is_found
}

fn held_sockets(since: Start) -> Result<Vec<u64>> {
    let own = proc::status("self")?;
    if own.id != this_process() {
        // This `/proc` is another namespace's.
        return Err(Errno::SRCH);
    }
    let (mut inodes, mut seen) = (Vec::new(), BTreeSet::new());
    // A holder may fork and end while we look, so the list is read until it has nothing new.
    for _ in 0..MOST_PASSES {
        let known = seen.len();
        proc::each_process(|name| {
            match seen.insert(name.to_owned()).then(|| proc::status(name)) {
                Some(Ok(status)) if status.start >= since.0 => {
                    add_sockets(&status, &own, &mut inodes)
                }
                None
                | Some(Ok(_) | Err(Errno::NOENT | Errno::SRCH | Errno::ACCESS | Errno::PERM)) => {
                    Ok(())
                }
                Some(Err(errno)) => Err(errno),
            }
        })?;
        if seen.len() == known {
            inodes.sort_unstable();
            return Ok(inodes);
        }
    }
    Err(Errno::BUSY)
}

fn add_sockets(process: &Status, own: &Status, inodes: &mut Vec<u64>) -> Result<()> {
    // A relay knows by itself whether it has other holders to serve.
    if process.id == own.id || process.name.as_bytes() == relay::NAME.to_bytes() {
        return Ok(());
    }
    match process.each_socket(|inode| inodes.push(inode)) {
        Err(Errno::ACCESS | Errno::PERM) if !may_descend(process, own) => Ok(()),
        Err(Errno::NOENT | Errno::SRCH) => Ok(()),
        listed => listed,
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
