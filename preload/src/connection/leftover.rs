//! Ring bytes that were unread when a connection fell back, and their places among the bytes on TCP.
//!
//! They cannot be put back in the kernel, so reads take them from here first. After a fork every
//! *holder*, a process that has the socket, has a copy of the bytes, and a shared position makes sure
//! that each is read only once.

use std::sync::Arc;

use rsocket_core::engine::Stream;
use rsocket_core::protocol::{Lanes, Piece};
use rustix::io::Result;

use super::kernel_socket::KernelSocket;
use super::link::Overrides;
use super::merge::{self, RingSource};
use super::scatter::Scatter;
use crate::sys::shared::Shared;

/// Unread ring bytes on their way to a relay, the process that delivers them through a proxy socket.
/// The stream's bytes after the last of them are on TCP.
#[derive(Default)]
pub struct Backlog {
    pub ring_bytes: Vec<u8>,
    /// How ring bytes and TCP bytes alternate. The last piece is on the ring.
    pub pieces: Vec<Piece>,
}

/// The unread bytes of rings that have gone. `T` is the ticket of a relay, which may take them over.
#[derive(Clone)]
pub struct Leftover<T: Copy> {
    bytes: Unread,
    progress: ReadState<T>,
    /// After a fork, the progress of all the holders together.
    shared: Option<Arc<Shared<ReadState<T>>>>,
    /// For the back-off before the next upgrade.
    pub unpaid_upgrades: u32,
}

#[derive(Clone, Copy)]
struct ReadState<T> {
    position: usize,
    overrides: Overrides,
    relay: Option<T>,
}

/// One process's view of the bytes. They never change, so the position alone says how far it has read.
#[derive(Clone, Default)]
pub struct Unread {
    bytes: Vec<u8>,
    taken: usize,
    lanes: Lanes,
    /// Counts the bytes of the ring and of TCP together.
    position: usize,
}

impl RingSource for Unread {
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

impl Unread {
    /// Bytes that come before anything on TCP.
    pub fn before_tcp(bytes: Vec<u8>) -> Self {
        Self {
            lanes: Lanes::of_one_run(bytes.len()),
            bytes,
            ..Self::default()
        }
    }

    pub fn copied_from(stream: &Stream) -> Self {
        let mut bytes = vec![0; stream.inbound().unread()];
        stream.peek(0, &mut bytes);
        let mut unread = Self::before_tcp(bytes);
        unread.lanes.clone_from(stream.inbound().lanes());
        unread
    }

    /// Takes everything up to the last ring byte.
    pub fn take_backlog(&mut self) -> Backlog {
        let (ring_bytes, mut pieces) = (self.bytes[self.taken..].to_vec(), Vec::new());
        while self.taken < self.bytes.len()
            && let Some(piece) = self.lanes.next(usize::MAX)
        {
            self.consume(piece);
            pieces.push(piece);
        }
        Backlog { ring_bytes, pieces }
    }

    /// Takes in what TCP has queued, which a reset is about to destroy. Ring bytes that follow
    /// missing TCP bytes are dropped.
    pub fn absorb(&mut self, socket: impl KernelSocket) {
        let queued = socket.queued();
        let mut bytes = vec![0; self.lanes.deliverable(queued)];
        let len = merge::read(self, socket, queued, &mut Scatter::new(&mut bytes), false).total();
        bytes.truncate(len);
        *self = Self::before_tcp(bytes);
    }

    fn skip_to(&mut self, position: usize) {
        while let Some(piece) = self.lanes.next(position.saturating_sub(self.position))
            && self.position < position
        {
            self.consume(piece.at_most(position - self.position));
        }
    }
}

impl<T: Copy> Leftover<T> {
    pub fn new(bytes: Unread, overrides: Overrides, unpaid_upgrades: u32) -> Box<Self> {
        Box::new(Self {
            bytes,
            progress: ReadState {
                position: 0,
                overrides,
                relay: None,
            },
            shared: None,
            unpaid_upgrades,
        })
    }

    /// Runs `work` while no other holder reads. Gives the default instead if a relay has taken over.
    fn update<R: Default>(&mut self, work: impl FnOnce(&mut Unread, &mut ReadState<T>) -> R) -> R {
        let bytes = &mut self.bytes;
        let run = |progress: &mut ReadState<T>| {
            bytes.skip_to(progress.position);
            let result = match progress.relay {
                Some(_) => R::default(),
                None => work(bytes, progress),
            };
            progress.position = bytes.position;
            (result, *progress)
        };
        let result;
        (result, self.progress) = match &self.shared {
            Some(shared) => shared.update(run),
            None => run(&mut self.progress),
        };
        result
    }

    pub fn with_bytes<R: Default>(&mut self, work: impl FnOnce(&mut Unread) -> R) -> R {
        self.update(|bytes, _| work(bytes))
    }

    pub fn with_overrides<R: Default>(&mut self, work: impl FnOnce(&mut Overrides) -> R) -> R {
        self.update(|_, progress| work(&mut progress.overrides))
    }

    pub fn unread(&mut self) -> usize {
        self.with_bytes(|unread| unread.bytes.len() - unread.taken)
    }

    /// Whether the kernel has all the rest of the stream. That is false if a relay has taken over.
    pub fn is_spent(&mut self) -> bool {
        self.with_bytes(|unread| unread.taken == unread.bytes.len())
    }

    /// The relay that any holder has given the bytes to.
    pub fn relay(&mut self) -> Option<T> {
        self.update(|_, _| ());
        self.progress.relay
    }

    /// Gives the bytes to the relay with this ticket. `None` if another holder has been first, or read them.
    pub fn give_to_relay(&mut self, ticket: T) -> Option<Backlog> {
        self.update(|bytes, progress| {
            let backlog = Some(bytes.take_backlog()).filter(|backlog| !backlog.pieces.is_empty());
            progress.relay = backlog.is_some().then_some(ticket);
            backlog
        })
    }

    /// Moves the read position to memory that a forked child will share.
    pub fn share(&mut self) -> Result<()> {
        if self.shared.is_none() {
            self.shared = Some(Arc::new(Shared::new(self.progress)?));
        }
        Ok(())
    }
}
