//! Our own descriptors give way to the program's: when it runs short, or wants their numbers.

use super::{all_sets, all_sockets, is_private, private, tags, untrack};
use crate::runtime::local::local;
use crate::{board, process};
use rsocket_verbs::disposal;
use rustix::io::{Errno, Result};
use std::os::fd::RawFd;
use std::time::Duration;

/// Runs a call that makes a descriptor. If ours have left it none, or few, they give way.
pub fn with_room(call: impl Fn() -> Result<usize>) -> Result<RawFd> {
    match call() {
        Err(Errno::MFILE) if tags::having(tags::PRIVATE).next().is_some() => {
            give_way();
            call()
        }
        other => other,
    }
    .map(|fd| fd as RawFd)
    .inspect(|&fd| {
        if private::is_crowded_by(fd) {
            give_way();
        }
    })
}

/// Closes all our descriptors, by handing every connection back. They may upgrade again later.
pub fn give_way() {
    // The service thread gets here through libibverbs, and may hold a socket's lock.
    if !process::owns_memory() || local().holds_service.get() {
        return;
    }
    private::note_vacated();
    let waiting = disposal::waiting();
    disposal::resume();
    for socket in all_sockets() {
        socket.lock().give_way();
    }
    all_sets().iter().for_each(|set| set.close_waker());
    board::give_way();
    // With no number free, a link cannot be searched for a peer's descriptors, so a thread closes it.
    for _ in 0..50 {
        if disposal::waiting() <= waiting {
            break;
        }
        pause();
    }
}

fn pause() {
    let _ = rustix::thread::nanosleep(&Duration::from_millis(1).try_into().unwrap_or_default());
}

/// Frees one of our numbers for the program, which is about to `dup2` onto it.
pub fn surrender(fd: RawFd) -> Result<()> {
    for _ in 0..1000 {
        // A `vfork` child has its own copy of the descriptor to replace.
        if !is_private(fd) || !process::owns_memory() {
            return Ok(());
        }
        give_way();
        if is_private(fd) {
            // A thread that slept on it has been woken, and has yet to let go.
            pause();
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
