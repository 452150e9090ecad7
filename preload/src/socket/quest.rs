//! Finds the other end of a busy connection through an RDMA card, on the service thread.
//!
//! The end that connected listens on its own address and port in the RDMA port space, and the end
//! that accepted calls it there. So the caller is the very worker that holds the connection.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rsocket_cm::{Event, Id, Rejection, Setting};
use rsocket_core::engine::{self, Fault, Handshake, Step, Stream};
use rsocket_core::protocol::introduction::{Distrust, Introduction};
use rsocket_core::protocol::{Geometry, key};

use super::Socket;
use super::budget::Ration;
use super::search::Outcome;
use crate::fd::Handle;
use crate::runtime::clock::{self, MILLISECOND, Nanos, SECOND};
use crate::runtime::config;
use crate::service::{self, Agenda, Key, Task};
use crate::stats::reason::Reason;

/// The two ends become busy at about the same time, and the caller tries for half of this.
const LISTENING: Nanos = 60 * SECOND;
const FIRST_PAUSE: Nanos = 4 * MILLISECOND;
const STEP_TIMEOUT: Duration = Duration::from_secs(10);

/// The connection whose far end is sought.
#[derive(Clone, Copy)]
pub struct Ends {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub was_accepted: bool,
    pub key: Option<&'static key::Key>,
    pub type_of_service: Option<u8>,
}

impl Ends {
    fn introduction(self) -> Introduction<'static> {
        let (caller, listener) = if self.was_accepted {
            (self.local, self.peer)
        } else {
            (self.peer, self.local)
        };
        Introduction {
            caller,
            listener,
            key: self.key,
        }
    }

    fn id(self, port: u16) -> rsocket_cm::Result<Id> {
        let mut id = Id::with_providers(config::settings().providers.without_shm());
        id.set(Setting::Timeout(STEP_TIMEOUT))?;
        if let Some(class) = self.type_of_service {
            id.set(Setting::TypeOfService(class))?;
        }
        let mut address = self.local;
        address.set_port(port);
        id.bind(address)?;
        Ok(id)
    }
}

/// The socket's hold on its quest. Dropping it calls the quest off.
pub struct Errand(Arc<()>);

impl Errand {
    pub fn start(socket: &Handle<Socket>, ends: Ends) -> Result<Self, Reason> {
        let errand = Self(Arc::new(()));
        let quest = Quest {
            socket: socket.clone(),
            errand: Arc::downgrade(&errand.0),
            ends,
            stage: Some(Stage::Resting(0)),
            pause: FIRST_PAUSE,
            ends_at: clock::now() + LISTENING,
            refusal: None,
        };
        service::submit(errand.key(), Box::new(quest)).map_err(Reason::from_service)?;
        Ok(errand)
    }

    pub fn key(&self) -> Key {
        Arc::as_ptr(&self.0).addr()
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        let key = self.key();
        self.0 = Arc::new(());
        service::nudge(key);
    }
}

enum Stage {
    Resting(Nanos),
    /// Before it listens, an end learns whether its route leads through a usable device.
    Routing(Box<Id>),
    /// The id that found the route keeps the device open.
    Listening(Box<Id>, Box<Id>),
    Shaking(Box<Handshake>, Ration),
}

enum Progress {
    Waiting(Stage),
    Found(Box<Stream>, Ration),
}

struct Quest {
    socket: Handle<Socket>,
    errand: Weak<()>,
    ends: Ends,
    stage: Option<Stage>,
    pause: Nanos,
    ends_at: Nanos,
    /// Only the first is reported, so that callers cannot fill the log.
    refusal: Option<Distrust>,
}

impl Task for Quest {
    fn step(&mut self, agenda: &mut Agenda<'_>) -> bool {
        let Some(stage) = self.stage.take().filter(|_| self.errand.strong_count() > 0) else {
            return false;
        };
        let outcome = match self.advance(stage) {
            Ok(Progress::Waiting(stage)) => {
                match self.stage.insert(stage) {
                    Stage::Resting(until) => agenda.wake_at(*until),
                    Stage::Routing(id) | Stage::Listening(id, _) => agenda.watch(id),
                    Stage::Shaking(handshake, _) => {
                        agenda.watch(handshake.id());
                        if let Some(pause) = handshake.pause() {
                            agenda.wake_at(clock::now() + pause.as_nanos() as Nanos);
                        }
                    }
                }
                return true;
            }
            Ok(Progress::Found(stream, ration)) => Outcome::Found(stream, ration),
            Err(reason) => Outcome::Setback(reason),
        };
        let key = self.errand.as_ptr().addr();
        self.socket.lock().end_errand(&self.socket, key, outcome);
        false
    }
}

impl Quest {
    fn advance(&mut self, stage: Stage) -> Result<Progress, Reason> {
        // A dead socket must leave the port, and the peer, to the next connection with its addresses.
        if !self.socket.lock().is_connected() {
            return Err(Reason::PeerLeft);
        }
        let ends = self.ends;
        let next = match stage {
            Stage::Resting(until) if clock::now() < until => return Ok(Progress::Waiting(stage)),
            Stage::Resting(_) if ends.was_accepted => {
                let (ration, id) = (Ration::take()?, ends.id(0)?);
                let handshake = Handshake::introduce(id, ends.introduction(), Geometry::DEFAULT)?;
                Stage::Shaking(handshake, ration)
            }
            Stage::Resting(_) => {
                let mut id = Box::new(ends.id(0)?);
                id.resolve_address(ends.peer)?;
                Stage::Routing(id)
            }
            Stage::Routing(mut route) => match route.next_event() {
                None => return Ok(Progress::Waiting(Stage::Routing(route))),
                Some(Event::AddressResolved) => {
                    let mut listener = Box::new(ends.id(ends.local.port())?);
                    listener.listen(4)?;
                    Stage::Listening(listener, route)
                }
                Some(event) => return Err(setback(event)),
            },
            Stage::Listening(mut listener, route) => match self.hear(&mut listener)? {
                Some(shaking) => shaking,
                None => return Ok(Progress::Waiting(Stage::Listening(listener, route))),
            },
            Stage::Shaking(handshake, ration) => return self.shake(handshake, ration),
        };
        self.advance(next)
    }

    /// Takes a request that is about our connection, and refuses any other.
    fn hear(&mut self, listener: &mut Id) -> Result<Option<Stage>, Reason> {
        let host = |address: SocketAddr| address.ip().to_canonical();
        // A stranger's flood is taken a little at a time.
        for event in std::iter::from_fn(|| listener.next_event()).take(16) {
            let Event::ConnectRequest {
                id, private_data, ..
            } = event
            else {
                return Err(setback(event));
            };
            // The manager vouches for the address.
            if id.peer_address().map(host) != Some(host(self.ends.peer)) {
                continue;
            }
            let (ration, introduction) = (Ration::take()?, self.ends.introduction());
            match Handshake::welcome(*id, &private_data, introduction, Geometry::DEFAULT) {
                Err(engine::Error::Distrust(Distrust::OtherConnection)) => {}
                // It may be a stranger, who must not cost the real peer its chance.
                Err(engine::Error::Distrust(distrust)) => {
                    if self.refusal.replace(distrust).is_none() {
                        self.socket.lock().explain(Reason::Distrust(distrust));
                    }
                }
                welcomed => return Ok(Some(Stage::Shaking(welcomed?, ration))),
            }
        }
        if clock::now() > self.ends_at {
            return Err(Reason::NoAnswer);
        }
        Ok(None)
    }

    fn shake(&mut self, handshake: Box<Handshake>, ration: Ration) -> Result<Progress, Reason> {
        match handshake.advance() {
            Ok(Step::Done(stream)) => Ok(Progress::Found(stream, ration)),
            Ok(Step::Waiting(handshake)) => {
                Ok(Progress::Waiting(Stage::Shaking(handshake, ration)))
            }
            Err(engine::Error::Rejected(Rejection::NobodyListens))
                if self.pause < LISTENING / 2 =>
            {
                let until = clock::now() + self.pause;
                self.pause *= 4;
                Ok(Progress::Waiting(Stage::Resting(until)))
            }
            Err(
                engine::Error::Rejected(Rejection::NobodyListens)
                | engine::Error::Manager(rsocket_cm::Error::TimedOut(_)),
            ) => Err(Reason::NoAnswer),
            Err(error) => Err(error.into()),
        }
    }
}

fn setback(event: Event) -> Reason {
    match event {
        Event::Failed(error) | Event::TurnedAway(error) => error.into(),
        _ => engine::Error::from(Fault::DeviceLost).into(),
    }
}
