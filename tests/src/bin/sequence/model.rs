//! What the steps of a random sequence have done to the connection so far, which decides what the next may do.
//!
//! The model predicts no result: Linux does that. It tells which calls would block, what must have
//! arrived before the next step, and which bytes come next.

use std::ops::{Index, IndexMut};

/// This many unread bytes always fit in the receiver's buffer. More than that is a flood.
pub const SURE_TO_ARRIVE: usize = 80 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Client,
    Server,
}

impl End {
    pub const BOTH: [Self; 2] = [Self::Client, Self::Server];

    pub fn peer(self) -> Self {
        Self::BOTH[1 - self as usize]
    }
}

#[derive(Clone, Copy, Default)]
pub struct Socket {
    /// Places in the pattern.
    pub sent: usize,
    pub received: usize,
    /// While a flood is coming in: how many of its unread bytes every run is sure to have.
    pub flood: usize,
    pub nonblocking: bool,
    pub low_water: usize,
    pub linger: Option<usize>,
    pub shut_read: bool,
    pub shut_write: bool,
    pub closed: bool,
    /// One of its copies came by `SCM_RIGHTS`.
    pub was_passed: bool,
    /// For each epoll set, a bit for each copy that is registered there, by its serial number.
    pub registered: [u128; 3],
}

/// The input of a socket that has outlived its connection.
#[derive(Clone, Copy, Default)]
pub struct Dead {
    pub received: usize,
    pub unread: usize,
}

/// Forked children share it, as they share the sockets.
#[derive(Clone, Copy, Default)]
pub struct Model {
    sockets: [Socket; 2],
    pub dead: Dead,
    pub reset: bool,
    /// A step has been taken after which the library may keep the connection on TCP.
    pub excused: bool,
    /// Counts the steps that may send the connection back to TCP.
    pub fallbacks: usize,
    pub copies_made: usize,
    /// Whether the set that others watch has had an edge-triggered member.
    pub inner_set_has_edges: bool,
    /// That set has been polled or nested, so its sockets may stay on TCP, even those of a later connection.
    pub inner_set_is_barred: bool,
    /// What the steps sent, apart from the proofs of the lane and what was meant to fill a socket.
    pub counted_bytes: usize,
    /// The sent bytes that added nothing to TCP.
    pub ring_bytes: usize,
}

impl Index<End> for Model {
    type Output = Socket;

    fn index(&self, end: End) -> &Socket {
        &self.sockets[end as usize]
    }
}

impl IndexMut<End> for Model {
    fn index_mut(&mut self, end: End) -> &mut Socket {
        &mut self.sockets[end as usize]
    }
}

impl Model {
    pub fn new() -> Self {
        let mut model = Self::default();
        // The two directions carry different bytes.
        for (end, start) in End::BOTH.into_iter().zip([0, 5000]) {
            (model[end].sent, model[end.peer()].received) = (start, start);
            model[end].low_water = 1;
        }
        model
    }

    /// Turns to a new connection, while `kept` keeps the old one's socket.
    pub fn start_again(&mut self, kept: End) {
        self.dead = Dead {
            received: self[kept].received,
            unread: self.unread(kept),
        };
        (self.sockets, self.reset, self.excused) = (Self::new().sockets, false, false);
    }

    pub fn unread(&self, end: End) -> usize {
        self[end.peer()].sent - self[end].received
    }

    pub fn note_received(&mut self, end: End, length: usize) {
        assert!(length <= self.unread(end), "more bytes than were sent");
        self[end].received += length;
    }

    /// Whether what `end` sends will reach its peer. If not, a send fails or causes a reset.
    pub fn flows_from(&self, end: End) -> bool {
        let peer = &self[end.peer()];
        let refused = peer.closed || peer.shut_read && peer.shut_write;
        !(self.reset || self[end].shut_write || refused)
    }

    /// A reader that has shut down never waits, and never reopens its window.
    pub fn streams_from(&self, end: End) -> bool {
        self.flows_from(end) && !self[end.peer()].shut_read
    }

    pub fn is_whole(&self) -> bool {
        End::BOTH.into_iter().all(|end| self.streams_from(end))
    }

    pub fn is_flooded(&self) -> bool {
        self.sockets.iter().any(|socket| socket.flood > 0)
    }

    pub fn would_block(&self, end: End, wanted: usize) -> bool {
        let ended = self.reset || self[end].shut_read || self[end.peer()].shut_write;
        !ended && !self[end].nonblocking && self.unread(end) < wanted.max(1)
    }

    /// How much of `length` every run can read at `end`.
    pub fn readable(&self, end: End, length: usize) -> usize {
        match self[end].flood {
            0 => length.min(self.unread(end)),
            sure => length.min(sure),
        }
    }
}
