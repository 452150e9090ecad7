//! The library's own fds make room for the program's: when it comes near them, runs short, or wants
//! their numbers. Their owners fall back to TCP, and may upgrade again later.
//!
//! Ours sit at the top of the range, and [`HEADROOM`] numbers stay free below them. So the program gets
//! the numbers that it would on TCP, and whatever opens a file past the hooks finds room: libc, the loader, and we.

use std::ops::Range;
use std::os::fd::RawFd;
use std::time::Duration;

use rustix::io::{Errno, Result, fcntl_getfd};

use super::fds::{is_private, untrack};
use super::limits;
use crate::eligibility::limits::{is_among_last_fds, note_out_of_fds};
use crate::epoll::sets;
use crate::fd::private::{self, HEADROOM, STEP};
use crate::fd::tags;
use crate::registry::table::{self, TABLE, each_connection};
use crate::registry::{TcpConnection, nic_service};
use crate::runtime::local::local;
use crate::runtime::signals::{SignalGuard, call};
use crate::runtime::{process, sandbox, stack};
use crate::stats::board;
use crate::sys;

/// The most fds that one call makes without our knowing beforehand.
const NEXT_CALL: RawFd = 4;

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
    if private::note_new_program_fd(fd) {
        restore_headroom(fd);
    }
    if is_among_last_fds(fd) {
        relay_before_last_fds();
    }
}

#[cold]
fn relay_before_last_fds() {
    slow_path(&mut limits::before_last_fds);
}

/// The program has put a descriptor at a number of its choice.
#[inline]
pub fn note_placed(fd: RawFd) {
    if fd < private::floor() {
        note_new(fd);
    }
}

/// Runs `work` on our own stack, keeping `errno`. It does nothing under one of our locks, where
/// libibverbs may be calling the hooks.
#[cold]
#[inline(never)]
fn slow_path(work: &mut dyn FnMut()) {
    let holds_lock = SignalGuard::is_held() && !call::may_sleep() || local().holds_service.get();
    // A seccomp filter that kills has left us no descriptor, unless bytes were unread.
    let has_work = match sandbox::has_kill_filter() {
        true => private::within(0..RawFd::MAX).next().is_some(),
        false => tags::has_had_private(),
    };
    if has_work && !holds_lock {
        stack::run(|| process::check_is_owner().then(work));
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
            // Another thread may have an fd of ours open for a moment, under one of these locks.
            note_out_of_fds();
            drop(TABLE.lock());
            table::all_sockets()
                .iter()
                .for_each(|socket| socket.take_proxy());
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

/// Closes our descriptors in `fds`, by making their owners fall back. A thread that sleeps on
/// one closes it as it wakes, and is waited for only if the number is below `needed`.
fn release(fds: Range<RawFd>, needed: RawFd) {
    let is_held = || private::releasable_within(fds.clone()).next().is_some();
    if is_held() {
        rsocket_sys::deferred_close::resume();
        each_connection(|connection| {
            if connection.doorbell().is_some_and(|fd| fds.contains(&fd)) {
                connection.release_private_fds();
            }
        });
        table::all_sets()
            .iter()
            .for_each(|set| sets::release_private_fds(&set.kernel, &fds));
        // What is left belongs to a search or a NIC, which do not show their fds.
        let sockets = table::all_sockets();
        for may_own in [TcpConnection::is_searching, TcpConnection::is_on_nic] {
            for socket in sockets
                .iter()
                .rev()
                .take_while(|_| is_held())
                .filter_map(|socket| socket.tcp())
            {
                let mut connection = socket.lock_and_take_proxy();
                if may_own(&connection) {
                    connection.release_private_fds();
                }
            }
        }
        if is_held() {
            board::release_fd();
        }
    }
    let needed = fds.start..needed.min(fds.end);
    if private::within(needed.clone()).next().is_some() {
        nic_service::finish_leaving();
    }
    private::await_closing(needed);
    private::note_released(fds);
}

/// Frees one of our numbers for the program, which is about to `dup2` onto it.
pub fn vacate(fd: RawFd) -> Result<()> {
    for _ in 0..1000 {
        // A `vfork` child has its own copy of the descriptor to replace.
        if !is_private(fd) || !process::check_is_owner() {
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
    let _guards: Vec<_> = tags::fds_with(tags::TRACKED)
        .filter(inside)
        .filter_map(untrack)
        .collect();
    board::verify();
    let mut next = first;
    for private in tags::fds_with(tags::PRIVATE)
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
