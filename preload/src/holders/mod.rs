//! Learns whether any other process holds a socket, with no help from one that has gone.
//!
//! A forked holder keeps a record lock on the socket, which the kernel drops at its `close`, `exec`
//! or death. A program that inherits the socket keeps none, so it is looked for in `/proc`.

pub mod family;
mod locks;
mod survey;

use std::os::fd::RawFd;

use locks::Mark;
pub use locks::{FIRST_OFFSET, is_held};
pub use survey::{Spawn, forget_spawns};

use crate::process;
use crate::reason::Reason;

/// What one process knows of a socket that others may hold. A forked child inherits it.
pub struct Sharing {
    /// Every holder but the first started after this.
    since: survey::Start,
    first_holder: i32,
    is_shown: bool,
}

impl Sharing {
    pub fn new() -> Self {
        Self {
            since: survey::Start::lately(),
            first_holder: process::owner(),
            is_shown: false,
        }
    }

    pub fn is_shown(&self) -> bool {
        self.is_shown
    }

    /// Shows this process as a holder. A child inherits no lock, and closing any copy of a
    /// descriptor drops the process's own, so both call for this again.
    pub fn show(&mut self, fd: RawFd) -> Result<(), Reason> {
        let shown = locks::hold(fd).inspect_err(|_| bar(fd));
        self.is_shown = shown.is_ok();
        shown.map_err(Reason::NoLocks)
    }

    /// Notes that a program which keeps no lock may get the socket.
    pub fn bequeath(&self, fd: RawFd) {
        locks::mark(fd, Mark::Bequeathed);
        family::note_bequest();
    }

    /// Fails, with the reason, unless this process is the only holder.
    pub fn check_alone(&self, fd: RawFd) -> Result<(), Reason> {
        let check = || {
            if locks::has(fd, Mark::Barred) {
                Err(Reason::Barred)
            } else if is_held(fd) {
                Err(Reason::Forked)
            } else if locks::has(fd, Mark::Bequeathed)
                && survey::may_be_held(fd, self.since, self.first_holder)
            {
                Err(Reason::Inherited)
            } else {
                Ok(())
            }
        };
        if is_held(fd) {
            return Err(Reason::Forked);
        }
        family::while_settled(check).unwrap_or(Err(Reason::Forked))
    }
}

/// For the only holder. Returns whether another had changed the socket's epoll registrations.
pub fn clear_marks(fd: RawFd) -> bool {
    let was_registered = locks::has_others_registration(fd, process::this_process());
    locks::clear_marks(fd);
    was_registered
}

/// Keeps every holder on TCP for good.
pub fn bar(fd: RawFd) {
    locks::mark(fd, Mark::Barred);
}

/// A descriptor that we do not track is about to be sent to a process that a survey may not look at.
pub fn note_passing(fd: RawFd) {
    if crate::sys::inode(fd).is_some() && locks::has(fd, Mark::Bequeathed) {
        bar(fd);
    }
}

/// Warns the other holders that their records of the socket's epoll registrations may be stale.
pub fn note_registration(fd: RawFd) {
    locks::mark(fd, Mark::RegisteredBy(process::this_process()));
}
