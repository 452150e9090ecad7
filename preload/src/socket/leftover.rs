//! Ring bytes that were unread when the rings went, and their places among the bytes on TCP.

use std::os::fd::RawFd;

use rsocket::engine::Stream;
use rsocket::protocol::{Lanes, Piece};
use rustix::io::Result;

use super::Scatter;
use super::merge::{self, Source};
use crate::sys::shared::SharedCounter;
use crate::sys::tcp;

pub struct Leftover {
    rest: Rest,
    /// After a fork, how far all the holders together have read.
    shared: Option<SharedCounter>,
    pub upgrades: u32,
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
            shared: None,
            upgrades,
        }
    }

    /// Runs `work` with no other holder reading.
    pub fn with<T>(&mut self, work: impl FnOnce(&mut Rest) -> T) -> T {
        let Some(shared) = &self.shared else {
            return work(&mut self.rest);
        };
        shared.update(|position| {
            self.rest.skip_to(*position);
            let result = work(&mut self.rest);
            *position = self.rest.position;
            result
        })
    }

    pub fn unread(&mut self) -> usize {
        self.with(|rest| rest.bytes.len() - rest.taken)
    }

    pub fn share(&mut self) -> Result<()> {
        if self.shared.is_none() {
            self.shared = Some(SharedCounter::new(self.rest.position)?);
        }
        Ok(())
    }

    /// Takes in what TCP has queued, which a reset is about to destroy. Ring bytes that follow
    /// missing TCP bytes are dropped.
    pub fn absorb(&mut self, fd: RawFd) {
        let queued = tcp::queued(fd);
        let mut bytes = vec![0; self.rest.lanes.deliverable(queued)];
        let len = merge::read(&mut self.rest, fd, queued, &mut Scatter::new(&mut bytes)).total();
        bytes.truncate(len);
        self.rest = Rest::new(bytes, Lanes::of_one_run(len));
    }

    pub fn discard(&mut self) {
        self.with(|rest| {
            while rest.taken < rest.bytes.len()
                && let Some(piece) = rest.lanes.next(usize::MAX)
            {
                rest.consume(piece);
            }
        });
    }
}
