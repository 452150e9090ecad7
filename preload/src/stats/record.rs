//! One socket's record on the status [board](super::board), which `rsocket ss` reads, and its lines in the log.
//!
//! A socket claims a record when it first becomes busy, so a short connection pays nothing, and
//! `rsocket ss` takes a socket with none not to have been busy. From then on its counts are plain stores.
//! Under `rsocket run --summary` every connection claims one, and leaves it behind to be added up.

use std::fmt::{Arguments, Display};
use std::net::SocketAddr;
use std::os::fd::RawFd;

use rsocket_core::config::stats::{ClaimedRecord, Counts, SocketStatus};

use super::board;
use crate::runtime::log::{Level, log};
use crate::runtime::{process, sandbox};
use crate::sys::{self, tcp};

#[derive(Default)]
pub struct StatsRecord {
    claimed: Option<ClaimedRecord>,
    /// The board's generation when the socket last asked for a record, or zero if it never has.
    generation: u32,
    inode: u64,
    /// The hooks have seen a read or a write.
    is_used: bool,
    /// Another process has held the socket too.
    is_shared: bool,
    has_ended: bool,
    /// The record was claimed on a summary's board.
    is_in_summary: bool,
}

impl StatsRecord {
    /// Notes a read or write on TCP. Returns whether the socket should now [claim](Self::claim) a record.
    #[inline]
    pub fn note_call(&mut self, is_busy: bool) -> bool {
        let is_due = (is_busy || board::is_summary())
            && (self.generation != board::generation() || !self.is_used);
        self.is_used |= is_due;
        is_due
    }

    /// Whether the socket has asked for a record, and the board has come or gone since.
    #[inline]
    pub fn is_outdated(&self) -> bool {
        self.generation != 0 && self.generation != board::generation()
    }

    /// Claims a record on the board, unless the socket has a current one. Publish afterwards.
    pub fn claim(&mut self, fd: RawFd) {
        // A summary's board is the same file in every generation, so its records stay valid.
        let is_current = self.claimed.is_some() && (!self.is_outdated() || board::is_summary());
        if !is_current && !self.has_ended && !sandbox::has_kill_filter() {
            if !process::check_is_owner() {
                return;
            }
            let inode = sys::inode(fd);
            self.claimed = inode.and_then(|_| board::claim());
            self.inode = inode.unwrap_or(0);
            self.is_in_summary = board::is_summary();
        }
        self.generation = board::generation();
    }

    pub fn publish(&self, counts: Counts, status: impl FnOnce() -> SocketStatus) {
        if let Some(claimed) = &self.claimed {
            claimed.set_counts(counts);
            claimed.set_status(&SocketStatus {
                inode: self.inode,
                process: process::owner_pid(),
                is_shared: self.is_shared,
                is_used: self.is_used,
                ..status()
            });
        }
    }

    #[inline(always)]
    pub fn publish_counts(&self, counts: impl FnOnce() -> Counts) {
        if let Some(claimed) = &self.claimed {
            claimed.set_counts(counts());
        }
    }

    #[inline(always)]
    pub fn publish_ring_sent(&self, bytes: impl FnOnce() -> u64) {
        if let Some(claimed) = &self.claimed {
            claimed.set_ring_sent(bytes());
        }
    }

    #[inline(always)]
    pub fn publish_ring_received(&self, bytes: impl FnOnce() -> u64) {
        if let Some(claimed) = &self.claimed {
            claimed.set_ring_received(bytes());
        }
    }

    /// Notes that the socket's fds have been switched to a proxy socket, or back to the real one.
    pub fn note_new_file(&mut self, fd: RawFd) {
        self.inode = sys::inode(fd).unwrap_or(0);
    }

    /// Notes that another process holds the socket too. Returns true the first time.
    pub fn note_shared(&mut self) -> bool {
        !std::mem::replace(&mut self.is_shared, true)
    }

    /// Resets a forked child's copy, which must not write to the parent's record. If the parent had one, the
    /// copy is left [outdated](Self::is_outdated).
    pub fn leave_parent(&mut self) {
        *self = Self {
            is_shared: true,
            generation: self.generation,
            ..Self::default()
        };
    }

    /// Whether `rsocket run --summary` is to count the socket. One that a child has only inherited is its parent's.
    #[inline]
    pub fn is_for_summary(&self) -> bool {
        (board::is_summary() || self.is_in_summary)
            && (self.claimed.is_some() || self.is_used || !self.is_shared)
    }

    pub fn has_seen_no_calls(&self) -> bool {
        !self.is_used && !self.is_shared
    }

    /// The kernel's counts, which include calls that no hook saw. Zeros if a seccomp filter could kill for asking.
    pub fn kernel_counts(&self, fd: RawFd) -> Counts {
        if sandbox::has_kill_filter() {
            return Counts::default();
        }
        tcp::info(fd).as_ref().map(Counts::from).unwrap_or_default()
    }

    /// Gives up the record at the last `close` or at exit. A summary's stays, with these final counts.
    #[inline]
    pub fn end(&mut self, counts: Counts) {
        let is_for_summary = self.is_for_summary();
        match self.claimed.take() {
            Some(claimed) if is_for_summary => {
                claimed.set_counts(counts);
                claimed.end();
            }
            Some(claimed) => board::free(claimed),
            None => {}
        }
        self.has_ended = true;
    }
}

/// This end's address and the peer's, once they are known.
type Addresses = Option<(SocketAddr, SocketAddr)>;

pub fn log_about(fd: RawFd, addresses: Addresses, level: Level, message: Arguments<'_>) {
    match addresses {
        Some((local, peer)) => log(level, format_args!("{local} to {peer}: {message}")),
        None => log(level, format_args!("descriptor {fd}: {message}")),
    }
}

/// Logs a connection's end and its counts. `on_tcp` says which part of the connection ended on TCP, and why.
pub fn log_ending(
    fd: RawFd,
    addresses: Addresses,
    level: Level,
    ending: &str,
    on_tcp: Option<(&str, &dyn Display)>,
    counts: Counts,
) {
    let bytes = format_args!(
        "sent {} bytes on the ring and {} on TCP, received {} and {}",
        counts.ring_sent, counts.tcp_sent, counts.ring_received, counts.tcp_received
    );
    let log = |message: Arguments<'_>| log_about(fd, addresses, level, message);
    match on_tcp {
        Some((part, why)) => log(format_args!("{ending} {part}, because {why}: {bytes}")),
        None => log(format_args!("{ending}: {bytes}")),
    }
}
