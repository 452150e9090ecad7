//! Connections that come from another program, by `exec` or over a Unix socket.
//!
//! The other processes that hold such a connection cannot be known, so it stays on TCP. This file only
//! reports that, in the log and to `rsocket ss` and `rsocket run --summary`. An inherited epoll set is tracked, so that
//! closing it can tell its other holders.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_core::config::stats::{ClaimedRecord, Counts, ProcessFlag, SocketStatus};

use super::fds;
use crate::fd::open;
use crate::registry::table;
use crate::runtime::lock::Lock;
use crate::runtime::log::{Level, log};
use crate::runtime::{config, process, sandbox};
use crate::share::holders::SetHolders;
use crate::share::relay::addresses::{self, Endpoint};
use crate::stats::board;
use crate::sys;
use crate::sys::{errno, tcp};

/// Whether the process has published the flag that tells `rsocket ss` of such connections. A forked child
/// inherits this and the flag.
static HAS_RAISED_FLAG: AtomicBool = AtomicBool::new(false);
/// For `rsocket run --summary`: each such connection's record and inode, by fd.
/// This is locked only under the fd table's lock, which `fork` holds.
static RECORDS: Lock<BTreeMap<RawFd, (ClaimedRecord, u64)>> = Lock::new(BTreeMap::new());

pub fn has_any() -> bool {
    HAS_RAISED_FLAG.load(Relaxed)
}

fn report(fd: RawFd) {
    let Some((local, peer)) = tcp::addresses(fd).filter(|_| tcp::is_tcp(fd)) else {
        return;
    };
    let real = |end: Endpoint, shown| end.behind_proxy(fd).unwrap_or(shown);
    let (local, peer) = (real(Endpoint::Local, local), real(Endpoint::Peer, peer));
    let cause = ProcessFlag::HasReceived.cause();
    let message = format_args!("{local} to {peer}: on TCP, because {}", cause.1);
    log(Level::Info, message);
    if !HAS_RAISED_FLAG.swap(true, Relaxed) {
        std::mem::forget(ProcessFlag::HasReceived.publish());
    }
    let is_recorded = board::is_summary() && process::check_is_owner();
    let Some(inode) = is_recorded.then(|| sys::inode(fd)).flatten() else {
        return;
    };
    let _no_forks = table::TABLE.lock();
    let Some(entry) = board::claim() else { return };
    entry.set_counts(Counts::default());
    entry.set_status(&SocketStatus {
        inode,
        process: process::owner_pid(),
        is_shared: true,
        is_used: true,
        local: Some(local),
        peer: Some(peer),
        cause: Some(cause.into()),
        ..SocketStatus::default()
    });
    if let Some((old, _)) = RECORDS.lock().insert(fd, (entry, inode)) {
        old.end();
    }
}

/// Reports an fd that has just come in a message.
pub fn note(fd: RawFd) {
    errno::kept(|| {
        fds::note_other(fd);
        addresses::note_new_fd(fd);
        let is_wanted =
            !has_any() || board::is_summary() || config::settings().log_level >= Level::Info;
        if config::is_on() && !sandbox::has_kill_filter() && is_wanted {
            report(fd);
        }
    });
}

/// Reports the sockets that the program was started with, and tracks its epoll sets.
pub fn note_all() {
    errno::kept(|| {
        let (mut sockets, mut sets) = (Vec::new(), Vec::new());
        if !config::is_on() {
            return;
        }
        let listed = open::each_fd(|fd, inode| match inode {
            Some(inode) => sockets.push((inode, fd)),
            None if fd > libc::STDERR_FILENO => {
                sets.extend(SetHolders::inherited_as(fd).zip(Some(fd)))
            }
            None => {}
        });
        if listed.is_err() {
            return addresses::expect_proxies();
        }
        for (holders, fd) in sets {
            fds::track_set(fd);
            table::set(fd).inspect(|set| set.kernel.sharing.set_holders(holders));
        }
        sockets.sort_unstable();
        sockets.dedup_by_key(|(inode, _)| *inode);
        for (_, fd) in sockets {
            addresses::note_new_fd(fd);
            if !table::is_socket(fd) {
                report(fd);
            }
        }
    });
}

/// Forgets the records in a forked child, since its parent keeps them.
pub fn leave_parent() {
    RECORDS.lock().clear();
}

#[inline]
pub fn may_have_record() -> bool {
    board::is_summary() && has_any()
}

/// Ends the record of an untracked fd that is about to close, if it has one.
pub fn before_close(fd: RawFd) {
    if may_have_record() {
        errno::kept(|| end_record_of(fd));
    }
}

#[cold]
fn end_record_of(fd: RawFd) {
    // Only a TCP socket may take the table's lock here: other files may be closed while we hold it.
    if !process::is_forking()
        && !sandbox::has_kill_filter()
        && tcp::is_tcp(fd)
        && process::check_is_owner()
    {
        let _no_forks = table::TABLE.lock();
        RECORDS.lock().remove_entry(&fd).into_iter().for_each(end);
    }
}

pub fn before_exit() {
    let _no_forks = table::TABLE.lock();
    let mut records = RECORDS.lock();
    std::mem::take(&mut *records).into_iter().for_each(end);
}

fn end((fd, (entry, inode)): (RawFd, (ClaimedRecord, u64))) {
    if !sandbox::has_kill_filter()
        && sys::inode(fd) == Some(inode)
        && let Ok(info) = tcp::info(fd)
    {
        entry.set_counts(Counts::from(&info));
    }
    entry.end();
}
