//! Connects or accepts without blocking: takes a connection manager's id through the exchange of
//! hellos, and any [authentication](crate::protocol::auth), to a [`Stream`].

use std::time::{Duration, Instant};

use rsocket_cm::{Address, Event, Id, Rejection, Setting};
use rsocket_verbs::{CompletionKind, Failure};
use rustix::rand::{GetRandomFlags, getrandom};

use super::control::PROOF;
use super::error::{Error, Fault};
use super::resources::{Resources, StreamParams};
use super::stream::Stream;
use crate::protocol::auth::{AuthContext, AuthError, Challenge, Nonce, ProofVerifier, QueuePairId};
use crate::protocol::{Dialect, Endpoint, Hello, Inbound, Message, Transport};

/// A caller writes its proof as it sends its last handshake message, so the proof is seldom waited
/// for at all.
const PROOF_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_micros(50);

type Started = Result<Box<Handshake>, Error>;

/// A stream whose peer has not answered yet.
pub struct Handshake {
    id: Id,
    state: HandshakeState,
}

enum HandshakeState {
    Resolving(Box<PendingRequest>),
    Connecting(Box<Resources>, Box<Inbound>, Option<Challenge<'static>>),
    Accepting(Box<Replied>, Option<ProofVerifier<'static>>),
    /// Connected, and waiting since this time for the caller's proof of its key.
    Proving(Box<Replied>, ProofVerifier<'static>, Instant),
}

/// What a caller needs for its request, once the route is resolved.
struct PendingRequest {
    dialect: Dialect,
    params: StreamParams,
    auth: Option<AuthContext<'static>>,
}

/// A listener's end that has sent its reply.
struct Replied {
    resources: Resources,
    endpoint: Endpoint,
    peer: Hello,
}

impl Replied {
    fn into_stream(self, id: Id) -> Box<Stream> {
        Stream::new(id, self.resources, self.endpoint, &self.peer)
    }
}

pub enum HandshakeProgress {
    Waiting(Box<Handshake>),
    Done(Box<Stream>),
}

impl Handshake {
    /// Starts to connect, with our hello alone as the private data.
    pub fn connect(
        id: Id,
        to: Address,
        dialect: Dialect,
        params: impl Into<StreamParams>,
    ) -> Started {
        Self::start(id, to, dialect, params.into(), None)
    }

    /// Starts to connect to the other end of a TCP connection, on another host.
    pub fn connect_with_auth(
        id: Id,
        auth: AuthContext<'static>,
        params: impl Into<StreamParams>,
    ) -> Started {
        let to = auth.listener.into();
        Self::start(id, to, Dialect::BesideTcp, params.into(), Some(auth))
    }

    fn start(
        mut id: Id,
        to: Address,
        dialect: Dialect,
        params: StreamParams,
        auth: Option<AuthContext<'static>>,
    ) -> Started {
        id.resolve_address(to)?;
        let state = HandshakeState::Resolving(Box::new(PendingRequest {
            dialect,
            params,
            auth,
        }));
        Ok(Box::new(Self { id, state }))
    }

    /// Answers [`Self::connect`]. `id` came with the request, and `hello` is its private data.
    pub fn accept(
        id: Id,
        hello: &[u8],
        dialect: Dialect,
        params: impl Into<StreamParams>,
    ) -> Started {
        Self::reply_to(id, hello, dialect, params.into(), None)
    }

    /// Answers [`Self::connect_with_auth`]. A request that fails its check costs no queue pair.
    pub fn accept_with_auth(
        mut id: Id,
        request: &[u8],
        auth: AuthContext<'static>,
        params: impl Into<StreamParams>,
    ) -> Started {
        let verified = auth.verify_request(request);
        let (hello, challenge) = verified.map_err(|error| refuse(&mut id, error))?;
        Self::reply_to(id, &hello, Dialect::BesideTcp, params.into(), challenge)
    }

    fn reply_to(
        mut id: Id,
        peer_hello: &[u8],
        dialect: Dialect,
        params: StreamParams,
        challenge: Option<Challenge<'static>>,
    ) -> Started {
        rsocket_sys::fault_point!("answer.request_heard");
        let (mut resources, inbound, hello) = prepare(&id, dialect, params)?;
        let (endpoint, peer) = open_endpoint(inbound, peer_hello).inspect_err(|_| {
            // Our hello lets the peer name the cause too. If the rejection is lost, the peer sees a
            // disconnect.
            let _ = id.reject(&hello.encode());
        })?;
        let (reply, verifier) = match challenge {
            Some(challenge) => {
                let [ours, theirs] = queue_pairs(&id, &resources)?;
                let (reply, verifier) = challenge.reply([theirs, ours], hello.encode(), nonce()?);
                (reply, Some(verifier))
            }
            None => (hello.encode().to_vec(), None),
        };
        id.accept(&mut resources.transport.pair, &reply)?;
        rsocket_sys::fault_point!("answer.reply_sent");
        if dialect == Dialect::Native {
            // Callers that never finish the handshake would fill the backlog. Presuming that they
            // have finished makes them mere idle connections.
            id.presume_established();
        }
        let replied = Replied {
            resources: *resources,
            endpoint,
            peer,
        };
        let state = HandshakeState::Accepting(Box::new(replied), verifier);
        Ok(Box::new(Self { id, state }))
    }

    /// The id, which says what to wait for, and until when, before the next [`Self::advance`].
    pub fn id(&self) -> &Id {
        &self.id
    }

    /// How soon to advance even if [`Self::id`] has no event, since the arrival of a proof raises none.
    pub fn retry_after(&self) -> Option<Duration> {
        match self.state {
            HandshakeState::Proving(.., since) => Some(since.elapsed().max(FIRST_RETRY)),
            _ => None,
        }
    }

    /// Takes every step that needs no waiting.
    pub fn advance(self: Box<Self>) -> Result<HandshakeProgress, Error> {
        let Self { mut id, mut state } = *self;
        loop {
            if let HandshakeState::Proving(mut replied, verifier, since) = state {
                if take_proof(&mut replied.resources, &verifier)? {
                    let mut stream = replied.into_stream(id);
                    stream.note_received();
                    return Ok(HandshakeProgress::Done(stream));
                }
                if since.elapsed() > PROOF_TIMEOUT {
                    return Err(AuthError::BadProof.into());
                }
                state = HandshakeState::Proving(replied, verifier, since);
            }
            let Some(event) = id.next_event() else {
                return Ok(HandshakeProgress::Waiting(Box::new(Self { id, state })));
            };
            state = match (state, event) {
                (HandshakeState::Resolving(pending), Event::AddressResolved) => {
                    match pending.params.path {
                        Some(path) => id.set(Setting::Path(path))?,
                        None => id.resolve_route()?,
                    }
                    HandshakeState::Resolving(pending)
                }
                (HandshakeState::Resolving(pending), Event::RouteResolved) if id.probe()? => {
                    send_request(&mut id, &pending)?
                }
                (state @ HandshakeState::Resolving(_), Event::RouteResolved) => state,
                (
                    HandshakeState::Connecting(resources, inbound, challenge),
                    Event::ConnectResponse { private_data, .. },
                ) => return establish(id, *resources, *inbound, challenge, &private_data),
                (HandshakeState::Accepting(replied, Some(verifier)), Event::Established) => {
                    HandshakeState::Proving(replied, verifier, Instant::now())
                }
                (HandshakeState::Accepting(replied, None), Event::Established) => {
                    rsocket_sys::fault_point!("answer.ready_heard");
                    return Ok(HandshakeProgress::Done(replied.into_stream(id)));
                }
                // The caller's last message was lost, and it has since sent its data and gone.
                (HandshakeState::Accepting(replied, None), Event::Disconnected) => {
                    let mut stream = replied.into_stream(id);
                    stream.handle_disconnect();
                    return Ok(HandshakeProgress::Done(stream));
                }
                (state, event) => return Err(error_for(state, event)),
            };
        }
    }
}

fn send_request(id: &mut Id, pending: &PendingRequest) -> Result<HandshakeState, Error> {
    rsocket_sys::fault_point!("call.connected");
    let (resources, inbound, hello) = prepare(id, pending.dialect, pending.params)?;
    let (request, challenge) = match pending.auth {
        Some(auth) => {
            let nonce = auth.key.map_or(Ok(Nonce::default()), |_| nonce())?;
            auth.request(&hello.encode(), nonce)
        }
        None => (hello.encode().to_vec(), None),
    };
    id.connect(&resources.transport.pair, &request)?;
    rsocket_sys::fault_point!("call.request_sent");
    let inbound = Box::new(inbound);
    Ok(HandshakeState::Connecting(resources, inbound, challenge))
}

/// Handles the listener's reply. With a key, the queue pair accepts no packet until the reply has
/// been verified.
fn establish(
    mut id: Id,
    mut resources: Resources,
    inbound: Inbound,
    challenge: Option<Challenge<'_>>,
    reply: &[u8],
) -> Result<HandshakeProgress, Error> {
    rsocket_sys::fault_point!("call.reply_heard");
    let mut proof = None;
    if let Some(challenge) = challenge {
        let proved = challenge.prove(queue_pairs(&id, &resources)?, reply);
        proof = Some(proved.map_err(|error| refuse(&mut id, error))?);
    }
    let (endpoint, peer) = open_endpoint(inbound, reply)?;
    id.establish(&mut resources.transport.pair)?;
    rsocket_sys::fault_point!("call.ready_sent");
    if let Some(proof) = proof {
        let to = peer.control_words().offset(PROOF as u64);
        let message = Some(Message::KeepAlive);
        let sent = resources.transport.write(to, &proof, message);
        sent.map_err(|_| Fault::from(Failure::Flushed))?;
    }
    let stream = Stream::new(id, resources, endpoint, &peer);
    Ok(HandshakeProgress::Done(stream))
}

fn refuse(id: &mut Id, error: AuthError) -> Error {
    // If the rejection is lost, the peer sees a disconnect.
    let _ = id.reject(&error.to_refusal());
    error.into()
}

/// The error for an event that ends a handshake.
fn error_for(state: HandshakeState, event: Event) -> Error {
    let (reason, private_data) = match event {
        Event::Rejected {
            reason,
            private_data,
            ..
        } => (reason, private_data),
        Event::Failed(error) => return error.into(),
        Event::DeviceRemoved => return Fault::DeviceLost.into(),
        _ => return Error::Rejected(Rejection::ByPeer),
    };
    if let Some(error) = AuthError::from_refusal(&private_data) {
        return error.into();
    }
    // A listener of another version rejects with its hello. A NIC pads private data with zeros, even
    // when there is none.
    if let HandshakeState::Connecting(_, inbound, _) = state
        && reason == Rejection::ByPeer
        && private_data.iter().any(|&byte| byte != 0)
        && let Err(fault) = open_endpoint(*inbound, &private_data)
    {
        return fault.into();
    }
    Error::Rejected(reason)
}

/// Creates a stream's verbs objects, its receiving half and its hello.
fn prepare(
    id: &Id,
    dialect: Dialect,
    params: StreamParams,
) -> Result<(Box<Resources>, Inbound, Hello), Error> {
    let resources = Box::new(Resources::new(id, dialect, params)?);
    let geometry = resources.params.geometry;
    let ring = resources.small_blocks.remote_address();
    let table = resources.transport.control.table();
    let (inbound, hello) = Inbound::new(dialect, geometry, ring, table);
    let hello = hello.with_mappings(params.mapping_slots);
    Ok((resources, inbound, hello))
}

fn open_endpoint(inbound: Inbound, peer_hello: &[u8]) -> Result<(Endpoint, Hello), Fault> {
    let peer = Hello::parse(peer_hello)?;
    Ok((Endpoint::new(inbound, &peer)?, peer))
}

fn nonce() -> Result<Nonce, Error> {
    let mut nonce = Nonce::default();
    // A request this small is never short. Early in a boot it fails, where without the flag it would block.
    getrandom(&mut nonce, GetRandomFlags::NONBLOCK)
        .map_err(rsocket_verbs::Error::from_call("getrandom"))?;
    Ok(nonce)
}

/// Our queue pair, and then the peer's.
fn queue_pairs(id: &Id, resources: &Resources) -> Result<[QueuePairId; 2], Error> {
    let numbers = id.handshake_numbers()?;
    let queue_pairs = [
        (resources.transport.pair.number(), numbers.own_sequence),
        (numbers.peer_number, numbers.peer_sequence),
    ];
    Ok(queue_pairs.map(|(number, sequence)| QueuePairId { number, sequence }))
}

/// Checks the caller's first message, which must be its proof, before any other is acted on.
/// Returns false if none has arrived yet.
fn take_proof(resources: &mut Resources, verifier: &ProofVerifier<'_>) -> Result<bool, Error> {
    let Some(completion) = resources.queue.poll() else {
        return Ok(false);
    };
    let CompletionKind::WriteArrived { .. } = completion.outcome.map_err(Fault::from)? else {
        return Err(AuthError::BadProof.into());
    };
    verifier.check(&resources.transport.control.proof())?;
    let posted = resources.transport.pair.post_empty_receives(1);
    posted.map_err(Fault::from)?;
    Ok(true)
}
