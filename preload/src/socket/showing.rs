//! Keeps a socket's record on the [board](crate::stats::board) up to date.
//!
//! A socket gets one when it first becomes busy, so a short connection pays nothing, and a reader
//! takes a socket with none not to have been busy. From then on its counts are plain stores.

use rsocket_core::config::stats::{Counts, Entry, Facts};

use super::{Path, State};
use crate::runtime::process;
use crate::stats::board;
use crate::stats::reason::Reason;
use crate::sys::{self, sandbox, tcp};

#[derive(Default)]
pub struct Showing {
    entry: Option<Entry>,
    /// The board's era when it last asked for an entry, or zero.
    era: u32,
    inode: u64,
    is_used: bool,
    is_shared: bool,
    is_over: bool,
    is_in_summary: bool,
}

impl State {
    /// For each read or write while it is on TCP.
    #[inline]
    pub(super) fn note_use(&mut self, is_busy: bool) {
        if (is_busy || board::is_summary())
            && (self.showing.era != board::era() || !self.showing.is_used)
        {
            self.showing.is_used = true;
            self.start_showing();
        }
    }

    /// Asks for a record again, if it has asked before and the board has changed since.
    #[inline]
    pub fn renew_record(&mut self) {
        if self.showing.era != 0 && self.showing.era != board::era() {
            self.start_showing();
        }
    }

    #[cold]
    pub(super) fn start_showing(&mut self) {
        let showing = &self.showing;
        // A summary's board stays the same file.
        let is_current =
            showing.entry.is_some() && (showing.era == board::era() || board::is_summary());
        if !is_current && !showing.is_over && !sandbox::is_deadly() {
            if !process::owns_memory() {
                return;
            }
            let inode = sys::inode(self.fd());
            self.showing.entry = inode.and_then(|_| board::claim());
            self.showing.inode = inode.unwrap_or(0);
            self.showing.is_in_summary = board::is_summary();
        }
        self.showing.era = board::era();
        self.show();
    }

    /// Call this after any change but of its counts.
    pub(super) fn show(&self) {
        // The reason before that one is the one to report.
        if let Some(entry) = &self.showing.entry
            && self.reason != Reason::Closed
        {
            entry.set_counts(self.counts());
            entry.set_facts(&self.facts());
        }
    }

    fn facts(&self) -> Facts {
        let on_tcp = || Facts {
            is_listener: self.is_listener,
            local: self.addresses.map(|(local, _)| local),
            peer: self.addresses.map(|(_, peer)| peer),
            ..Facts::default()
        };
        let facts = match &self.path {
            Path::Native(native) => native.facts(),
            // A `vfork` child can only stop them.
            Path::Rings(link) if !link.stream.is_over() => Facts {
                provider: Some(link.stream.provider().into()),
                cause: link.hindrance.map(|hindrance| hindrance.cause()),
                ..on_tcp()
            },
            _ if self.is_listener => Facts {
                cause: self.legacy.as_ref().map(Reason::cause),
                ..on_tcp()
            },
            _ => Facts {
                cause: Some(self.reason.cause()),
                ..on_tcp()
            },
        };
        Facts {
            inode: self.showing.inode,
            process: process::owner(),
            is_shared: self.showing.is_shared,
            is_used: self.showing.is_used,
            ..facts
        }
    }

    #[inline(always)]
    pub(super) fn counts(&self) -> Counts {
        let (ring_sent, ring_received) = match &self.path {
            Path::Rings(link) => (
                link.stream.outbound().sent(),
                link.stream.inbound().received(),
            ),
            Path::Native(native) => native.totals(),
            _ => (0, 0),
        };
        Counts {
            ring_sent: self.counters.ring_sent + ring_sent,
            ring_received: self.counters.ring_received + ring_received,
            tcp_sent: self.counters.tcp_written,
            tcp_received: self.counters.tcp_read,
        }
    }

    #[inline(always)]
    pub(super) fn show_counts(&self) {
        if let Some(entry) = &self.showing.entry {
            entry.set_counts(self.counts());
        }
    }

    /// These two take the count of its present rings.
    #[inline(always)]
    pub(super) fn show_sent(&self, bytes: u64) {
        if let Some(entry) = &self.showing.entry {
            entry.set_ring_sent(self.counters.ring_sent + bytes);
        }
    }

    #[inline(always)]
    pub(super) fn show_received(&self, bytes: u64) {
        if let Some(entry) = &self.showing.entry {
            entry.set_ring_received(self.counters.ring_received + bytes);
        }
    }

    /// Its numbers have come to name a stand-in, or the real socket again.
    pub(super) fn show_new_file(&mut self) {
        self.showing.inode = sys::inode(self.fd()).unwrap_or(0);
        self.show();
    }

    pub(super) fn note_sharing(&mut self) {
        if !std::mem::replace(&mut self.showing.is_shared, true) {
            self.show();
        }
    }

    pub(super) fn leave_parents_record(&mut self) {
        self.showing = Showing {
            is_shared: true,
            // A listener gets its record back when it is next used.
            era: if self.is_listener {
                self.showing.era
            } else {
                0
            },
            ..Showing::default()
        };
    }

    /// For its last `close`, or the process's exit.
    #[inline]
    pub fn stop_showing(&mut self) {
        if board::is_summary() || self.showing.is_in_summary {
            self.leave_record_for_summary();
        } else if let Some(entry) = self.showing.entry.take() {
            board::free(entry);
        }
        self.showing.is_over = true;
    }

    #[cold]
    fn leave_record_for_summary(&mut self) {
        if self.showing.is_shared && !self.showing.is_used && self.showing.entry.is_none() {
            return;
        }
        // The kernel has counted the calls that we did not see, too.
        let may_ask =
            !sandbox::is_deadly() && !self.is_listener && self.relaying.stand_in.is_none();
        let info = may_ask.then(|| tcp::info(self.fd()).ok()).flatten();
        let on_tcp = info.as_ref().map(Counts::from).unwrap_or_default();
        if !self.showing.is_used && !self.showing.is_shared && on_tcp.tcp_sent > 0 {
            self.explain(Reason::UnseenCalls);
        }
        if on_tcp.on_tcp() > 0 {
            self.start_showing();
        }
        if let Some(entry) = self.showing.entry.take() {
            entry.set_counts(self.counts().or_more(on_tcp));
            entry.end();
        }
    }
}
