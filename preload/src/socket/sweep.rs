//! Gives memory back: that of idle connections which have a large ring, and that of any connection
//! when the process holds more than its budget now allows.
//!
//! Such a connection falls back to TCP, which needs no help from the peer and is safe against a write
//! that is under way. The pages of both large rings are freed for both ends, and the connection
//! upgrades again when it is busy. There is no thread for this *sweep*, so the program's calls and
//! waits do it. No socket may be locked then.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::PollFlags;
use rustix::io::Result;
use rustix::net::sockopt::{Timeout, socket_acceptconn};

use super::blocking::time_left;
use crate::budget::sweep_timer::{self, DUE, IDLE_DUE, IDLE_TIME, NEVER};
use crate::budget::{self, has_large_rings};
use crate::connection::{KernelSocket, TcpFd, idle};
use crate::registry::table::each_connection;
use crate::runtime::clock::{self, Deadline, MILLISECOND, Nanos};
use crate::runtime::kernel_poll::{poll_entry, sleep};
use crate::runtime::signals::SignalGuard;
use crate::runtime::{process, stack};
use crate::sys;

/// A sweep stops after one slice of time, to keep an event loop going, but leaves nothing that is overdue.
const SLICE: Nanos = MILLISECOND;
const OVERDUE: Nanos = 750 * MILLISECOND;
/// How far the budget may shrink under what is held before connections pay for it.
const TOLERATED_PERCENT: usize = 25;
/// How many reads on plain TCP between two sweeps, and how many `accept`s, may pay the system calls
/// of [`await_input`].
const MAX_TIMED_CALLS: u32 = 256;

/// Those two counts. They are hints, so races and forks do no harm.
static TIMED_CALLS: [AtomicU32; 2] = [const { AtomicU32::new(0) }; 2];

/// Sweeps if the timer has run out. Returns whether it did.
#[inline(always)]
pub fn sweep_if_due() -> bool {
    sweep_timer::is_scheduled() && clock::last_tick() >= DUE.load(Relaxed) && sweep(0)
}

/// For a sleep whose caller polls everything again if it ends early. Returns the sleep's time-out.
#[inline]
pub fn before_wait(timeout: Option<Nanos>) -> Option<Nanos> {
    if sweep_if_due() {
        return Some(0);
    } else if !has_large_rings() {
        return timeout;
    }
    let until_due = DUE.load(Relaxed).saturating_sub(clock::last_tick());
    let until_sweep = until_due.clamp(SLICE, IDLE_TIME);
    Some(until_sweep.min(timeout.unwrap_or(NEVER)))
}

/// For a sleep that nothing but a signal ends. With one thread, no connection is used before it is
/// over, so the sweep comes now. With more, this returns true if the sleep must be made [in steps](before_wait).
#[inline(never)]
pub fn before_sleep(span: Nanos) -> bool {
    // A NIC's library may sleep under one of our locks.
    if SignalGuard::is_held() || clock::last_tick().saturating_add(span) < DUE.load(Relaxed) {
        return false;
    } else if sys::is_single_threaded() {
        sweep(span);
        return false;
    }
    sweep_if_due();
    span > idle::BATCH && has_large_rings()
}

/// Call this when a resource limit has changed.
pub fn review_budget() {
    budget::expire();
    if budget::has_connections() {
        sweep(0);
    }
}

/// Sweeps now. Connections count as idle if they will be in `ahead` from now.
#[cold]
#[inline(never)]
fn sweep(ahead: Nanos) -> bool {
    stack::run(|| {
        if !process::check_is_owner() {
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
        sweep_timer::schedule();
        true
    })
}

/// Returns when to sweep again.
fn shed_idle(horizon: Nanos, is_sliced: bool) -> Nanos {
    let (mut due, mut end_of_slice) = (NEVER, None);
    each_connection(|connection| {
        let Some(idle_at) = idle::poll_idle_time(connection, horizon) else {
            return;
        };
        let now = clock::now();
        if idle_at > horizon {
            due = due.min(idle_at.max(horizon.saturating_add(idle::BATCH)));
        } else if is_sliced
            && horizon - idle_at < OVERDUE
            && now > *end_of_slice.get_or_insert(now + SLICE)
        {
            due = due.min(now + SLICE);
        } else {
            idle::shed(connection);
        }
    });
    due
}

/// Makes connections fall back until the process is within its budget. Those with a large ring go first.
fn shed_excess() {
    for takes_small in [false, true] {
        each_connection(|connection| {
            let Some(reason) = budget::excess(0) else {
                return;
            };
            connection.poll_ring();
            if connection.link_is(|link| takes_small || link.has_large_ring())
                && connection.unread() <= idle::MAX_UNREAD
            {
                connection.shed_rings(reason);
            }
        });
    }
}

/// Comes before a read or an `accept` that is left to the kernel, where no time-out of ours could end
/// the sleep. While there are large rings to shed, this does the waiting instead. That is only for a
/// process with one thread, where `fd` cannot be closed meanwhile.
#[cold]
#[inline(never)]
pub fn await_input(fd: RawFd, is_accept: bool) -> Result<()> {
    let calls = &TIMED_CALLS[usize::from(is_accept)];
    if !sys::is_single_threaded() || calls.fetch_add(1, Relaxed) >= MAX_TIMED_CALLS {
        return Ok(());
    }
    let (signal_guard, socket) = (SignalGuard::new(), TcpFd(fd));
    let would_sleep = !socket.is_nonblocking()
        && socket.timeout(Timeout::Recv) == Deadline::Never
        && socket.queued() == 0
        && socket_acceptconn(sys::borrow(fd)) == Ok(is_accept);
    while would_sleep && has_large_rings() {
        let fds = &mut [poll_entry(fd, PollFlags::IN)];
        if sleep(&signal_guard, fds, before_wait(None), None).is_ok_and(|ready| ready > 0) {
            break;
        }
        time_left(&signal_guard, &mut Deadline::Never, 0)?;
    }
    Ok(())
}
