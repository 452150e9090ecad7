//! Completion queues on shared memory. Receive completions stay in each queue pair's inbox, where
//! the [`Poller`] finds them. Only send completions are queued here.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crossbeam_queue::SegQueue;
use parking_lot::Mutex;
use rsocket_sys::Descriptor;
use rsocket_verbs::{Completion, Result};

use super::channel::{Attachment, Channel};
use super::receiver::Receiver;

#[derive(Default)]
pub struct Queue {
    sends: SegQueue<Completion>,
    capacity: usize,
    /// Receivers that the poller has not picked up yet.
    joining: Mutex<Vec<Arc<Receiver>>>,
    /// A receiver has been added, or its queue pair dropped.
    changed: AtomicBool,
    armed: AtomicBool,
    channel: Option<(Arc<Channel>, u64)>,
}

impl Queue {
    pub fn new(capacity: u32, channel: Option<(Arc<Channel>, u64)>) -> Self {
        Self {
            capacity: capacity as usize,
            channel,
            ..Self::default()
        }
    }

    pub fn join(&self, receiver: Arc<Receiver>) {
        self.joining.lock().push(receiver);
        self.note_change();
    }

    pub fn note_change(&self) {
        // Release: pairs with the Acquire in `Poller::take_changes`.
        self.changed.store(true, Release);
    }

    /// Lets a peer's doorbell raise this queue's events.
    pub fn attach(&self, doorbell: &Arc<Descriptor>) -> Result<Option<Attachment>> {
        let attach = |(channel, tag): &(Arc<Channel>, u64)| channel.attach(doorbell, *tag);
        self.channel.as_ref().map(attach).transpose()
    }

    pub fn is_full(&self) -> bool {
        self.sends.len() >= self.capacity
    }

    pub fn is_armed(&self) -> bool {
        self.armed.load(SeqCst)
    }

    pub fn push(&self, completion: Completion) {
        self.sends.push(completion);
        self.notify();
    }

    #[inline(never)]
    fn pop(&self) -> Option<Completion> {
        self.sends.pop()
    }

    /// Raises an event for a completion that this process made.
    pub fn notify(&self) {
        if let Some((channel, tag)) = &self.channel
            && self.armed.swap(false, SeqCst)
        {
            channel.raise(*tag);
        }
    }
}

#[derive(Default)]
pub struct Poller {
    receivers: Vec<Arc<Receiver>>,
    /// The receiver that was polled last, so that a busy pair starves no other.
    turn: usize,
}

impl Poller {
    #[inline(always)]
    pub fn poll(&mut self, queue: &Queue) -> Option<Completion> {
        if queue.changed.load(Relaxed) {
            self.take_changes(queue);
        }
        // An empty `pop` would cost a fence.
        if !queue.sends.is_empty() {
            return queue.pop();
        }
        match self.receivers.as_slice() {
            [only] => only.take(),
            _ => self.take_in_turn(),
        }
    }

    #[inline(never)]
    fn take_in_turn(&mut self) -> Option<Completion> {
        (0..self.receivers.len()).find_map(|_| {
            self.turn = (self.turn + 1) % self.receivers.len();
            self.receivers[self.turn].take()
        })
    }

    pub fn arm(&mut self, queue: &Queue) {
        if queue.channel.is_some() {
            // A swap, so that it sees whatever came before a `notify` that found it unarmed.
            queue.armed.swap(true, SeqCst);
            if queue.changed.load(SeqCst) {
                self.take_changes(queue);
            }
            self.receivers.iter().for_each(|receiver| receiver.arm());
        }
    }

    #[cold]
    fn take_changes(&mut self, queue: &Queue) {
        queue.changed.swap(false, Acquire);
        self.receivers.append(&mut queue.joining.lock());
        self.receivers
            .retain(|receiver| !receiver.is_pair_dropped.load(Relaxed));
    }
}
