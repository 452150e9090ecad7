//! A native listener, and the connections that wait to be accepted.
//!
//! Only one process can hold an RDMA port. After a fork the parent keeps it, unless it has never
//! waited for a connection and a child does; any other process takes it up once it is free.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use rsocket::engine::{self, Handshake, IdOptions, LONGEST_BACKLOG, Step, WAITING_CALLERS};
use rsocket::protocol::{Dialect, Geometry};
use rsocket::wait::bell::Bell;
use rsocket_cm::{Event, Id};
use rsocket_verbs::Descriptor;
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
    id: Option<Id>,
    address: SocketAddr,
    options: IdOptions,
    backlog: usize,
    shaking: VecDeque<Box<Handshake>>,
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
    /// `id` is listening on `address`.
    pub fn new(id: Id, address: SocketAddr, options: IdOptions) -> Result<Box<Self>> {
        Ok(Box::new(Self {
            id: Some(id),
            address,
            options,
            backlog: 0,
            shaking: VecDeque::new(),
            ready: VecDeque::new(),
            bell: Some(Bell::new()?),
            is_claimed: false,
            claims: None,
            failed_tries: 0,
        }))
    }

    pub fn set_backlog(&mut self, backlog: u32) {
        self.backlog = (backlog as usize + 1).min(LONGEST_BACKLOG);
    }

    pub fn is_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.shaking.len() + self.ready.len() >= self.backlog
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
        self.id.is_none()
    }

    pub fn share(&mut self) {
        if self.claims.is_none() {
            // Without it, a child gets the port only when its parent closes the socket.
            self.claims = SharedCounter::new(0).ok();
        }
    }

    pub fn leave_parent(&mut self) {
        (self.id, self.bell, self.is_claimed) = (None, None, false);
        self.shaking.clear();
        self.ready.clear();
    }

    /// Resets the connections that nobody has accepted, and wakes whoever waits for one.
    pub fn close(mut self: Box<Self>) {
        self.release();
        self.bell.iter().for_each(Bell::ring);
    }

    fn release(&mut self) {
        self.id = None;
        self.ready
            .iter_mut()
            .for_each(|connection| connection.close(true));
        service::dispose((
            std::mem::take(&mut self.shaking),
            std::mem::take(&mut self.ready),
        ));
    }

    pub fn renew(&mut self, news: &mut News) {
        if self.id.take().is_some() {
            self.listen_again(news);
            news.needs_service = true;
        }
    }

    fn listen_again(&mut self, news: &mut News) {
        let listening = self.options.id(Some(self.address)).and_then(|mut id| {
            id.listen(WAITING_CALLERS)?;
            Ok(id)
        });
        self.failed_tries = match listening {
            Ok(id) => {
                self.id = Some(id);
                0
            }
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
        if self.id.is_none() {
            self.listen_again(news);
        }
        self.take_requests(agenda, news);
        if is_changing_hands || self.id.is_none() && self.failed_tries < EAGER_TRIES {
            agenda.wake_at(clock::now() + HANDOVER);
        }
        for handshake in std::mem::take(&mut self.shaking) {
            match handshake.advance() {
                Ok(Step::Waiting(handshake)) => {
                    agenda.watch(handshake.id());
                    self.shaking.push_back(handshake);
                }
                Ok(Step::Done(stream)) => {
                    let mut connection = Native::new(is_ipv6);
                    connection.open(stream);
                    connection.is_announced = true;
                    self.ready.push_back(connection);
                    self.bell.iter().for_each(Bell::ring);
                    news.events |= PollFlags::IN;
                }
                Err(error) => {
                    turn_away(&error, news);
                    agenda.wake_at(0);
                }
            }
        }
        for connection in &mut self.ready {
            connection.tend(agenda);
            connection.news.retired = None;
        }
        true
    }

    fn take_requests(&mut self, agenda: &mut Agenda<'_>, news: &mut News) {
        for _ in 0..self.backlog {
            let is_full = self.is_full();
            match self
                .id
                .as_mut()
                .filter(|_| !is_full)
                .and_then(Id::next_event)
            {
                None => break,
                Some(Event::ConnectRequest { id, private_data }) => {
                    match Handshake::accept(*id, &private_data, Dialect::Native, Geometry::NATIVE) {
                        Ok(handshake) => self.shaking.push_back(handshake),
                        Err(error) => turn_away(&error, news),
                    }
                }
                Some(Event::TurnedAway(error)) => {
                    let may_last = engine::may_last(&error);
                    turn_away(&error.into(), news);
                    if may_last {
                        return agenda.wake_at(clock::now() + HANDOVER);
                    }
                }
                // Its device has gone, or the kernel refuses it. Another id may fare better.
                Some(_) => self.id = None,
            }
        }
        if let Some(id) = self.id.as_ref().filter(|_| !self.is_full()) {
            agenda.watch(id);
        }
    }
}

fn turn_away(error: &engine::Error, news: &mut News) {
    news.say(Level::Warn, format!("a caller was turned away: {error}"));
}
