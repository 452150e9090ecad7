//! Whether the process's resource limits leave room for an upgrade, and for a *relay*: the helper
//! process that delivers unread ring bytes to a reader that no hook follows.
//!
//! A soft limit is raised for a moment when a relay needs that, so only the hard limits matter here.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

use libc::CLONE_FILES;
use rustix::io::{Errno, Result, fcntl_getfd};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rustix::process::Resource;

use crate::fd::private;
use crate::runtime::clock::{self, MILLISECOND, SECOND};
use crate::runtime::soft_limit::past_soft_limit;
use crate::stats::reason::Reason;
use crate::sys::rlimit::{hard_limit, soft_limit};
use crate::sys::{self, subprocess};

/// The fds needed to start a relay, and to make and fetch the proxy socket that replaces the real one.
const RELAY_FDS: usize = 12;
/// The fds to keep free, so that a relay still has enough after the program's next call or two.
const SPARE_FDS: usize = RELAY_FDS + 4;
const RELAY_BYTES: usize = 1 << 20;

pub const NO_PROCESSES: Reason = Reason::Budget("processes");
pub const NO_MEMORY: Reason = Reason::Budget("memory");

/// Until this time, no connection upgrades for lack of processes. A forked child inherits it with the limits.
pub static NO_PROCESSES_UNTIL: AtomicU64 = AtomicU64::new(UNKNOWN);
/// Two values of [`NO_PROCESSES_UNTIL`] that are no times: there are enough processes, or nobody has checked.
const NOT_SHORT: u64 = 0;
pub const UNKNOWN: u64 = 1;
/// Until this time, no upgrade starts for lack of fds. It is only a hint, so forks and signals do no harm.
static NO_FDS_UNTIL: AtomicU64 = AtomicU64::new(0);
/// Whether the program has lowered its hard limit on fds or memory, or come near the first. A forked child inherits it.
pub static MAY_BE_TIGHT: AtomicBool = AtomicBool::new(false);
/// The lowest of the [`SPARE_FDS`] just under the hard limit, while ring bytes may need a relay.
pub static LAST_FDS: AtomicI32 = AtomicI32::new(RawFd::MAX);

/// Runs `attempt` in a helper process that has this limit. `false` if the helper cannot start.
pub fn succeeds_under(
    (resource, limit): (Resource, u64),
    mut attempt: impl FnMut(&mut subprocess::ChildStack) -> Result<()>,
) -> bool {
    let mut stack = subprocess::new_small_stack();
    let half = stack.len() / 2;
    let (stack, inner_stack) = stack.split_at_mut(half);
    let result = subprocess::run(stack, CLONE_FILES, || {
        subprocess::set_own_limit(resource, limit);
        attempt(inner_stack)
    });
    !matches!(result, Err(Errno::AGAIN | Errno::NOMEM))
}

/// Whether two more processes could start under this `RLIMIT_NPROC` and the pids cgroup.
pub fn has_two_processes(limit: u64) -> bool {
    let start_second = |stack: &mut _| subprocess::run(stack, CLONE_FILES, || Ok(()));
    succeeds_under((Resource::Nproc, limit), start_second)
}

/// Maps and unmaps as much memory as a relay needs, to see whether the limits allow it.
pub fn probe_relay_memory() -> Result<()> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: the mapping is new, and is never used.
    unsafe {
        let pages = mmap_anonymous(ptr::null_mut(), RELAY_BYTES, access, flags)?;
        munmap(pages, RELAY_BYTES)
    }
}

/// Whether `socket` could be replaced by a proxy socket under this `RLIMIT_NOFILE`, with fds to spare.
pub fn has_fds_for_relay(socket: RawFd, limit: u64) -> bool {
    let limit = limit.min(RawFd::MAX as u64) as RawFd;
    let is_free = |&fd: &RawFd| fcntl_getfd(sys::borrow(fd)).is_err();
    let mut free_fds = (0..limit).rev().filter(is_free);
    socket < limit && free_fds.nth(SPARE_FDS - 1).is_some()
}

pub fn first_of_last_fds(limit: u64) -> RawFd {
    limit.min(RawFd::MAX as u64) as RawFd - SPARE_FDS as RawFd
}

/// Whether the program, which has just been given `fd`, may soon leave too few for a relay.
#[inline(always)]
pub fn is_among_last_fds(fd: RawFd) -> bool {
    fd >= LAST_FDS.load(Relaxed)
}

/// Fails if a later relay could not start, or would take the program's last process.
/// The check may start a helper process, so check the namespaces first.
pub fn check_relay(socket: RawFd) -> std::result::Result<(), Reason> {
    let most_fds = hard_limit(Resource::Nofile);
    if MAY_BE_TIGHT.load(SeqCst) {
        if !has_fds_for_relay(socket, most_fds) {
            return Err(Reason::NO_FDS);
        }
        past_soft_limit(&mut probe_relay_memory).map_err(|_| NO_MEMORY)?;
    }
    LAST_FDS.store(first_of_last_fds(most_fds), Relaxed);
    let until = NO_PROCESSES_UNTIL.load(SeqCst);
    // Event loops often forbid themselves processes, and their sockets are of no use to stdio or a new program.
    if until == NOT_SHORT || sys::is_nonblocking(socket) {
        return Ok(());
    }
    if clock::now() >= until {
        let next = match has_two_processes(soft_limit(Resource::Nproc)) {
            true => NOT_SHORT,
            false => clock::now() + SECOND,
        };
        let _ = NO_PROCESSES_UNTIL.compare_exchange(until, next, SeqCst, SeqCst);
    }
    match NO_PROCESSES_UNTIL.load(SeqCst) {
        NOT_SHORT => Ok(()),
        _ => Err(NO_PROCESSES),
    }
}

/// Pauses upgrades when the program has met its limit on fds, since they would borrow its last ones.
pub fn note_out_of_fds() {
    NO_FDS_UNTIL.store(clock::now() + 10 * MILLISECOND, Relaxed);
}

pub fn is_out_of_fds() -> bool {
    clock::now() < NO_FDS_UNTIL.load(Relaxed)
}

/// Fails unless an upgrade could have the fds that it needs. Connections often become busy together,
/// and if each listened for its peer with the last fds, none could accept or connect.
pub fn check_spare_fds(will_listen: bool) -> std::result::Result<(), Reason> {
    let count = if will_listen { 20 } else { 5 };
    let has_spare = private::probe_spare(count);
    has_spare.then_some(()).ok_or(Reason::NO_FDS)
}
