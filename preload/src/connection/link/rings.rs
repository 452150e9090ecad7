//! [`Link`]: an upgraded connection's stream on its two rings, with the state of sending and of receiving.
//!
//! The [connection module](crate::connection) defines the terms.

use std::os::fd::{AsRawFd, RawFd};

use rsocket_core::engine::Stream;
use rsocket_core::engine::wait::retry::retry_until;
use rsocket_core::protocol::{Gather, MAX_MESSAGE};
use rsocket_verbs::Freeze;
use rustix::event::PollFlags;

use super::activity::Activity;
use super::backpressure::Backpressure;
use super::growth::Growth;
use super::overrides::Overrides;
use super::spill_policy::SpillPolicy;
use crate::budget::{Cost, LARGEST_PEER_RING, Reservation};
use crate::connection::host::Host;
use crate::connection::kernel_socket::OptionCache;
use crate::runtime::clock::{MILLISECOND, Nanos};
use crate::runtime::process;
use crate::runtime::signals::{catch_truncation, is_readable};
use crate::stats::reason::{Hindrance, Reason};
use crate::sys;

/// Rings that have reached any of these three limits were worth making.
const PAYING_MESSAGES: u16 = 48;
const PAYING_BYTES: u64 = 1 << 20;
const PAYING_TIME: Nanos = 100 * MILLISECOND;
/// Rings that were given up for their memory may be again, so they must also pay for their page faults.
const PAYING_MESSAGES_IF_SHED: u32 = 1000;
const PAYING_BYTES_IF_SHED: u64 = 16 << 20;
/// A small ring that was given up for its large writes counts as this many more that did not pay.
const LOST_RING_PENALTY: u32 = 5;
/// The pages that this much touches in the peer's ring are not worth freeing.
const FEW_BYTES: u64 = 8 << 10;
/// Polls in a row, which take about a microsecond.
const BUSY_POLLS: u32 = 24;
/// Only a poll returns credits, so a reader with a backlog still makes one this often.
const READS_PER_POLL: u8 = 128;

pub struct Link {
    pub stream: Box<Stream>,
    pub kernel: KernelState,
    pub sender: Sender,
    pub receiver: Receiver,
    pub doorbell: Doorbell,
    pub growth: Growth,
    pub options: OptionCache,
    pub overrides: Overrides,
    pub shutdown: DeferredShutdown,
    pub activity: Activity,
    /// A `vfork` child, whose commands the NIC refuses, has asked the service thread to fall back.
    pub must_fall_back: bool,
    /// The rings are being given up for their memory.
    pub is_shed: bool,
    memory: Memory,
    /// How many upgrades in a row have not paid, counting this one.
    upgrades: u32,
    made_at: Nanos,
}

/// What we last heard from the kernel about the TCP socket.
pub struct KernelState {
    /// Has `IN` if the kernel may have something for a reader, and lacks `OUT` if its send buffer
    /// may have filled.
    pub events: PollFlags,
    /// The tick at which we last asked.
    pub tick: Nanos,
    /// The ticks with a call since an epoll set last asked on our behalf.
    pub spared_ticks: u8,
}

/// A `shutdown` on a NIC whose FIN must wait, because it could overtake bytes on the ring.
#[derive(Default)]
pub struct DeferredShutdown {
    /// When the program shut down writing, while the kernel has yet to be told.
    pub fin_owed_since: Option<Nanos>,
    /// The program has shut down reading, so the kernel's end of file says nothing of the peer.
    pub is_read_shut: bool,
}

impl DeferredShutdown {
    #[inline]
    pub fn owes_fin(&self) -> bool {
        self.fin_owed_since.is_some()
    }

    /// The kernel's `poll` events, as they will be once it has been told of the shutdown.
    pub fn apply_to(&self, events: PollFlags) -> PollFlags {
        match (self.owes_fin(), events.contains(PollFlags::RDHUP)) {
            (false, _) => events,
            (true, false) => events | PollFlags::OUT,
            (true, true) => events | PollFlags::OUT | PollFlags::HUP,
        }
    }
}

#[derive(Default)]
pub struct Sender {
    /// The tick of the last ring write. Only the first write of a tick leaves the fast path.
    pub last_write: Nanos,
    pub spill_policy: SpillPolicy,
    pub backpressure: Backpressure,
    /// Writes in a row that found a keep-alive's announcement still on its way over the NIC.
    pub detours: u8,
    /// A *mark* has told the peer where ring bytes start among those on TCP.
    pub has_marked: bool,
    /// A write met a truncated file, which has stopped the rings.
    pub has_faulted: bool,
}

#[derive(Default)]
pub struct Receiver {
    /// Why our ring has not been offered to the peer.
    pub hindrance: Option<Hindrance>,
    pub failed_offers: u32,
    reads: u8,
}

/// The fd by which the peer, or the NIC, wakes us.
#[derive(Default)]
pub struct Doorbell {
    /// Threads asleep on the doorbell. It is not drained while there are any, or they could miss a wake-up.
    pub sleepers: u32,
    pub has_rung: bool,
}

/// What the rings hold of the process's budget.
#[derive(Default)]
struct Memory {
    _small_rings: [Reservation; 2],
    own_large_ring: Option<Reservation>,
    /// For the pages that our writes touch in the peer's large ring, up to `peer_ring_bytes`.
    peer_large_ring: Option<Reservation>,
    peer_ring_bytes: usize,
}

/// False if the program's buffer maps a file that has been truncated.
pub fn is_next_message_readable(data: &Gather<'_>) -> bool {
    data.parts(MAX_MESSAGE).all(|part| is_readable(&part))
}

impl Link {
    pub fn new(stream: Box<Stream>, budget: [Reservation; 2], upgrades: u32, tick: Nanos) -> Self {
        Self {
            stream,
            kernel: KernelState {
                events: PollFlags::IN,
                tick: 0,
                spared_ticks: 0,
            },
            sender: Sender::default(),
            receiver: Receiver {
                hindrance: Some(Hindrance::NoCallYet),
                ..Receiver::default()
            },
            doorbell: Doorbell::default(),
            growth: Growth::default(),
            options: OptionCache::default(),
            overrides: Overrides::default(),
            shutdown: DeferredShutdown::default(),
            activity: Activity::new(tick),
            must_fall_back: false,
            is_shed: false,
            memory: Memory {
                _small_rings: budget,
                ..Memory::default()
            },
            upgrades,
            made_at: tick,
        }
    }

    pub fn doorbell_fd(&self) -> Option<RawFd> {
        self.stream.doorbell().map(|doorbell| doorbell.as_raw_fd())
    }

    /// How many upgrades in a row, counting this one, have not paid for themselves. It is at least one.
    pub fn unpaid_upgrades(&self, tick: Nanos) -> u32 {
        let inbound = self.stream.inbound();
        let bytes = inbound.received() + self.stream.outbound().sent();
        if self.growth.has_lost() {
            return self.upgrades + LOST_RING_PENALTY;
        }
        let has_paid = if self.is_shed {
            inbound.data_messages() >= PAYING_MESSAGES_IF_SHED || bytes >= PAYING_BYTES_IF_SHED
        } else {
            inbound.messages() >= PAYING_MESSAGES
                || bytes >= PAYING_BYTES
                || bytes > 0 && tick - self.made_at >= PAYING_TIME
        };
        if has_paid { 1 } else { self.upgrades }
    }

    /// Whether our ring has yet to be offered, and still can be.
    #[inline(always)]
    pub fn is_offer_pending(&self) -> bool {
        !matches!(self.receiver.hindrance, None | Some(Hindrance::TooLate))
    }

    /// Whether TCP has no bytes, ending or error for a reader, so that it need not ask the kernel.
    #[inline]
    pub fn is_tcp_input_idle(&self) -> bool {
        let inbound = self.stream.inbound();
        (self.kernel.events - PollFlags::OUT).is_empty()
            && !inbound.lanes().expects_tcp()
            && !inbound.is_shut()
    }

    /// Whether the end of file that the kernel reports comes only of the program's own `SHUT_RD`.
    pub fn is_only_read_shut(&self) -> bool {
        self.shutdown.is_read_shut && !self.kernel.events.contains(PollFlags::ERR)
    }

    /// Counts a read of `wanted` bytes, and says whether it must poll first. A poll takes the queue's
    /// cache line from the sender, so it is put off while it can be. The read that empties the ring
    /// must know of any urgent bytes behind it.
    #[inline(always)]
    pub fn count_read(&mut self, wanted: usize) -> bool {
        self.receiver.reads = self.receiver.reads.wrapping_add(1);
        self.stream.inbound().unread() <= wanted
            || self.receiver.reads.is_multiple_of(READS_PER_POLL)
            || self.stream.is_on_nic()
            || self.stream.is_over()
    }

    /// Whether a poll has found a control message that the connection must act on.
    #[inline(always)]
    pub fn has_control_work(&self) -> bool {
        self.stream.is_over()
            || self.stream.inbound().has_urgent()
            || self.stream.inbound().wants_large_ring()
            || self.has_peer_ring_grown()
            || !self.sender.has_marked && self.stream.room() > 0
    }

    /// Polls in a tight loop, so that a message is seen as it comes. The socket's lock is held
    /// meanwhile, so a process with other threads polls only once.
    #[inline]
    pub fn busy_poll(&mut self) {
        let is_alone = sys::is_single_threaded();
        for _ in 0..if is_alone { BUSY_POLLS } else { 1 } {
            self.stream.prefetch_next();
            if self.stream.poll() {
                return;
            }
            std::hint::spin_loop();
        }
    }

    /// Sends one message, if there is room, and returns its length. [`KernelState::tick`] must be current.
    #[inline]
    pub fn send(&mut self, data: &mut Gather<'_>) -> usize {
        if self.sender.last_write != self.kernel.tick && !self.stream.outbound().needs_mark() {
            self.sender.last_write = self.kernel.tick;
            self.stream.send_timestamp(self.kernel.tick);
        }
        let sent = self.post(*data, |stream| stream.send(data));
        if sent > 0 {
            self.sender.spill_policy.earn(sent);
        }
        sent
    }

    /// Sends one long message, later in a write that has used [`Self::send`].
    pub fn send_up_to(&mut self, most: usize, data: &mut Gather<'_>) -> usize {
        let sent = self.post(*data, |stream| stream.send_up_to(most, data));
        self.sender.spill_policy.earn(sent);
        sent
    }

    /// Sends all of `bytes` as one short message, or nothing.
    #[inline(always)]
    pub fn send_short(&mut self, bytes: &[u8]) -> bool {
        self.post(Gather::new(bytes), |stream| stream.send_short(bytes))
    }

    /// Runs `post`, which reads `data`. A fault there stops the rings with the message uncommitted, so the
    /// write goes to the kernel, whose result is the right one. A post to a NIC cannot be abandoned, since
    /// its bytes are promised and its driver may hold a lock, so there the buffer is probed first.
    #[inline(always)]
    fn post<T: Default>(&mut self, data: Gather<'_>, post: impl FnOnce(&mut Stream) -> T) -> T {
        let stream = &mut *self.stream;
        let posted = match stream.is_on_nic() {
            true => is_next_message_readable(&data).then(|| post(stream)),
            false => catch_truncation(|| post(stream)),
        };
        posted.unwrap_or_else(|| {
            self.sender.has_faulted = true;
            self.stop();
            T::default()
        })
    }

    /// Gives the peer large windows in our ring. Fails if the budget or `ulimit -l` is used up.
    pub fn grow<H: Host>(&mut self) -> Result<(), Reason> {
        if self.memory.own_large_ring.is_none() {
            let is_on_nic = self.stream.is_on_nic();
            let reservation = H::reserve(Cost::OwnLargeRing { is_on_nic })?;
            self.stream.grow_ring()?;
            self.memory.own_large_ring = Some(reservation);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn has_peer_ring_grown(&self) -> bool {
        self.stream.peer_ring_bytes() > self.memory.peer_ring_bytes
    }

    /// Reserves what writing to the peer's large windows will cost. Nothing may be written if it fails.
    #[cold]
    pub fn reserve_for_peer_ring<H: Host>(&mut self) -> Result<(), Reason> {
        let unit = self.stream.params().geometry.large_bytes().max(1);
        let bytes = (self.stream.peer_ring_bytes().min(LARGEST_PEER_RING)).next_multiple_of(unit);
        self.memory.peer_large_ring = None;
        self.memory.peer_large_ring = Some(H::reserve(match self.stream.is_on_nic() {
            true => Cost::NicSendBuffer,
            false => Cost::PeerLargeRing { bytes },
        })?);
        let is_largest = bytes >= LARGEST_PEER_RING;
        self.memory.peer_ring_bytes = if is_largest { usize::MAX } else { bytes };
        Ok(())
    }

    /// Whether a fallback would free a large ring: ours, or one of the peer's that we have written to.
    pub fn has_large_ring(&self) -> bool {
        self.memory.own_large_ring.is_some()
            || self.memory.peer_large_ring.is_some() && self.stream.outbound().sent() > FEW_BYTES
    }

    /// Waits until the peer's NIC has acknowledged a spill, or the stream is over.
    #[inline]
    pub fn await_ack(&mut self) {
        let stream = &mut self.stream;
        let poll = |stream: &mut Stream| {
            stream.process_events();
            stream.is_control_acked() || stream.is_over()
        };
        if !stream.is_control_acked() && !retry_until(|| poll(stream)) {
            stream.abort();
        }
    }

    /// Stops both rings, waiting for a NIC if need be. Returns whether no byte was lost.
    pub fn stop(&mut self) -> bool {
        self.stream.discard_peer_ring();
        if !retry_until(|| self.stream.stop() == Freeze::Done) {
            self.stream.abort();
        }
        self.stream.is_intact()
    }
}

impl Drop for Link {
    /// Frees our large ring's pages, since the peer keeps it mapped until its next call.
    fn drop(&mut self) {
        if self.memory.own_large_ring.is_some() && !process::is_vfork_child() {
            self.stream.discard_own_ring();
            Growth::note_freed(&self.stream);
        }
    }
}
