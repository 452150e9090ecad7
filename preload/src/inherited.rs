//! Connections that come from another program, by `exec` or over a Unix socket.
//!
//! Their other holders cannot be known, so they are left to the kernel, and only their reason is given.

use std::collections::BTreeMap;
use std::os::fd::RawFd;

use rsocket::status::{Counts, Entry, Facts};

use crate::reason::Reason;
use crate::runtime::config;
use crate::runtime::lock::Lock;
use crate::runtime::log::{Level, log};
use crate::sys::{self, errno, proc, sandbox, tcp};
use crate::{board, descriptors, process};

/// Their records, by number. No hook sees one close, so its record lasts until another gets the
/// number. It is locked only under the descriptor table's lock, which `fork` holds.
static SHOWN: Lock<BTreeMap<RawFd, Entry>> = Lock::new(BTreeMap::new());

fn explain(fd: RawFd) {
    let Some((local, peer)) = tcp::addresses(fd).filter(|_| tcp::is_tcp(fd)) else {
        return;
    };
    let reason = Reason::Received;
    log(
        Level::Info,
        format_args!("{local} to {peer}: on TCP, because {reason}"),
    );
    let Some(inode) = sys::inode(fd).filter(|_| process::owns_memory()) else {
        return;
    };
    let _no_forks = descriptors::TABLE.lock();
    let Some(entry) = board::claim() else { return };
    entry.set_counts(Counts::default());
    entry.set_facts(&Facts {
        inode,
        process: process::owner(),
        is_shared: true,
        local: Some(local),
        peer: Some(peer),
        cause: Some(reason.cause()),
        ..Facts::default()
    });
    match SHOWN.lock().insert(fd, entry) {
        Some(old) if board::is_summary() => old.end(),
        Some(old) => old.free(),
        None => {}
    }
}

/// For a descriptor that has just come in a message.
pub fn note(fd: RawFd) {
    errno::kept(|| {
        descriptors::note_other(fd);
        if config::is_on() && !sandbox::is_deadly() {
            explain(fd);
        }
    });
}

/// For the descriptors that the program was started with.
pub fn note_all() {
    errno::kept(|| {
        let mut sockets = Vec::new();
        if config::is_on()
            && proc::each_socket_of("self", |fd, inode| sockets.push((inode, fd))).is_ok()
        {
            sockets.sort_unstable();
            sockets.dedup_by_key(|(inode, _)| *inode);
            let is_inherited = |fd: &RawFd| !descriptors::is_socket(*fd);
            sockets
                .into_iter()
                .map(|(_, fd)| fd)
                .filter(is_inherited)
                .for_each(explain);
        }
    });
}

/// In a forked child, whose parent keeps these records.
pub fn leave_parent() {
    SHOWN.lock().clear();
}
