//! Resource limits under which a relay could not be started.
//!
//! A soft limit is raised for a moment when a relay needs that. A hard one cannot be, so unread ring
//! bytes go to a relay before it falls that far or the program takes its last fds, and no connection
//! upgrades while it could not have another.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

use libc::{CLONE_FILES, rlimit};
use rustix::io::{Errno, Result, fcntl_getfd};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rustix::process::Resource;

use crate::descriptors::{all_sockets, each_socket, room};
use crate::fd::tags;
use crate::runtime::clock::{self, MILLISECOND, SECOND};
use crate::runtime::signals::Shield;
use crate::runtime::{config, process, stack};
use crate::share::relay::reaper;
use crate::stats::reason::Reason;
use crate::sys::rlimit::{hard_limit, past_soft_limit, soft_limit};
use crate::sys::sleep::doze;
use crate::sys::{self, helper, sandbox};
use crate::{namespaces, socket};

/// What it takes to make a proxy socket, start its relay and fetch the socket from there.
const RELAY_FDS: usize = 12;
/// It leaves a relay enough after the program's next call or two.
const SPARE_FDS: usize = RELAY_FDS + 4;
/// With so few fds a relay takes only two or three connections, and a busy server that accepts
/// up to its limit must not be stalled by hundreds of forks.
const MOST_RELAYED_AHEAD: usize = 16;
const RELAY_BYTES: usize = 1 << 20;
/// A user who may have this many processes is taken to have some to spare.
const MANY_PROCESSES: u64 = 1024;
const REAPING_MILLISECONDS: u32 = 200;

const NO_PROCESSES: Reason = Reason::Budget("processes");
const NO_MEMORY: Reason = Reason::Budget("memory");

/// Until this time, no connection upgrades for lack of processes. A forked child inherits it with the limits.
static SHORT_UNTIL: AtomicU64 = AtomicU64::new(UNKNOWN);
const NOT_SHORT: u64 = 0;
const UNKNOWN: u64 = 1;
/// Whether the program has lowered its hard limit on fds or memory, or come near the first. A forked child inherits it.
static MAY_BE_TIGHT: AtomicBool = AtomicBool::new(false);
/// The first of the last fds under the hard limit, while there may be ring bytes that would need them.
static LAST_FDS: AtomicI32 = AtomicI32::new(RawFd::MAX);

/// Runs `attempt` in a helper process that has this limit. `false` if the helper cannot start.
fn succeeds_under(
    (resource, limit): (Resource, u64),
    mut attempt: impl FnMut(&mut helper::Stack) -> Result<()>,
) -> bool {
    let mut stack = helper::new_small_stack();
    let half = stack.len() / 2;
    let (stack, inner_stack) = stack.split_at_mut(half);
    let result = helper::run(stack, CLONE_FILES, || {
        helper::set_own_limit(resource, limit);
        attempt(inner_stack)
    });
    !matches!(result, Err(Errno::AGAIN | Errno::NOMEM))
}

/// Whether two more processes could start under this `RLIMIT_NPROC` and the pids cgroup.
fn has_two_processes(limit: u64) -> bool {
    let start_second = |stack: &mut _| helper::run(stack, CLONE_FILES, || Ok(()));
    succeeds_under((Resource::Nproc, limit), start_second)
}

fn map_relays_memory() -> Result<()> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: the mapping is new, and is never used.
    unsafe {
        let pages = mmap_anonymous(ptr::null_mut(), RELAY_BYTES, access, flags)?;
        munmap(pages, RELAY_BYTES)
    }
}

/// Whether a socket with this number could be replaced by a proxy socket under this `RLIMIT_NOFILE`, with fds to spare.
fn has_fds(socket: RawFd, limit: u64) -> bool {
    let limit = limit.min(RawFd::MAX as u64) as RawFd;
    let is_free = |&fd: &RawFd| fcntl_getfd(sys::borrow(fd)).is_err();
    socket < limit
        && (0..limit)
            .rev()
            .filter(is_free)
            .nth(SPARE_FDS - 1)
            .is_some()
}

fn first_of_last_fds(limit: u64) -> RawFd {
    limit.min(RawFd::MAX as u64) as RawFd - SPARE_FDS as RawFd
}

/// Whether the program, which has just been given `fd`, may soon leave too few for a relay.
#[inline(always)]
pub fn is_among_last_fds(fd: RawFd) -> bool {
    fd >= LAST_FDS.load(Relaxed)
}

/// Gives unread ring bytes to a relay while there are still fds to start one with.
pub fn before_last_fds() {
    if !may_have_rings() {
        return;
    }
    // The limit may have been raised, or the program may have chosen a high number.
    let most_fds = hard_limit(Resource::Nofile);
    if has_fds(0, most_fds) {
        return LAST_FDS.store(first_of_last_fds(most_fds), Relaxed);
    }
    MAY_BE_TIGHT.store(true, SeqCst);
    LAST_FDS.store(RawFd::MAX, Relaxed);
    each_socket(|state| state.give_way());
    let sockets = all_sockets().into_iter();
    let with_ring_bytes = sockets.filter(|socket| socket.lock().reads_ring()).count();
    if (1..=MOST_RELAYED_AHEAD).contains(&with_ring_bytes) {
        socket::relay_unread_bytes(room::SHORTAGE);
    }
}

/// Fails, with the reason, if bytes that are taken from the kernel now might find no relay later, or
/// one that takes the program's last process. It may start a helper, so check the namespaces first.
pub fn check_relay(socket: RawFd) -> std::result::Result<(), Reason> {
    let most_fds = hard_limit(Resource::Nofile);
    if MAY_BE_TIGHT.load(SeqCst) {
        if !has_fds(socket, most_fds) {
            return Err(room::SHORTAGE);
        }
        past_soft_limit(&mut map_relays_memory).map_err(|_| NO_MEMORY)?;
    }
    LAST_FDS.store(first_of_last_fds(most_fds), Relaxed);
    let until = SHORT_UNTIL.load(SeqCst);
    // Event loops often forbid themselves processes, and their sockets are of no use to stdio or a new program.
    if until == NOT_SHORT || sys::is_nonblocking(socket) {
        return Ok(());
    }
    if clock::now() >= until {
        let next = match has_two_processes(soft_limit(Resource::Nproc)) {
            true => NOT_SHORT,
            false => clock::now() + SECOND,
        };
        let _ = SHORT_UNTIL.compare_exchange(until, next, SeqCst, SeqCst);
    }
    match SHORT_UNTIL.load(SeqCst) {
        NOT_SHORT => Ok(()),
        _ => Err(NO_PROCESSES),
    }
}

/// Runs a call that starts a process or a thread. If `is_refused` says that it has met a limit, the
/// relays that can be spared end, and it is made again.
pub fn with_process<T: Copy>(start: impl Fn() -> T, is_refused: impl Fn(T) -> bool) -> T {
    let mut result = start();
    if is_refused(result) && stack::run(end_idle_relays) {
        // A relay counts until its parent has reaped it.
        for _ in 0..REAPING_MILLISECONDS {
            result = start();
            if !is_refused(result) {
                break;
            }
            doze(&mut [], Some(MILLISECOND));
            if reaper::may_have_relays() {
                reaper::sweep();
            }
        }
    }
    result
}

#[cold]
#[inline(never)]
fn end_idle_relays() -> bool {
    if !process::owns_memory() || !may_have_rings() {
        return false;
    }
    SHORT_UNTIL.store(clock::now() + SECOND, SeqCst);
    socket::recall_from_idle_relays()
}

/// Whether any connection may have ring bytes, now or before a limit has fallen.
fn may_have_rings() -> bool {
    !config::is_native()
        && tags::has_had_private()
        && !sandbox::may_kill()
        && !namespaces::are_children_elsewhere()
}

fn prepare_for(resource: Resource, new: rlimit) {
    let (soft, hard) = (new.rlim_cur, new.rlim_max);
    let falls_for_good = hard < hard_limit(resource);
    MAY_BE_TIGHT.fetch_or(falls_for_good && resource != Resource::Nproc, SeqCst);
    if resource == Resource::Nofile
        && LAST_FDS.load(Relaxed) != RawFd::MAX
        && process::owns_memory()
    {
        LAST_FDS.fetch_min(first_of_last_fds(hard), Relaxed);
    }
    let highest_socket = || tags::having(tags::SOCKET).last().unwrap_or(-1);
    let rules_out_relay = || match resource {
        Resource::Nofile => !has_fds(highest_socket(), hard),
        // One process is enough for a relay.
        Resource::Nproc => !has_two_processes(hard + 1),
        _ => !succeeds_under((resource, hard), |_| map_relays_memory()),
    };
    if falls_for_good && may_have_rings() && rules_out_relay() {
        socket::relay_unread_bytes(match resource {
            Resource::Nofile => room::SHORTAGE,
            Resource::Nproc => NO_PROCESSES,
            _ => NO_MEMORY,
        });
    } else if resource == Resource::Nproc
        && soft < soft_limit(resource)
        && may_have_rings()
        && !has_two_processes(soft)
    {
        // The last process stays the program's, unless a reader comes to need the bytes that are unread now.
        each_socket(|state| state.hand_back(NO_PROCESSES));
    }
}

/// Runs `prepare` and then `change`, with no upgrade in between, nor afterwards until the limits have been checked.
fn changing<T>(prepare: impl FnOnce(), change: impl FnOnce() -> T) -> T {
    if !config::is_on()
        || config::is_native()
        || sandbox::has_met_deadly_filter()
        || process::is_forking()
    {
        return change();
    }
    let _shield = Shield::raise();
    SHORT_UNTIL.store(clock::now() + SECOND, SeqCst);
    stack::run(prepare);
    let result = change();
    SHORT_UNTIL.store(UNKNOWN, SeqCst);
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
            socket::relay_unread_bytes(Reason::Interrupted("changed its user"));
        }
    };
    changing(prepare, change)
}
