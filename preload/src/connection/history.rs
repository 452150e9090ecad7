//! What `TCP_INFO` and `SIOCOUTQ` must remember of a connection's rings.
//!
//! Ring bytes share the fate of the TCP bytes before them, since the reader cannot have them any
//! sooner: they count as unsent or unacknowledged while those are.

use std::collections::VecDeque;

use super::ring_totals::Totals;

/// A reader stops giving credits at about this many unread runs.
const MOST_RUNS: usize = 64;
/// More than a reader with the usual sizes lets be unread on its ring.
const MOST_UNREAD: u64 = 1 << 20;

/// The ring bytes from offset `start` on follow `tcp_bytes` bytes of TCP.
#[derive(Clone, Copy, Default)]
struct Run {
    start: u64,
    tcp_bytes: u64,
}

#[derive(Default)]
pub struct History {
    /// The traffic of earlier rings, which have gone.
    pub totals: Totals,
    earlier_runs: VecDeque<Run>,
    last_run: Run,
    /// Ring bytes that the peer is known to have read.
    pub peer_read: u64,
}

impl History {
    /// Call this after each write to TCP, with the bytes sent so far on the present rings and on TCP.
    #[inline]
    pub fn start_run(&mut self, ring_bytes: u64, tcp_bytes: u64) {
        let start = self.totals.sent.bytes + ring_bytes;
        if start != self.last_run.start {
            if self.earlier_runs.len() == MOST_RUNS {
                self.earlier_runs.pop_front();
            }
            self.earlier_runs.push_back(self.last_run);
        }
        self.last_run = Run { start, tcp_bytes };
    }

    /// Of `sent` ring bytes, those that are unread and come after TCP byte number `tcp_offset`.
    pub fn ring_bytes_after(&self, tcp_offset: u64, sent: u64) -> u64 {
        let mut runs = self.earlier_runs.iter().chain([&self.last_run]);
        runs.find(|run| run.tcp_bytes > tcp_offset)
            .map_or(0, |run| {
                let first_unread = run.start.max(self.peer_read);
                sent.saturating_sub(first_unread).min(MOST_UNREAD)
            })
    }
}
