//! The handshake between two ids on one host.

use std::sync::Arc;

use rsocket_providers::{Any, ProviderKind, Unusable};
use rsocket_sys::Descriptor;
use rsocket_verbs::{Device, Endpoint, Path, QueuePair, Retries, Transition};
use rustix::event::PollFlags;

use super::link::{Link, Received};
use super::message::{Kind, Message};
use super::ports::Port;
use crate::connection::{self, Details, Phase};
use crate::options::Options;
use crate::{Address, Error, Event, Id, Pairing, PathRecord, Rejection, Result};

#[derive(Debug)]
pub enum Connection {
    Resolved(Address, Option<Port>),
    /// With the peer's queue pair, from its message until ours is ready.
    Linked(Link, Endpoint),
    Ended,
}

impl Connection {
    /// Takes a source port if a call to `to` needs one and there is none.
    pub fn resolve(to: Address, mut port: Option<Port>, details: &mut Details) -> Result<Self> {
        let ends = match to {
            Address::Sockets(_) => None,
            Address::Connection { local, peer } => Some((local, peer)),
            Address::Port(peer) => {
                let held = match port.take() {
                    Some(held) => held,
                    None => Port::ephemeral(peer, details.options)?,
                };
                let mut local = port.insert(held).address;
                if local.ip().is_unspecified() {
                    let number = local.port();
                    local = peer;
                    local.set_port(number);
                }
                Some((local, peer))
            }
        };
        (details.local, details.peer) = ends.unzip();
        details.device = Some(open_device()?);
        Ok(Self::Resolved(to, port))
    }

    /// The event for a request that a listener has heard.
    pub fn announce(link: Link, request: Message, options: Options) -> Result<Event> {
        let connection = Self::Linked(link, request.endpoint);
        let ends = (request.destination, request.source);
        Ok(Event::ConnectRequest {
            id: Id::requested(connection, open_device()?, ends, options),
            private_data: request.private_data,
        })
    }

    fn send(&self, message: &Message) -> Result<()> {
        match self {
            Self::Linked(link, _) => link.send(message),
            _ => Err(Phase::Closed.refuse("use")),
        }
    }

    fn make_ready(&mut self, pair: &mut QueuePair<Any>, options: Options) -> Result<()> {
        let Self::Linked(link, peer) = self else {
            return Err(Phase::Closed.refuse("use"));
        };
        let mut path = Path::to(std::mem::take(peer));
        path.traffic_class = options.type_of_service.unwrap_or(0);
        path.peer_memory = options.peer_memory.unwrap_or(path.peer_memory);
        path.doorbell = Some(Arc::clone(&link.socket));
        pair.modify(Transition::ReadyToReceive(path))?;
        Ok(pair.modify(Transition::ReadyToSend(Retries::default()))?)
    }
}

impl connection::Connection for Connection {
    fn port(&self) -> u8 {
        1
    }

    fn set_type_of_service(&mut self, _: u8, _: Phase) -> Result<()> {
        Ok(())
    }

    fn resolve_route(&mut self, _: Options) -> Option<Event> {
        Some(Event::RouteResolved)
    }

    fn set_path(&mut self, _: &PathRecord) -> Result<Option<Event>> {
        Ok(Some(Event::RouteResolved))
    }

    fn path(&self) -> Result<Option<PathRecord>> {
        Ok(None)
    }

    fn pairing(&self) -> Result<Pairing> {
        let Self::Linked(_, peer) = self else {
            return Err(Phase::Closed.refuse("use"));
        };
        Ok(Pairing {
            peer_number: peer.number,
            ..Pairing::default()
        })
    }

    fn probe(&mut self, options: Options) -> Option<Event> {
        if let Self::Resolved(to, port) = self {
            match Link::dial(port.take(), *to, options) {
                Ok(Ok(link)) => *self = Self::Linked(link, Endpoint::default()),
                Ok(Err(reason)) => return Some(Event::rejected(reason, Vec::new())),
                Err(error) => return Some(Event::Failed(error)),
            }
        }
        None
    }

    fn connect(&mut self, pair: &QueuePair<Any>, data: &[u8], details: &Details) -> Result<()> {
        let mut request = Message::new(Kind::Request, data)?;
        request.endpoint = pair.endpoint()?;
        request.source = details.local.unwrap_or(request.source);
        request.destination = details.peer.unwrap_or(request.destination);
        self.send(&request)
    }

    fn establish(&mut self, pair: &mut QueuePair<Any>, details: &Details) -> Result<()> {
        self.make_ready(pair, details.options)?;
        self.send(&Message::new(Kind::Ready, &[])?)
    }

    fn accept(
        &mut self,
        pair: &mut QueuePair<Any>,
        data: &[u8],
        details: &Details,
    ) -> Result<Option<Event>> {
        let mut reply = Message::new(Kind::Reply, data)?;
        reply.endpoint = pair.endpoint()?;
        let readied = self.make_ready(pair, details.options);
        if let Err(Error::Verbs(rsocket_verbs::Error::Version { theirs, ours })) = readied {
            // The caller has not seen our memory, and would not know why.
            let mut refusal = Message::new(Kind::Reject, &[])?;
            (refusal.endpoint.number, refusal.endpoint.sequence) = (ours, theirs);
            self.send(&refusal)?;
        }
        readied.and_then(|()| self.send(&reply)).map(|()| None)
    }

    fn reject(&mut self, data: &[u8]) -> Result<()> {
        self.send(&Message::new(Kind::Reject, data)?)
    }

    fn disconnect(&mut self) -> Result<()> {
        if let Self::Linked(link, _) = self {
            link.hang_up();
        }
        *self = Self::Ended;
        Ok(())
    }

    fn next_event(&mut self, phase: Phase, _: &mut Details) -> Option<Event> {
        let Self::Linked(link, peer) = self else {
            return None;
        };
        let received = match phase {
            Phase::Connecting | Phase::Accepted => link.receive(),
            Phase::Connected if link.has_hung_up() => {
                *self = Self::Ended;
                return Some(Event::Disconnected);
            }
            _ => return None,
        };
        let message = match received {
            Ok(Received::Nothing) => return None,
            Ok(Received::Message(message)) => message,
            Ok(Received::Hangup) => return Some(Event::rejected(Rejection::ByPeer, Vec::new())),
            Err(error) => return Some(Event::Failed(error)),
        };
        let private_data = message.private_data;
        Some(match (phase, message.kind) {
            (Phase::Connecting, Kind::Reply) => {
                *peer = message.endpoint;
                Event::ConnectResponse { private_data }
            }
            (Phase::Accepted, Kind::Ready) => Event::Established,
            (_, Kind::Reject) if message.endpoint.number != 0 => {
                let (theirs, ours) = (message.endpoint.number, message.endpoint.sequence);
                Event::Failed(rsocket_verbs::Error::Version { theirs, ours }.into())
            }
            (_, Kind::Reject) => Event::rejected(Rejection::ByPeer, private_data),
            _ => Event::Failed(Error::Handshake("a message out of turn")),
        })
    }

    fn interest(&self, phase: Phase) -> Option<(&Descriptor, PollFlags)> {
        let Self::Linked(link, _) = self else {
            return None;
        };
        match phase {
            Phase::Connecting | Phase::Accepted => Some((&link.socket, PollFlags::IN)),
            Phase::Connected => Some((&link.socket, PollFlags::RDHUP)),
            _ => None,
        }
    }
}

fn open_device() -> Result<Device<Any>> {
    let device = ProviderKind::Shm.devices()?.pop();
    Ok(device.ok_or(Unusable::NoProvider(0))?)
}
