//! A connection identifier: one state machine, over whichever back end its addresses call for.

mod binding;
mod events;
mod resolving;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Instant;

use rsocket_providers::{Any, Selection};
use rsocket_verbs::{Access, Device, QueuePair, State, Transition};

use self::binding::{Binding, Listener};
use self::resolving::Fallback;
use crate::connection::{
    Connection, Details, Phase, REJECTION_DATA, REPLY_DATA, REQUEST_DATA, check_private_data,
};
use crate::{Address, Event, Pairing, PathRecord, Permit, Result, Setting};

/// One listener, or one end of a connection.
///
/// Dropping it ends its connection, even while a forked child holds a copy. Dropping that copy
/// only closes the child's descriptors.
#[derive(Debug, Default)]
pub struct Id {
    phase: Phase,
    /// When the phase began, if it is one that can time out.
    since: Option<Instant>,
    role: Role,
    details: Details,
    fallback: Option<Fallback>,
    /// Events that have happened, and that the owner has not taken yet.
    events: VecDeque<Event>,
}

#[derive(Debug, Default)]
enum Role {
    #[default]
    None,
    // Boxed, or every connection would be as large.
    Bound(Box<Binding>),
    Listener(Box<Listener>),
    Connection(Box<dyn Connection>),
}

impl Id {
    pub fn new() -> Self {
        Self::default()
    }

    /// An id that uses only the back ends and devices of these providers.
    pub fn with_providers(providers: Selection) -> Self {
        let mut id = Self::default();
        id.details.options.providers = providers;
        id
    }

    pub fn set(&mut self, setting: Setting) -> Result<()> {
        let (options, unbound) = (&mut self.details.options, self.phase == Phase::New);
        match setting {
            Setting::TypeOfService(value) => {
                if let Role::Connection(connection) = &mut self.role {
                    connection.set_type_of_service(value, self.phase)?;
                }
                options.type_of_service = Some(value);
            }
            Setting::PeerUser(user) => options.peer_user = Some(user),
            Setting::PeerMemory(bytes) => options.peer_memory = Some(bytes),
            Setting::Timeout(timeout) => options.timeout = Some(timeout),
            Setting::Path(path) => self.set_path(&path)?,
            Setting::ReuseAddress(on) if unbound => options.reuse_address = on,
            Setting::Ipv6Only(on) if unbound => options.ipv6_only = on,
            Setting::ReuseAddress(_) | Setting::Ipv6Only(_) => {
                return Err(self.phase.refuse("change the address options of"));
            }
        }
        Ok(())
    }

    /// The device for this id's queue pair, once it is resolved or has come with a request.
    pub fn device(&self) -> Option<&Device<Any>> {
        self.details.device.as_ref()
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.details.local
    }

    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.details.peer
    }

    /// The route that was resolved or set, or that came with a request. Shared memory has none.
    pub fn path(&self) -> Result<Option<PathRecord>> {
        match &self.role {
            Role::Connection(connection) if self.phase != Phase::ResolvingRoute => {
                connection.path()
            }
            _ => Ok(None),
        }
    }

    /// Known between a request or a response and our answer to it.
    #[doc(hidden)]
    pub fn pairing(&self) -> Result<Pairing> {
        match (&self.role, self.phase) {
            (Role::Connection(connection), Phase::Requested | Phase::Responded) => {
                connection.pairing()
            }
            _ => Err(self.phase.refuse("ask for the pairing of")),
        }
    }

    /// Takes the port on every back end that has the address. Port 0 picks one that is free on all.
    /// A privileged port gives `EACCES` where TCP would.
    pub fn bind(&mut self, address: impl Into<Address>) -> Result<()> {
        self.bind_with(address, None)
    }

    /// As [`Self::bind`], with an earlier id's right to that port. A device takes no permit, and
    /// still wants the privilege.
    pub fn bind_with(
        &mut self,
        address: impl Into<Address>,
        permit: Option<&Permit>,
    ) -> Result<()> {
        if self.phase != Phase::New {
            return Err(self.phase.refuse("bind"));
        }
        let binding = Binding::new(address.into(), self.details.options, permit)?;
        if let Address::Port(local) | Address::Connection { local, .. } = binding.address {
            self.details.local = Some(local);
        }
        self.role = Role::Bound(Box::new(binding));
        self.enter(Phase::Bound);
        Ok(())
    }

    /// The right to its port, while the id is bound to a privileged one and has not used it yet.
    pub fn permit(&self) -> Option<Permit> {
        match &self.role {
            Role::Bound(binding) => binding.local.as_ref()?.permit.clone(),
            _ => None,
        }
    }

    /// Past `backlog`, a local caller is rejected, and one on a device tries again some seconds later.
    pub fn listen(&mut self, backlog: u32) -> Result<()> {
        let Role::Bound(binding) = &mut self.role else {
            return Err(self.phase.refuse("listen on"));
        };
        self.role = Role::Listener(Box::new(binding.listen(backlog, self.details.options)?));
        self.enter(Phase::Listening);
        Ok(())
    }

    /// An optional step before [`Self::connect`], which spares making a queue pair for nobody.
    /// Returns false, with the event queued, if the back end can tell that connecting would fail.
    /// The kernel cannot tell who listens.
    pub fn probe(&mut self) -> Result<bool> {
        let (connection, details) = self.connection("connect", &[Phase::RouteResolved])?;
        let failure = connection.probe(details.options);
        self.advance(Phase::RouteResolved, failure);
        Ok(self.phase == Phase::RouteResolved)
    }

    /// Takes a new queue pair to its initial state, so that receives can be posted before
    /// connecting or accepting.
    pub fn prepare(&self, pair: &mut QueuePair<Any>) -> Result<()> {
        let port = match &self.role {
            _ if self.device().is_none() => {
                return Err(self.phase.refuse("prepare a queue pair for"));
            }
            Role::Connection(connection) => connection.port(),
            _ => 1,
        };
        let access = Access::all();
        Ok(pair.modify(Transition::Init { port, access })?)
    }

    /// Takes up to 56 bytes of private data.
    pub fn connect(&mut self, pair: &QueuePair<Any>, private_data: &[u8]) -> Result<()> {
        check_private_data(private_data, REQUEST_DATA)?;
        if !self.probe()? {
            return Ok(());
        }
        check_prepared(pair)?;
        let (connection, details) = self.connection("connect", &[Phase::RouteResolved])?;
        let sent = connection.connect(pair, private_data, details);
        self.conclude(Phase::Connecting, sent.map(|()| None))
    }

    /// Answers [`Event::ConnectResponse`], and leaves `pair` ready to send.
    pub fn establish(&mut self, pair: &mut QueuePair<Any>) -> Result<()> {
        let (connection, details) = self.connection("establish", &[Phase::Responded])?;
        let sent = connection.establish(pair, details);
        self.conclude(Phase::Connected, sent.map(|()| None))
    }

    /// Takes up to 196 bytes of private data. Use `pair` and its channel only after
    /// [`Event::Established`]. A caller that has given up shows as [`Event::Rejected`].
    pub fn accept(&mut self, pair: &mut QueuePair<Any>, private_data: &[u8]) -> Result<()> {
        check_private_data(private_data, REPLY_DATA)?;
        let (connection, details) = self.connection("accept", &[Phase::Requested])?;
        check_prepared(pair)?;
        let sent = connection.accept(pair, private_data, details);
        self.conclude(Phase::Accepted, sent)
    }

    /// Refuses a request or a response, with up to 148 bytes of private data.
    pub fn reject(&mut self, private_data: &[u8]) -> Result<()> {
        check_private_data(private_data, REJECTION_DATA)?;
        let (connection, _) = self.connection("reject", &[Phase::Requested, Phase::Responded])?;
        let sent = connection.reject(private_data);
        self.close();
        sent
    }

    /// Tells the peer, and flushes `pair`. Doing so again, or after the peer has, is harmless.
    /// [`Event::Disconnected`] follows at once. On a device the message is repeated until the peer
    /// answers it, or the id is dropped.
    pub fn disconnect(&mut self, pair: &mut QueuePair<Any>) -> Result<()> {
        let phase = self.phase;
        if phase != Phase::Closed {
            let (connection, _) =
                self.connection("disconnect", &[Phase::Accepted, Phase::Connected])?;
            let sent = connection.disconnect();
            // The kernel disconnects only what is established. Destroying its id tells the peer
            // too, whereas after a rejection that would block for a minute on the unanswered reply.
            if phase == Phase::Accepted {
                self.close();
            }
            self.conclude(Phase::Closed, sent.map(|()| Some(Event::Disconnected)))?;
        }
        Ok(pair.modify(Transition::Error)?)
    }

    /// The back end, if the id is in one of `phases`.
    fn connection(
        &mut self,
        action: &'static str,
        phases: &[Phase],
    ) -> Result<(&mut dyn Connection, &Details)> {
        match &mut self.role {
            Role::Connection(connection) if phases.contains(&self.phase) => {
                Ok((&mut **connection, &self.details))
            }
            _ => Err(self.phase.refuse(action)),
        }
    }

    /// A step that fails half-way leaves the id closed.
    fn conclude(&mut self, next: Phase, step: Result<Option<Event>>) -> Result<()> {
        let event = step.inspect_err(|_| self.close())?;
        self.advance(next, event);
        Ok(())
    }

    fn advance(&mut self, next: Phase, event: Option<Event>) {
        match event {
            Some(event) => self.report(event),
            None => self.enter(next),
        }
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.since = phase.wait().map(|_| Instant::now());
    }

    fn close(&mut self) {
        self.role = Role::None;
        self.fallback = None;
        self.enter(Phase::Closed);
    }
}

fn check_prepared(pair: &QueuePair<Any>) -> Result<()> {
    if pair.state() == State::Reset {
        return Err(rsocket_verbs::Error::Invalid("the queue pair has not been prepared").into());
    }
    Ok(())
}
