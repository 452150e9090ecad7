//! The connection identifier (`rdma_cm_id`): one state machine, over whichever back end its
//! addresses call for. Taking its events is in `event.rs`.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Instant;

use rsocket_providers::{Any, Selection};
use rsocket_verbs::{Access, Device, QueuePair, State, Transition};

use crate::address::{Address, destination};
use crate::backend::{
    Backend, BackendEvent, HandshakeNumbers, IdDetails, Phase, REJECTION_DATA, REPLY_DATA,
    REQUEST_DATA, StepResult, check_private_data,
};
use crate::binding::{Binding, Listener};
use crate::error::{Error, Result};
use crate::host;
use crate::kernel::port::{self, KernelPort};
use crate::local::connection::LocalConnection;
use crate::local::permit::Permit;
use crate::local::ports::LocalPort;
use crate::options::Setting;
use crate::path::PathRecord;

/// One listener, or one end of a connection.
///
/// Dropping it ends its connection, even while a forked child holds a copy. Dropping that copy
/// only closes the child's descriptors.
#[derive(Debug, Default)]
pub struct Id {
    pub(crate) phase: Phase,
    /// When the phase began, if it is one that can time out.
    pub(crate) since: Option<Instant>,
    pub(crate) role: Role,
    pub(crate) details: IdDetails,
    fallback: Option<Fallback>,
    /// Events that have happened, and that the owner has not taken yet.
    pub(crate) events: VecDeque<BackendEvent>,
}

#[derive(Debug, Default)]
pub(crate) enum Role {
    #[default]
    None,
    // Boxed, or every connection would be as large.
    Bound(Box<Binding>),
    Listener(Box<Listener>),
    Connection(Box<dyn Backend>),
}

/// A peer on this host, for which shared memory is the second choice.
#[derive(Debug)]
struct Fallback {
    port: Option<LocalPort>,
    peer: SocketAddr,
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

    pub(crate) fn requested(connection: Box<dyn Backend>, mut details: IdDetails) -> Self {
        if let (Some(local), Some(peer)) = (&mut details.local, &mut details.peer) {
            host::add_scopes(local, peer);
        }
        Self {
            phase: Phase::Requested,
            role: Role::Connection(connection),
            details,
            ..Self::default()
        }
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
            Setting::PeerMemoryLimit(bytes) => options.peer_memory_limit = Some(bytes),
            Setting::Timeout(timeout) => options.timeout = Some(timeout),
            Setting::Path(path) => self.set_path(&path)?,
            Setting::ReuseAddress(on) if unbound => options.reuse_address = on,
            Setting::Ipv6Only(on) if unbound => options.ipv6_only = on,
            Setting::ReuseAddress(_) | Setting::Ipv6Only(_) => {
                return Err(self.phase.error("change the address options of"));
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

    /// The peer's queue pair number, and both first sequence numbers. They are known between a
    /// request or a response and our answer to it.
    pub fn handshake_numbers(&self) -> Result<HandshakeNumbers> {
        match (&self.role, self.phase) {
            (Role::Connection(connection), Phase::Requested | Phase::Responded) => {
                connection.handshake_numbers()
            }
            _ => Err(self.phase.error("ask for the handshake numbers of")),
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
            return Err(self.phase.error("bind"));
        }
        let binding = Binding::new(address.into(), self.details.options, permit)?;
        if let Address::Port(local) | Address::Connection { local, .. } = binding.address {
            self.details.local = Some(local);
        }
        self.role = Role::Bound(Box::new(binding));
        self.enter(Phase::Bound);
        Ok(())
    }

    /// The right to the id's port, while it is bound to a privileged one and has not used it yet.
    pub fn permit(&self) -> Option<Permit> {
        match &self.role {
            Role::Bound(binding) => binding.local.as_ref()?.permit.clone(),
            _ => None,
        }
    }

    /// Starts to listen. Past `backlog`, a local peer is rejected, and one on a NIC tries again
    /// some seconds later.
    pub fn listen(&mut self, backlog: u32) -> Result<()> {
        let Role::Bound(binding) = &mut self.role else {
            return Err(self.phase.error("listen on"));
        };
        self.role = Role::Listener(Box::new(binding.listen(backlog, self.details.options)?));
        self.enter(Phase::Listening);
        Ok(())
    }

    /// Finds the device that reaches `to`, and takes a source port if the id has none.
    ///
    /// A peer on this host is reached through shared memory if that is the first provider, or is
    /// a later one and no usable device has the address. Any other peer needs a device.
    pub fn resolve_address(&mut self, to: impl Into<Address>) -> Result<()> {
        let (local, kernel) = match &mut self.role {
            Role::None if self.phase == Phase::New => (None, None),
            Role::Bound(binding) if matches!(binding.address, Address::Port(_)) => {
                (binding.local.take(), binding.kernel.take())
            }
            _ => return Err(self.phase.error("resolve")),
        };
        let begun = match to.into() {
            Address::Port(peer) => self.resolve_port(destination(peer), local, kernel),
            rendezvous => self.resolve_locally(rendezvous, local).map(Some),
        };
        let event = begun.unwrap_or_else(|error| Some(BackendEvent::Failed(error)));
        self.advance(Phase::ResolvingAddress, event);
        Ok(())
    }

    fn resolve_port(
        &mut self,
        peer: SocketAddr,
        port: Option<LocalPort>,
        on_kernel: Option<KernelPort>,
    ) -> StepResult {
        let options = self.details.options;
        let (providers, is_loopback) = (options.providers, peer.ip().is_loopback());
        if providers.has_shm() && host::is_this_host(peer)? {
            if providers.prefers_shm() || is_loopback {
                return self.resolve_locally(peer.into(), port).map(Some);
            }
            self.fallback = Some(Fallback { port, peer });
        }
        let source_has_device = self.phase == Phase::New || on_kernel.is_some();
        if !providers.has_nics() || is_loopback || !source_has_device {
            return Err(Error::NoDevice(peer.ip()));
        }
        let connection = port::resolve(on_kernel, peer, options)?;
        self.role = Role::Connection(Box::new(connection));
        Ok(None)
    }

    fn resolve_locally(&mut self, to: Address, port: Option<LocalPort>) -> Result<BackendEvent> {
        let connection = LocalConnection::resolve(to, port, &mut self.details)?;
        self.role = Role::Connection(Box::new(connection));
        Ok(BackendEvent::AddressResolved)
    }

    /// Resolves a peer on this host over shared memory, if the kernel has found no usable NIC for
    /// it.
    fn fall_back_to_shm(&mut self, event: BackendEvent) -> BackendEvent {
        match (self.fallback.take(), event) {
            (
                Some(Fallback { port, peer }),
                BackendEvent::Failed(Error::NoDevice(_) | Error::Unusable(_)),
            ) => self
                .resolve_locally(peer.into(), port)
                .unwrap_or_else(BackendEvent::Failed),
            (_, event) => event,
        }
    }

    pub fn resolve_route(&mut self) -> Result<()> {
        let (connection, details) = self.connection("route", &[Phase::AddressResolved])?;
        let event = connection.resolve_route(details.options);
        self.advance(Phase::ResolvingRoute, event);
        Ok(())
    }

    fn set_path(&mut self, path: &PathRecord) -> Result<()> {
        path.check()?;
        let (connection, _) = self.connection("set the path of", &[Phase::AddressResolved])?;
        let event = connection.set_path(path)?;
        self.advance(Phase::ResolvingRoute, event);
        Ok(())
    }

    /// An optional step before [`Self::connect`], which avoids making a queue pair when nobody
    /// listens. Returns false, with the event queued, if the back end can tell that connecting
    /// would fail. The kernel cannot tell who listens.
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
                return Err(self.phase.error("prepare a queue pair for"));
            }
            Role::Connection(connection) => connection.port(),
            _ => 1,
        };
        let access = Access::all();
        Ok(pair.modify(Transition::Init { port, access })?)
    }

    /// Sends a connection request, with up to 56 bytes of private data.
    pub fn connect(&mut self, pair: &QueuePair<Any>, private_data: &[u8]) -> Result<()> {
        check_private_data(private_data, REQUEST_DATA)?;
        if !self.probe()? {
            return Ok(());
        }
        check_prepared(pair)?;
        let (connection, details) = self.connection("connect", &[Phase::RouteResolved])?;
        let sent = connection.connect(pair, private_data, details);
        self.advance_or_close(Phase::Connecting, sent.map(|()| None))
    }

    /// Answers [`crate::Event::ConnectResponse`], and leaves `pair` ready to send.
    pub fn establish(&mut self, pair: &mut QueuePair<Any>) -> Result<()> {
        let (connection, details) = self.connection("establish", &[Phase::Responded])?;
        let sent = connection.establish(pair, details);
        self.advance_or_close(Phase::Connected, sent.map(|()| None))
    }

    /// Accepts a request, with up to 196 bytes of private data. Use `pair` and its channel only
    /// after [`crate::Event::Established`]. A peer that has given up shows as
    /// [`crate::Event::Rejected`].
    pub fn accept(&mut self, pair: &mut QueuePair<Any>, private_data: &[u8]) -> Result<()> {
        check_private_data(private_data, REPLY_DATA)?;
        let (connection, details) = self.connection("accept", &[Phase::Requested])?;
        check_prepared(pair)?;
        let sent = connection.accept(pair, private_data, details);
        self.advance_or_close(Phase::Accepted, sent)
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
    /// [`crate::Event::Disconnected`] follows at once. On a device the message is repeated until the peer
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
            let step = sent.map(|()| Some(BackendEvent::Disconnected));
            self.advance_or_close(Phase::Closed, step)?;
        }
        Ok(pair.modify(Transition::Error)?)
    }

    /// The back end, if the id is in one of `phases`.
    fn connection(
        &mut self,
        action: &'static str,
        phases: &[Phase],
    ) -> Result<(&mut dyn Backend, &IdDetails)> {
        match &mut self.role {
            Role::Connection(connection) if phases.contains(&self.phase) => {
                Ok((&mut **connection, &self.details))
            }
            _ => Err(self.phase.error(action)),
        }
    }

    /// Ends a step of the handshake. One that has failed half-way leaves the id closed.
    fn advance_or_close(&mut self, next: Phase, step: StepResult) -> Result<()> {
        let event = step.inspect_err(|_| self.close())?;
        self.advance(next, event);
        Ok(())
    }

    fn advance(&mut self, next: Phase, event: Option<BackendEvent>) {
        match event {
            Some(event) => self.report(event),
            None => self.enter(next),
        }
    }

    /// Moves to the phase that follows `event`, and queues it.
    pub(crate) fn report(&mut self, event: BackendEvent) {
        let event = self.fall_back_to_shm(event);
        match &event {
            BackendEvent::AddressResolved => self.enter(Phase::AddressResolved),
            BackendEvent::RouteResolved => self.enter(Phase::RouteResolved),
            BackendEvent::ConnectResponse(_) => self.enter(Phase::Responded),
            BackendEvent::Established => self.enter(Phase::Connected),
            // The back end stays, to report if the device is removed while the owner still holds it.
            BackendEvent::Disconnected => self.enter(Phase::Closed),
            BackendEvent::Rejected(..) | BackendEvent::Failed(_) => self.close(),
            BackendEvent::DeviceRemoved => {
                self.device().inspect(|device| device.set_lost());
                self.close();
            }
            BackendEvent::ConnectRequest(..) | BackendEvent::TurnedAway(_) => {}
        }
        self.events.push_back(event);
    }

    /// Queues [`crate::Event::Established`] now, without waiting for the peer's last message, if
    /// the request was accepted on shared memory. That message then only rings the doorbell, and a
    /// peer cannot stall the handshake by withholding it. On a NIC this does nothing.
    pub fn presume_established(&mut self) {
        let is_local = self.device().is_some_and(|it| it.attributes().synchronous);
        if is_local && self.phase == Phase::Accepted {
            self.report(BackendEvent::Established);
        }
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.since = phase.pending_step().map(|_| Instant::now());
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
