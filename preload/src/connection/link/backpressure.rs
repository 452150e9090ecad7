//! What a non-blocking sender gets where a blocking one would wait for the reader or the NIC.
//!
//! The write gives `EAGAIN` and the socket is not writable, so the wait moves into the program's
//! `poll`. That wait ends with room on the ring or with leave to spill to TCP, and either is an edge.
//! Writes and polls ask the same function, so a socket that was reported writable takes the next write.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_core::engine::Stream;

use super::room_wait::{NIC_RECHECK, RoomWait};
use super::spill_policy::SpillPolicy;
use crate::runtime::clock::{MILLISECOND, Nanos};

/// A ring must hold this much before a write is refused. Less one block that may have been read,
/// that is more than TCP's default buffers.
const LEAST_BACKLOG: usize = 256 << 10;
/// One reader may serve all of our full rings in turn, and each takes about this long from the others.
const READERS_TURN: Nanos = 2 * MILLISECOND;
const MOST_TURNS: u64 = 100;
/// A ring counts as full for one or two of these.
const PERIOD: Nanos = 500 * MILLISECOND;

/// The present period, and how many rings were found full in it and in the one before. They are
/// only hints, so races, forks and signals do no harm.
static THIS_PERIOD: AtomicU64 = AtomicU64::new(0);
static FULL_RINGS: [AtomicU64; 2] = [AtomicU64::new(0), AtomicU64::new(0)];

/// Whether the peer's ring holds enough unread bytes that TCP, too, could refuse a write.
pub fn is_backlogged(stream: &Stream) -> bool {
    stream.outbound().backlog() >= LEAST_BACKLOG
}

/// Whether a byte for TCP would have to wait for the NIC, so as not to overtake ring bytes.
pub fn would_spill_wait(stream: &mut Stream) -> bool {
    stream.is_on_nic() && !(stream.outbound().needs_mark() && stream.is_control_acked())
}

/// Whether `len` more bytes bring a NIC's sender near a spill that it could not refuse to make.
#[inline]
pub fn is_near_spill(stream: &Stream, len: usize) -> bool {
    stream.is_on_nic() && stream.outbound().is_running_low(len) && !is_backlogged(stream)
}

#[inline]
pub fn is_short_of_room(stream: &Stream) -> bool {
    stream.room() < stream.outbound().low_water_mark()
}

/// How long a busy reader may take to come round to one of our rings. Two full rings may well be two
/// ends that each write before they read, so those get no more time.
fn readers_round() -> Nanos {
    let rings = FULL_RINGS[0].load(Relaxed).max(FULL_RINGS[1].load(Relaxed));
    rings.saturating_sub(2).min(MOST_TURNS) * READERS_TURN
}

#[derive(Default)]
pub struct Backpressure {
    /// The count of ring bytes at which the ring was last found full.
    full_at: u64,
    /// `None` once the sender may spill, which lasts until it uses the ring again.
    wait: Option<RoomWait>,
    /// The period in which this ring was last counted in [`FULL_RINGS`].
    period: u64,
}

impl Backpressure {
    /// How long the socket stays not writable, unless the doorbell rings first. `None` if it is writable.
    pub fn blocked_for(
        &mut self,
        (stream, policy): (&mut Stream, &mut SpillPolicy),
        tcp_written: u64,
        now: Nanos,
        was_blocked: bool,
    ) -> Option<Nanos> {
        let (outbound, is_short) = (stream.outbound(), is_short_of_room(stream));
        let (sent, needed) = (outbound.sent(), outbound.low_water_mark());
        let is_nic_behind = outbound.room() >= needed;
        let has_sent = self.full_at != sent;
        if self.wait.take_if(|_| has_sent || !is_short).is_some() {
            // The program was free to do other work meanwhile, so the wait cost nothing.
            policy.got_room(0);
        }
        if !is_short {
            // A bulk sender's keep-alive needs a moment with nothing in flight.
            return (was_blocked && !stream.is_control_acked()).then_some(NIC_RECHECK);
        } else if is_nic_behind {
            return Some(NIC_RECHECK);
        }
        if has_sent && is_backlogged(stream) {
            rsocket_sys::fault_point!("spill.ring_full");
            self.count_as_full(now);
            (self.full_at, self.wait) = (sent, Some(RoomWait::new(needed, now)));
        }
        if let Some(mut wait) = self.wait.take() {
            wait.extend_to(readers_round());
            if let Some(time) = wait.next_sleep((stream, policy), tcp_written, now, true) {
                self.wait = Some(wait);
                return Some(time);
            }
        }
        would_spill_wait(stream).then(|| {
            stream.spill();
            NIC_RECHECK
        })
    }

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
