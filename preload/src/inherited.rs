//! Connections that come from another program, by `exec` or over a Unix socket.
//!
//! Their other holders cannot be known, so they are left to the kernel, and only their reason is given.

use std::os::fd::RawFd;

use crate::descriptors;
use crate::reason::Reason;
use crate::runtime::config;
use crate::runtime::log::{Level, log};
use crate::sys::{errno, proc, tcp};

fn is_logged() -> bool {
    config::is_on() && config::settings().log_level >= Level::Info
}

fn explain(fd: RawFd) {
    if let Some((local, peer)) = tcp::addresses(fd).filter(|_| tcp::is_tcp(fd)) {
        log(
            Level::Info,
            format_args!("{local} to {peer}: on TCP, because {}", Reason::Received),
        );
    }
}

/// For a descriptor that has just come in a message.
pub fn note(fd: RawFd) {
    errno::kept(|| {
        descriptors::note_other(fd);
        if is_logged() {
            explain(fd);
        }
    });
}

/// For the descriptors that the program was started with.
pub fn note_all() {
    errno::kept(|| {
        let mut sockets = Vec::new();
        if is_logged()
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
