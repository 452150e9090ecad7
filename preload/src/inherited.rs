//! Connections that come from another program, by `exec` or over a Unix socket.
//!
//! Their other holders cannot be known, so they are left to the kernel, and only their reason is given.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_core::config::stats::{Counts, Entry, Facts, Flag};

use crate::descriptors;
use crate::runtime::lock::Lock;
use crate::runtime::log::{Level, log};
use crate::runtime::{config, process};
use crate::share::relay::addresses::{self, Endpoint};
use crate::stats::board;
use crate::sys::{self, errno, sandbox, tcp};

/// A forked child keeps it, as it does the flag itself.
static HAS_RAISED_FLAG: AtomicBool = AtomicBool::new(false);
/// Their records and inodes by number, for a summary.
/// It is locked only under the descriptor table's lock, which `fork` holds.
static RECORDS: Lock<BTreeMap<RawFd, (Entry, u64)>> = Lock::new(BTreeMap::new());

pub fn has_any() -> bool {
    HAS_RAISED_FLAG.load(Relaxed)
}

fn explain(fd: RawFd) {
    let Some((local, peer)) = tcp::addresses(fd).filter(|_| tcp::is_tcp(fd)) else {
        return;
    };
    let real = |end: Endpoint, shown| end.behind_proxy(fd).unwrap_or(shown);
    let (local, peer) = (real(Endpoint::Local, local), real(Endpoint::Peer, peer));
    let cause = Flag::HasReceived.cause();
    log(
        Level::Info,
        format_args!("{local} to {peer}: on TCP, because {}", cause.1),
    );
    if !HAS_RAISED_FLAG.swap(true, Relaxed) {
        std::mem::forget(Flag::HasReceived.raise());
    }
    let is_recorded = board::is_summary() && process::owns_memory();
    let Some(inode) = is_recorded.then(|| sys::inode(fd)).flatten() else {
        return;
    };
    let _no_forks = descriptors::TABLE.lock();
    let Some(entry) = board::claim() else { return };
    entry.set_counts(Counts::default());
    entry.set_facts(&Facts {
        inode,
        process: process::owner(),
        is_shared: true,
        is_used: true,
        local: Some(local),
        peer: Some(peer),
        cause: Some(cause.into()),
        ..Facts::default()
    });
    if let Some((old, _)) = RECORDS.lock().insert(fd, (entry, inode)) {
        old.end();
    }
}

/// For a descriptor that has just come in a message.
pub fn note(fd: RawFd) {
    errno::kept(|| {
        descriptors::note_other(fd);
        addresses::note(fd);
        let has_news = !HAS_RAISED_FLAG.load(Relaxed)
            || board::is_summary()
            || config::settings().log_level >= Level::Info;
        if config::is_on() && !sandbox::is_deadly() && has_news {
            explain(fd);
        }
    });
}

/// For the descriptors that the program was started with.
pub fn note_all() {
    errno::kept(|| {
        let mut sockets = Vec::new();
        if !config::is_on() {
            return;
        }
        if sys::table::each_socket(|fd, inode| sockets.push((inode, fd))).is_err() {
            return addresses::expect_proxies();
        }
        sockets.sort_unstable();
        sockets.dedup_by_key(|(inode, _)| *inode);
        for (_, fd) in sockets {
            addresses::note(fd);
            if !descriptors::is_socket(fd) {
                explain(fd);
            }
        }
    });
}

/// In a forked child, whose parent keeps these records.
pub fn leave_parent() {
    RECORDS.lock().clear();
}

#[inline]
pub fn may_have_record() -> bool {
    board::is_summary() && HAS_RAISED_FLAG.load(Relaxed)
}

/// For any descriptor that is not tracked.
pub fn before_close(fd: RawFd) {
    if may_have_record() {
        errno::kept(|| end_record_of(fd));
    }
}

#[cold]
fn end_record_of(fd: RawFd) {
    // Other files may be closed under our own locks.
    if !process::is_forking() && !sandbox::is_deadly() && tcp::is_tcp(fd) && process::owns_memory()
    {
        let _no_forks = descriptors::TABLE.lock();
        RECORDS.lock().remove_entry(&fd).into_iter().for_each(end);
    }
}

pub fn before_exit() {
    let _no_forks = descriptors::TABLE.lock();
    std::mem::take(&mut *RECORDS.lock())
        .into_iter()
        .for_each(end);
}

fn end((fd, (entry, inode)): (RawFd, (Entry, u64))) {
    if !sandbox::is_deadly()
        && sys::inode(fd) == Some(inode)
        && let Ok(info) = tcp::info(fd)
    {
        entry.set_counts(Counts::from(&info));
    }
    entry.end();
}
