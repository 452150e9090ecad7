//! Learns whether any other process holds a socket, with no help from one that has gone.
//!
//! A forked holder keeps a record lock on the socket, which the kernel drops at its `close`, `exec` or
//! death. A program that inherits the socket keeps none, and may pass the socket on, so a socket that one
//! may have got stays on TCP for good.

use std::os::fd::RawFd;

use super::fork_tree::GapCursor;
use super::locks::{FileFlag, FileFlags, is_held, probe_never_upgrades};
use super::{fork_tree, locks};
use crate::runtime::sandbox::Denial;
use crate::stats::reason::Reason;
use crate::sys::inode;

/// Call this before a socket is shared. Fails, with the reason, if its holders cannot be counted.
pub fn prepare() -> Result<(), Reason> {
    if probe_never_upgrades() {
        return Err(Reason::Sandbox(Denial::KillFilter));
    }
    fork_tree::map_shared_page().map_err(Reason::NoLocks)
}

/// What one process knows of a socket that others may hold. A forked child inherits it.
pub struct SocketHolders {
    pub since: GapCursor,
    has_lock: bool,
}

impl SocketHolders {
    pub fn new() -> Self {
        Self {
            since: GapCursor::now(),
            has_lock: false,
        }
    }

    pub fn has_lock(&self) -> bool {
        self.has_lock
    }

    /// Takes the record lock that shows this process as a holder. A child inherits no lock, and closing any copy
    /// of the fd drops it, so call this again after either. If it fails, every holder stays on TCP.
    pub fn take_lock(&mut self, fd: RawFd) -> Result<(), Reason> {
        if probe_never_upgrades() {
            return Err(Reason::Sandbox(Denial::KillFilter));
        }
        let locked = locks::hold(fd).inspect_err(|_| force_tcp(fd));
        self.has_lock = locked.is_ok();
        locked.map_err(Reason::NoLocks)
    }

    /// Notes that a program which keeps no lock may get the socket.
    pub fn prepare_for_exec(&self, fd: RawFd) {
        if !probe_never_upgrades() {
            FileFlags::of_socket(fd).add(FileFlag::Inherited, 0);
        }
    }

    /// Fails, with the reason, unless this process is the only holder.
    pub fn check_sole_holder(&self, fd: RawFd) -> Result<(), Reason> {
        let flags = FileFlags::of_socket(fd);
        // A holder sets its flags before its lock goes, so the lock is checked first.
        let check = || {
            if is_held(fd) {
                Err(Reason::Forked)
            } else if flags.has(FileFlag::TcpOnly) {
                Err(Reason::Barred)
            } else if flags.has(FileFlag::Inherited) || inode(fd).is_none() {
                Err(Reason::Inherited)
            } else {
                Ok(())
            }
        };
        if is_held(fd) {
            return Err(Reason::Forked);
        }
        let checked = self.since.without_gaps(check);
        checked.unwrap_or(Err(Reason::Forked))
    }
}

/// Whether a forked relative may hold the socket.
pub fn has_other_holder(fd: RawFd) -> bool {
    GapCursor::START.without_gaps(|| is_held(fd)) != Some(false)
}

/// Clears the socket's flags, for its only holder. Returns whether another had changed its epoll registrations.
pub fn clear_flags(fd: RawFd) -> bool {
    let was_registered = has_others_registration(fd);
    FileFlags::of_socket(fd).clear();
    was_registered
}

/// Keeps every holder on TCP for good.
pub fn force_tcp(fd: RawFd) {
    FileFlags::of_socket(fd).add(FileFlag::TcpOnly, 0);
}

/// Warns the other holders that their records of the socket's epoll registrations may be stale.
pub fn note_registration(fd: RawFd) {
    FileFlags::of_socket(fd).add(FileFlag::Registered, fork_tree::member_id());
}

/// Whether another holder has changed the socket's epoll registrations.
pub fn has_others_registration(fd: RawFd) -> bool {
    FileFlags::of_socket(fd).has_other(FileFlag::Registered, fork_tree::member_id())
}
