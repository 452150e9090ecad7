//! Gives memory back: that of idle connections which have a large ring, and that of any connection
//! when the process holds more than its budget now allows.
//!
//! Such a connection falls back to TCP, which needs no help from the peer and is safe against a write
//! that is under way. The pages of both large rings are freed for both ends, and the connection
//! upgrades again when it is busy. There is no thread for this, so the program's calls and waits do it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

pub use budget::has_large_rings;
use rustix::event::PollFlags;
use rustix::io::Result;

use super::blocking::time_left;
use super::link::Link;
use super::{Socket, State, budget};
use crate::descriptors;
use crate::runtime::clock::{self, Deadline, MILLISECOND, Nanos, SECOND};
use crate::runtime::log::Level;
use crate::runtime::signals::Shield;
use crate::runtime::{process, stack};
use crate::stats::reason::Reason;
use crate::sys::sleep::{sleep, watch};
use crate::sys::{self, tcp};

const IDLE: Nanos = 2 * SECOND;
/// A sweep stops after one slice of time, to keep an event loop going, but leaves nothing that is overdue.
const SLICE: Nanos = MILLISECOND;
const OVERDUE: Nanos = 750 * MILLISECOND;
/// Connections that become idle this close together share one sweep.
const BATCH: Nanos = 100 * MILLISECOND;
/// A ring with more unread bytes is in use. Falling back would only move them to the reader's heap.
const BACKLOG: usize = 16 << 10;
/// How far the budget may shrink under what is held before connections pay for it.
const TOLERATED_PERCENT: usize = 25;
/// Once a connection has carried this much, up to [`HEARTBEATS`] more bytes do not count as use.
const BULK: u64 = 64 << 10;
const HEARTBEATS: u64 = 8 << 10;
/// How many reads on plain TCP between two sweeps, and how many `accept`s, may pay the system calls
/// of [`Socket::await_input`].
const MOST_TIMED_CALLS: u32 = 256;
const NEVER: Nanos = Nanos::MAX;

/// The ticks at which there is work of any kind, and at which a connection may have become idle.
/// These are hints: a race or a fork costs at most a needless sweep.
static DUE: AtomicU64 = AtomicU64::new(NEVER);
static IDLE_DUE: AtomicU64 = AtomicU64::new(NEVER);
static TIMED_CALLS: [AtomicU32; 2] = [const { AtomicU32::new(0) }; 2];

/// When a connection's rings were last used, as sweeps have seen it.
#[derive(Default)]
pub struct Activity {
    checked: Nanos,
    received: u64,
    last_arrival: Nanos,
    last_use: Nanos,
    /// The ring bytes of both directions by then.
    carried: u64,
}

/// Call this when a connection has taken more of the budget.
pub(super) fn schedule() {
    if has_large_rings() {
        IDLE_DUE.fetch_min(clock::last_tick() + IDLE, Relaxed);
    }
    let next_check = budget::next_check().unwrap_or(NEVER);
    DUE.fetch_min(next_check.min(IDLE_DUE.load(Relaxed)), Relaxed);
}

#[inline(always)]
pub fn is_scheduled() -> bool {
    DUE.load(Relaxed) != NEVER
}

/// Returns whether it swept. As for all that can sweep, no socket's state may be locked.
#[inline(always)]
pub fn sweep_if_due() -> bool {
    is_scheduled() && clock::last_tick() >= DUE.load(Relaxed) && sweep(0)
}

/// For a sleep whose caller looks at everything again if it ends early. Returns its time-out.
#[inline]
pub fn before_wait(timeout: Option<Nanos>) -> Option<Nanos> {
    if sweep_if_due() {
        return Some(0);
    } else if !has_large_rings() {
        return timeout;
    }
    let until_due = DUE.load(Relaxed).saturating_sub(clock::last_tick());
    Some(until_due.clamp(SLICE, IDLE).min(timeout.unwrap_or(NEVER)))
}

/// For a sleep that nothing but a signal ends. With one thread, no connection is used before it is
/// over, so it sheds now. With more it returns true if the sleep must be made [in steps](before_wait).
#[inline(never)]
pub fn before_sleep(span: Nanos) -> bool {
    let now = clock::last_tick();
    // A NIC's library may sleep under one of our locks.
    if Shield::is_raised() || now.saturating_add(span) < DUE.load(Relaxed) {
        return false;
    } else if sys::is_single_threaded() {
        sweep(span);
        return false;
    }
    sweep_if_due();
    span > BATCH && has_large_rings()
}

/// A resource limit has changed.
pub fn review_budget() {
    budget::expire();
    if budget::has_connections() {
        sweep(0);
    }
}

/// Connections count as idle if they will be in `ahead` from now.
#[cold]
#[inline(never)]
fn sweep(ahead: Nanos) -> bool {
    stack::run(|| {
        if !process::owns_memory() {
            return false;
        }
        DUE.store(NEVER, Relaxed);
        TIMED_CALLS.iter().for_each(|calls| calls.store(0, Relaxed));
        let horizon = clock::last_tick().saturating_add(ahead).min(NEVER - 1);
        if horizon >= IDLE_DUE.load(Relaxed) {
            IDLE_DUE.store(NEVER, Relaxed);
            IDLE_DUE.fetch_min(shed_idle(horizon, ahead == 0), Relaxed);
        }
        if budget::has_connections() {
            budget::measure_if_stale();
        }
        if budget::excess(TOLERATED_PERCENT).is_some() {
            shed_excess();
        }
        schedule();
        true
    })
}

/// Returns when to look again.
fn shed_idle(horizon: Nanos, is_sliced: bool) -> Nanos {
    let (mut due, mut end_of_slice) = (NEVER, None);
    for socket in descriptors::all_sockets() {
        let mut state = socket.lock();
        let Some(idle_at) = state.idle_at(horizon) else {
            continue;
        };
        let now = clock::now();
        if idle_at > horizon {
            due = due.min(idle_at.max(horizon.saturating_add(BATCH)));
        } else if is_sliced
            && horizon - idle_at < OVERDUE
            && now > *end_of_slice.get_or_insert(now + SLICE)
        {
            due = due.min(now + SLICE);
        } else {
            state.shed(Reason::NotBusy);
        }
    }
    due
}

/// Connections with a large ring go first.
fn shed_excess() {
    let sockets = descriptors::all_sockets();
    for takes_small in [false, true] {
        for socket in &sockets {
            let Some(reason) = budget::excess(0) else {
                return;
            };
            let mut state = socket.lock();
            state.poll_ring();
            if state.link().is_some_and(|link| {
                (takes_small || link.has_large_ring()) && link.stream.inbound().unread() <= BACKLOG
            }) {
                state.shed(reason);
            }
        }
    }
}

impl Link {
    fn last_use(&mut self) -> Nanos {
        let (now, received) = (clock::last_tick(), self.stream.inbound().received());
        let carried = received + self.stream.outbound().sent();
        let activity = &mut self.activity;
        let checked = std::mem::replace(&mut activity.checked, now).max(self.made_at_tick);
        if std::mem::replace(&mut activity.received, received) != received {
            // The peer writes this time, and may lie or have another time namespace.
            let claimed = Some(self.stream.last_arrival());
            let plausible = claimed.filter(|time| (checked..=now).contains(time));
            activity.last_arrival = plausible.unwrap_or(now);
        }
        if activity.carried < BULK || carried - activity.carried > HEARTBEATS {
            activity.carried = carried;
            activity.last_use = (activity.last_arrival).max(self.written.max(self.made_at_tick));
        }
        activity.last_use
    }
}

impl State {
    /// When a connection with a large ring will count as idle. One with a backlog does not by `horizon`.
    fn idle_at(&mut self, horizon: Nanos) -> Option<Nanos> {
        (self.link()).filter(|link| link.has_large_ring() && !link.is_leaving())?;
        self.poll_ring();
        let link = self.link()?;
        let idle_at = link.last_use() + IDLE;
        let has_backlog = idle_at <= horizon
            && (link.stream.inbound().unread() > BACKLOG
                || (link.stream.unread_by_peer())
                    .map_or(link.is_backlogged(), |unread| unread > BACKLOG as u64));
        Some(match has_backlog {
            true => horizon.saturating_add(IDLE / 2),
            false => idle_at,
        })
    }

    /// For the service thread. Returns when to ask again.
    pub(super) fn shed_if_idle(&mut self) -> Option<Nanos> {
        let now = clock::last_tick();
        let idle_at = self.idle_at(now)?;
        if idle_at <= now {
            self.shed(Reason::NotBusy);
        }
        Some(idle_at.max(now + BATCH))
    }

    pub(super) fn shed(&mut self, reason: Reason) {
        if let Some(link) = self.link() {
            link.is_shed = true;
        }
        if reason == Reason::NotBusy {
            self.log(Level::Info, format_args!("on TCP, because it is idle"));
        }
        self.start_hand_back(reason);
    }
}

impl Socket {
    /// Comes before a read or an `accept` that is left to the kernel, where no time-out of ours could
    /// end the sleep. While there are large rings to shed, it does the waiting instead. That is only
    /// for a process with one thread, where the fd cannot be closed meanwhile.
    #[cold]
    #[inline(never)]
    pub fn await_input(&self, is_accept: bool) -> Result<()> {
        let calls = &TIMED_CALLS[usize::from(is_accept)];
        if !sys::is_single_threaded() || calls.fetch_add(1, Relaxed) >= MOST_TIMED_CALLS {
            return Ok(());
        }
        let (shield, mut state) = (Shield::raise(), self.lock());
        let fd = state.fd();
        let would_sleep = state.is_listener == is_accept
            && !state.is_nonblocking()
            && state.receive_timeout() == Deadline::Never
            && tcp::queued(fd) == 0;
        drop(state);
        while would_sleep && has_large_rings() {
            let fds = &mut [watch(fd, PollFlags::IN)];
            if sleep(&shield, fds, before_wait(None), None).is_ok_and(|ready| ready > 0) {
                break;
            }
            time_left(&shield, &mut Deadline::Never, 0)?;
        }
        Ok(())
    }
}
