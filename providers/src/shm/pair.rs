//! A queue pair on shared memory: a [`Receiver`] for its own inbox, a [`Sender`] to the peer's once
//! it is connected, and their completion queues.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_verbs::{
    Capacities, Completion, Endpoint, Error, Failure, PostError, Result, SendRequest, State,
    Transition,
};

use super::channel::Attachment;
use super::domain::Domain;
use super::queue::Queue;
use super::receiver::Receiver;
use super::sender::Sender;

pub struct Pair {
    pub receiver: Arc<Receiver>,
    pub sender: Option<Sender>,
    attachment: Option<Attachment>,
    send_queue: Arc<Queue>,
    receive_queue: Arc<Queue>,
}

impl Pair {
    pub fn new(
        domain: &Arc<Domain>,
        send_queue: &Arc<Queue>,
        receive_queue: &Arc<Queue>,
        capacities: Capacities,
    ) -> Result<Self> {
        let receiver = Arc::new(Receiver::new(domain, capacities)?);
        receive_queue.join(Arc::clone(&receiver));
        Ok(Self {
            receiver,
            sender: None,
            attachment: None,
            send_queue: Arc::clone(send_queue),
            receive_queue: Arc::clone(receive_queue),
        })
    }

    pub fn endpoint(&self) -> Result<Endpoint> {
        let mut endpoint = Endpoint::default();
        endpoint.number = self.receiver.number;
        endpoint.sequence = self.receiver.incarnation();
        endpoint.memory = Some(self.receiver.domain().export()?);
        Ok(endpoint)
    }

    pub fn modify(&mut self, transition: Transition) -> Result<()> {
        let target = transition.target();
        match transition {
            Transition::Reset => {
                (self.attachment, self.sender) = (None, None);
                self.receiver.reset();
            }
            Transition::Init { access, .. } => {
                if self.receive_queue.is_armed() {
                    self.receiver.arm();
                }
                self.receiver.open(access);
            }
            Transition::ReadyToReceive(path) => {
                let sender = Sender::new(path)?;
                self.attachment = self.receive_queue.attach(&sender.doorbell)?;
                self.sender = Some(sender);
            }
            Transition::ReadyToSend(_) => {}
            Transition::Error => self.fail(),
            _ => return Err(Error::Invalid("shared memory has no such transition")),
        }
        self.receiver.set_state(target);
        Ok(())
    }

    #[inline(always)]
    pub fn post_send(&mut self, request: SendRequest<'_>) -> Result<(), PostError> {
        if request.signalled && self.send_queue.is_full() {
            return Err(PostError::QueueFull);
        }
        let outcome = match &mut self.sender {
            Some(sender) if self.receiver.state() == State::ReadyToSend => {
                let local = &self.receiver.domain().arena;
                sender.execute(local, request.operation, request.payload)
            }
            _ => Err(Failure::Flushed),
        };
        if let Err(failure) = outcome {
            return self.report_failure(request.id, failure);
        }
        if request.signalled {
            self.send_queue
                .push(Completion::new(request.id, self.receiver.number, outcome));
        }
        Ok(())
    }

    #[cold]
    fn report_failure(&mut self, id: u64, failure: Failure) -> Result<(), PostError> {
        if failure != Failure::Flushed && self.sender.as_ref().is_some_and(Sender::is_frozen) {
            return Err(PostError::Frozen);
        }
        if failure == Failure::Flushed && self.send_queue.is_full() {
            return Err(PostError::QueueFull);
        }
        self.send_queue
            .push(Completion::new(id, self.receiver.number, Err(failure)));
        self.fail();
        Ok(())
    }

    fn fail(&self) {
        self.receiver.fail();
        self.receive_queue.notify();
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        if !self.receiver.domain().is_inherited() {
            self.receiver.fail();
        }
        self.receiver.is_pair_dropped.store(true, Relaxed);
        self.receive_queue.note_change();
    }
}
