//! All that a socket's lock guards.

use std::net::SocketAddr;
use std::sync::Weak;

use rsocket_cm::{Id, PathRecord};

use super::backlog::Backlog;
use super::ending::Leaving;
use super::readiness::Waiters;
use super::service::Care;
use super::{Counters, Error, Options, Socket};
use crate::engine::{Dial, Stream};

pub(super) enum Stage {
    New,
    Bound(Box<Id>),
    Listening(Box<Backlog>),
    Connecting(Box<Dial>),
    Open,
    /// A card is still delivering the last bytes, or the farewell.
    Leaving(Leaving),
    /// The connection has ended, or never came.
    Over,
}

pub struct State {
    pub options: Options,
    pub(super) stage: Stage,
    /// Once over, it stays until its last byte is read and nothing of it is lent.
    pub(super) stream: Option<Box<Stream>>,
    pub(super) local: Option<SocketAddr>,
    pub(super) permit: Option<rsocket_cm::Permit>,
    /// Set once the connection is made.
    pub(super) peer: Option<SocketAddr>,
    /// It was given an IPv6 address, so it spells IPv4 ones in that family too.
    pub(super) is_ipv6: bool,
    pub(super) provider: &'static str,
    /// What `SO_ERROR` would give.
    pub(super) error: Option<Error>,
    /// A `connect` has reported success, so the next gives `EISCONN`.
    pub(super) is_announced: bool,
    pub(super) read_shut: bool,
    pub(super) write_shut: bool,
    /// It was shut both ways before the peer had ended. TCP would still call that connected.
    pub(super) has_left_first: bool,
    pub(super) is_closed: bool,
    /// The program holds part of the receive ring, or room to send. Other calls that way wait.
    pub(super) is_lent: bool,
    pub(super) is_reserved: bool,
    pub(super) counters: Counters,
    /// Changes whenever a caller has found no room, so that room counts as an edge again.
    pub(super) stalls: u64,
    pub(super) waiters: Waiters,
    pub(super) care: Care,
    pub(super) socket: Weak<Socket>,
}

impl State {
    pub(super) fn new(options: Options, socket: Weak<Socket>) -> Self {
        Self {
            options,
            stage: Stage::New,
            stream: None,
            local: None,
            permit: None,
            peer: None,
            is_ipv6: false,
            provider: "",
            error: None,
            is_announced: false,
            read_shut: false,
            write_shut: false,
            has_left_first: false,
            is_closed: false,
            is_lent: false,
            is_reserved: false,
            counters: Counters::default(),
            stalls: 0,
            waiters: Waiters::default(),
            care: Care::default(),
            socket,
        }
    }

    /// The stream, while it can carry more.
    #[inline]
    pub(super) fn open_stream(&mut self) -> Option<&mut Stream> {
        let is_open = matches!(self.stage, Stage::Open);
        self.stream.as_deref_mut().filter(|_| is_open)
    }

    /// Takes in what the peer has sent.
    #[inline]
    pub fn poll(&mut self) {
        if let Some(stream) = self.open_stream() {
            stream.poll();
            self.notice_end();
        }
    }

    #[inline]
    pub fn unread(&self) -> usize {
        (self.stream.as_ref()).map_or(0, |stream| stream.inbound().unread())
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Empty until the connection is made.
    pub fn provider(&self) -> &'static str {
        self.provider
    }

    pub fn is_listening(&self) -> bool {
        matches!(self.stage, Stage::Listening(_))
    }

    /// Whether its plan is fixed, because it has begun to connect.
    pub fn has_connection(&self) -> bool {
        !matches!(
            self.stage,
            Stage::New | Stage::Bound(_) | Stage::Listening(_)
        )
    }

    /// The route that the connection takes. Shared memory has none.
    pub fn path(&self) -> Option<PathRecord> {
        self.stream.as_ref()?.id().path().ok()?
    }

    /// As `SO_ERROR` does. On a listener, it is why the last caller was turned away.
    pub fn take_error(&mut self) -> Option<Error> {
        self.poll();
        match &mut self.stage {
            Stage::Listening(backlog) => backlog.take_refusal(),
            _ => self.error.take(),
        }
    }
}
