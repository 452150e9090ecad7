//! One socket's record on the status [board](super::board), and its lines in the log.
//!
//! A socket gets a record when it first becomes busy, so a short connection pays nothing, and
//! `rsocket ss` takes a socket with none not to have been busy. From then on its counts are plain stores.

use std::fmt::{Arguments, Display};
use std::net::SocketAddr;
use std::os::fd::RawFd;

use rsocket_core::config::stats::{ClaimedRecord, Counts, SocketStatus};

use super::board;
use crate::runtime::log::{Level, log};
use crate::runtime::{process, sandbox};
use crate::sys;
use crate::sys::tcp;

#[derive(Default)]
pub struct StatsRecord {
    entry: Option<ClaimedRecord>,
    /// The board's generation when the socket last asked for an entry, or zero if it never has.
    generation: u32,
    inode: u64,
    /// The hooks have seen a read or a write.
    is_used: bool,
    /// Another process has held the socket too.
    is_shared: bool,
    has_ended: bool,
    is_in_summary: bool,
}

impl StatsRecord {
    /// For each read or write on TCP. Returns whether the socket should now [claim](Self::claim) an entry.
    #[inline]
    pub fn note_call(&mut self, is_busy: bool) -> bool {
        let is_due = (is_busy || board::is_summary())
            && (self.generation != board::generation() || !self.is_used);
        self.is_used |= is_due;
        is_due
    }

    /// Whether the socket has asked for an entry, and the board has come or gone since.
    #[inline]
    pub fn is_outdated(&self) -> bool {
        self.generation != 0 && self.generation != board::generation()
    }

    /// Takes an entry on the board, unless the socket has a current one. Publish afterwards.
    pub fn claim(&mut self, fd: RawFd) {
        // A summary's board stays the same file.
        let is_current = self.entry.is_some() && (!self.is_outdated() || board::is_summary());
        if !is_current && !self.has_ended && !sandbox::has_kill_filter() {
            if !process::check_is_owner() {
                return;
            }
            let inode = sys::inode(fd);
            self.entry = inode.and_then(|_| board::claim());
            self.inode = inode.unwrap_or(0);
            self.is_in_summary = board::is_summary();
        }
        self.generation = board::generation();
    }

    pub fn publish(&self, counts: Counts, facts: impl FnOnce() -> SocketStatus) {
        if let Some(entry) = &self.entry {
            entry.set_counts(counts);
            entry.set_status(&SocketStatus {
                inode: self.inode,
                process: process::owner_pid(),
                is_shared: self.is_shared,
                is_used: self.is_used,
                ..facts()
            });
        }
    }

    #[inline(always)]
    pub fn publish_counts(&self, counts: impl FnOnce() -> Counts) {
        self.entry
            .as_ref()
            .inspect(|entry| entry.set_counts(counts()));
    }

    #[inline(always)]
    pub fn publish_ring_sent(&self, bytes: impl FnOnce() -> u64) {
        self.entry
            .as_ref()
            .inspect(|entry| entry.set_ring_sent(bytes()));
    }

    #[inline(always)]
    pub fn publish_ring_received(&self, bytes: impl FnOnce() -> u64) {
        self.entry
            .as_ref()
            .inspect(|entry| entry.set_ring_received(bytes()));
    }

    /// The socket's fds have come to name a proxy socket, or the real one again.
    pub fn note_new_file(&mut self, fd: RawFd) {
        self.inode = sys::inode(fd).unwrap_or(0);
    }

    /// Returns whether that is news.
    pub fn note_shared(&mut self) -> bool {
        !std::mem::replace(&mut self.is_shared, true)
    }

    /// In a forked child, which must not write to its parent's entry. If the parent had one, the
    /// record is left [outdated](Self::is_outdated).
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
            && (self.entry.is_some() || self.is_used || !self.is_shared)
    }

    pub fn has_seen_no_calls(&self) -> bool {
        !self.is_used && !self.is_shared
    }

    pub fn kernel_counts(&self, fd: RawFd) -> Counts {
        let info = (!sandbox::has_kill_filter())
            .then(|| tcp::info(fd).ok())
            .flatten();
        info.as_ref().map(Counts::from).unwrap_or_default()
    }

    /// For the last `close`, or the process's exit. A summary's entry stays, with these final counts.
    #[inline]
    pub fn end(&mut self, counts: Counts) {
        let is_for_summary = self.is_for_summary();
        match self.entry.take() {
            Some(entry) if is_for_summary => {
                entry.set_counts(counts);
                entry.end();
            }
            Some(entry) => board::free(entry),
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

/// `on_tcp` says which part of the connection ended on TCP, and why.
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
    match on_tcp {
        Some((part, why)) => log_about(
            fd,
            addresses,
            level,
            format_args!("{ending} {part}, because {why}: {bytes}"),
        ),
        None => log_about(fd, addresses, level, format_args!("{ending}: {bytes}")),
    }
}
