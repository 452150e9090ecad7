//! From a connection manager's id to a stream.

use std::time::{Duration, Instant};

use rsocket_cm::{Address, Event, Id, Rejection, Setting};

use super::proof::nonce;
use super::resources::Resources;
use super::{Error, Fault, Plan, Stream};
use crate::protocol::introduction::{Challenge, Distrust, Expected, Introduction, Nonce};
use crate::protocol::{Dialect, Endpoint, Hello, Inbound};

/// A caller writes its proof as it sends its last message, so it is seldom waited for at all.
const PROOF_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_micros(50);

/// A stream whose peer has not answered yet.
pub struct Handshake {
    id: Id,
    stage: Stage,
}

enum Stage {
    Resolving(Box<Call>),
    Connecting(Box<Resources>, Box<Inbound>, Option<Challenge<'static>>),
    Accepting(Box<Answered>, Option<Expected<'static>>),
    Proving(Box<Answered>, Expected<'static>, Instant),
}

struct Call {
    dialect: Dialect,
    plan: Plan,
    introduction: Option<Introduction<'static>>,
}

struct Answered {
    resources: Resources,
    endpoint: Endpoint,
    peer: Hello,
}

impl Answered {
    fn into_stream(self, id: Id) -> Box<Stream> {
        Stream::new(id, self.resources, self.endpoint, &self.peer)
    }
}

pub enum Step {
    Waiting(Box<Handshake>),
    Done(Box<Stream>),
}

impl Handshake {
    /// Starts a call whose private data is our greeting alone.
    pub fn call(
        id: Id,
        to: Address,
        dialect: Dialect,
        plan: impl Into<Plan>,
    ) -> Result<Box<Self>, Error> {
        let call = Call {
            dialect,
            plan: plan.into(),
            introduction: None,
        };
        Self::start(id, to, call)
    }

    /// Starts a call to the other end of a TCP connection.
    pub fn introduce(
        id: Id,
        introduction: Introduction<'static>,
        plan: impl Into<Plan>,
    ) -> Result<Box<Self>, Error> {
        let call = Call {
            dialect: Dialect::BesideTcp,
            plan: plan.into(),
            introduction: Some(introduction),
        };
        Self::start(id, introduction.listener.into(), call)
    }

    fn start(mut id: Id, to: Address, call: Call) -> Result<Box<Self>, Error> {
        id.resolve_address(to)?;
        let stage = Stage::Resolving(Box::new(call));
        Ok(Box::new(Self { id, stage }))
    }

    /// Answers [`Self::call`]. `id` came with the request, and `greeting` is its private data.
    pub fn accept(
        id: Id,
        greeting: &[u8],
        dialect: Dialect,
        plan: impl Into<Plan>,
    ) -> Result<Box<Self>, Error> {
        Self::answer(id, greeting, dialect, plan.into(), None)
    }

    /// Answers [`Self::introduce`]. A caller that is not trusted costs no queue pair.
    pub fn welcome(
        mut id: Id,
        request: &[u8],
        introduction: Introduction<'static>,
        plan: impl Into<Plan>,
    ) -> Result<Box<Self>, Error> {
        let (greeting, challenge) = introduction
            .hear(request)
            .map_err(|distrust| refuse(&mut id, distrust))?;
        Self::answer(id, &greeting, Dialect::BesideTcp, plan.into(), challenge)
    }

    fn answer(
        mut id: Id,
        greeting: &[u8],
        dialect: Dialect,
        plan: Plan,
        challenge: Option<Challenge<'static>>,
    ) -> Result<Box<Self>, Error> {
        rsocket_sys::fault_point!("answer.request_heard");
        let (mut resources, inbound, hello) = prepare(&id, dialect, plan)?;
        let (endpoint, peer) = meet(inbound, greeting).inspect_err(|_| {
            // Our greeting lets the peer name the cause too. If it is lost, the peer sees us hang up.
            let _ = id.reject(&hello.encode());
        })?;
        let (reply, expected) = match challenge {
            Some(challenge) => {
                let [ours, theirs] = resources.sides(&id)?;
                let (reply, expected) = challenge.reply([theirs, ours], hello.encode(), nonce()?);
                (reply, Some(expected))
            }
            None => (hello.encode().to_vec(), None),
        };
        id.accept(&mut resources.poster.pair, &reply)?;
        rsocket_sys::fault_point!("answer.reply_sent");
        if dialect == Dialect::Native {
            // Callers that say no more would fill the backlog. Now they are only idle connections.
            id.presume_established();
        }
        let answered = Answered {
            resources: *resources,
            endpoint,
            peer,
        };
        let stage = Stage::Accepting(Box::new(answered), expected);
        Ok(Box::new(Self { id, stage }))
    }

    /// It says what to wait for, and until when, before the next step.
    pub fn id(&self) -> &Id {
        &self.id
    }

    /// How soon to take a step even if [`Self::id`] has no news.
    pub fn pause(&self) -> Option<Duration> {
        match self.stage {
            Stage::Proving(.., since) => Some(since.elapsed().max(FIRST_PAUSE)),
            _ => None,
        }
    }

    /// Takes every step that needs no waiting.
    pub fn advance(self: Box<Self>) -> Result<Step, Error> {
        let Self { mut id, mut stage } = *self;
        loop {
            if let Stage::Proving(mut answered, expected, since) = stage {
                if answered.resources.take_proof(&expected)? {
                    let mut stream = answered.into_stream(id);
                    stream.note_heard();
                    return Ok(Step::Done(stream));
                }
                if since.elapsed() > PROOF_TIMEOUT {
                    return Err(Distrust::Unproved.into());
                }
                stage = Stage::Proving(answered, expected, since);
            }
            let Some(event) = id.next_event() else {
                return Ok(Step::Waiting(Box::new(Self { id, stage })));
            };
            stage = match (stage, event) {
                (Stage::Resolving(call), Event::AddressResolved) => {
                    match call.plan.path {
                        Some(path) => id.set(Setting::Path(path))?,
                        None => id.resolve_route()?,
                    }
                    Stage::Resolving(call)
                }
                (Stage::Resolving(call), Event::RouteResolved) if id.probe()? => {
                    connect(&mut id, &call)?
                }
                (stage @ Stage::Resolving(_), Event::RouteResolved) => stage,
                (
                    Stage::Connecting(resources, inbound, challenge),
                    Event::ConnectResponse { private_data, .. },
                ) => return establish(id, *resources, *inbound, challenge, &private_data),
                (Stage::Accepting(answered, Some(expected)), Event::Established) => {
                    Stage::Proving(answered, expected, Instant::now())
                }
                (Stage::Accepting(answered, None), Event::Established) => {
                    rsocket_sys::fault_point!("answer.ready_heard");
                    return Ok(Step::Done(answered.into_stream(id)));
                }
                // The caller's last message was lost, and it has since sent its data and gone.
                (Stage::Accepting(answered, None), Event::Disconnected) => {
                    let mut stream = answered.into_stream(id);
                    stream.note_hang_up();
                    return Ok(Step::Done(stream));
                }
                (stage, event) => return Err(explain(stage, event)),
            };
        }
    }
}

fn connect(id: &mut Id, call: &Call) -> Result<Stage, Error> {
    rsocket_sys::fault_point!("call.connected");
    let (resources, inbound, hello) = prepare(id, call.dialect, call.plan)?;
    let (request, challenge) = match call.introduction {
        Some(introduction) => {
            let nonce = introduction.key.map_or(Ok(Nonce::default()), |_| nonce())?;
            introduction.request(&hello.encode(), nonce)
        }
        None => (hello.encode().to_vec(), None),
    };
    id.connect(&resources.poster.pair, &request)?;
    rsocket_sys::fault_point!("call.request_sent");
    Ok(Stage::Connecting(resources, Box::new(inbound), challenge))
}

/// With a key, the queue pair takes no packet until the listener has proved itself.
fn establish(
    mut id: Id,
    mut resources: Resources,
    inbound: Inbound,
    challenge: Option<Challenge<'_>>,
    reply: &[u8],
) -> Result<Step, Error> {
    rsocket_sys::fault_point!("call.reply_heard");
    let proof = match challenge {
        Some(challenge) => Some(
            (challenge.prove(resources.sides(&id)?, reply))
                .map_err(|distrust| refuse(&mut id, distrust))?,
        ),
        None => None,
    };
    let (endpoint, peer) = meet(inbound, reply)?;
    id.establish(&mut resources.poster.pair)?;
    rsocket_sys::fault_point!("call.ready_sent");
    if let Some(proof) = proof {
        resources.send_proof(&peer, &proof)?;
    }
    Ok(Step::Done(Stream::new(id, resources, endpoint, &peer)))
}

fn refuse(id: &mut Id, distrust: Distrust) -> Error {
    // If it is lost, the peer sees us hang up.
    let _ = id.reject(&distrust.to_refusal());
    distrust.into()
}

fn explain(stage: Stage, event: Event) -> Error {
    match (stage, event) {
        (
            stage,
            Event::Rejected {
                reason,
                private_data,
                ..
            },
        ) => {
            if let Some(distrust) = Distrust::from_refusal(&private_data) {
                return distrust.into();
            }
            // A card pads private data with zeros, even when there is none.
            if let Stage::Connecting(_, inbound, _) = stage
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
