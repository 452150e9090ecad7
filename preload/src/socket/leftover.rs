//! Ring bytes that were unread when the rings went, and their places among the bytes on TCP.

use std::os::fd::RawFd;

use rsocket_core::engine::Stream;
use rsocket_core::protocol::{Lanes, Piece};
use rustix::io::Result;

use super::Scatter;
use super::merge::{self, Source};
use crate::connection::Backlog;
use crate::share::relay::Ticket;
use crate::sys::shared::Shared;
use crate::sys::tcp::{self, Linger};

pub struct Leftover {
    rest: Rest,
    progress: Progress,
    /// After a fork, what all the holders together have done.
    shared: Option<Shared<Progress>>,
    pub upgrades: u32,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    position: usize,
    /// The program's own.
    linger: Option<Linger>,
    /// `SO_OOBINLINE` is on in the kernel, and off for the program.
    is_oob_inline_forced: bool,
    /// The relay that has taken the rest.
    successor: Option<Ticket>,
}

/// One process's view. The bytes never change, so its position alone says where it stands.
pub struct Rest {
    bytes: Vec<u8>,
    taken: usize,
    lanes: Lanes,
    /// On both lanes together.
    position: usize,
}

impl Source for Rest {
    fn lanes(&self) -> &Lanes {
        &self.lanes
    }

    fn peek(&self, skip: usize, into: &mut [u8]) -> usize {
        let bytes = self.bytes.get(self.taken + skip..).unwrap_or_default();
        let len = bytes.len().min(into.len());
        into[..len].copy_from_slice(&bytes[..len]);
        len
    }

    fn consume(&mut self, piece: Piece) {
        self.lanes.advance(piece);
        self.position += piece.bytes();
        if let Piece::Ring(len) = piece {
            self.taken += len;
        }
    }
}

impl Rest {
    /// With no bytes, a source that reads TCP alone.
    pub fn new(bytes: Vec<u8>, lanes: Lanes) -> Self {
        Self {
            bytes,
            taken: 0,
            lanes,
            position: 0,
        }
    }

    /// A copy of what is unread.
    pub fn of(stream: &Stream) -> Self {
        let mut bytes = vec![0; stream.inbound().unread()];
        stream.peek(0, &mut bytes);
        Self::new(bytes, stream.inbound().lanes().clone())
    }

    /// Takes everything up to the last ring byte.
    pub fn take_backlog(&mut self) -> Backlog {
        let mut backlog = Backlog {
            ring_bytes: self.bytes[self.taken..].to_vec(),
            pieces: Vec::new(),
        };
        while self.taken < self.bytes.len()
            && let Some(piece) = self.lanes.next(usize::MAX)
        {
            self.consume(piece);
            backlog.pieces.push(piece);
        }
        backlog
    }

    fn skip_to(&mut self, position: usize) {
        while let Some(piece) = self.lanes.next(position.saturating_sub(self.position))
            && self.position < position
        {
            self.consume(piece.at_most(position - self.position));
        }
    }
}

impl Leftover {
    pub fn new(stream: &Stream, upgrades: u32) -> Self {
        Self {
            rest: Rest::of(stream),
            progress: Progress::default(),
            shared: None,
            upgrades,
        }
    }

    /// Bytes that come before anything on TCP.
    pub fn of_bytes(bytes: Vec<u8>) -> Self {
        let lanes = Lanes::of_one_run(bytes.len());
        Self {
            rest: Rest::new(bytes, lanes),
            progress: Progress::default(),
            shared: None,
            upgrades: 1,
        }
    }

    /// Runs `work` with no other holder reading, unless a relay has taken over.
    pub fn with<T: Default>(&mut self, work: impl FnOnce(&mut Rest) -> T) -> T {
        self.with_progress(|rest, _| work(rest))
    }

    fn with_progress<T: Default>(&mut self, work: impl FnOnce(&mut Rest, &mut Progress) -> T) -> T {
        let rest = &mut self.rest;
        let run = |progress: &mut Progress| {
            rest.skip_to(progress.position);
            let result = if progress.successor.is_some() {
                T::default()
            } else {
                work(rest, progress)
            };
            progress.position = rest.position;
            (result, *progress)
        };
        let result;
        (result, self.progress) = match &self.shared {
            Some(shared) => shared.update(run),
            None => run(&mut self.progress),
        };
        result
    }

    pub fn linger(&mut self) -> Option<Linger> {
        self.with_progress(|_, progress| progress.linger)
    }

    pub fn keep_linger(&mut self, linger: Linger) {
        self.with_progress(|_, progress| progress.linger = Some(linger));
    }

    pub fn take_linger(&mut self) -> Option<Linger> {
        self.with_progress(|_, progress| progress.linger.take())
    }

    pub fn is_oob_inline_forced(&mut self) -> bool {
        self.with_progress(|_, progress| progress.is_oob_inline_forced)
    }

    /// Returns the old value.
    pub fn set_oob_inline_forced(&mut self, is_forced: bool) -> bool {
        self.with_progress(|_, progress| {
            std::mem::replace(&mut progress.is_oob_inline_forced, is_forced)
        })
    }

    pub fn unread(&mut self) -> usize {
        self.with(|rest| rest.bytes.len() - rest.taken)
    }

    /// Whether the kernel has the whole of the rest of the stream.
    pub fn is_spent(&mut self) -> bool {
        self.with(|rest| rest.taken == rest.bytes.len())
    }

    pub fn successor(&mut self) -> Option<Ticket> {
        self.with(|_| ());
        self.progress.successor
    }

    /// Leaves what is unread, if anything is, to the relay with this ticket.
    pub fn surrender(&mut self, ticket: Ticket) -> Option<Backlog> {
        self.with_progress(|rest, progress| {
            let backlog = Some(rest.take_backlog()).filter(|backlog| !backlog.pieces.is_empty());
            progress.successor = backlog.is_some().then_some(ticket);
            backlog
        })
    }

    pub fn share(&mut self) -> Result<()> {
        if self.shared.is_none() {
            self.shared = Some(Shared::new(self.progress)?);
        }
        Ok(())
    }

    /// Takes in what TCP has queued, which a reset is about to destroy. Ring bytes that follow
    /// missing TCP bytes are dropped.
    pub fn absorb(&mut self, fd: RawFd) {
        let queued = tcp::queued(fd);
        let mut bytes = vec![0; self.rest.lanes.deliverable(queued)];
        let into = &mut Scatter::new(&mut bytes);
        let len = merge::read(&mut self.rest, fd, queued, into, false).total();
        bytes.truncate(len);
        self.rest = Rest::new(bytes, Lanes::of_one_run(len));
    }

    pub fn discard(&mut self) {
        self.with(Rest::take_backlog);
    }
}
