//! Reliable connected queue pairs (`ibv_qp`). This layer checks each state change and each post,
//! and the provider carries it out.

use std::sync::Arc;

use crate::completion::{CompletionQueue, Queue};
use crate::error::{Error, PostError, Result};
use crate::memory::{Domain, ProtectionDomain};
use crate::parameters::Capacities;
use crate::path::Endpoint;
use crate::provider::Provider;
use crate::state::{Freeze, State, Transition};
use crate::window::Window;
use crate::work::{Operation, Payload, RemoteAddress, Segment, SendRequest};

/// One end of a reliable connection: a send queue and a receive queue.
pub struct QueuePair<P: Provider> {
    raw: P::Pair,
    capacities: Capacities,
    _queues: [Arc<Queue<P>>; 2],
    domain: Arc<Domain<P>>,
}

impl<P: Provider> QueuePair<P> {
    /// A queue pair in [`State::Reset`]. The two completion queues may be the same one.
    pub fn new(
        domain: &ProtectionDomain<P>,
        send_queue: &CompletionQueue<P>,
        receive_queue: &CompletionQueue<P>,
        wanted: Capacities,
    ) -> Result<Self> {
        let queues = [send_queue, receive_queue].map(|queue| Arc::clone(&queue.shared));
        for queue in &queues {
            domain.device().check_same(&queue.device)?;
        }
        let limits = domain.device().attributes();
        let (requests, segments) = (limits.max_requests, limits.max_segments);
        for (what, requested, limit) in [
            ("send_requests", wanted.send_requests, requests),
            ("receive_requests", wanted.receive_requests, requests),
            ("send_segments", wanted.send_segments, segments),
            ("receive_segments", wanted.receive_segments, segments),
            ("inline_bytes", wanted.inline_bytes, limits.max_inline),
        ] {
            Error::check_limit(what, requested.into(), limit.into())?;
        }
        let (raw, capacities) =
            P::create_pair(&domain.0.raw, &queues[0].raw, &queues[1].raw, wanted)?;
        Ok(Self {
            raw,
            capacities,
            _queues: queues,
            domain: Arc::clone(&domain.0),
        })
    }

    pub fn number(&self) -> u32 {
        P::number(&self.raw)
    }

    /// The capacities that the device gave, which are at least those asked for.
    pub fn capacities(&self) -> Capacities {
        self.capacities
    }

    /// What to send to the peer, once this pair has left [`State::Reset`].
    pub fn endpoint(&self) -> Result<Endpoint> {
        if self.state() == State::Reset {
            return Err(Error::Invalid("a queue pair has no endpoint before Init"));
        }
        P::endpoint(&self.raw)
    }

    #[inline]
    pub fn state(&self) -> State {
        P::state(&self.raw)
    }

    pub fn modify(&mut self, transition: Transition) -> Result<()> {
        match (self.state(), &transition) {
            (State::Reset, &Transition::Init { port, .. }) => {
                self.domain.device.check_port(port)?
            }
            (State::Init, Transition::ReadyToReceive(_))
            | (State::ReadyToReceive, Transition::ReadyToSend(_))
            | (_, Transition::Reset | Transition::Error) => {}
            (from, _) => {
                let to = transition.target();
                return Err(Error::Transition { from, to });
            }
        }
        P::modify(&mut self.raw, transition)
    }

    /// Posts a send, write or read. In [`State::Error`] it is accepted, and completes as flushed.
    #[inline(always)]
    pub fn post_send(&mut self, request: SendRequest<'_>) -> Result<(), PostError> {
        let state = self.state();
        if !matches!(state, State::ReadyToSend | State::Error) {
            return Err(PostError::State(state));
        }
        match request.payload {
            Payload::Inline(_) if matches!(request.operation, Operation::Read { .. }) => {
                return Err(PostError::InlineRead);
            }
            Payload::Inline(bytes) => {
                let (bytes, limit) = (bytes.len(), self.capacities.inline_bytes);
                if bytes > limit as usize {
                    return Err(PostError::InlineTooLong { bytes, limit });
                }
            }
            Payload::Segments(list) => check_list(list, self.capacities.send_segments)?,
        }
        P::post_send(&mut self.raw, request)
    }

    pub fn post_receive(&mut self, id: u64, into: &[Segment]) -> Result<(), PostError> {
        self.check_can_receive()?;
        check_list(into, self.capacities.receive_segments)?;
        P::post_receive(&mut self.raw, id, into)
    }

    /// Posts receives with no buffer and id 0, which is all that a write with immediate data needs.
    /// If they do not all fit, a NIC may have taken some of them.
    #[inline]
    pub fn post_empty_receives(&mut self, count: u32) -> Result<(), PostError> {
        self.check_can_receive()?;
        P::post_empty_receives(&mut self.raw, count)
    }

    /// On a synchronous device, the bytes that a write to `at` would change, if it would be allowed.
    /// The peer sees what is stored there by the time that a later request completes at its end.
    #[inline]
    pub fn peer_memory(&self, at: RemoteAddress, len: u32) -> Option<Window<'_>> {
        P::peer_memory(&self.raw, at, len)
    }

    /// Stops taking the peer's requests, without its help where the device allows that. Sending
    /// goes on, and what has arrived can still be polled.
    pub fn freeze(&mut self) -> Freeze {
        P::freeze(&mut self.raw)
    }

    #[inline]
    fn check_can_receive(&self) -> Result<(), PostError> {
        match self.state() {
            State::Reset => Err(PostError::State(State::Reset)),
            _ => Ok(()),
        }
    }
}

#[inline]
fn check_list(list: &[Segment], limit: u32) -> Result<(), PostError> {
    let count = list.len();
    if count > limit as usize {
        return Err(PostError::TooManySegments { count, limit });
    }
    Ok(())
}
