//! A sender's wait for room on the peer's full ring, which ends with room or with a *spill*: sending by
//! TCP. The sender watches the reader's *cursor*, its counts of bytes read, and asks the [`SpillPolicy`]
//! how long that reader deserves.
//!

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_core::engine::{Cursor, Stream};

use super::spill_policy::SpillPolicy;
use crate::runtime::clock::{MILLISECOND, Nanos};

/// A wait for a NIC ends with its doorbell, or after this if another thread took the completion.
pub const NIC_RECHECK: Nanos = 10 * MILLISECOND;

/// A sender waits for a large ring, for credits or for its own NIC, but not for a small ring.
pub fn is_worth_waiting_for(stream: &Stream, needed: usize) -> bool {
    let outbound = stream.outbound();
    outbound.is_ring_large()
        || !outbound.has_credit()
        || stream.room() < needed && outbound.room() >= needed
}

/// One wait, across its sleeps.
pub struct RoomWait {
    pub(in crate::connection) needed: usize,
    /// When the wait became one for the reader, and not for our own NIC.
    start: Nanos,
    /// When to read the reader's cursor again.
    end: Nanos,
    /// Where the reader last stood, and how long it was then given.
    seen: Option<(Cursor, Nanos)>,
    /// When a NIC was asked to read the cursor.
    asked: Option<Nanos>,
}

impl RoomWait {
    pub fn new(needed: usize, now: Nanos) -> Self {
        Self {
            needed,
            start: now,
            end: now,
            seen: None,
            asked: None,
        }
    }

    /// Gives a reader that is being waited for at least `time` in all.
    fn extend_to(&mut self, time: Nanos) {
        if self.seen.is_some() {
            self.end = self.end.max(self.start + time);
        }
    }

    /// How long the reader has kept us waiting, without the time that a NIC takes to fetch the cursor.
    pub(in crate::connection) fn waited(&self, now: Nanos) -> Nanos {
        self.asked.unwrap_or(now).saturating_sub(self.start)
    }

    /// How long to sleep before asking again, or `None` to give up and spill. `may_extend` lets the
    /// wait go on while the reader keeps up.
    pub(in crate::connection) fn next_sleep(
        &mut self,
        stream: &mut Stream,
        policy: &mut SpillPolicy,
        tcp_written: u64,
        now: Nanos,
        may_extend: bool,
    ) -> Option<Nanos> {
        if stream.outbound().room() >= self.needed {
            // Our own NIC is behind. A spill would have to wait for it too.
            *self = Self::new(self.needed, now);
            return Some(NIC_RECHECK);
        }
        if !is_worth_waiting_for(stream, self.needed) {
            return None;
        }
        if now < self.end {
            return Some(self.end - now);
        }
        let cursor = match stream.fetch_peer_cursor() {
            None if stream.is_on_nic() => {
                self.asked.get_or_insert(now);
                policy.note_cursor_request(now);
                // If the reader had stopped already, spill now, and let a later write take the answer.
                return (!policy.has_given_up()).then_some(NIC_RECHECK);
            }
            cursor => cursor.unwrap_or_default(),
        };
        policy.note_cursor_reply(now);
        policy.note_tcp_backlog(tcp_written.saturating_sub(cursor.tcp));
        self.start += self.asked.take().map_or(0, |asked| now - asked);
        let has_moved = (self.seen).map(|(seen, time)| policy.is_keeping_up(seen, cursor, time));
        let allowance = match has_moved {
            None => policy.allowance(cursor)?,
            Some(true) if may_extend => policy.extension(),
            Some(has_moved) => {
                policy.gave_up(now - self.start, cursor, has_moved);
                return None;
            }
        };
        (self.end, self.seen) = (now + allowance, Some((cursor, allowance)));
        Some(allowance)
    }
}

/// A ring must hold this much before a write is refused. Less one block that may have been read,
/// that is more than TCP's default buffers.
const MIN_BACKLOG: usize = 256 << 10;
/// One reader may serve all of our full rings in turn, and each keeps it from the others for about this long.
const READERS_TURN: Nanos = 2 * MILLISECOND;
const MAX_TURNS: u64 = 100;
/// A ring counts as full for one or two of these.
const PERIOD: Nanos = 500 * MILLISECOND;

/// The present period, and how many rings were found full in it and in the one before. They are
/// only hints, so races, forks and signals do no harm.
static THIS_PERIOD: AtomicU64 = AtomicU64::new(0);
static FULL_RINGS: [AtomicU64; 2] = [AtomicU64::new(0), AtomicU64::new(0)];

/// Whether the peer's ring holds enough unread bytes that TCP, too, could refuse a write.
pub fn is_backlogged(stream: &Stream) -> bool {
    stream.outbound().backlog() >= MIN_BACKLOG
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
    rings.saturating_sub(2).min(MAX_TURNS) * READERS_TURN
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
    /// How long the socket stays not writable, unless the peer wakes us first. `None` if it is writable.
    pub fn blocked_for(
        &mut self,
        stream: &mut Stream,
        policy: &mut SpillPolicy,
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
            if let Some(time) = wait.next_sleep(stream, policy, tcp_written, now, true) {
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
