//! From a connection manager's id to a stream.

use rsocket_cm::{Event, Id, Rejection};

use super::resources::Resources;
use super::{Error, Fault, Stream};
use crate::protocol::{Dialect, Endpoint, Geometry, Hello, Inbound};

/// A stream whose peer has not answered yet.
pub struct Handshake {
    id: Id,
    resources: Resources,
    stage: Stage,
}

enum Stage {
    Connecting(Inbound),
    Accepting(Endpoint, Hello),
}

pub enum Step {
    Waiting(Box<Handshake>),
    Done(Box<Stream>),
}

impl Handshake {
    /// `id` has its route.
    pub fn connect(mut id: Id, dialect: Dialect, geometry: Geometry) -> Result<Box<Self>, Error> {
        let (resources, inbound, hello) = prepare(&id, dialect, geometry)?;
        id.connect(&resources.poster.pair, &hello.encode())?;
        let stage = Stage::Connecting(inbound);
        Ok(Box::new(Self {
            id,
            resources,
            stage,
        }))
    }

    /// `id` came with a request, and `greeting` is its private data.
    pub fn accept(
        mut id: Id,
        greeting: &[u8],
        dialect: Dialect,
        geometry: Geometry,
    ) -> Result<Box<Self>, Error> {
        let (mut resources, inbound, hello) = prepare(&id, dialect, geometry)?;
        let (endpoint, peer) = meet(inbound, greeting).inspect_err(|_| {
            // Our greeting lets the peer name the cause too. If it is lost, the peer sees us hang up.
            let _ = id.reject(&hello.encode());
        })?;
        id.accept(&mut resources.poster.pair, &hello.encode())?;
        let stage = Stage::Accepting(endpoint, peer);
        Ok(Box::new(Self {
            id,
            resources,
            stage,
        }))
    }

    pub fn advance(mut self: Box<Self>) -> Result<Step, Error> {
        let Some(event) = self.id.next_event() else {
            return Ok(Step::Waiting(self));
        };
        let Self {
            mut id,
            mut resources,
            stage,
        } = *self;
        let (endpoint, peer) = match (stage, event) {
            (Stage::Connecting(inbound), Event::ConnectResponse { private_data }) => {
                let met = meet(inbound, &private_data)?;
                id.establish(&mut resources.poster.pair)?;
                met
            }
            (Stage::Accepting(endpoint, peer), Event::Established) => (endpoint, peer),
            (
                stage,
                Event::Rejected {
                    reason,
                    private_data,
                },
            ) => {
                if let (Stage::Connecting(inbound), false) = (stage, private_data.is_empty()) {
                    meet(inbound, &private_data)?;
                }
                return Err(Error::Rejected(reason));
            }
            (_, Event::Failed(error)) => return Err(error.into()),
            _ => return Err(Error::Rejected(Rejection::ByPeer)),
        };
        Ok(Step::Done(Box::new(Stream::new(
            id,
            resources,
            endpoint,
            peer.cursor(),
        ))))
    }
}

fn prepare(
    id: &Id,
    dialect: Dialect,
    geometry: Geometry,
) -> Result<(Resources, Inbound, Hello), Error> {
    let resources = Resources::new(id, &geometry)?;
    let (ring, table) = (
        resources.ring.remote_address(),
        resources.control.remote_address(),
    );
    let (inbound, hello) = Inbound::new(dialect, geometry, ring, table);
    Ok((resources, inbound, hello))
}

fn meet(inbound: Inbound, greeting: &[u8]) -> Result<(Endpoint, Hello), Fault> {
    let peer = Hello::parse(greeting)?;
    Ok((Endpoint::new(inbound, &peer)?, peer))
}
