//! What the process's seccomp filters allow. A *kill filter* is one that can answer a call with a signal.
//!
//! Under a kill filter the library makes no system call that the program would not. Another filter matters only
//! if it denies a *vital* call: one that would fail unseen or too late, and lose a wake-up, a byte or the
//! reason. Any other denial just leaves the connection on TCP.
//!
//! Functions named `probe_*` may make trial calls, start a helper process, and record and report what they find.
//! The other questions only read an atomic.
#![allow(unsafe_code)]

pub mod inherited_filter;
pub mod probed_calls;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize};

use libc::*;
use rsocket_core::config::settings::{Mode, Settings};
use rsocket_core::config::stats::ProcessFlag;

use self::probed_calls::{LOGGING, UPGRADE, VITAL_CALLS, VitalCall};
use super::{config, log};
use crate::sys::errno;

/// The index in [`VITAL_CALLS`] of a call that is denied, or one of the values below. A filter is never lifted.
static VERDICT: AtomicIsize = AtomicIsize::new(UNKNOWN);
/// Unlike the verdict, this is also set while the library is off, and by a `vfork` child.
static MAY_HAVE_KILL_FILTER: AtomicBool = AtomicBool::new(false);
const UNKNOWN: isize = isize::MAX;
const ALLOWED: isize = VITAL_CALLS.len() as isize;
const KILLS: isize = -1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    #[error("a sandbox denies the system call {0}")]
    Call(&'static str),
    #[error("{}", ProcessFlag::KillFilter.cause().1)]
    KillFilter,
    #[error("a sandbox might kill it for a system call, and no process can be started to find out")]
    Unprobed,
}

fn denial(verdict: isize) -> Option<Denial> {
    match usize::try_from(verdict) {
        Ok(index) => Some(Denial::Call(VITAL_CALLS.get(index)?.name)),
        Err(_) => Some(Denial::KillFilter),
    }
}

/// Whether the library may start. If not, this has logged why, and no further system call may be made.
pub fn probe_allows_start_up() -> bool {
    // Native mode has no TCP to fall back to, and switching the library off must also spare the probe.
    let is_auto = Settings::from_env().is_ok_and(|settings| settings.mode == Mode::Auto);
    if !is_auto || !inherited_filter::probe_at_start_up() {
        return true;
    }
    let Err(denial) = probe_survival() else {
        return true;
    };
    if denial == Denial::Unprobed {
        std::mem::forget(ProcessFlag::KillFilter.publish());
    }
    log::log(log::Level::Warn, format_args!("on TCP, because {denial}"));
    false
}

/// Fails if a filter may kill for a call that an upgrade makes. The first time, it may start a helper.
pub fn probe_survival() -> Result<(), Denial> {
    if has_kill_filter() {
        return Err(Denial::KillFilter);
    } else if config::is_native() || UPGRADE.probe_is_safe() {
        // Native mode has no TCP to fall back to.
        return Ok(());
    }
    if !UPGRADE.is_known_to_kill() {
        return Err(Denial::Unprobed);
    }
    note_kill_filter();
    if VERDICT.swap(KILLS, Relaxed) != KILLS {
        std::mem::forget(errno::kept(|| ProcessFlag::KillFilter.publish()));
        if !LOGGING.probe_is_safe() {
            log::silence_after(|| 0);
        }
    }
    Err(Denial::KillFilter)
}

/// Tries the vital calls again, since a filter may have come by a call that no hook saw.
#[cold]
pub fn probe_denial() -> Option<Denial> {
    denial(VERDICT.load(Relaxed)).or_else(|| {
        if let Err(denial) = probe_survival() {
            return Some(denial);
        }
        let verdict = VITAL_CALLS.iter().position(VitalCall::is_denied)?;
        VERDICT.fetch_min(verdict as isize, Relaxed);
        denial(verdict as isize)
    })
}

/// Whether [`probe_denial`] finds no denial. Only the first call probes.
#[inline]
pub fn probe_allows_rings() -> bool {
    if VERDICT.load(Relaxed) == UNKNOWN && probe_denial().is_none() {
        VERDICT.fetch_min(ALLOWED, Relaxed);
    }
    VERDICT.load(Relaxed) == ALLOWED
}

/// Whether this process is known to be under a kill filter, so that even a probe would be too much.
#[inline]
pub fn has_kill_filter() -> bool {
    VERDICT.load(Relaxed) == KILLS
}

/// Whether a filter is known to kill, or to deny a call that we need.
#[inline]
pub fn is_restricted() -> bool {
    VERDICT.load(Relaxed) < ALLOWED || may_have_kill_filter()
}

/// Whether any task with this memory, such as a `vfork` child, has tried to install a kill filter.
pub fn may_have_kill_filter() -> bool {
    MAY_HAVE_KILL_FILTER.load(Relaxed)
}

/// As [`may_have_kill_filter`], but counts an inherited filter too, which it may have to probe.
pub fn probe_for_kill_filter() -> bool {
    may_have_kill_filter() || probe_survival().is_err()
}

pub fn note_kill_filter() {
    MAY_HAVE_KILL_FILTER.store(true, Relaxed);
}

/// Runs `install`, which installs a kill filter or returns a negative number. The verdict and the status flag
/// are set first, since afterwards it would be too late.
pub fn install_kill_filter(install: impl FnOnce() -> c_long) -> c_long {
    let before = VERDICT.swap(KILLS, Relaxed);
    let flag = errno::kept(|| ProcessFlag::KillFilter.publish());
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
pub unsafe fn is_kill_filter(filter: Option<&sock_fprog>) -> bool {
    let is_harmless = |step: &sock_filter| {
        let is_return = u32::from(step.code) & 7 == BPF_RET;
        let action = step.k & SECCOMP_RET_ACTION_FULL;
        !is_return
            || u32::from(step.code) == BPF_RET | BPF_K
                && [SECCOMP_RET_ALLOW, SECCOMP_RET_LOG, SECCOMP_RET_ERRNO].contains(&action)
    };
    let Some(filter) = filter else { return true };
    // SAFETY: the caller vouches for the steps.
    let steps = || unsafe { std::slice::from_raw_parts(filter.filter, filter.len.into()) };
    !filter.filter.is_null() && !steps().iter().all(is_harmless)
}
