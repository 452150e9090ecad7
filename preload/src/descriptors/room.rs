//! Our own descriptors make room for the program's: when it comes near them, runs short, or wants
//! their numbers.
//!
//! [`HEADROOM`] numbers stay free below the lowest of ours. So the program gets the numbers that it
//! would on TCP, and whatever opens a file past the hooks finds room: libc, the loader, and we.

use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::{Errno, Result, fcntl_getfd};

use super::{TABLE, all_sets, all_sockets, is_private, untrack};
use crate::fd::private::{self, HEADROOM, STEP};
use crate::fd::tags;
use crate::limits;
use crate::runtime::clock::{self, MILLISECOND, Nanos};
use crate::runtime::local::local;
use crate::runtime::signals::{Shield, call};
use crate::runtime::{process, stack};
use crate::socket::{self, State};
use crate::stats::board;
use crate::stats::reason::Reason;
use crate::sys::{self, sandbox};

pub const SHORTAGE: Reason = Reason::Budget("descriptors");

/// The most that one call takes without our knowing beforehand.
const NEXT_CALL: RawFd = 4;
const UPGRADE_PAUSE: Nanos = 10 * MILLISECOND;

/// Until when no upgrade starts. It is only a hint, so forks and signals do it no harm.
static SHORT_UNTIL: AtomicU64 = AtomicU64::new(0);

/// Whether the program has just met its limit. An upgrade would borrow its last numbers for a moment.
pub fn is_short() -> bool {
    clock::now() < SHORT_UNTIL.load(Relaxed)
}

/// Fails unless an upgrade could have the descriptors that it needs. Connections often become busy
/// together, and listeners that took every number would leave none to answer or to make a call with.
pub fn check_upgrade(will_listen: bool) -> std::result::Result<(), Reason> {
    let count = if will_listen { 20 } else { 5 };
    private::has_spare(count).then_some(()).ok_or(SHORTAGE)
}

/// Runs a call that makes a descriptor at the lowest free number, and returns that number.
#[inline(always)]
pub fn with_room(call: impl Fn() -> Result<usize>) -> Result<RawFd> {
    let mut cleared = 0;
    loop {
        match call() {
            Err(Errno::MFILE) if clear_more(&mut cleared) => {}
            result => return result.map(|fd| fd as RawFd).inspect(|&fd| note_new(fd)),
        }
    }
}

/// The program has been given `fd`, which was the lowest free number.
#[inline(always)]
pub fn note_new(fd: RawFd) {
    if private::note_given(fd) {
        restore_headroom(fd);
    }
    if limits::is_among_last_fds(fd) {
        relay_in_time();
    }
}

#[cold]
fn relay_in_time() {
    slow_path(&mut limits::before_last_fds);
}

/// The program has put a descriptor at a number of its choice.
#[inline]
pub fn note_placed(fd: RawFd) {
    if fd < private::floor() {
        note_new(fd);
    }
}

/// The one way into the slow path, which keeps `errno`. libibverbs calls the hooks with our locks held.
#[cold]
#[inline(never)]
fn slow_path(work: &mut dyn FnMut()) {
    let holds_lock = Shield::is_raised() && !call::may_sleep() || local().holds_service.get();
    // A seccomp filter that kills has left us no descriptor, unless bytes were unread.
    let has_work = match sandbox::is_deadly() {
        true => private::within(0..RawFd::MAX).next().is_some(),
        false => tags::has_had_private(),
    };
    if has_work && !holds_lock {
        stack::run(|| process::owns_memory().then(work));
    }
}

#[cold]
fn restore_headroom(fd: RawFd) {
    slow_path(&mut || {
        // A step more than is needed spares most calls the search for the owners.
        let end = fd.saturating_add(HEADROOM + STEP).min(private::top());
        release(private::floor()..end, fd.saturating_add(NEXT_CALL));
    });
}

/// After `EMFILE`: frees the lowest of our numbers from `cleared` on, and moves that past them.
/// Returns whether the call should be made again.
#[cold]
pub fn clear_more(cleared: &mut RawFd) -> bool {
    let before = *cleared;
    slow_path(&mut || {
        // Those beyond a limit that has been lowered are in nobody's way.
        let top = private::top();
        if let Some(lowest) = private::within(before..top).next() {
            *cleared = (lowest + HEADROOM).min(top);
            release(lowest..*cleared, *cleared);
        } else if before != RawFd::MAX && !sys::is_single_threaded() {
            // Another thread may have a number for a moment, under one of these locks.
            SHORT_UNTIL.store(clock::now() + UPGRADE_PAUSE, Relaxed);
            drop(TABLE.lock());
            all_sockets().iter().for_each(|socket| socket.catch_up());
            drop(board::lock());
            private::await_closing(0..top);
            *cleared = RawFd::MAX;
        }
    });
    *cleared != before
}

/// Before a call that may make `count` descriptors, and cannot be made twice.
#[cold]
pub fn reserve(count: RawFd) {
    slow_path(&mut || {
        let (floor, top) = (private::floor(), private::top());
        if floor < top
            && let lacking @ 1.. = count - private::count_free_below(floor, count)
        {
            let end = (floor + lacking).min(top);
            release(floor..end, end);
        }
    });
}

/// Runs an `F_DUPFD`, which takes the first number from `lowest` on that the program does not have.
pub fn with_room_from(lowest: RawFd, call: impl Fn() -> Result<usize>) -> Result<RawFd> {
    if lowest < private::floor() - HEADROOM {
        return with_room(call);
    }
    slow_path(&mut || {
        let is_free = |&fd: &RawFd| is_private(fd) || fcntl_getfd(sys::borrow(fd)).is_err();
        if let Some(fd) = (lowest..private::top()).find(is_free) {
            release(fd..fd + 1, fd + 1);
        }
    });
    call().map(|fd| fd as RawFd).inspect(|&fd| note_placed(fd))
}

/// Closes all our descriptors. Connections may upgrade again later.
pub fn release_all() {
    slow_path(&mut || release(0..RawFd::MAX, RawFd::MAX));
}

/// Closes our descriptors in `numbers`, by making their owners fall back. A thread that sleeps on
/// one closes it as it wakes, and is waited for only if the number is below `needed`.
fn release(numbers: Range<RawFd>, needed: RawFd) {
    let is_held = || private::held_within(numbers.clone()).next().is_some();
    if is_held() {
        rsocket_sys::disposal::resume();
        let sockets = all_sockets();
        for socket in &sockets {
            let mut state = socket.lock();
            if state.doorbell().is_some_and(|fd| numbers.contains(&fd)) {
                state.give_way();
            }
        }
        let sets = all_sets();
        if !(sets.iter()).fold(true, |all, set| set.release_fds(&numbers) & all) {
            // Only the kernel can report unread bytes through a nest without descriptors of ours.
            socket::relay_unread_bytes(SHORTAGE);
        }
        // What is left has an owner that does not show its numbers.
        for is_owner in [State::is_searching, State::is_on_nic] {
            for socket in sockets.iter().rev().take_while(|_| is_held()) {
                let mut state = socket.lock();
                if is_owner(&state) {
                    state.give_way();
                }
            }
        }
        if is_held() {
            board::give_way();
        }
    }
    let needed = numbers.start..needed.min(numbers.end);
    if private::within(needed.clone()).next().is_some() {
        socket::finish_leaving();
    }
    private::await_closing(needed);
    private::note_released(numbers);
}

/// Frees one of our numbers for the program, which is about to `dup2` onto it.
pub fn surrender(fd: RawFd) -> Result<()> {
    for _ in 0..1000 {
        // A `vfork` child has its own copy of the descriptor to replace.
        if !is_private(fd) || !process::owns_memory() {
            return Ok(());
        }
        slow_path(&mut || release(fd..fd + 1, fd + 1));
        if is_private(fd) {
            // The service thread closes a NIC's descriptors.
            let pause = Duration::from_millis(1).try_into().unwrap_or_default();
            let _ = rustix::thread::nanosleep(&pause);
        }
    }
    Err(Errno::BUSY)
}

/// Closes the program's descriptors in a range, through `close`, and skips ours.
pub fn close_range(
    first: u32,
    last: u32,
    mut close: impl FnMut(u32, u32) -> Result<usize>,
) -> Result<usize> {
    let inside = |fd: &RawFd| (first..=last).contains(&(*fd as u32));
    let _closing: Vec<_> = tags::having(tags::TRACKED)
        .filter(inside)
        .filter_map(untrack)
        .collect();
    board::verify();
    let mut next = first;
    for private in tags::having(tags::PRIVATE)
        .filter(inside)
        .map(|fd| fd as u32)
    {
        if next < private {
            close(next, private - 1)?;
        }
        next = private + 1;
    }
    if next <= last {
        close(next, last)
    } else {
        Ok(0)
    }
}
