//! One end of a connection over shared memory, and its handshake on a Unix socket: a request, a
//! reply and a ready message, or a rejection.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use rsocket_providers::{Any, ProviderKind, Unusable};
use rsocket_sys::Descriptor;
use rsocket_verbs::{Device, Endpoint, Path, Retries, Transition};
use rustix::event::PollFlags;

use super::message::{Message, MessageKind};
use super::ports::LocalPort;
use super::socket::{HandshakeSocket, Received};
use crate::address::Address;
use crate::backend::{Backend, BackendEvent, HandshakeNumbers, IdDetails, Pair, Phase, StepResult};
use crate::error::{Error, Rejection, Result};
use crate::options::Options;

#[derive(Debug)]
pub enum LocalConnection {
    Resolved(Address, Option<LocalPort>),
    /// The socket is connected. The endpoint is the peer's, from its message until our pair is
    /// ready.
    Connected(HandshakeSocket, Endpoint),
    Closed,
}

impl LocalConnection {
    /// Resolves `to`, and binds an ephemeral source port if it needs one and `port` is `None`.
    pub fn resolve(
        to: Address,
        mut port: Option<LocalPort>,
        details: &mut IdDetails,
    ) -> Result<Self> {
        let ends = match to {
            Address::Sockets(_) => None,
            Address::Connection { local, peer } => Some((local, peer)),
            Address::Port(peer) => {
                let source = source_for(peer);
                let bind = || LocalPort::ephemeral(source, details.options);
                let held = port.take().map_or_else(bind, Ok)?;
                let mut local = port.insert(held).address;
                if local.ip().is_unspecified() {
                    let number = local.port();
                    local = source;
                    local.set_port(number);
                }
                Some((local, peer))
            }
        };
        (details.local, details.peer) = ends.unzip();
        details.device = Some(open_device()?);
        Ok(Self::Resolved(to, port))
    }

    /// The event for a request that a listener has received.
    pub fn request_event(
        socket: HandshakeSocket,
        message: Message,
        options: Options,
    ) -> Result<BackendEvent> {
        let connection = Box::new(Self::Connected(socket, message.endpoint));
        let details = Box::new(IdDetails {
            options,
            device: Some(open_device()?),
            local: Some(message.destination),
            peer: Some(message.source),
        });
        let data = message.private_data;
        Ok(BackendEvent::ConnectRequest(connection, details, data))
    }

    fn send(&self, message: &Message) -> Result<()> {
        match self {
            Self::Connected(socket, _) => socket.send(message),
            _ => Err(Phase::Closed.error("use")),
        }
    }

    fn make_ready(&mut self, pair: &mut Pair, options: Options) -> Result<()> {
        let Self::Connected(socket, peer) = self else {
            return Err(Phase::Closed.error("use"));
        };
        let mut path = Path::to(std::mem::take(peer));
        path.traffic_class = options.type_of_service.unwrap_or(0);
        path.peer_memory_limit = options.peer_memory_limit.unwrap_or(path.peer_memory_limit);
        path.doorbell = Some(Arc::clone(&socket.fd));
        pair.modify(Transition::ReadyToReceive(path))?;
        Ok(pair.modify(Transition::ReadyToSend(Retries::default()))?)
    }
}

impl Backend for LocalConnection {
    fn handshake_numbers(&self) -> Result<HandshakeNumbers> {
        let Self::Connected(_, peer) = self else {
            return Err(Phase::Closed.error("use"));
        };
        Ok(HandshakeNumbers {
            peer_number: peer.number,
            ..HandshakeNumbers::default()
        })
    }

    fn probe(&mut self, options: Options) -> Option<BackendEvent> {
        if let Self::Resolved(to, port) = self {
            match HandshakeSocket::connect(port.take(), *to, options) {
                Ok(Ok(socket)) => *self = Self::Connected(socket, Endpoint::default()),
                Ok(Err(reason)) => return Some(BackendEvent::Rejected(reason, Vec::new())),
                Err(error) => return Some(BackendEvent::Failed(error)),
            }
        }
        None
    }

    fn connect(&mut self, pair: &Pair, data: &[u8], details: &IdDetails) -> Result<()> {
        let mut request = Message::new(MessageKind::Request, data)?;
        request.endpoint = pair.endpoint()?;
        request.source = details.local.unwrap_or(request.source);
        request.destination = details.peer.unwrap_or(request.destination);
        self.send(&request)
    }

    fn establish(&mut self, pair: &mut Pair, details: &IdDetails) -> Result<()> {
        self.make_ready(pair, details.options)?;
        self.send(&Message::new(MessageKind::Ready, &[])?)
    }

    fn accept(&mut self, pair: &mut Pair, data: &[u8], details: &IdDetails) -> StepResult {
        let mut reply = Message::new(MessageKind::Reply, data)?;
        reply.endpoint = pair.endpoint()?;
        let readied = self.make_ready(pair, details.options);
        if let Err(Error::Verbs(rsocket_verbs::Error::Version { theirs, ours })) = readied {
            // The peer has not seen our memory's version, so the rejection carries both versions.
            let mut refusal = Message::new(MessageKind::Reject, &[])?;
            (refusal.endpoint.number, refusal.endpoint.sequence) = (ours, theirs);
            self.send(&refusal)?;
        }
        readied.and_then(|()| self.send(&reply)).map(|()| None)
    }

    fn reject(&mut self, data: &[u8]) -> Result<()> {
        self.send(&Message::new(MessageKind::Reject, data)?)
    }

    fn disconnect(&mut self) -> Result<()> {
        if let Self::Connected(socket, _) = self {
            socket.hang_up();
        }
        *self = Self::Closed;
        Ok(())
    }

    fn next_event(&mut self, phase: Phase, _: &mut IdDetails) -> Option<BackendEvent> {
        let Self::Connected(socket, peer) = self else {
            return None;
        };
        let received = match phase {
            Phase::Connecting | Phase::Accepted => socket.receive(),
            Phase::Connected if socket.has_hung_up() => {
                *self = Self::Closed;
                return Some(BackendEvent::Disconnected);
            }
            _ => return None,
        };
        let message = match received {
            Ok(Received::Nothing) => return None,
            Ok(Received::Message(message)) => message,
            Ok(Received::Hangup) => {
                return Some(BackendEvent::Rejected(Rejection::ByPeer, Vec::new()));
            }
            Err(error) => return Some(BackendEvent::Failed(error)),
        };
        let private_data = message.private_data;
        Some(match (phase, message.kind) {
            (Phase::Connecting, MessageKind::Reply) => {
                *peer = message.endpoint;
                BackendEvent::ConnectResponse(private_data)
            }
            (Phase::Accepted, MessageKind::Ready) => BackendEvent::Established,
            (_, MessageKind::Reject) if message.endpoint.number != 0 => {
                let (theirs, ours) = (message.endpoint.number, message.endpoint.sequence);
                BackendEvent::Failed(rsocket_verbs::Error::Version { theirs, ours }.into())
            }
            (_, MessageKind::Reject) => BackendEvent::Rejected(Rejection::ByPeer, private_data),
            _ => BackendEvent::Failed(Error::Handshake("a message out of turn")),
        })
    }

    fn interest(&self, phase: Phase) -> Option<(&Descriptor, PollFlags)> {
        let Self::Connected(socket, _) = self else {
            return None;
        };
        match phase {
            Phase::Connecting | Phase::Accepted => Some((&socket.fd, PollFlags::IN)),
            Phase::Connected => Some((&socket.fd, PollFlags::RDHUP)),
            _ => None,
        }
    }
}

fn open_device() -> Result<Device<Any>> {
    let device = ProviderKind::Shm.devices()?.pop();
    Ok(device.ok_or(Unusable::NoProvider(0))?)
}

/// The address from which TCP would call `peer` on this host. All of 127.0.0.0/8 is called from 127.0.0.1.
fn source_for(mut peer: SocketAddr) -> SocketAddr {
    match &mut peer {
        SocketAddr::V4(v4) if v4.ip().is_loopback() => v4.set_ip(Ipv4Addr::LOCALHOST),
        SocketAddr::V6(v6) if v6.ip().to_ipv4_mapped().is_some_and(|ip| ip.is_loopback()) => {
            v6.set_ip(Ipv4Addr::LOCALHOST.to_ipv6_mapped());
        }
        _ => {}
    }
    peer
}
