//! `rpoll` and `rselect`, which wait for rsockets and ordinary fds together.

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{c_int, c_ulong, fd_set, nfds_t, pollfd, timeval};
use rsocket_core::engine::api::{PollEntry, PollSource, poll_entries};
use rsocket_core::engine::native::{Error, Result};
use rsocket_core::engine::wait::select::{SET_EVENTS, WORD_BITS};
use rsocket_sys::clock::Deadline;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::arguments::items_mut;
use crate::boundary::waiting_call;
use crate::table::{self, Object, TableEntry};

/// `found` is what the table has for `fd`, which is not negative.
pub fn source(fd: RawFd, found: &TableEntry) -> Result<PollSource<'_>> {
    match found.object() {
        Some(Object::Socket(socket)) => Ok(PollSource::Socket(&socket.handle)),
        Some(Object::Set(_)) => {
            let cause = "only repoll_wait can wait for a repoll set";
            Err(Error::caused(Errno::INVAL, cause))
        }
        // SAFETY: the fd goes only to the kernel's `poll` or `epoll_ctl`, which answer for one that is not open.
        None => Ok(PollSource::Descriptor(unsafe {
            BorrowedFd::borrow_raw(fd)
        })),
    }
}

fn wait(fds: &mut [pollfd], deadline: Deadline) -> Result<usize> {
    let wanted = || fds.iter().filter(|entry| entry.fd >= 0);
    let objects: Vec<_> = wanted().map(|entry| table::find(entry.fd)).collect();
    let mut entries = Vec::with_capacity(objects.len());
    for (entry, object) in wanted().zip(&objects) {
        let interest = PollFlags::from_bits_retain(entry.events as u16);
        entries.push(PollEntry::new(source(entry.fd, object)?, interest));
    }
    let count = poll_entries(&mut entries, deadline)?;
    fds.iter_mut().for_each(|entry| entry.revents = 0);
    for (entry, answer) in fds.iter_mut().filter(|entry| entry.fd >= 0).zip(&entries) {
        entry.revents = answer.ready.bits() as i16;
    }
    Ok(count)
}

/// How many descriptors the process may have, if that is fewer than `count`.
fn limit_below(count: usize) -> Option<usize> {
    // A short list is not worth a system call.
    let limit = (count > libc::FD_SETSIZE).then(|| getrlimit(Resource::Nofile).current)??;
    usize::try_from(limit).ok().filter(|&limit| limit < count)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rpoll(fds: *mut pollfd, count: nfds_t, milliseconds: c_int) -> c_int {
    waiting_call("rpoll", || {
        if limit_below(count as usize).is_some() {
            return Err(Errno::INVAL.into());
        }
        // SAFETY: the caller's promise.
        let fds = unsafe { items_mut(fds, count as usize) }?;
        Ok(wait(fds, Deadline::from_millis(milliseconds))? as c_int)
    })
}

/// Cuts `limit` to the size of the process's fd table, as the kernel does. Programs that give
/// `getdtablesize()` with a plain `fd_set` rely on that.
fn within_table(limit: usize) -> usize {
    /// A table never shrinks. A forked child starts with its parent's figure.
    static KNOWN_SIZE: AtomicUsize = AtomicUsize::new(libc::FD_SETSIZE);
    if limit <= KNOWN_SIZE.load(Relaxed) {
        return limit;
    }
    let size = table_size().inspect(|&size| _ = KNOWN_SIZE.fetch_max(size, Relaxed));
    (size.or_else(|| limit_below(limit))).map_or(limit, |size| size.min(limit))
}

fn table_size() -> Option<usize> {
    let status = std::fs::read("/proc/thread-self/status").ok()?;
    let status = String::from_utf8_lossy(&status);
    let size = status.lines().find_map(|line| line.strip_prefix("FDSize:"));
    size?.trim().parse().ok()
}

/// The descriptors below `limit` that are in any of the sets. Each set is empty or long enough.
fn to_poll_fds(sets: &[Vec<c_ulong>; 3], limit: usize) -> Vec<pollfd> {
    let entry = |fd: usize| {
        let has = |set: &[c_ulong]| {
            (set.get(fd / WORD_BITS)).is_some_and(|word| word >> (fd % WORD_BITS) & 1 != 0)
        };
        let asked = sets.iter().zip(SET_EVENTS).filter(|(set, _)| has(set));
        let events = asked.fold(0, |events, (_, (event, _))| events | event);
        (events != 0).then_some(pollfd {
            fd: fd as RawFd,
            events,
            revents: 0,
        })
    };
    (0..limit).filter_map(entry).collect()
}

/// Leaves only the ready descriptors in the sets, and returns how many bits that is.
fn select(sets: &mut [Vec<c_ulong>; 3], limit: usize, deadline: Deadline) -> Result<c_int> {
    let mut fds = to_poll_fds(sets, limit);
    sets.iter_mut().for_each(|set| set.fill(0));
    loop {
        let (woken, mut count) = (wait(&mut fds, deadline)?, 0);
        for entry in &fds {
            if entry.revents & libc::POLLNVAL != 0 {
                return Err(Errno::BADF.into());
            }
            for (set, (asked, answers)) in sets.iter_mut().zip(SET_EVENTS) {
                if entry.events & asked != 0 && entry.revents & answers != 0 {
                    set[entry.fd as usize / WORD_BITS] |= 1 << (entry.fd as usize % WORD_BITS);
                    count += 1;
                }
            }
        }
        if count > 0 || woken == 0 {
            return Ok(count);
        }
        // These have a hang-up that their sets do not report, which would end every wait at once.
        fds.retain(|entry| entry.revents == 0);
    }
}

fn to_deadline(timeout: &timeval) -> Result<Deadline> {
    let part = |number| u64::try_from(number).map_err(|_| Errno::INVAL);
    let span = Duration::from_secs(part(timeout.tv_sec)?)
        .saturating_add(Duration::from_micros(part(timeout.tv_usec)?));
    Ok(Deadline::from_duration(Some(span)))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rselect(
    limit: c_int,
    reading: *mut fd_set,
    writing: *mut fd_set,
    urgent: *mut fd_set,
    timeout: *mut timeval,
) -> c_int {
    waiting_call("rselect", || {
        let limit = usize::try_from(limit).map_err(|_| Errno::INVAL)?;
        let limit = within_table(limit);
        // SAFETY: the caller's promise. One set is borrowed at a time, since two may be the same.
        let words = |set: *mut fd_set| unsafe {
            items_mut(set.cast::<c_ulong>(), limit.div_ceil(WORD_BITS)).unwrap_or_default()
        };
        // SAFETY: the caller's promise.
        let timeout = unsafe { timeout.as_mut() };
        let mut deadline = (timeout.as_deref()).map_or(Ok(Deadline::Never), to_deadline)?;
        // This starts the count, which several waits may share.
        deadline.left();

        let places = [reading, writing, urgent];
        let mut sets = places.map(|set| words(set).to_vec());
        let count = select(&mut sets, limit, deadline);
        if let (Some(timeout), Some(left)) = (timeout, deadline.left().map(Duration::from_nanos)) {
            (timeout.tv_sec, timeout.tv_usec) = (left.as_secs() as _, left.subsec_micros() as _);
        }
        for (place, set) in places.into_iter().zip(sets).filter(|_| count.is_ok()) {
            words(place).copy_from_slice(&set);
        }
        count
    })
}
