//! Learns whether any other process holds an epoll set.
//!
//! A process's record lock on a set would end as it closed any eventfd or timerfd, since they share one inode.
//! The kernel therefore counts forked holders by a System V segment that each has attached. A process that calls
//! `exec` flags the set with its pid, by a lock on the open file, and the new program removes that flag when it closes
//! the set. A program without the library never does, so the set's sockets then stay on TCP.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use once_cell::race::OnceBox;
use rustix::fs::fstat;

use super::attach_count::AttachCount;
use super::locks::{self, FileFlag, FileFlags};
use crate::runtime::{clock, sandbox};
use crate::sys::borrow;

/// What one process knows of a set that others may hold. A forked child inherits it.
#[derive(Default)]
pub struct SetHolders {
    /// The offset of the set's flags.
    base: i64,
    /// Counts the forked holders. Holds `None` if the kernel would make no segment to count them by.
    forked: OnceBox<Option<AttachCount>>,
    /// How often this process has shared the set, and that count when it was last the sole holder.
    shares: AtomicU64,
    shares_when_sole: AtomicU64,
    /// The clock tick at which another holder was last found. Cached, since a busy socket asks at every call.
    shared_at: AtomicU64,
    /// The set's holders cannot be known, or it was flagged so when this process closed it.
    is_tcp_only: AtomicBool,
    /// If this program inherited the set, the value of the flag that says so.
    own_flag: Option<u32>,
}

impl SetHolders {
    pub fn new() -> Self {
        Self {
            base: locks::new_set_base(),
            ..Self::default()
        }
    }

    /// For a program that has just started. `None` unless `fd` is a set that is flagged with its pid.
    pub fn inherited_as(fd: RawFd) -> Option<Self> {
        // An epoll set has no file type.
        let is_typeless = || fstat(borrow(fd)).is_ok_and(|file| file.st_mode & libc::S_IFMT == 0);
        (is_typeless() && !sandbox::probe_for_kill_filter()).then_some(())?;
        Some(Self {
            base: locks::find_set_base(fd, FileFlag::Inherited, pid())?,
            is_tcp_only: true.into(),
            own_flag: Some(pid()),
            ..Self::default()
        })
    }

    pub fn prepare_to_fork(&self, fd: RawFd) {
        if self.own_flag.is_some() {
            // The set's first holder cannot count this program's children.
            self.force_tcp(fd);
        }
        self.forked.get_or_init(|| Box::new(AttachCount::new()));
        self.shares.fetch_add(1, SeqCst);
    }

    /// This process is about to become a program that has the set as `fd`.
    pub fn prepare_for_exec(&self, fd: RawFd) {
        let flags = FileFlags::of_set(fd, self.base);
        // One flag cannot stand for two fds, or for two processes with one pid in different PID namespaces.
        if sandbox::probe_for_kill_filter() || flags.has_value(FileFlag::Inherited, pid()) {
            return self.force_tcp(fd);
        }
        self.is_tcp_only.store(true, SeqCst);
        flags.add(FileFlag::Inherited, pid());
    }

    /// Tells every holder that the set has gone where its waiters cannot be known.
    pub fn force_tcp(&self, fd: RawFd) {
        self.is_tcp_only.store(true, SeqCst);
        if !locks::probe_never_upgrades() {
            FileFlags::of_set(fd, self.base).add(FileFlag::TcpOnly, 0);
        }
    }

    /// Call this before the process closes `fd`, its last one for the set.
    pub fn leave(&self, fd: RawFd) {
        let flags = FileFlags::of_set(fd, self.base);
        if let Some(own) = self.own_flag.filter(|_| !sandbox::has_kill_filter()) {
            flags.remove(FileFlag::Inherited, own);
        }
        let is_flagged = || sandbox::has_kill_filter() || self.is_flagged(fd);
        if self.shares_when_sole.load(SeqCst) != self.shares.load(SeqCst) && is_flagged() {
            self.is_tcp_only.store(true, SeqCst);
        }
        if let Some(Some(count)) = self.forked.get() {
            count.detach();
        }
    }

    fn is_flagged(&self, fd: RawFd) -> bool {
        let flags = FileFlags::of_set(fd, self.base);
        // A new program sets the second flag before it removes the first.
        flags.has(FileFlag::Inherited) || flags.has(FileFlag::TcpOnly)
    }

    pub fn has_forked_holder(&self) -> bool {
        let has_others =
            |count: &Option<AttachCount>| count.as_ref().is_none_or(AttachCount::has_others);
        self.forked.get().is_some_and(has_others)
    }

    /// False only if no other process holds the set. `fd` is `None` once this one has closed it.
    pub fn has_others(&self, fd: impl FnOnce() -> Option<RawFd>) -> bool {
        let shares = self.shares.load(SeqCst);
        if self.is_tcp_only.load(SeqCst) {
            return true;
        } else if self.shares_when_sole.load(SeqCst) == shares {
            return false;
        }
        // A forked holder sets its flags before it goes, so the count is checked first.
        let tick = clock::last_tick();
        let has_others = self.shared_at.load(SeqCst) == tick
            || self.has_forked_holder()
            || fd().is_some_and(|fd| self.is_flagged(fd));
        if has_others {
            self.shared_at.store(tick, SeqCst);
        } else {
            self.shares_when_sole.store(shares, SeqCst);
        }
        has_others
    }
}

fn pid() -> u32 {
    rustix::process::getpid().as_raw_pid() as u32
}
