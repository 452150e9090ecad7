//! Learns whether any other process holds a socket or an epoll set, with no help from one that has gone.
//!
//! A forked holder keeps a record lock on the socket, which the kernel drops at its `close`, `exec`
//! or death. A program that inherits the socket keeps none, and may pass the socket on, so a
//! socket that one may have got stays on TCP for good.

pub mod family;
mod locks;
mod sets;

use std::os::fd::RawFd;

use family::Epoch;
pub use locks::{FIRST_OFFSET, is_held};
use locks::{Mark, Marks};
pub use sets::SetHolders;

use crate::stats::reason::Reason;
use crate::sys::sandbox::{self, Denial};
use crate::sys::{inherited_filter, inode};

/// Whether an inherited filter kills for a call of ours. Every relative has that filter too, so none
/// upgrades, and none needs to know the holders.
fn is_confined() -> bool {
    sandbox::may_kill() && inherited_filter::UPGRADE.has_been_killed()
}

/// Call this before a socket is shared. Fails, with the reason, if its holders cannot be counted.
pub fn prepare() -> Result<(), Reason> {
    if is_confined() {
        return Err(Reason::Sandbox(Denial::Deadly));
    }
    family::found().map_err(Reason::NoLocks)
}

/// What one process knows of a socket that others may hold. A forked child inherits it.
pub struct Sharing {
    pub since: Epoch,
    is_shown: bool,
}

impl Sharing {
    pub fn new() -> Self {
        Self {
            since: Epoch::now(),
            is_shown: false,
        }
    }

    pub fn is_shown(&self) -> bool {
        self.is_shown
    }

    /// Shows this process as a holder. A child inherits no lock, and closing any copy of a
    /// descriptor drops the process's own, so both call for this again.
    pub fn show(&mut self, fd: RawFd) -> Result<(), Reason> {
        if is_confined() {
            return Err(Reason::Sandbox(Denial::Deadly));
        }
        let shown = locks::hold(fd).inspect_err(|_| bar(fd));
        self.is_shown = shown.is_ok();
        shown.map_err(Reason::NoLocks)
    }

    /// Notes that a program which keeps no lock may get the socket.
    pub fn bequeath(&self, fd: RawFd) {
        if !is_confined() {
            Marks::of_socket(fd).add(Mark::Bequeathed, 0);
        }
    }

    /// Fails, with the reason, unless this process is the only holder.
    pub fn check_alone(&self, fd: RawFd) -> Result<(), Reason> {
        let marks = Marks::of_socket(fd);
        // A holder leaves its marks before its lock goes, so the lock is asked about first.
        let check = || {
            if is_held(fd) {
                Err(Reason::Forked)
            } else if marks.has(Mark::Barred) {
                Err(Reason::Barred)
            } else if marks.has(Mark::Bequeathed) || inode(fd).is_none() {
                Err(Reason::Inherited)
            } else {
                Ok(())
            }
        };
        if is_held(fd) {
            return Err(Reason::Forked);
        }
        self.since
            .while_settled(check)
            .unwrap_or(Err(Reason::Forked))
    }
}

/// Whether a forked relative may hold the socket.
pub fn has_other_holder(fd: RawFd) -> bool {
    family::while_settled(|| is_held(fd)) != Some(false)
}

/// For the only holder. Returns whether another had changed the socket's epoll registrations.
pub fn clear_marks(fd: RawFd) -> bool {
    let was_registered = has_others_registration(fd);
    Marks::of_socket(fd).clear();
    was_registered
}

/// Keeps every holder on TCP for good.
pub fn bar(fd: RawFd) {
    Marks::of_socket(fd).add(Mark::Barred, 0);
}

/// Warns the other holders that their records of the socket's epoll registrations may be stale.
pub fn note_registration(fd: RawFd) {
    Marks::of_socket(fd).add(Mark::Registered, family::member_id());
}

/// Whether another holder has changed the socket's epoll registrations.
pub fn has_others_registration(fd: RawFd) -> bool {
    Marks::of_socket(fd).has_other(Mark::Registered, family::member_id())
}
