//! A native listener, and the connections that wait to be accepted.
//!
//! Only one process can hold an RDMA port. After a fork the parent keeps it, unless it has never
//! waited for a connection and a child does; any other process takes it up once it is free.

use std::collections::VecDeque;
use std::sync::Arc;

use rsocket_core::engine::wait::bell::Bell;
use rsocket_core::engine::{Acceptor, IdOptions};
use rsocket_core::protocol::Geometry;
use rsocket_sys::Descriptor;
use rustix::event::PollFlags;
use rustix::io::Result;

use super::Native;
use super::publish::News;
use crate::runtime::clock::{self, MILLISECOND, Nanos};
use crate::runtime::log::Level;
use crate::service::{self, Agenda};
use crate::sys::shared::SharedCounter;

/// How often processes that share a listener look for each other's moves.
const HANDOVER: Nanos = 20 * MILLISECOND;
/// After this many tries in vain to take the port, a process says so and tries once a tick.
const EAGER_TRIES: u32 = 100;

pub struct Listener {
    acceptor: Acceptor,
    options: IdOptions,
    ready: VecDeque<Box<Native>>,
    /// A forked child makes its own when it first needs one.
    bell: Option<Bell>,
    /// This process has waited for a connection.
    is_claimed: bool,
    /// After a fork, how many processes have.
    claims: Option<SharedCounter>,
    failed_tries: u32,
}

impl Listener {
    pub fn new(acceptor: Acceptor, options: IdOptions) -> Result<Box<Self>> {
        Ok(Box::new(Self {
            acceptor,
            options,
            ready: VecDeque::new(),
            bell: Some(Bell::new()?),
            is_claimed: false,
            claims: None,
            failed_tries: 0,
        }))
    }

    pub fn set_backlog(&mut self, backlog: u32) {
        self.acceptor.set_limit(backlog);
    }

    pub fn is_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.acceptor.is_full(self.ready.len())
    }

    pub fn take(&mut self) -> Option<Box<Native>> {
        self.ready.pop_front()
    }

    pub fn put_back(&mut self, connection: Box<Native>) {
        self.ready.push_front(connection);
        self.bell.iter().for_each(Bell::ring);
    }

    pub fn armed_bell(&mut self) -> Option<Arc<Descriptor>> {
        if self.bell.is_none() {
            self.bell = Bell::new().ok();
        }
        let bell = self.bell.as_ref()?;
        if self.ready.is_empty() {
            bell.silence();
        }
        Some(Arc::clone(bell.descriptor()))
    }

    /// Notes that this process wants the connections. Returns whether it has yet to take the port.
    #[inline]
    pub fn claim(&mut self) -> bool {
        if std::mem::replace(&mut self.is_claimed, true) {
            return false;
        }
        self.claims
            .iter()
            .for_each(|claims| claims.update(|count| *count += 1));
        self.acceptor.id.is_none()
    }

    pub fn share(&mut self) {
        if self.claims.is_none() {
            // Without it, a child gets the port only when its parent closes the socket.
            self.claims = SharedCounter::new(0).ok();
        }
    }

    pub fn leave_parent(&mut self) {
        (self.acceptor.id, self.bell, self.is_claimed) = (None, None, false);
        self.acceptor.shaking.clear();
        self.ready.clear();
    }

    /// Resets the connections that nobody has accepted, and wakes whoever waits for one.
    pub fn close(mut self: Box<Self>) {
        self.release();
        self.bell.iter().for_each(Bell::ring);
    }

    fn release(&mut self) {
        self.acceptor.id = None;
        self.ready
            .iter_mut()
            .for_each(|connection| connection.close(true));
        service::dispose((
            std::mem::take(&mut self.acceptor.shaking),
            std::mem::take(&mut self.ready),
        ));
    }

    pub fn renew(&mut self, news: &mut News) {
        if self.acceptor.id.take().is_some() {
            self.listen_again(news);
            news.needs_service = true;
        }
    }

    fn listen_again(&mut self, news: &mut News) {
        self.failed_tries = match self.acceptor.listen_again(self.options) {
            Ok(()) => 0,
            Err(error) if self.failed_tries == EAGER_TRIES => {
                news.say(
                    Level::Error,
                    format!("this process gets no connections for now: {error}"),
                );
                EAGER_TRIES + 1
            }
            Err(_) => self.failed_tries.saturating_add(1),
        };
    }

    /// Returns whether the service thread is still needed.
    pub fn tend(&mut self, agenda: &mut Agenda<'_>, is_ipv6: bool, news: &mut News) -> bool {
        let may_be_wanted = self.claims.as_ref().filter(|_| !self.is_claimed);
        if may_be_wanted.is_some_and(|claims| claims.update(|count| *count > 0)) {
            self.release();
            return false;
        }
        let is_changing_hands = may_be_wanted.is_some();
        if self.acceptor.id.is_none() {
            self.listen_again(news);
        }
        let (ready, plan) = (self.ready.len(), Geometry::NATIVE.into());
        let turn = self
            .acceptor
            .advance(ready, self.options, plan, |id| agenda.watch(id));
        turn.next_in
            .inspect(|pause| agenda.wake_at(clock::now() + pause));
        if is_changing_hands || self.acceptor.id.is_none() && self.failed_tries < EAGER_TRIES {
            agenda.wake_at(clock::now() + HANDOVER);
        }
        for arrival in turn.arrivals {
            match arrival {
                Ok(stream) => {
                    let mut connection = Native::new(is_ipv6);
                    connection.open(stream);
                    connection.is_announced = true;
                    self.ready.push_back(connection);
                    self.bell.iter().for_each(Bell::ring);
                    news.events |= PollFlags::IN;
                }
                Err(error) => news.say(Level::Warn, format!("a caller was turned away: {error}")),
            }
        }
        for connection in &mut self.ready {
            connection.tend(agenda);
            connection.news.retired = None;
        }
        true
    }
}
