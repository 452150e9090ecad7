//! A connection's rings, and what we last heard from the kernel about its socket.

use std::sync::Arc;

use rsocket_core::engine::Stream;
use rsocket_core::engine::wait::settle::settle;
use rsocket_sys::Descriptor;
use rsocket_verbs::Freeze;
use rustix::event::PollFlags;

use super::backpressure::Backpressure;
use super::budget::{Ration, Share};
use super::leaving::Leaving;
use super::options::Cache;
use super::reclaim::{self, Activity};
use super::search::PEER_MEMORY;
use super::small_ring::Growth;
use super::spill_policy::SpillPolicy;
use crate::runtime::clock::{self, MILLISECOND, Nanos};
use crate::runtime::{process, signals};
use crate::stats::reason::{Hindrance, Reason};
use crate::sys;

/// Rings that have reached any of these were worth making.
const PAYING_MESSAGES: u16 = 48;
const PAYING_BYTES: u64 = 1 << 20;
const PAYING_TIME: Nanos = 100 * MILLISECOND;
/// Rings that were shed may be again, so they must have saved more than their handshake and page faults.
const PAYING_MESSAGES_IF_SHED: u32 = 1000;
const PAYING_BYTES_IF_SHED: u64 = 16 << 20;
const FEW_BYTES: u64 = 8 << 10;
/// A small ring that was given up for its large writes counts as this many more that did not pay.
const LOST_RING_PENALTY: u32 = 5;

/// Polls in a row, which take about a microsecond.
const STARE: u32 = 24;
/// Only a poll returns credits, so a reader with a backlog still makes one this often.
const READS_PER_LOOK: u8 = 128;

pub struct Link {
    pub stream: Box<Stream>,
    /// The socket's state when we last asked. It has `IN` if the kernel may have news for a reader,
    /// and lacks `OUT` if the send buffer may have filled.
    pub kernel: PollFlags,
    /// The tick at which we last asked.
    pub consulted: Nanos,
    /// The ticks with a call since an epoll set last asked on our behalf.
    pub spared_ticks: u8,
    /// The tick of the last ring write. Only the first of a tick need look at the time.
    pub written: Nanos,
    pub growth: Growth,
    /// Threads asleep on the doorbell. It is not silenced under them, or they could miss it.
    pub sleepers: u32,
    pub has_rung: bool,
    pub options: Cache,
    pub spill_policy: SpillPolicy,
    pub backpressure: Backpressure,
    pub has_marked: bool,
    /// A write met a truncated file, which has stopped the rings.
    pub has_faulted: bool,
    /// `SO_OOBINLINE` is on in the kernel, and off for the program.
    pub is_oob_inline_forced: bool,
    /// Why we have not offered our ring, and how often that has happened.
    pub hindrance: Option<Hindrance>,
    pub hindered: u32,
    reads: u8,
    upgrades: u32,
    pub made_at_tick: Nanos,
    pub activity: Activity,
    /// It is being given up for its memory.
    pub is_shed: bool,
    /// A `vfork` child has asked the service thread to hand it back.
    pub is_evicted: bool,
    pub leaving: Leaving,
    /// `None` in native mode, which has no TCP to stay on.
    ration: Option<Ration>,
    large_blocks: Option<Share>,
    /// What writing to the peer's large ring costs us, and the size of ring that this covers.
    peer_ring: Option<Share>,
    peer_ring_bytes: usize,
}

impl Link {
    pub fn new(stream: Box<Stream>, upgrades: u32, ration: Option<Ration>) -> Self {
        signals::guard_against_truncation();
        reclaim::schedule();
        Self {
            stream,
            kernel: PollFlags::IN,
            consulted: 0,
            spared_ticks: 0,
            written: 0,
            growth: Growth::default(),
            sleepers: 0,
            has_rung: false,
            options: Cache::default(),
            spill_policy: SpillPolicy::default(),
            backpressure: Backpressure::default(),
            has_marked: false,
            has_faulted: false,
            is_oob_inline_forced: false,
            hindrance: Some(Hindrance::NoCallYet),
            hindered: 0,
            reads: 0,
            upgrades,
            made_at_tick: clock::last_tick(),
            activity: Activity::default(),
            is_shed: false,
            is_evicted: false,
            leaving: Leaving::default(),
            ration,
            large_blocks: None,
            peer_ring: None,
            peer_ring_bytes: 0,
        }
    }

    /// How many upgrades in a row, counting this one, have not paid for themselves. It is at least one.
    pub fn short_upgrades(&self) -> u32 {
        let bytes = self.stream.inbound().received() + self.stream.outbound().sent();
        if self.growth.has_lost() {
            return self.upgrades + LOST_RING_PENALTY;
        }
        let has_paid = if self.is_shed {
            self.stream.inbound().data_messages() >= PAYING_MESSAGES_IF_SHED
                || bytes >= PAYING_BYTES_IF_SHED
        } else {
            self.stream.inbound().messages() >= PAYING_MESSAGES
                || bytes >= PAYING_BYTES
                || bytes > 0 && clock::last_tick() - self.made_at_tick >= PAYING_TIME
        };
        if has_paid { 1 } else { self.upgrades }
    }

    /// Whether our ring has yet to be offered, and still can be.
    #[inline(always)]
    pub fn is_offer_pending(&self) -> bool {
        !matches!(self.hindrance, None | Some(Hindrance::TooLate))
    }

    pub fn doorbell(&self) -> Option<&Arc<Descriptor>> {
        self.stream.doorbell()
    }

    /// Whether a reader can do without the kernel.
    #[inline]
    pub fn is_quiet_for_reading(&self) -> bool {
        let inbound = self.stream.inbound();
        (self.kernel - PollFlags::OUT).is_empty()
            && !inbound.lanes().expects_tcp()
            && !inbound.is_shut()
    }

    /// Whether the ring alone says what `poll` should.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.is_quiet_for_reading() && self.kernel.contains(PollFlags::OUT)
    }

    /// Whether a read of `wanted` bytes needs a poll. A look at the queue takes its cache line from
    /// the sender, so it is put off while it can be. The read that empties the ring must know of any
    /// urgent bytes behind it.
    #[inline(always)]
    pub fn must_look_for(&mut self, wanted: usize) -> bool {
        self.reads = self.reads.wrapping_add(1);
        self.stream.inbound().unread() <= wanted
            || self.reads.is_multiple_of(READS_PER_LOOK)
            || self.stream.is_on_nic()
            || self.stream.is_over()
    }

    /// Whether a poll has left something for the socket to do.
    #[inline(always)]
    pub fn needs_attention(&self) -> bool {
        self.stream.is_over()
            || self.stream.inbound().has_urgent()
            || self.stream.inbound().wants_bulk()
            || self.has_peer_ring_grown()
            || !self.has_marked && self.stream.room() > 0
    }

    /// Polls for a moment and does nothing else, so that a message is seen as it comes. It keeps
    /// the socket's lock meanwhile, and so is only for a process that has one thread.
    #[inline]
    pub fn stare(&mut self) {
        for _ in 0..if sys::is_single_threaded() { STARE } else { 1 } {
            self.stream.anticipate();
            if self.stream.poll() {
                return;
            }
            std::hint::spin_loop();
        }
    }

    /// Fails if the budget, or the memory that the process may lock, is used up.
    pub fn go_bulk(&mut self) -> Result<(), Reason> {
        if self.large_blocks.is_none() {
            let share = Share::for_own_ring(self.stream.is_on_nic())?;
            self.stream.go_bulk()?;
            self.large_blocks = Some(share);
            reclaim::schedule();
        }
        Ok(())
    }

    #[inline(always)]
    pub fn has_peer_ring_grown(&self) -> bool {
        self.stream.peer_ring_bytes() > self.peer_ring_bytes
    }

    /// Takes from the budget what writing to the peer's windows will cost. Nothing may be written if it fails.
    #[cold]
    pub fn budget_for_peer_ring(&mut self) -> Result<(), Reason> {
        let large_bytes = self.stream.plan().geometry.large_bytes().max(1);
        let bytes = (self.stream.peer_ring_bytes().min(PEER_MEMORY)).next_multiple_of(large_bytes);
        if self.ration.is_some() {
            self.peer_ring = None;
            self.peer_ring = Some(match self.stream.is_on_nic() {
                true => Share::for_nic_send_buffer(),
                false => Share::for_peer_ring(bytes),
            }?);
            reclaim::schedule();
        }
        self.peer_ring_bytes = if bytes < PEER_MEMORY {
            bytes
        } else {
            usize::MAX
        };
        Ok(())
    }

    /// The peer's counts only once we have written enough there to be worth freeing.
    pub fn has_large_ring(&self) -> bool {
        self.large_blocks.is_some()
            || self.peer_ring.is_some() && self.stream.outbound().sent() > FEW_BYTES
    }

    /// Waits until a spill or a shutdown has landed, or the stream is over.
    #[inline]
    pub fn let_land(&mut self) {
        let stream = &mut self.stream;
        let has_landed = stream.has_landed()
            || settle(|| {
                stream.attend();
                stream.has_landed() || stream.is_over()
            });
        if !has_landed {
            stream.abort();
        }
    }

    /// Leaves the rings, and returns whether no byte was lost.
    pub fn stop(&mut self) -> bool {
        self.stream.discard_peer_ring();
        if !settle(|| self.stream.stop() == Freeze::Done) {
            self.stream.abort();
        }
        self.stream.is_whole()
    }
}

impl Drop for Link {
    /// The peer keeps our ring mapped until its next call, which may be long in coming.
    fn drop(&mut self) {
        if self.large_blocks.is_some() && !process::is_guest() {
            self.stream.discard_own_ring();
            self.settle_growth();
        }
    }
}
