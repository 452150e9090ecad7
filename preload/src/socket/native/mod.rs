//! Native mode: a socket that lives in the RDMA port space alone, as librdmacm's do.
//!
//! The program's descriptor is a TCP socket that is never bound or connected. It keeps the flags
//! and options, and a call that slips past the hooks fails on it. Listening and connecting go on in
//! the service thread, since TCP does both with no help from the program.

mod calls;
mod dial;
mod holders;
mod listener;
mod publish;
mod transfer;

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;

use dial::Dial;
pub use holders::Fork;
use listener::Listener;
use rsocket_cm::Id;
use rsocket_core::config::stats::Facts;
use rsocket_core::engine::wait::settle::settle;
use rsocket_core::engine::{IdOptions, Stream};
use rsocket_sys::Descriptor;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::thread::{Pid, gettid};

use super::leftover::Rest;
use super::link::Link;
use super::merge::Source;
use crate::runtime::clock::{self, MILLISECOND, Nanos};
use crate::runtime::log::Level;
use crate::service::{self, Agenda};
use crate::sys::tcp;

const ENDED: PollFlags = PollFlags::IN.union(PollFlags::RDHUP);

/// A poll by the service thread that finds this many messages has a sender waiting for credits.
const BACKLOG: u16 = 100;

enum Stage {
    New,
    Bound(Box<Id>),
    Listening(Box<Listener>),
    Connecting(Box<Dial>),
    Open(Box<Link>),
    /// The stream has gone, or never came. These bytes are still to be read.
    Over(Rest),
    /// A forked child's copy of a connection, which only its parent can use.
    Orphaned,
    /// This thread has closed it on the way out. To the others it must look idle until the process ends.
    Exited(Pid),
}

pub struct Native {
    stage: Stage,
    is_ipv6: bool,
    local: Option<SocketAddr>,
    permit: Option<rsocket_cm::Permit>,
    /// Set once the connection is made.
    peer: Option<SocketAddr>,
    /// What `SO_ERROR` would give.
    error: Option<Errno>,
    /// A `connect` has reported success, so the next gives `EISCONN`.
    is_announced: bool,
    read_shut: bool,
    write_shut: bool,
    /// An edge is owed once there is room, and has been given for the peer's shutdown.
    was_full: bool,
    has_seen_end: bool,
    /// Of a stream that has gone.
    totals: (u64, u64),
    /// The last fork since the connection was made.
    fork: Option<Arc<Fork>>,
    /// How soon the service thread comes back to grant credits that the program is not granting.
    credit_pause: Nanos,
    news: publish::News,
}

impl Native {
    pub fn new(is_ipv6: bool) -> Box<Self> {
        Box::new(Self {
            stage: Stage::New,
            is_ipv6,
            local: None,
            permit: None,
            peer: None,
            error: None,
            is_announced: false,
            read_shut: false,
            write_shut: false,
            was_full: false,
            has_seen_end: false,
            totals: (0, 0),
            fork: None,
            credit_pause: Nanos::MAX,
            news: publish::News::default(),
        })
    }

    #[inline]
    pub fn link(&mut self) -> Option<&mut Link> {
        match &mut self.stage {
            Stage::Open(link) => Some(link),
            _ => None,
        }
    }

    #[inline]
    pub fn stream(&self) -> Option<&Stream> {
        match &self.stage {
            Stage::Open(link) => Some(&link.stream),
            _ => None,
        }
    }

    /// Bytes sent, and bytes that have arrived.
    #[inline]
    pub fn totals(&self) -> (u64, u64) {
        self.stream().map_or(self.totals, |stream| {
            (stream.outbound().sent(), stream.inbound().received())
        })
    }

    /// All but what the kernel's socket tells.
    pub fn facts(&self) -> Facts {
        let is_listener = matches!(self.stage, Stage::Listening(_));
        let provider = self.stream().map(|stream| stream.provider());
        Facts {
            is_listener,
            local: self.local,
            peer: self.peer,
            provider: provider.or(is_listener.then_some("native")).map(Into::into),
            ..Facts::default()
        }
    }

    pub fn unread(&self) -> usize {
        match &self.stage {
            Stage::Open(link) => link.stream.inbound().unread(),
            Stage::Over(rest) => rest.lanes().deliverable(0),
            _ => 0,
        }
    }

    /// What a sleeper watches while there is no stream. It rings when the socket has news.
    pub fn bell(&mut self, for_input: bool) -> Option<Arc<Descriptor>> {
        match &mut self.stage {
            Stage::Listening(listener) if for_input => listener.armed_bell(),
            Stage::Connecting(dial) => Some(Arc::clone(dial.bell.descriptor())),
            _ => None,
        }
    }

    /// Moves to another stage, and wakes whoever was waiting in this one.
    fn enter(&mut self, stage: Stage) {
        match std::mem::replace(&mut self.stage, stage) {
            Stage::Listening(listener) => listener.close(),
            Stage::Connecting(dial) => {
                dial.bell.ring();
                service::dispose(dial);
            }
            Stage::Open(link) => self.news.retired = Some(link),
            _ => {}
        }
        self.news.events |= self.events();
    }

    fn open(&mut self, stream: Box<Stream>) {
        (self.local, self.peer) = (stream.id().local_address(), stream.id().peer_address());
        self.news
            .say(Level::Info, format!("connected, on {}", stream.provider()));
        self.news.has_opened = true;
        self.enter(Stage::Open(Box::new(Link::new(stream, 0, None))));
    }

    #[inline]
    fn poll(&mut self) {
        let Stage::Open(link) = &mut self.stage else {
            return;
        };
        link.stream.poll();
        if link.stream.is_over() {
            return self.end(true);
        }
        if self.was_full && link.stream.room() > 0 {
            self.was_full = false;
            self.news.events |= PollFlags::OUT;
        }
        if !self.has_seen_end && link.stream.inbound().is_shut() {
            self.has_seen_end = true;
            self.news.events |= self.events() - PollFlags::OUT;
        }
    }

    /// Lets go of the stream, and so of its device. With no farewell, the peer gets a reset.
    /// What a card cannot finish at once is left to the service thread.
    #[cold]
    fn end(&mut self, says_farewell: bool) {
        self.totals = self.totals();
        let Some(link) = self.link() else { return };
        let is_ours = !link.stream.is_over();
        link.leaving.resets = !says_farewell;
        if link.try_stop() {
            link.stream.disconnect();
        }
        let stream = &link.stream;
        let (rest, fault) = (Rest::of(stream), stream.fault());
        if !is_ours && !stream.inbound().is_shut() {
            let cause = fault.map_or("the peer went without closing".into(), |fault| {
                fault.to_string()
            });
            self.news
                .say(Level::Error, format!("reset, because {cause}"));
            (self.error, self.write_shut) = (Some(Errno::CONNRESET), true);
        }
        self.totals = self.totals();
        self.enter(Stage::Over(rest));
    }

    /// Waits until what has been sent is safe from this process's end.
    pub fn flush(&mut self) {
        if let Some(Link { stream, .. }) = self.link() {
            settle(|| stream.flush());
        }
    }

    /// As the last `close` of `fd` does.
    pub fn close_descriptor(&mut self, fd: RawFd) {
        let fork = self
            .fork
            .take()
            .filter(|_| self.stream().is_some() && !self.write_shut);
        let is_claimed = fork.is_some_and(|fork| fork.has_claim_on(fd));
        if is_claimed {
            self.news.say(
                Level::Error,
                "reset, because a forked child has it, and cannot use it".into(),
            );
        }
        self.close(is_claimed || tcp::resets_on_close(fd));
    }

    /// The kernel closes a listener soon enough.
    pub fn exit(&mut self, fd: RawFd) {
        if self.stream().is_some() {
            self.close_descriptor(fd);
            self.stage = Stage::Exited(gettid());
        }
    }

    /// Linux resets a connection that has unread bytes.
    fn close(&mut self, resets: bool) {
        self.poll();
        self.end(!resets && self.unread() == 0);
        if !matches!(self.stage, Stage::Over(_)) {
            self.enter(Stage::New);
        }
    }

    /// What `poll` should say.
    #[inline]
    pub fn readiness(&mut self) -> PollFlags {
        self.poll();
        if let Stage::Listening(listener) = &mut self.stage {
            self.news.needs_service |= listener.claim();
        }
        let events = self.events();
        self.was_full |= !events.contains(PollFlags::OUT);
        events
    }

    #[inline]
    fn events(&self) -> PollFlags {
        let flag = |flag, is_set| if is_set { flag } else { PollFlags::empty() };
        let (is_ended, has_room) = match &self.stage {
            Stage::New | Stage::Bound(_) => return PollFlags::OUT | PollFlags::HUP,
            Stage::Listening(listener) => return flag(PollFlags::IN, listener.is_ready()),
            Stage::Connecting(_) | Stage::Exited(_) => return PollFlags::empty(),
            Stage::Open(link) => (
                self.read_shut || link.stream.inbound().is_shut(),
                link.stream.room() > 0,
            ),
            Stage::Over(_) => (true, true),
            Stage::Orphaned => return ENDED | PollFlags::OUT | PollFlags::HUP | PollFlags::ERR,
        };
        flag(PollFlags::IN, self.unread() > 0)
            | flag(ENDED, is_ended)
            | flag(PollFlags::OUT, has_room || self.write_shut)
            | flag(PollFlags::HUP, is_ended && self.write_shut)
            | flag(PollFlags::ERR, self.error.is_some())
    }

    /// The service thread's step. Returns whether it is still needed.
    pub fn tend(&mut self, agenda: &mut Agenda<'_>) -> bool {
        self.advance_dial(agenda);
        match &mut self.stage {
            Stage::Listening(listener) => {
                return listener.tend(agenda, self.is_ipv6, &mut self.news);
            }
            Stage::Connecting(_) => return true,
            Stage::Open(link) => {
                let before = link.stream.inbound().messages();
                link.stream.attend();
                link.stream.probe();
                self.credit_pause = match link.stream.inbound().messages().wrapping_sub(before) {
                    BACKLOG.. => MILLISECOND,
                    _ => self.credit_pause.saturating_mul(2),
                };
                agenda.wake_at(clock::now().saturating_add(self.credit_pause));
            }
            _ => {}
        }
        self.poll();
        self.stream()
            .inspect(|stream| agenda.watch(stream.id()))
            .is_some()
    }

    pub fn expect_child(&mut self, fork: &Arc<Fork>) {
        if let Stage::Connecting(_) | Stage::Open(_) = self.stage {
            self.fork = Some(Arc::clone(fork));
        }
        if let Stage::Listening(listener) = &mut self.stage {
            listener.share();
            self.news.needs_service = true;
        }
    }

    /// In a forked child, lets go of what belongs to the parent, and disturbs none of it.
    pub fn leave_parent(&mut self, fd: RawFd) {
        match &mut self.stage {
            Stage::Listening(listener) => listener.leave_parent(),
            Stage::Bound(_) => self.stage = Stage::New,
            Stage::New => {}
            _ => {
                self.stage = Stage::Orphaned;
                holders::hold(fd);
            }
        }
        // An inherited epoll set must look at it again, even if nothing is ready.
        self.news.events |= self.events() | PollFlags::IN;
    }

    /// In a forked child, lets the parent know that its connection is wanted here.
    pub fn note_use(&self, fd: RawFd) {
        if let Stage::Orphaned = self.stage {
            holders::note_use(fd);
        }
    }

    /// The kernel takes no more commands for an id that was made under other credentials.
    pub fn renew_ids(&mut self) {
        match &mut self.stage {
            Stage::Listening(listener) => listener.renew(&mut self.news),
            Stage::Bound(_) => self.stage = Stage::New,
            _ => {}
        }
    }

    /// An id with the socket's address, if it has one.
    fn take_id(&mut self, options: IdOptions) -> rsocket_cm::Result<Id> {
        match std::mem::replace(&mut self.stage, Stage::New) {
            Stage::Bound(mut id) => options.update(&mut id).map(|()| *id),
            _ => options.id_with(self.local, self.permit.as_ref()),
        }
    }

    /// Logs the cause, which `errno` alone would not tell.
    fn refuse(&mut self, call: &str, error: impl Into<rsocket_core::engine::Error>) -> Errno {
        let error = error.into();
        self.news
            .say(Level::Warn, format!("{call} failed: {error}"));
        Errno::from_raw_os_error(error.errno())
    }
}
