//! Finds the other end of a busy connection through an RDMA NIC, on the service thread.
//!
//! The end that connected listens on its own address and port in the RDMA port space, and the end
//! that accepted calls it there. So the caller is the very worker that holds the connection.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use rsocket_cm::{Event, Id, Rejection, Setting};
use rsocket_core::engine::HandshakeProgress::{Done, Waiting};
use rsocket_core::engine::{self, Fault, Handshake};
use rsocket_core::protocol::auth::{AuthContext, AuthError};
use rsocket_core::protocol::{Geometry, key};

use super::os::TcpConnection;
use super::socket::Socket;
use crate::budget::{Cost, Reservation};
use crate::connection::{Ends, Found};
use crate::fd::ObjectRef;
use crate::runtime::clock::{self, MILLISECOND, Nanos, SECOND};
use crate::runtime::config;
use crate::runtime::service::{self, Task, TaskContext, TaskHandle, TaskTicket};
use crate::stats::reason::Reason;
use crate::sys::tcp;

/// How long an end listens. The two become busy at about the same time, and the caller tries for half of this.
const LISTENING: Nanos = 60 * SECOND;
const FIRST_PAUSE: Nanos = 4 * MILLISECOND;
const STEP_TIMEOUT: Duration = Duration::from_secs(10);

/// Starts the search for the socket that `fd` names. Dropping the result cancels it.
pub fn start(socket: ObjectRef<Socket>, fd: RawFd, ends: Ends) -> Result<TaskHandle, Reason> {
    let task = TaskHandle::default();
    let discovery = RemoteDiscovery {
        socket,
        ticket: task.ticket(),
        ends,
        key: config::key().map_err(Reason::KeyFile)?,
        type_of_service: tcp::type_of_service(fd),
        phase: Some(Phase::Pausing(0)),
        pause: FIRST_PAUSE,
        listens_until: clock::now() + LISTENING,
        has_refused: false,
    };
    service::submit(task.id(), Box::new(discovery)).map_err(Reason::from_service)?;
    Ok(task)
}

enum Phase {
    Pausing(Nanos),
    /// Before it listens, an end learns whether its route leads through a usable device.
    Routing(Box<Id>),
    /// The id that found the route keeps the device open.
    Listening(Box<Id>, Box<Id>),
    Handshaking(Box<Handshake>, Reservation),
}

struct RemoteDiscovery {
    socket: ObjectRef<Socket>,
    ticket: TaskTicket,
    ends: Ends,
    key: Option<&'static key::Key>,
    type_of_service: Option<u8>,
    /// `None` during a step, and once the search is over.
    phase: Option<Phase>,
    /// Before the caller's next try.
    pause: Nanos,
    listens_until: Nanos,
    /// A caller has failed to prove itself. Only the first is reported, so that callers cannot fill the log.
    has_refused: bool,
}

impl Task for RemoteDiscovery {
    fn step(&mut self, context: &mut TaskContext<'_>) -> bool {
        let Some(phase) = self.phase.take().filter(|_| !self.ticket.is_cancelled()) else {
            return false;
        };
        let outcome = self.advance(phase);
        match &self.phase {
            Some(Phase::Pausing(until)) => context.wake_at(*until),
            Some(Phase::Routing(id) | Phase::Listening(id, _)) => _ = context.watch(id),
            Some(Phase::Handshaking(handshake, _)) => {
                context.watch(handshake.id());
                if let Some(pause) = handshake.retry_after() {
                    context.wake_at(clock::now() + pause.as_nanos() as Nanos);
                }
            }
            None => {
                let task_id = self.ticket.id();
                self.with_connection(|connection| connection.finish_remote_search(task_id, outcome))
            }
        }
        self.phase.is_some()
    }
}

impl RemoteDiscovery {
    fn with_connection<T: Default>(&self, work: impl FnOnce(&mut TcpConnection) -> T) -> T {
        (self.socket.tcp()).map_or_else(T::default, |socket| work(&mut socket.lock()))
    }

    /// What each end proves to the other: that it means this TCP connection, and has the key.
    fn auth_context(&self) -> AuthContext<'static> {
        let (caller, listener) = match self.ends.was_accepted {
            true => (self.ends.local, self.ends.peer),
            false => (self.ends.peer, self.ends.local),
        };
        AuthContext {
            caller,
            listener,
            key: self.key,
        }
    }

    fn bound_id(&self, port: u16) -> rsocket_cm::Result<Id> {
        let mut id = Id::with_providers(config::settings().providers.without_shm());
        id.set(Setting::Timeout(STEP_TIMEOUT))?;
        if let Some(class) = self.type_of_service {
            id.set(Setting::TypeOfService(class))?;
        }
        let mut address = self.ends.local;
        address.set_port(port);
        id.bind(address)?;
        Ok(id)
    }

    /// Ends the step, to go on with `phase` at the next.
    fn wait_in(&mut self, phase: Phase) -> Result<Found, Reason> {
        self.phase = Some(phase);
        Ok(None)
    }

    fn advance(&mut self, phase: Phase) -> Result<Found, Reason> {
        // A dead socket must leave the port, and the peer, to the next connection with its addresses.
        if !self.with_connection(|connection| connection.is_connected()) {
            return Err(Reason::PeerLeft);
        }
        let ends = self.ends;
        let next = match phase {
            Phase::Pausing(until) if clock::now() < until => return self.wait_in(phase),
            Phase::Pausing(_) if ends.was_accepted => {
                let (reserved, id) = (Reservation::new(Cost::Connection)?, self.bound_id(0)?);
                let auth = self.auth_context();
                let handshake = Handshake::connect_with_auth(id, auth, Geometry::DEFAULT)?;
                Phase::Handshaking(handshake, reserved)
            }
            Phase::Pausing(_) => {
                let mut id = Box::new(self.bound_id(0)?);
                id.resolve_address(ends.peer)?;
                Phase::Routing(id)
            }
            Phase::Routing(mut route) => match route.next_event() {
                None => return self.wait_in(Phase::Routing(route)),
                Some(Event::AddressResolved) => {
                    let mut listener = Box::new(self.bound_id(ends.local.port())?);
                    listener.listen(4)?;
                    Phase::Listening(listener, route)
                }
                Some(event) => return Err(to_reason(event)),
            },
            Phase::Listening(mut listener, route) => match self.accept_request(&mut listener)? {
                Some(handshaking) => handshaking,
                None => return self.wait_in(Phase::Listening(listener, route)),
            },
            Phase::Handshaking(handshake, reserved) => {
                return match handshake.advance() {
                    Ok(Done(stream)) => Ok(Some((stream, reserved))),
                    Ok(Waiting(next)) => self.wait_in(Phase::Handshaking(next, reserved)),
                    Err(error) => self.retry_or_fail(error),
                };
            }
        };
        self.advance(next)
    }

    /// Takes a request that is about our connection, and refuses any other.
    fn accept_request(&mut self, listener: &mut Id) -> Result<Option<Phase>, Reason> {
        let host = |address: SocketAddr| address.ip().to_canonical();
        // The limit keeps a stranger's flood of requests from holding up other tasks.
        for event in std::iter::from_fn(|| listener.next_event()).take(16) {
            let Event::ConnectRequest {
                id, private_data, ..
            } = event
            else {
                return Err(to_reason(event));
            };
            // The connection manager vouches for the caller's address.
            if id.peer_address().map(host) != Some(host(self.ends.peer)) {
                continue;
            }
            let (reserved, auth) = (Reservation::new(Cost::Connection)?, self.auth_context());
            match Handshake::accept_with_auth(*id, &private_data, auth, Geometry::DEFAULT) {
                Err(engine::Error::Auth(AuthError::OtherConnection)) => {}
                // The caller may be a stranger, who must not cost the real peer its chance.
                Err(engine::Error::Auth(error)) => {
                    if !std::mem::replace(&mut self.has_refused, true) {
                        let reason = Reason::Distrust(error);
                        self.with_connection(|connection| connection.keep_on_tcp(reason));
                    }
                }
                accepted => return Ok(Some(Phase::Handshaking(accepted?, reserved))),
            }
        }
        if clock::now() > self.listens_until {
            return Err(Reason::NoAnswer);
        }
        Ok(None)
    }

    /// The caller tries again after a pause if the other end is not listening yet.
    fn retry_or_fail(&mut self, error: engine::Error) -> Result<Found, Reason> {
        match error {
            engine::Error::Rejected(Rejection::NobodyListens) if self.pause < LISTENING / 2 => {
                let until = clock::now() + self.pause;
                self.pause *= 4;
                self.wait_in(Phase::Pausing(until))
            }
            engine::Error::Rejected(Rejection::NobodyListens)
            | engine::Error::Manager(rsocket_cm::Error::TimedOut(_)) => Err(Reason::NoAnswer),
            error => Err(error.into()),
        }
    }
}

fn to_reason(event: Event) -> Reason {
    match event {
        Event::Failed(error) | Event::TurnedAway(error) => error.into(),
        _ => engine::Error::from(Fault::DeviceLost).into(),
    }
}
