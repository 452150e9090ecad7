//! Closes the library's private fds when the program comes near them, runs out of fds, or asks for one of
//! them by `dup2`. The connections that own them fall back to TCP, and may upgrade again later.
//!
//! Private fds sit at the top of the range, and [`HEADROOM`] fds stay free below them. The program therefore
//! gets the same fds as without the library, and code that opens a file past the hooks still finds one.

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

/// Runs a call that opens the lowest free fd, and retries it if private fds caused `EMFILE`.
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

/// Records that the program has opened `fd`, which was the lowest free one.
#[inline(always)]
pub fn note_new(fd: RawFd) {
    if private::note_new_program_fd(fd) {
        restore_headroom(fd);
    }
    if is_among_last_fds(fd) {
        slow_path(&mut limits::before_last_fds);
    }
}

/// Records that the program has opened `fd`, which it chose itself.
#[inline]
pub fn note_placed(fd: RawFd) {
    if fd < private::floor() {
        note_new(fd);
    }
}

/// Runs `work` on the library's stack, keeping `errno`. Skips it under one of our locks, where libibverbs may
/// be calling the hooks.
#[cold]
#[inline(never)]
fn slow_path(work: &mut dyn FnMut()) {
    let holds_lock = SignalGuard::is_held() && !call::may_sleep() || local().holds_service.get();
    // Under a seccomp filter that kills, the only private fds left are for unread bytes.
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
        // Freeing a step more than is needed spares most calls the search for the owners.
        let end = fd.saturating_add(HEADROOM + STEP).min(private::top());
        release(private::floor()..end, fd.saturating_add(NEXT_CALL));
    });
}

/// Handles `EMFILE`: closes the lowest private fds from `cleared` on, and moves `cleared` past them. Returns
/// whether the call should be made again.
#[cold]
pub fn clear_more(cleared: &mut RawFd) -> bool {
    let before = *cleared;
    slow_path(&mut || {
        // Private fds above a lowered limit are in nobody's way.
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

/// Makes room for a call that may open `count` fds, and cannot be retried.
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

/// Runs an `F_DUPFD`, which must get the first fd from `lowest` on that the program does not have.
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

/// Closes all private fds. Connections may upgrade again later.
pub fn release_all() {
    slow_path(&mut || release(0..RawFd::MAX, RawFd::MAX));
}

/// Closes the private fds in `fds`, by making their owners fall back. A thread that sleeps on one closes it
/// as it wakes, and is waited for only if the fd is below `needed`.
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
        // The fds that are left belong to a search for a peer or to a NIC, neither of which lists its fds.
        let sockets = table::all_sockets();
        for may_own in [TcpConnection::is_searching, TcpConnection::is_on_nic] {
            for socket in table::tcp_only(&sockets).rev().take_while(|_| is_held()) {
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

/// Closes the private fd `fd`, if it is one, because the program is about to `dup2` onto it.
pub fn vacate(fd: RawFd) -> Result<()> {
    for _ in 0..1000 {
        // A `vfork` child has its own copy of the fd to replace.
        if !is_private(fd) || !process::check_is_owner() {
            return Ok(());
        }
        slow_path(&mut || release(fd..fd + 1, fd + 1));
        if is_private(fd) {
            // The service thread closes a NIC's fds.
            let pause = Duration::from_millis(1).try_into().unwrap_or_default();
            let _ = rustix::thread::nanosleep(&pause);
        }
    }
    Err(Errno::BUSY)
}

/// Closes the program's fds in a range, through `close`, and skips the private ones.
pub fn close_range(
    first: u32,
    last: u32,
    mut close: impl FnMut(u32, u32) -> Result<usize>,
) -> Result<usize> {
    let inside = |fd: &RawFd| (first..=last).contains(&(*fd as u32));
    let tracked = tags::fds_with(tags::TRACKED).filter(inside);
    let _guards: Vec<_> = tracked.filter_map(untrack).collect();
    board::verify();
    let mut next = first;
    for private in tags::fds_with(tags::PRIVATE).filter(inside) {
        let private = private as u32;
        if next < private {
            close(next, private - 1)?;
        }
        next = private + 1;
    }
    if next > last {
        return Ok(0);
    }
    close(next, last)
}
