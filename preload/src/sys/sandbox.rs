//! Finds out whether a seccomp filter denies a system call that the rings cannot do without.
//!
//! A call that fails during an upgrade only leaves the connection on TCP. These would fail unseen
//! or too late, and lose a wake-up, a byte or the reason.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize};

use libc::*;
use rsocket_core::config::settings::{Mode, Settings};
use rsocket_core::config::stats::Flag;
use rustix::io::Errno;

use super::probed_calls::{CALLS, Call};
use super::{errno, inherited_filter};
use crate::runtime::{config, log};

/// The index of a call that is denied, or one of the values below. A filter is never lifted.
static VERDICT: AtomicIsize = AtomicIsize::new(UNKNOWN);
/// Unlike the verdict, it is kept up while the library is off and in a `vfork` child.
static HAS_MET_DEADLY_FILTER: AtomicBool = AtomicBool::new(false);
const UNKNOWN: isize = isize::MAX;
const ALLOWED: isize = CALLS.len() as isize;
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

fn is_denied(call: &Call) -> bool {
    let Some((_, expected)) = call.vital else {
        return false;
    };
    match errno::kept(|| call.make()) {
        // A shortage passes, and a verdict does not.
        Ok(_) | Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => false,
        // Kernels differ in which of two bad arguments they name.
        Err(Errno::BADF | Errno::FAULT) => expected.is_none(),
        Err(errno) => Some(errno) != expected,
    }
}

fn denial(verdict: isize) -> Option<Denial> {
    match usize::try_from(verdict) {
        Ok(index) => Some(Denial::Call(CALLS.get(index)?.vital?.0)),
        Err(_) => Some(Denial::Deadly),
    }
}

/// Whether the library may start. If not, it has said why, and must make no further system call.
pub fn allows_start_up() -> bool {
    // Native mode has no TCP to fall back to, and switching the library off must also spare the probe.
    let is_auto = Settings::from_env().is_ok_and(|settings| settings.mode == Mode::Auto);
    if !is_auto || !inherited_filter::probe_at_start_up() {
        return true;
    }
    let Err(denial) = check_survival() else {
        return true;
    };
    if denial == Denial::Unprobed {
        std::mem::forget(Flag::DeadlySandbox.raise());
    }
    log::log(log::Level::Warn, format_args!("on TCP, because {denial}"));
    false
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
        let verdict = CALLS.iter().position(is_denied)?;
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
pub unsafe fn can_kill(filter: Option<&sock_fprog>) -> bool {
    let is_harmless = |step: &sock_filter| {
        let is_return = u32::from(step.code) & 7 == BPF_RET;
        let action = step.k & SECCOMP_RET_ACTION_FULL;
        !is_return
            || u32::from(step.code) == BPF_RET | BPF_K
                && [SECCOMP_RET_ALLOW, SECCOMP_RET_LOG, SECCOMP_RET_ERRNO].contains(&action)
    };
    !filter.is_some_and(|filter| {
        // SAFETY: the caller vouches for the steps.
        filter.filter.is_null()
            || unsafe { std::slice::from_raw_parts(filter.filter, filter.len.into()) }
                .iter()
                .all(is_harmless)
    })
}
