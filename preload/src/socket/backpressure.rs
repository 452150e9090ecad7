//! What a non-blocking sender gets where a blocking one would wait for the reader or the NIC.
//!
//! The write gives `EAGAIN` and the socket is not writable, so the wait moves into the program's
//! `poll`. It ends with room on the ring or with leave to spill, and either is an edge. Writes and
//! polls ask the same function, so a socket that was reported writable takes the next write.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::PollFlags;

use super::State;
use super::link::Link;
use super::room::{NIC_RECHECK, RoomWait};
use crate::epoll;
use crate::runtime::clock::{self, MILLISECOND, Nanos};

/// A ring must hold this much before a write is refused. Less one block that may have been read,
/// it is more than TCP's default buffers.
const LEAST_BACKLOG: usize = 256 << 10;
/// How many writes in a row may find that a keep-alive's announcement is still on its way.
const MOST_DETOURS: u8 = 16;

/// One reader may serve all of our full rings in turn, and each takes about this long off the others.
const READERS_TURN: Nanos = 2 * MILLISECOND;
const MOST_TURNS: u64 = 100;
/// A ring counts as full for one or two of these.
const PERIOD: Nanos = 500 * MILLISECOND;

/// The present period, and how many rings were found full in it and in the one before. They are
/// only hints, so neither a race, a fork nor a signal can spoil them.
static THIS_PERIOD: AtomicU64 = AtomicU64::new(0);
static FULL_RINGS: [AtomicU64; 2] = [AtomicU64::new(0), AtomicU64::new(0)];

#[derive(Default)]
pub struct Backpressure {
    /// The count of ring bytes at which the ring was last found full.
    full_at: u64,
    /// `None` once the sender may spill, which lasts until it uses the ring again.
    wait: Option<RoomWait>,
    detours: u8,
    /// When the ring was last counted in [`FULL_RINGS`].
    period: u64,
}

impl Backpressure {
    fn count_as_full(&mut self, now: Nanos) {
        let ([present, previous], period) = (&FULL_RINGS, now / PERIOD);
        if std::mem::replace(&mut self.period, period) == period {
            return;
        }
        let last = THIS_PERIOD.fetch_max(period, Relaxed);
        if last < period {
            let count = present.swap(0, Relaxed);
            previous.store(if last + 1 == period { count } else { 0 }, Relaxed);
        }
        present.fetch_add(1, Relaxed);
    }
}

/// How long a busy reader may take to come to one of our rings. Two full rings may well be two ends
/// that each write before they read, so those get no more time.
fn readers_round() -> Nanos {
    let rings = FULL_RINGS[0].load(Relaxed).max(FULL_RINGS[1].load(Relaxed));
    rings.saturating_sub(2).min(MOST_TURNS) * READERS_TURN
}

impl Link {
    pub(super) fn is_backlogged(&self) -> bool {
        self.stream.outbound().backlog() >= LEAST_BACKLOG
    }

    /// Whether a byte for TCP would have to wait for the NIC, so as not to overtake ring bytes.
    pub(super) fn would_spill_wait(&mut self) -> bool {
        let stream = &mut self.stream;
        stream.is_on_nic() && !(stream.outbound().needs_mark() && stream.has_landed())
    }

    /// Whether `len` more bytes bring a NIC's sender near a spill that it could not refuse to make.
    #[inline]
    pub(super) fn is_near_spill(&self, len: usize) -> bool {
        self.stream.is_on_nic()
            && self.stream.outbound().is_nearly_spent(len)
            && !self.is_backlogged()
    }

    #[inline]
    fn is_short_of_room(&self) -> bool {
        self.stream.room() < self.stream.outbound().low_water_mark()
    }

    /// How long the socket stays not writable, unless the doorbell rings first.
    fn blocked_for(&mut self, tcp_written: u64, now: Nanos, was_blocked: bool) -> Option<Nanos> {
        if self.is_leaving() {
            return (self.holds_back_tcp() && !self.owes_fin()).then_some(NIC_RECHECK);
        }
        let (outbound, is_short) = (self.stream.outbound(), self.is_short_of_room());
        let (sent, needed) = (outbound.sent(), outbound.low_water_mark());
        let is_nic_behind = outbound.room() >= needed;
        let has_sent = self.backpressure.full_at != sent;
        if self
            .backpressure
            .wait
            .take_if(|_| has_sent || !is_short)
            .is_some()
        {
            // The program was free to do other work meanwhile, so the wait cost nothing.
            self.spill_policy.got_room(0);
        }
        if !is_short {
            // Lets a bulk sender's keep-alive find a moment with nothing in flight.
            return (was_blocked && !self.stream.has_landed()).then_some(NIC_RECHECK);
        } else if is_nic_behind {
            return Some(NIC_RECHECK);
        }
        if has_sent && self.is_backlogged() {
            rsocket_sys::fault_point!("spill.ring_full");
            self.backpressure.count_as_full(now);
            self.backpressure.full_at = sent;
            self.backpressure.wait = Some(RoomWait::new(needed, now));
        }
        if let Some(wait) = &mut self.backpressure.wait {
            wait.extend_to(readers_round());
        }
        if let Some(mut wait) = self.backpressure.wait.take()
            && let Some(time) = wait.judge(self, tcp_written, now, true)
        {
            self.backpressure.wait = Some(wait);
            return Some(time);
        }
        self.would_spill_wait().then(|| {
            self.stream.spill();
            NIC_RECHECK
        })
    }
}

impl State {
    /// Whether a non-blocking write that finds no room must give `EAGAIN`. Poll the ring first.
    #[inline]
    pub(super) fn update_backpressure(&mut self) -> bool {
        (self.send_blocked_until.is_some()
            || self.link().is_some_and(|link| link.is_short_of_room()))
            && self.judge_backpressure()
    }

    #[inline(never)]
    fn judge_backpressure(&mut self) -> bool {
        // Until we have offered our own ring, the program's waits go straight to the kernel.
        let may_refuse = (self.writes_ring() || self.is_leaving())
            && self.reads_ring()
            && self.kernel_writers == 0;
        let was_blocked = self.send_blocked_until.is_some();
        let tcp_written = self.counters.tcp_written;
        self.send_blocked_until = self.link().filter(|_| may_refuse).and_then(|link| {
            let now = clock::now();
            Some(now + link.blocked_for(tcp_written, now, was_blocked)?)
        });
        let is_blocked = self.send_blocked_until.is_some();
        match (was_blocked, is_blocked) {
            (false, true) => epoll::notify_all(&mut self.watches),
            (true, false) => epoll::note_events(&mut self.watches, PollFlags::OUT),
            _ => {}
        }
        is_blocked
    }

    /// Set if the last [`Self::readiness`] withheld `OUT`. The kernel will not end that: a wait for
    /// output must listen to the doorbell, and look again at this time.
    #[inline]
    pub fn send_blocked_until(&self) -> Option<Nanos> {
        self.send_blocked_until
    }

    /// After a non-blocking write on a NIC: leaves the ring if the next write should use TCP, so that
    /// the round trip is over by then. A write that comes sooner returns to the ring.
    pub(super) fn leave_ring_early(&mut self) {
        let needs_keep_alive = self.needs_keep_alive();
        let Some(link) = self.link() else { return };
        if link.is_near_spill(0) {
            link.stream.spill();
        } else if !needs_keep_alive {
            link.backpressure.detours = 0;
        } else if link.backpressure.detours < MOST_DETOURS {
            link.backpressure.detours += 1;
            link.stream.detour();
        } else {
            self.keep_alive.restart();
        }
    }
}
