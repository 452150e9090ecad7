//! Prepares for calls that lower a resource limit or reach one, after which a relay could not be started.
//!
//! A relay is the helper process that delivers unread ring bytes to a reader that no hook sees. One is
//! started early, before a hard limit falls too far or the program takes its last fds.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use libc::rlimit;
use rustix::process::Resource;

use super::all_sockets::{recall_from_idle_relays, relay_unread_bytes};
use crate::eligibility::limits::{
    LAST_FDS, MAY_BE_TIGHT, NO_MEMORY, NO_PROCESSES, NO_PROCESSES_UNTIL, UNKNOWN,
    first_of_last_fds, has_fds_for_relay, has_two_processes, probe_relay_memory, succeeds_under,
};
use crate::eligibility::namespaces;
use crate::fd::tags;
use crate::registry::table::each_connection;
use crate::runtime::clock::{self, MILLISECOND, SECOND};
use crate::runtime::kernel_poll::poll_timeout;
use crate::runtime::signals::SignalGuard;
use crate::runtime::{config, process, sandbox, stack};
use crate::share::relay::reaper;
use crate::stats::reason::Reason;
use crate::sys::rlimit::{hard_limit, soft_limit};

/// With so few fds a relay takes only two or three connections, and a busy server that accepts
/// up to its limit must not be stalled by hundreds of forks.
const MOST_RELAYED_AHEAD: usize = 16;
/// A user who may have this many processes is taken to have some to spare.
const MANY_PROCESSES: u64 = 1024;
const REAPING_MILLISECONDS: u32 = 200;

/// Gives unread ring bytes to a relay while there are still fds to start one with.
pub fn before_last_fds() {
    if !may_have_rings() {
        return;
    }
    // Fds may not be short after all: the limit may have been raised, or the program may have chosen a high fd.
    let most_fds = hard_limit(Resource::Nofile);
    if has_fds_for_relay(0, most_fds) {
        return LAST_FDS.store(first_of_last_fds(most_fds), Relaxed);
    }
    MAY_BE_TIGHT.store(true, SeqCst);
    LAST_FDS.store(RawFd::MAX, Relaxed);
    let mut with_ring_bytes = 0;
    each_connection(|connection| {
        connection.release_private_fds();
        with_ring_bytes += usize::from(connection.reads_ring());
    });
    if (1..=MOST_RELAYED_AHEAD).contains(&with_ring_bytes) {
        relay_unread_bytes(Reason::NO_FDS);
    }
}

/// Runs a call that starts a process or a thread. If `is_refused` says that it has met a limit, the
/// relays that can be spared end, and it is made again.
pub fn retry_without_relays<T: Copy>(start: impl Fn() -> T, is_refused: impl Fn(T) -> bool) -> T {
    let mut result = start();
    if is_refused(result) && stack::run(end_idle_relays) {
        // A relay counts against the limit until its parent has reaped it.
        for _ in 0..REAPING_MILLISECONDS {
            result = start();
            if !is_refused(result) {
                break;
            }
            poll_timeout(&mut [], Some(MILLISECOND));
            if reaper::may_have_relays() {
                reaper::reap_ended();
            }
        }
    }
    result
}

#[cold]
#[inline(never)]
fn end_idle_relays() -> bool {
    if !process::check_is_owner() || !may_have_rings() {
        return false;
    }
    NO_PROCESSES_UNTIL.store(clock::now() + SECOND, SeqCst);
    recall_from_idle_relays()
}

/// Whether any connection may have ring bytes, now or before a limit has fallen.
fn may_have_rings() -> bool {
    !config::is_native()
        && tags::has_had_private()
        && !sandbox::probe_for_kill_filter()
        && !namespaces::are_children_elsewhere()
}

fn prepare_for(resource: Resource, new: rlimit) {
    let (soft, hard) = (new.rlim_cur, new.rlim_max);
    let falls_for_good = hard < hard_limit(resource);
    MAY_BE_TIGHT.fetch_or(falls_for_good && resource != Resource::Nproc, SeqCst);
    let is_watching_fds = resource == Resource::Nofile && LAST_FDS.load(Relaxed) != RawFd::MAX;
    if is_watching_fds && process::check_is_owner() {
        LAST_FDS.fetch_min(first_of_last_fds(hard), Relaxed);
    }
    let highest_socket = || tags::fds_with(tags::SOCKET).last().unwrap_or(-1);
    let rules_out_relay = || match resource {
        Resource::Nofile => !has_fds_for_relay(highest_socket(), hard),
        // One process is enough for a relay.
        Resource::Nproc => !has_two_processes(hard + 1),
        _ => !succeeds_under((resource, hard), |_| probe_relay_memory()),
    };
    let lowers_processes = || resource == Resource::Nproc && soft < soft_limit(resource);
    if falls_for_good && may_have_rings() && rules_out_relay() {
        relay_unread_bytes(match resource {
            Resource::Nofile => Reason::NO_FDS,
            Resource::Nproc => NO_PROCESSES,
            _ => NO_MEMORY,
        });
    } else if lowers_processes() && may_have_rings() && !has_two_processes(soft) {
        // No relay starts yet: the last process slot stays the program's, unless a reader comes to need the
        // unread bytes.
        each_connection(|connection| connection.fall_back(NO_PROCESSES));
    }
}

/// Runs `prepare` and then `change`, with no upgrade in between, nor afterwards until the limits have been checked.
fn changing<T>(prepare: impl FnOnce(), change: impl FnOnce() -> T) -> T {
    let may_upgrade = config::is_on() && !config::is_native();
    if !may_upgrade || sandbox::may_have_kill_filter() || process::is_forking() {
        return change();
    }
    let _signal_guard = SignalGuard::new();
    NO_PROCESSES_UNTIL.store(clock::now() + SECOND, SeqCst);
    stack::run(prepare);
    let result = change();
    NO_PROCESSES_UNTIL.store(UNKNOWN, SeqCst);
    result
}

/// Runs a call that sets one of this process's limits.
pub fn setting<T>(resource: u32, new: rlimit, set: impl FnOnce() -> T) -> T {
    let resource = match resource {
        libc::RLIMIT_NPROC => Resource::Nproc,
        libc::RLIMIT_NOFILE => Resource::Nofile,
        libc::RLIMIT_AS => Resource::As,
        libc::RLIMIT_DATA => Resource::Data,
        _ => return set(),
    };
    changing(|| prepare_for(resource, new), set)
}

/// Runs a call that may change the real user, whose other processes then count against `RLIMIT_NPROC`.
pub fn changing_user<T>(change: impl FnOnce() -> T) -> T {
    let prepare = || {
        if may_have_rings() && soft_limit(Resource::Nproc) < MANY_PROCESSES {
            relay_unread_bytes(Reason::Interrupted("changed its user"));
        }
    };
    changing(prepare, change)
}
