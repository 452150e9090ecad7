//! The owner's side of an [`Inbox`]: posting receives, and completing those that the peer has
//! filled. A queue pair shares it with its completion queue.
//!
//! The pair posts, freezes and changes state; the queue's poller takes and arms. Each of the
//! private counters below has one of the two as its only writer.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

use once_cell::race::OnceBox;
use rsocket_sys::prefetch;
use rsocket_verbs::{
    Access, Capacities, Completion, CompletionKind, Failure, PostError, Result, Segment, State,
};

use super::arena::{Arena, Extent};
use super::domain::{Block, Domain};
use super::inbox::{BAD_BUFFER, Gate, Inbox, Slot};

/// Stands for the size of a receive whose buffers are not ours to write.
const UNUSABLE: u64 = u64::MAX;
const SLOTS_PER_LINE: u64 = prefetch::LINE as u64 / 8;

pub struct Receiver {
    pub number: u32,
    block: Block,
    inbox: Inbox,
    capacity: u64,
    /// The discriminant of a [`State`].
    state: AtomicU8,
    /// Tells this use of the inbox from earlier ones, whose peers may still have it mapped.
    incarnation: AtomicU32,
    posted: AtomicU64,
    taken: AtomicU64,
    /// Slots from here on do not count, whatever the sender puts in them.
    end: AtomicU64,
    /// `end` is final.
    stopped: AtomicBool,
    frozen: AtomicBool,
    /// The queue pair has been dropped.
    pub is_pair_dropped: AtomicBool,
    /// The posted receives, by slot. Never allocated for a pair whose receives are all empty.
    receives: OnceBox<Vec<Receive>>,
}

/// All zeros for an empty receive.
#[derive(Default)]
struct Receive {
    id: AtomicU64,
    room: AtomicU64,
}

impl Receiver {
    pub fn new(domain: &Arc<Domain>, capacities: Capacities) -> Result<Self> {
        let inbox = Inbox::for_receives(capacities.receive_requests, capacities.receive_segments);
        let block = Block::new(domain, inbox.size())?;
        let inbox = inbox.place(&domain.arena, block.extent.offset);
        Ok(Self {
            number: inbox.number(),
            block,
            inbox,
            capacity: capacities.receive_requests.into(),
            state: AtomicU8::new(0),
            incarnation: AtomicU32::new(0),
            posted: AtomicU64::new(0),
            taken: AtomicU64::new(0),
            end: AtomicU64::new(u64::MAX),
            stopped: AtomicBool::new(false),
            frozen: AtomicBool::new(false),
            is_pair_dropped: AtomicBool::new(false),
            receives: OnceBox::new(),
        })
    }

    #[inline]
    pub fn domain(&self) -> &Domain {
        &self.block.domain
    }

    #[inline]
    fn arena(&self) -> &Arena {
        &self.domain().arena
    }

    #[inline]
    pub fn state(&self) -> State {
        match self.state.load(Acquire) {
            0 => State::Reset,
            1 => State::Init,
            2 => State::ReadyToReceive,
            3 => State::ReadyToSend,
            _ => State::Error,
        }
    }

    pub fn set_state(&self, state: State) {
        // Release: a poller that sees `Error` in `state` also sees the final `end`.
        self.state.store(state as u8, Release);
    }

    pub fn incarnation(&self) -> u32 {
        self.incarnation.load(Relaxed)
    }

    pub fn open(&self, access: Access) {
        self.incarnation
            .store(self.domain().next_generation(), Relaxed);
        self.set_gate(Gate::open(self.incarnation(), access));
    }

    /// Refuses the peer's further requests. Those already committed can still be taken.
    pub fn freeze(&self) {
        self.frozen.store(true, Relaxed);
        self.set_gate(Gate::frozen(self.incarnation()));
        rsocket_sys::fault_point!("freeze.gate_shut");
        self.stop();
    }

    pub fn fail(&self) {
        // A frozen gate stays frozen, so that the sender still learns that nothing was delivered.
        if !self.frozen.load(Relaxed) {
            self.set_gate(Gate::CLOSED);
        }
        self.stop();
        self.set_state(State::Error);
    }

    pub fn reset(&self) {
        self.set_gate(Gate::CLOSED);
        for counter in [&self.posted, &self.taken, self.inbox.posted(self.arena())] {
            counter.store(0, Relaxed);
        }
        for sequence in 0..self.inbox.depth() as u64 {
            self.inbox.slot(self.arena(), sequence).store(0, Relaxed);
            self.take_receive(sequence);
        }
        self.end.store(u64::MAX, Relaxed);
        self.stopped.store(false, Relaxed);
        self.frozen.store(false, Relaxed);
    }

    fn set_gate(&self, gate: Gate) {
        // Release: pairs with the Acquire in `Sender::gate`.
        self.inbox.gate(self.arena()).store(gate.0, Release);
    }

    /// Fixes `end` at the first slot that the sender has not filled.
    fn stop(&self) {
        if !self.stopped.swap(true, Relaxed) {
            // `end` moves first, so that a poller never takes what a sender swaps over `Frozen`.
            self.flag_next_slot(Slot::Frozen, |sequence| self.end.store(sequence, Relaxed));
        }
    }

    /// Asks the sender to ring the doorbell when it fills the next slot.
    pub fn arm(&self) {
        if !self.stopped.load(Relaxed) {
            self.flag_next_slot(Slot::Armed, |_| {});
        }
    }

    /// Puts `flag`, which is `Armed` or `Frozen`, in the first slot that the sender has not filled.
    /// `trying` is called with each sequence number before its slot is tried.
    fn flag_next_slot(&self, flag: Slot, mut trying: impl FnMut(u64)) {
        let first = self.taken.load(Relaxed);
        // Only a hostile sender fills them all or spoils each attempt, and it harms only itself.
        for sequence in first..first + self.inbox.depth() as u64 {
            trying(sequence);
            let slot = self.inbox.slot(self.arena(), sequence);
            let lap = self.inbox.lap(sequence);
            let mut word = slot.load(Acquire);
            for _ in 0..3 {
                let current = Slot::decode(word, lap);
                if current == flag || current == Slot::Frozen {
                    return;
                }
                if current.is_filled() {
                    break;
                }
                // AcqRel: pairs with the swap in `Sender::commit`.
                match slot.compare_exchange(word, flag.encode(lap), AcqRel, Acquire) {
                    Ok(_) => return,
                    Err(newer) => word = newer,
                }
            }
        }
    }

    pub fn post(&self, id: u64, into: &[Segment]) -> Result<(), PostError> {
        let sequence = self.reserve(1)?;
        let mut room = 0u64;
        for (index, word) in self.inbox.buffers(self.arena(), sequence).enumerate() {
            let buffer = into.get(index).filter(|segment| segment.len > 0);
            let buffer = buffer.map_or(Some(Extent::default()), |segment| {
                let Segment { address, len, key } = *segment;
                self.arena().resolve(key, address, len, Access::LOCAL_WRITE)
            });
            room = room.saturating_add(buffer.map_or(UNUSABLE, |buffer| buffer.len.into()));
            word.store(buffer.unwrap_or(BAD_BUFFER).to_word(), Relaxed);
        }
        let empty = (0..self.inbox.depth()).map(|_| Receive::default());
        let make = || Box::new(empty.collect());
        let receive = &self.receives.get_or_init(make)[self.inbox.index(sequence)];
        receive.id.store(id, Relaxed);
        receive.room.store(room, Relaxed);
        self.publish(sequence + 1);
        Ok(())
    }

    #[inline]
    pub fn post_empty(&self, count: u32) -> Result<(), PostError> {
        let first = self.reserve(count)?;
        let posted = first + u64::from(count);
        if self.inbox.segments > 0 {
            (first..posted)
                .flat_map(|sequence| self.inbox.buffers(self.arena(), sequence))
                .for_each(|word| word.store(0, Relaxed));
        }
        self.publish(posted);
        Ok(())
    }

    #[inline]
    fn reserve(&self, count: u32) -> Result<u64, PostError> {
        let posted = self.posted.load(Relaxed);
        // Acquire: pairs with the Release in `complete`.
        if posted + u64::from(count) > self.taken.load(Acquire) + self.capacity {
            return Err(PostError::QueueFull);
        }
        Ok(posted)
    }

    /// Tells the poller and the peer how many receives have been posted.
    #[inline]
    fn publish(&self, posted: u64) {
        // Release: pair with the Acquires in `complete` and `Sender::reserve`.
        self.posted.store(posted, Release);
        self.inbox.posted(self.arena()).store(posted, Release);
    }

    /// Completes the oldest receive, if the sender has filled it or the pair has failed.
    #[inline(always)]
    pub fn take(&self) -> Option<Completion> {
        let sequence = self.taken.load(Relaxed);
        let failed = self.state() == State::Error;
        // Acquire: pairs with the swap in `Sender::commit`, which follows the payload.
        let word = self.inbox.slot(self.arena(), sequence).load(Acquire);
        let lap = self.inbox.lap(sequence);
        if !lap.is_of(word) && !failed {
            return None;
        }
        match Slot::decode_write(word, lap) {
            // The common case, which `complete` is then compiled for.
            Some(slot) if sequence < self.end.load(Relaxed) => {
                if sequence.is_multiple_of(SLOTS_PER_LINE) {
                    self.prefetch_backlog(sequence);
                }
                self.complete(sequence, slot)
            }
            _ => self.take_other(sequence, Slot::decode(word, lap), failed),
        }
    }

    /// Prefetches the next cache lines of slots, if the sender has filled the line that `first`
    /// starts.
    #[inline(never)]
    fn prefetch_backlog(&self, first: u64) {
        let slot = |sequence| self.inbox.slot(self.arena(), sequence);
        let last = first + SLOTS_PER_LINE - 1;
        if self.inbox.lap(last).is_of(slot(last).load(Relaxed)) {
            (1..=3).for_each(|line| prefetch::for_reading(slot(first + line * SLOTS_PER_LINE)));
        }
    }

    #[inline(never)]
    fn take_other(&self, sequence: u64, slot: Slot, failed: bool) -> Option<Completion> {
        if slot.is_filled() && sequence < self.end.load(Relaxed) {
            self.complete(sequence, slot)
        } else if failed {
            self.complete(sequence, Slot::Empty)
        } else {
            None
        }
    }

    #[inline(always)]
    fn complete(&self, sequence: u64, slot: Slot) -> Option<Completion> {
        if sequence >= self.posted.load(Acquire) {
            return None;
        }
        let (id, room) = self.take_receive(sequence);
        self.taken.store(sequence + 1, Release);
        let outcome = match slot {
            Slot::Write { bytes, immediate } => {
                Ok(CompletionKind::WriteArrived { bytes, immediate })
            }
            Slot::Send { .. } if room == UNUSABLE => Err(Failure::LocalProtection),
            Slot::Send { bytes, .. } if u64::from(bytes) > room => Err(Failure::LocalLength),
            Slot::Send { bytes, immediate } => Ok(CompletionKind::Received { bytes, immediate }),
            Slot::Empty | Slot::Armed | Slot::Frozen => Err(Failure::Flushed),
        };
        if outcome.is_err() {
            self.fail();
        }
        Some(Completion::new(id, self.number, outcome))
    }

    /// Returns a receive's id and room, and leaves its place ready for an empty one.
    #[inline]
    fn take_receive(&self, sequence: u64) -> (u64, u64) {
        self.receives.get().map_or((0, 0), |receives| {
            let receive = &receives[self.inbox.index(sequence)];
            (receive.id.swap(0, Relaxed), receive.room.swap(0, Relaxed))
        })
    }
}
