//! Puts the bytes of a stream's two *lanes*, the ring and TCP, back in the order in which they were sent.
//!
//! A sender that moves onto the ring first sends a *mark*: the count of bytes that it has sent on
//! TCP. The ring bytes after a mark are read once that many TCP bytes have been.

use std::collections::VecDeque;

use super::message::Violation;

/// The next bytes of the stream, and where they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece {
    Ring(usize),
    Tcp(usize),
}

impl Piece {
    #[inline]
    pub fn bytes(self) -> usize {
        let (Self::Ring(len) | Self::Tcp(len)) = self;
        len
    }

    #[inline]
    #[must_use]
    pub fn at_most(self, limit: usize) -> Self {
        match self {
            Self::Ring(len) => Self::Ring(len.min(limit)),
            Self::Tcp(len) => Self::Tcp(len.min(limit)),
        }
    }
}

/// Unread ring bytes that follow the first `mark` bytes of TCP.
#[derive(Clone, Copy, Debug)]
struct Run {
    mark: u64,
    len: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Lanes {
    /// The unread runs, oldest first. No run is empty.
    runs: VecDeque<Run>,
    mark: u64,
    tcp_read: u64,
    /// The sender has sent a mark, and will send a spill before it next uses TCP.
    on_ring: bool,
}

impl Lanes {
    /// Lanes with `len` ring bytes that come before anything on TCP.
    pub fn of_one_run(len: usize) -> Self {
        let mut lanes = Self::default();
        lanes.extend(len);
        lanes
    }

    pub(super) fn set_mark(&mut self, mark: u64) -> Result<(), Violation> {
        let previous = self.mark;
        if mark < previous {
            return Err(Violation::MarkWentBack { previous, mark });
        }
        (self.mark, self.on_ring) = (mark, true);
        Ok(())
    }

    pub(super) fn leave_ring(&mut self) {
        self.on_ring = false;
    }

    #[inline]
    pub(super) fn is_on_ring(&self) -> bool {
        self.on_ring
    }

    #[inline]
    pub(super) fn runs(&self) -> usize {
        self.runs.len()
    }

    #[inline(always)]
    pub(super) fn extend(&mut self, len: usize) {
        let mark = self.mark;
        match self.runs.back_mut() {
            Some(run) if run.mark == mark => run.len += len,
            _ if len == 0 => {}
            _ => self.runs.push_back(Run { mark, len }),
        }
    }

    /// Bytes taken from TCP since the connection began.
    #[inline]
    pub fn tcp_read(&self) -> u64 {
        self.tcp_read
    }

    /// Whether TCP may hold bytes of the stream. If not, a reader need not ask it.
    #[inline]
    pub fn expects_tcp(&self) -> bool {
        !self.on_ring || self.tcp_read < self.mark
    }

    /// What to read next. `tcp_queued` must have been measured *before* the ring was last polled:
    /// in the other order, TCP bytes could pass ring bytes that were sent before them.
    #[inline]
    pub fn next(&self, tcp_queued: usize) -> Option<Piece> {
        let tcp = match self.runs.front() {
            Some(run) if run.mark <= self.tcp_read => return Some(Piece::Ring(run.len)),
            Some(run) => (run.mark - self.tcp_read).min(tcp_queued as u64) as usize,
            None => tcp_queued,
        };
        (tcp > 0).then_some(Piece::Tcp(tcp))
    }

    /// Records that the program has read all or the start of what [`Self::next`] gave.
    #[inline(always)]
    pub fn advance(&mut self, piece: Piece) {
        match (piece, self.runs.front_mut()) {
            (Piece::Tcp(len), _) => self.tcp_read += len as u64,
            (Piece::Ring(len), Some(run)) if len < run.len => run.len -= len,
            (Piece::Ring(_), _) => drop(self.runs.pop_front()),
        }
    }

    /// How many bytes could be read now, from both lanes.
    pub fn deliverable(&self, tcp_queued: usize) -> usize {
        let arrived = self.tcp_read + tcp_queued as u64;
        let runs = self.runs.iter().take_while(|run| run.mark <= arrived);
        runs.map(|run| run.len).sum::<usize>() + tcp_queued
    }
}
