//! From a connection manager's id to a stream.

use rsocket_cm::{Address, Event, Id, Rejection, Setting};

use super::resources::Resources;
use super::{Error, Fault, Plan, Stream};
use crate::protocol::{Dialect, Endpoint, Hello, Inbound};

/// A stream whose peer has not answered yet.
pub struct Handshake {
    id: Id,
    stage: Stage,
}

enum Stage {
    Resolving(Dialect, Box<Plan>, Vec<u8>),
    Connecting(Box<Resources>, Box<Inbound>),
    Accepting(Box<Resources>, Box<Endpoint>, Hello),
}

pub enum Step {
    Waiting(Box<Handshake>),
    Done(Box<Stream>),
}

impl Handshake {
    /// Starts a call. The request's private data is `introduction`, then our greeting.
    pub fn call(
        mut id: Id,
        to: Address,
        introduction: &[u8],
        dialect: Dialect,
        plan: impl Into<Plan>,
    ) -> Result<Box<Self>, Error> {
        id.resolve_address(to)?;
        let stage = Stage::Resolving(dialect, Box::new(plan.into()), introduction.to_vec());
        Ok(Box::new(Self { id, stage }))
    }

    /// `id` came with a request, and `greeting` is its private data after any introduction.
    pub fn accept(
        mut id: Id,
        greeting: &[u8],
        dialect: Dialect,
        plan: impl Into<Plan>,
    ) -> Result<Box<Self>, Error> {
        let (mut resources, inbound, hello) = prepare(&id, dialect, plan.into())?;
        let (endpoint, peer) = meet(inbound, greeting).inspect_err(|_| {
            // Our greeting lets the peer name the cause too. If it is lost, the peer sees us hang up.
            let _ = id.reject(&hello.encode());
        })?;
        id.accept(&mut resources.poster.pair, &hello.encode())?;
        let stage = Stage::Accepting(resources, Box::new(endpoint), peer);
        Ok(Box::new(Self { id, stage }))
    }

    /// It says what to wait for, and until when, before the next step.
    pub fn id(&self) -> &Id {
        &self.id
    }

    /// Takes every step that needs no waiting.
    pub fn advance(self: Box<Self>) -> Result<Step, Error> {
        let Self { mut id, mut stage } = *self;
        while let Some(event) = id.next_event() {
            stage = match (stage, event) {
                (Stage::Resolving(dialect, plan, request), Event::AddressResolved) => {
                    match plan.path {
                        Some(path) => id.set(Setting::Path(path))?,
                        None => id.resolve_route()?,
                    }
                    Stage::Resolving(dialect, plan, request)
                }
                (Stage::Resolving(dialect, plan, mut request), Event::RouteResolved) => {
                    if id.probe()? {
                        let (resources, inbound, hello) = prepare(&id, dialect, *plan)?;
                        request.extend(hello.encode());
                        id.connect(&resources.poster.pair, &request)?;
                        Stage::Connecting(resources, Box::new(inbound))
                    } else {
                        Stage::Resolving(dialect, plan, request)
                    }
                }
                (
                    Stage::Connecting(mut resources, inbound),
                    Event::ConnectResponse { private_data },
                ) => {
                    let (endpoint, peer) = meet(*inbound, &private_data)?;
                    id.establish(&mut resources.poster.pair)?;
                    return Ok(Step::Done(Stream::new(id, *resources, endpoint, &peer)));
                }
                (Stage::Accepting(resources, endpoint, peer), Event::Established) => {
                    return Ok(Step::Done(Stream::new(id, *resources, *endpoint, &peer)));
                }
                // The caller's last message was lost, and it has since sent its data and gone.
                (Stage::Accepting(resources, endpoint, peer), Event::Disconnected) => {
                    let mut stream = Stream::new(id, *resources, *endpoint, &peer);
                    stream.note_hang_up();
                    return Ok(Step::Done(stream));
                }
                (stage, event) => return Err(explain(stage, event)),
            };
        }
        Ok(Step::Waiting(Box::new(Self { id, stage })))
    }
}

fn explain(stage: Stage, event: Event) -> Error {
    match (stage, event) {
        (
            stage,
            Event::Rejected {
                reason,
                private_data,
            },
        ) => {
            // A card pads private data with zeros, even when there is none.
            if let Stage::Connecting(_, inbound) = stage
                && reason == Rejection::ByPeer
                && private_data.iter().any(|&byte| byte != 0)
                && let Err(fault) = meet(*inbound, &private_data)
            {
                return fault.into();
            }
            Error::Rejected(reason)
        }
        (_, Event::Failed(error)) => error.into(),
        (_, Event::DeviceRemoved) => Fault::DeviceLost.into(),
        _ => Error::Rejected(Rejection::ByPeer),
    }
}

fn prepare(
    id: &Id,
    dialect: Dialect,
    plan: Plan,
) -> Result<(Box<Resources>, Inbound, Hello), Error> {
    let resources = Box::new(Resources::new(id, dialect, plan)?);
    let geometry = resources.plan.geometry;
    let ring = resources.small_blocks.remote_address();
    let (inbound, hello) = Inbound::new(dialect, geometry, ring, resources.poster.control.table());
    Ok((resources, inbound, hello.with_mappings(plan.mapping_slots)))
}

fn meet(inbound: Inbound, greeting: &[u8]) -> Result<(Endpoint, Hello), Fault> {
    let peer = Hello::parse(greeting)?;
    Ok((Endpoint::new(inbound, &peer)?, peer))
}
