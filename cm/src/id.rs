//! A connection identifier and its state machine.

use std::collections::VecDeque;
use std::mem;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rsocket_providers::{Any, ProviderKind, Selection};
use rsocket_verbs::{Access, Descriptor, Device, Endpoint, Path, QueuePair, Retries, Transition};
use rustix::event::{PollFd, PollFlags};

use crate::address::canonical;
use crate::channel::sleep;
use crate::local::link::{Link, Received};
use crate::local::listener::Listener;
use crate::local::message::{Kind, Message};
use crate::local::ports::{self, Port};
use crate::options::Options;
use crate::{Address, Error, Event, Rejection, Result, Setting};

/// One listener, or one end of a connection.
#[derive(Debug, Default)]
pub struct Id {
    state: State,
    options: Options,
    port: Option<Port>,
    device: Option<Device<Any>>,
    local: Option<SocketAddr>,
    peer: Option<SocketAddr>,
    /// Events that a call of our own has made.
    events: VecDeque<Event>,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    New,
    Bound(Address),
    Listening(Listener),
    AddressResolved(Address),
    RouteResolved(Address),
    /// Somebody listens, and nothing has been sent yet.
    Reached(Link),
    Connecting(Link),
    Responded(Link, Endpoint),
    Requested(Link, Endpoint),
    Accepted(Link),
    Connected(Link),
    Closed,
}

impl State {
    fn refuse(&self, action: &'static str) -> Error {
        let state = match self {
            Self::New => "new",
            Self::Bound(_) => "bound",
            Self::Listening(_) => "listening",
            Self::AddressResolved(_) => "without a route",
            Self::RouteResolved(_) | Self::Reached(_) => "resolved",
            Self::Connecting(_) | Self::Responded(..) => "connecting",
            Self::Requested(..) => "a request",
            Self::Accepted(_) | Self::Connected(_) => "connected",
            Self::Closed => "closed",
        };
        Error::State { action, state }
    }
}

/// Moves out of the state that `$pattern` matches, leaving the id closed until the step succeeds.
/// Any other state is left as it is, and refused.
macro_rules! leave {
    ($id:ident, $action:literal, $pattern:pat => $parts:expr) => {
        match mem::replace(&mut $id.state, State::Closed) {
            $pattern => $parts,
            other => {
                $id.state = other;
                return Err($id.state.refuse($action));
            }
        }
    };
}

impl Id {
    pub fn new() -> Self {
        Self::default()
    }

    /// An id that uses only the back ends and devices of these providers.
    pub fn with_providers(providers: Selection) -> Self {
        let mut id = Self::default();
        id.options.providers = providers;
        id
    }

    pub fn set(&mut self, setting: Setting) -> Result<()> {
        let unbound = matches!(self.state, State::New);
        match setting {
            Setting::TypeOfService(value) => self.options.type_of_service = value,
            Setting::PeerUser(user) => self.options.peer_user = Some(user),
            Setting::ReuseAddress(on) if unbound => self.options.reuse_address = on,
            Setting::Ipv6Only(on) if unbound => self.options.ipv6_only = on,
            _ => return Err(self.state.refuse("change the address options of")),
        }
        Ok(())
    }

    /// The device for this id's queue pair, once it is resolved or has come with a request.
    pub fn device(&self) -> Option<&Device<Any>> {
        self.device.as_ref()
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.local
    }

    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.peer
    }

    /// Port 0 picks a free port.
    pub fn bind(&mut self, address: impl Into<Address>) -> Result<()> {
        let State::New = self.state else {
            return Err(self.state.refuse("bind"));
        };
        self.state = State::Bound(match address.into() {
            Address::Port(address) => self.hold(Port::bind(address, self.options)?).into(),
            meeting @ Address::Connection { local, .. } => {
                self.local = Some(local);
                meeting
            }
        });
        Ok(())
    }

    fn hold(&mut self, port: Port) -> SocketAddr {
        *self.local.insert(self.port.insert(port).address)
    }

    pub fn listen(&mut self, backlog: u32) -> Result<()> {
        let State::Bound(address) = self.state else {
            return Err(self.state.refuse("listen on"));
        };
        if let Some(port) = &self.port {
            port.check(false)?;
        }
        self.state = State::Listening(Listener::new(address, backlog, self.options)?);
        Ok(())
    }

    /// Finds the device that reaches `to`, and takes a source port if the id has none.
    pub fn resolve_address(&mut self, to: impl Into<Address>) -> Result<()> {
        let (State::New | State::Bound(Address::Port(_))) = self.state else {
            return Err(self.state.refuse("resolve"));
        };
        match self.resolve(to.into()) {
            Ok(to) => self.advance(State::AddressResolved(to), Event::AddressResolved),
            Err(error) => self.advance(State::Closed, Event::Failed(error)),
        }
        Ok(())
    }

    fn resolve(&mut self, to: Address) -> Result<Address> {
        let (local, peer, to) = match to {
            Address::Connection { local, peer } => (local, peer, to),
            Address::Port(peer) => {
                let peer = with_real_ip(peer);
                if !ports::is_local(peer.ip())? {
                    return Err(Error::NoDevice(peer.ip()));
                }
                let mut local = match self.local {
                    Some(local) => local,
                    None => self.hold(Port::ephemeral(peer.ip(), self.options)?),
                };
                if local.ip().is_unspecified() {
                    local.set_ip(peer.ip());
                }
                (local, peer, peer.into())
            }
        };
        (self.local, self.peer) = (Some(local), Some(peer));
        self.device = ProviderKind::Shm.devices()?.pop();
        Ok(to)
    }

    pub fn resolve_route(&mut self) -> Result<()> {
        let to = leave!(self, "route", State::AddressResolved(to) => to);
        self.advance(State::RouteResolved(to), Event::RouteResolved);
        Ok(())
    }

    /// An optional step before [`Self::connect`], which spares making a queue pair for nobody.
    /// Returns false, with the event queued, if the back end can tell that connecting would fail.
    pub fn probe(&mut self) -> Result<bool> {
        let to = leave!(self, "connect", State::RouteResolved(to) => to);
        let socket = self.port.take().map(|port| port.socket);
        match Link::dial(socket, to, self.options) {
            Ok(Ok(link)) => self.state = State::Reached(link),
            Ok(Err(reason)) => self.events.push_back(rejected(reason, Vec::new())),
            Err(error) => self.events.push_back(Event::Failed(error)),
        }
        Ok(matches!(self.state, State::Reached(_)))
    }

    /// Takes a new queue pair to its initial state, so that receives can be posted before
    /// connecting or accepting.
    pub fn prepare(&self, pair: &mut QueuePair<Any>) -> Result<()> {
        if self.device.is_none() {
            return Err(self.state.refuse("prepare a queue pair for"));
        }
        let access = Access::all();
        Ok(pair.modify(Transition::Init { port: 1, access })?)
    }

    /// Takes up to 56 bytes of private data.
    pub fn connect(&mut self, pair: &QueuePair<Any>, private_data: &[u8]) -> Result<()> {
        let mut request = Message::new(Kind::Request, private_data)?;
        if !matches!(self.state, State::Reached(_)) && !self.probe()? {
            return Ok(());
        }
        request.endpoint = pair.endpoint()?;
        request.source = self.local.unwrap_or(request.source);
        request.destination = self.peer.unwrap_or(request.destination);
        let link = leave!(self, "connect", State::Reached(link) => link);
        link.send(&request)?;
        self.state = State::Connecting(link);
        Ok(())
    }

    /// Answers [`Event::ConnectResponse`], and leaves `pair` ready to send.
    pub fn establish(&mut self, pair: &mut QueuePair<Any>) -> Result<()> {
        let (link, peer) = leave!(self, "establish", State::Responded(link, peer) => (link, peer));
        self.make_ready(pair, &link, peer)?;
        link.send(&Message::new(Kind::Ready, &[])?)?;
        self.state = State::Connected(link);
        Ok(())
    }

    /// Takes up to 196 bytes of private data. Use `pair` and its channel only after
    /// [`Event::Established`].
    pub fn accept(&mut self, pair: &mut QueuePair<Any>, private_data: &[u8]) -> Result<()> {
        let mut reply = Message::new(Kind::Reply, private_data)?;
        let (link, peer) = leave!(self, "accept", State::Requested(link, peer) => (link, peer));
        reply.endpoint = pair.endpoint()?;
        self.make_ready(pair, &link, peer)?;
        link.send(&reply)?;
        self.state = State::Accepted(link);
        Ok(())
    }

    fn make_ready(&self, pair: &mut QueuePair<Any>, link: &Link, peer: Endpoint) -> Result<()> {
        let mut path = Path::to(peer);
        path.traffic_class = self.options.type_of_service;
        path.doorbell = Some(Arc::clone(&link.0));
        pair.modify(Transition::ReadyToReceive(path))?;
        Ok(pair.modify(Transition::ReadyToSend(Retries::default()))?)
    }

    /// Refuses a request or a response, with up to 148 bytes of private data.
    pub fn reject(&mut self, private_data: &[u8]) -> Result<()> {
        let rejection = Message::new(Kind::Reject, private_data)?;
        let link =
            leave!(self, "reject", State::Requested(link, _) | State::Responded(link, _) => link);
        link.send(&rejection)
    }

    /// Tells the peer, and flushes `pair`. Doing so again, or after the peer has, is harmless.
    pub fn disconnect(&mut self, pair: &mut QueuePair<Any>) -> Result<()> {
        if !matches!(self.state, State::Closed) {
            let link =
                leave!(self, "disconnect", State::Accepted(link) | State::Connected(link) => link);
            link.hang_up();
            self.events.push_back(Event::Disconnected);
        }
        Ok(pair.modify(Transition::Error)?)
    }

    fn advance(&mut self, state: State, event: Event) {
        self.state = state;
        self.events.push_back(event);
    }

    /// Takes one event without blocking.
    pub fn next_event(&mut self) -> Option<Event> {
        if let Some(event) = self.events.pop_front() {
            return Some(event);
        }
        if let State::Listening(listener) = &mut self.state {
            let request = listener.next_request(self.options).transpose()?;
            let event = request.and_then(|(link, request)| self.announce(link, request));
            return Some(event.unwrap_or_else(Event::TurnedAway));
        }
        let event;
        (self.state, event) = step(mem::take(&mut self.state));
        event
    }

    fn announce(&self, link: Link, request: Message) -> Result<Event> {
        let id = Box::new(Self {
            state: State::Requested(link, request.endpoint),
            options: self.options,
            device: ProviderKind::Shm.devices()?.pop(),
            local: Some(request.destination),
            peer: Some(request.source),
            ..Self::default()
        });
        let private_data = request.private_data;
        Ok(Event::ConnectRequest { id, private_data })
    }

    /// Sleeps until there is an event, or returns `None` after `timeout`.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Option<Event>> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        loop {
            if let Some(event) = self.next_event() {
                return Ok(Some(event));
            }
            let interests = self.interests().into_iter();
            let mut watched: Vec<_> = interests
                .map(|(fd, flags)| PollFd::new(fd, flags))
                .collect();
            if !sleep(&mut watched, deadline)? {
                return Ok(None);
            }
        }
    }

    /// What to poll for the next event.
    pub fn interests(&self) -> Vec<(&Descriptor, PollFlags)> {
        match &self.state {
            State::Listening(listener) => listener
                .descriptors()
                .map(|fd| (fd, PollFlags::IN))
                .collect(),
            State::Connecting(link) | State::Accepted(link) => vec![(&*link.0, PollFlags::IN)],
            State::Connected(link) => vec![(&*link.0, PollFlags::RDHUP)],
            _ => Vec::new(),
        }
    }
}

/// Takes the step that the peer's next message calls for, if one has come.
fn step(state: State) -> (State, Option<Event>) {
    let received = match &state {
        State::Connecting(link) | State::Accepted(link) => link.receive(),
        State::Connected(link) if link.has_hung_up() => {
            return (State::Closed, Some(Event::Disconnected));
        }
        _ => Ok(Received::Nothing),
    };
    let (state, event) = match (state, received) {
        (state, Ok(Received::Nothing)) => return (state, None),
        (_, Err(error)) => (State::Closed, Event::Failed(error)),
        (_, Ok(Received::Hangup)) => (State::Closed, rejected(Rejection::ByPeer, Vec::new())),
        (state, Ok(Received::Message(message))) => {
            let private_data = message.private_data;
            match (state, message.kind) {
                (State::Connecting(link), Kind::Reply) => (
                    State::Responded(link, message.endpoint),
                    Event::ConnectResponse { private_data },
                ),
                (State::Accepted(link), Kind::Ready) => {
                    (State::Connected(link), Event::Established)
                }
                (_, Kind::Reject) => (State::Closed, rejected(Rejection::ByPeer, private_data)),
                _ => (
                    State::Closed,
                    Event::Failed(Error::Handshake("a message out of turn")),
                ),
            }
        }
    };
    (state, Some(event))
}

fn rejected(reason: Rejection, private_data: Vec<u8>) -> Event {
    Event::Rejected {
        reason,
        private_data,
    }
}

/// As on TCP, a call to the wildcard address goes to the loopback one.
fn with_real_ip(address: SocketAddr) -> SocketAddr {
    match canonical(address) {
        SocketAddr::V4(v4) if v4.ip().is_unspecified() => (Ipv4Addr::LOCALHOST, v4.port()).into(),
        SocketAddr::V6(v6) if v6.ip().is_unspecified() => (Ipv6Addr::LOCALHOST, v6.port()).into(),
        real => real,
    }
}
