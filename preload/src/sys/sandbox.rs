//! Finds out whether a seccomp filter denies a system call that the rings cannot do without.
//!
//! A call that fails during an upgrade only leaves the connection on TCP. These would fail unseen,
//! and lose a wake-up, a byte or the reason.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize};

use libc::c_long;
use rsocket::status::Flag;
use rustix::io::Errno;

use super::{errno, inherited_filter};
use crate::runtime::{config, log, real};

/// A call that does nothing: its name, number, second and third arguments, and error. Its first
/// argument is no descriptor, and the others are zero.
type Probe = (&'static str, c_long, [usize; 2], Option<Errno>);

const NO_FILE: Option<Errno> = Some(Errno::BADF);
const TCP_INFO: [usize; 2] = [libc::IPPROTO_TCP as usize, libc::TCP_INFO as usize];
const LINGER: [usize; 2] = [libc::SOL_SOCKET as usize, libc::SO_LINGER as usize];

const PROBES: [Probe; 17] = [
    ("ppoll", libc::SYS_ppoll, [1, 0], Some(Errno::FAULT)),
    ("sendto", libc::SYS_sendto, [0; 2], NO_FILE),
    ("sendmsg", libc::SYS_sendmsg, [0; 2], NO_FILE),
    ("recvfrom", libc::SYS_recvfrom, [0; 2], NO_FILE),
    ("recvmsg", libc::SYS_recvmsg, [0; 2], NO_FILE),
    (
        "ioctl",
        libc::SYS_ioctl,
        [libc::FIONREAD as usize, 0],
        NO_FILE,
    ),
    (
        "fcntl",
        libc::SYS_fcntl,
        [libc::F_GETFL as usize, 0],
        NO_FILE,
    ),
    ("getsockopt", libc::SYS_getsockopt, TCP_INFO, NO_FILE),
    ("setsockopt", libc::SYS_setsockopt, LINGER, NO_FILE),
    ("connect", libc::SYS_connect, [0; 2], NO_FILE),
    ("shutdown", libc::SYS_shutdown, [0; 2], NO_FILE),
    ("getsockname", libc::SYS_getsockname, [0; 2], NO_FILE),
    ("getpeername", libc::SYS_getpeername, [0; 2], NO_FILE),
    ("fstat", libc::SYS_fstat, [0; 2], NO_FILE),
    ("epoll_pwait", libc::SYS_epoll_pwait, [0, 1], NO_FILE),
    ("sched_yield", libc::SYS_sched_yield, [0; 2], None),
    ("getpid", libc::SYS_getpid, [0; 2], None),
];

/// The index of a probe that failed, or one of the values below. A filter is never lifted.
static VERDICT: AtomicIsize = AtomicIsize::new(UNKNOWN);
/// Unlike the verdict, it is kept up while the library is off and in a `vfork` child.
static HAS_MET_DEADLY_FILTER: AtomicBool = AtomicBool::new(false);
const UNKNOWN: isize = isize::MAX;
const ALLOWED: isize = PROBES.len() as isize;
const DEADLY: isize = -1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    #[error("a sandbox denies the system call {0}")]
    Call(&'static str),
    #[error("{}", Flag::DeadlySandbox.cause().1)]
    Deadly,
    #[error("a sandbox might kill it for a system call, and no process can be started to find out")]
    Unprobed,
}

fn is_denied(&(_, number, [second, third], expected): &Probe) -> bool {
    // SAFETY: each of these calls fails on its first argument, or takes none.
    let result = errno::kept(|| unsafe {
        errno::from_c(real::syscall(number, usize::MAX, second, third, 0, 0, 0))
    });
    // Kernels differ in which of two bad arguments they name.
    let is_about_arguments = matches!(result, Err(Errno::BADF | Errno::FAULT));
    result.is_err() && !(expected.is_some() && is_about_arguments)
}

fn denial(verdict: isize) -> Option<Denial> {
    match usize::try_from(verdict) {
        Ok(index) => PROBES.get(index).map(|probe| Denial::Call(probe.0)),
        Err(_) => Some(Denial::Deadly),
    }
}

pub(super) fn make_probe_calls() {
    PROBES.iter().for_each(|probe| _ = is_denied(probe));
}

/// Fails if a filter may kill for a call that an upgrade makes. The first time, it may start a helper.
pub fn check_survival() -> Result<(), Denial> {
    if is_deadly() {
        return Err(Denial::Deadly);
    } else if config::is_native() || inherited_filter::UPGRADE.passes() {
        // Native mode has no TCP to fall back to.
        return Ok(());
    }
    if !inherited_filter::UPGRADE.has_been_killed() {
        return Err(Denial::Unprobed);
    }
    note_deadly_filter();
    if VERDICT.swap(DEADLY, Relaxed) != DEADLY {
        std::mem::forget(errno::kept(|| Flag::DeadlySandbox.raise()));
        if !inherited_filter::LOGGING.passes() {
            log::silence_by(|| 0);
        }
    }
    Err(Denial::Deadly)
}

/// Asks the kernel again, since a filter may have come by a call that no hook saw.
#[cold]
pub fn probe() -> Option<Denial> {
    denial(VERDICT.load(Relaxed)).or_else(|| {
        if let Err(denial) = check_survival() {
            return Some(denial);
        }
        let verdict = PROBES.iter().position(is_denied)?;
        VERDICT.fetch_min(verdict as isize, Relaxed);
        denial(verdict as isize)
    })
}

/// As [`probe`], but asks only the first time.
#[inline]
pub fn is_permissive() -> bool {
    if VERDICT.load(Relaxed) == UNKNOWN && probe().is_none() {
        VERDICT.fetch_min(ALLOWED, Relaxed);
    }
    VERDICT.load(Relaxed) == ALLOWED
}

/// Whether any call of ours could kill the program, so that even a probe would be too much.
#[inline]
pub fn is_deadly() -> bool {
    VERDICT.load(Relaxed) == DEADLY
}

/// Whether a filter is known to kill, or to deny a call that we need.
#[inline]
pub fn is_restricted() -> bool {
    VERDICT.load(Relaxed) < ALLOWED || has_met_deadly_filter()
}

/// Whether any task with this memory has tried to install a filter that can kill.
pub fn has_met_deadly_filter() -> bool {
    HAS_MET_DEADLY_FILTER.load(Relaxed)
}

/// As [`has_met_deadly_filter`], but counts an inherited filter too, which it may have to probe.
pub fn may_kill() -> bool {
    has_met_deadly_filter() || check_survival().is_err()
}

pub fn note_deadly_filter() {
    HAS_MET_DEADLY_FILTER.store(true, Relaxed);
}

/// Runs a call that is to install a filter that can kill, and is negative if it fails.
pub fn expect_deadly(install: impl FnOnce() -> c_long) -> c_long {
    let before = VERDICT.swap(DEADLY, Relaxed);
    let flag = errno::kept(|| Flag::DeadlySandbox.raise());
    let result = install();
    if result < 0 {
        VERDICT.store(before, Relaxed);
    } else {
        std::mem::forget(flag);
    }
    result
}

/// Whether any answer of this filter is a signal. With no filter it is strict mode.
///
/// # Safety
/// `filter` must be as `seccomp` takes it.
pub unsafe fn can_kill(filter: Option<&libc::sock_fprog>) -> bool {
    let is_harmless = |step: &libc::sock_filter| {
        let is_return = u32::from(step.code) & 7 == libc::BPF_RET;
        let action = step.k & libc::SECCOMP_RET_ACTION_FULL;
        !is_return
            || u32::from(step.code) == libc::BPF_RET | libc::BPF_K
                && [
                    libc::SECCOMP_RET_ALLOW,
                    libc::SECCOMP_RET_LOG,
                    libc::SECCOMP_RET_ERRNO,
                ]
                .contains(&action)
    };
    !filter.is_some_and(|filter| {
        // SAFETY: the caller vouches for the steps.
        filter.filter.is_null()
            || unsafe { std::slice::from_raw_parts(filter.filter, filter.len.into()) }
                .iter()
                .all(is_harmless)
    })
}
