//! Keeps the library's memory out of the program's `mlockall`, and frees some when the program lowers a memory limit.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;

use libc::{MCL_CURRENT, MCL_FUTURE, MCL_ONFAULT, RLIMIT_AS, RLIMIT_DATA, RLIMIT_MEMLOCK};
use rsocket_core::config::stats;
use rsocket_sys::mapping;
use rustix::io::{Errno, Result};
use rustix::process::Resource;

use crate::runtime::sandbox::probed_calls::MEMORY_LOCKS;
use crate::runtime::signals::SignalGuard;
use crate::runtime::{heap, process, real, sandbox, stack};
use crate::socket::sweep;
use crate::sys::rlimit::soft_limit;
use crate::sys::syscall::syscall;
use crate::sys::{errno, proc};

/// Call this after the program has set a resource limit.
#[inline(never)]
pub fn note_new_limit(resource: libc::__rlimit_resource_t) {
    if matches!(resource, RLIMIT_AS | RLIMIT_DATA | RLIMIT_MEMLOCK)
        && !SignalGuard::is_held()
        && !sandbox::has_kill_filter()
        && process::check_is_owner()
    {
        stack::run(|| {
            sweep::review_budget();
            heap::fit_reserve_to_limits();
        });
    }
}

fn change_locking(number: libc::c_long, range: &Range<usize>, flags: u32) -> Result<()> {
    // SAFETY: each call in this file changes only whether pages are locked.
    unsafe { syscall!(number, range.start, range.len(), flags) }.map(drop)
}

fn mlockall(flags: c_int) -> Result<()> {
    // SAFETY: the call changes only whether pages are locked.
    errno::from_c(unsafe { real::mlockall(flags) }).map(drop)
}

/// Does for the program's mappings what `mlockall` would do for all.
#[inline(never)]
pub fn lock_all(flags: c_int) -> Result<()> {
    let can_probe = process::check_is_owner() && !sandbox::probe_for_kill_filter();
    if !can_probe || !MEMORY_LOCKS.probe_is_safe() {
        return mlockall(flags);
    }
    let had_future_locks = mapping::may_be_locked();
    if flags & MCL_FUTURE != 0 {
        mapping::expect_future_locks();
    }
    if flags & MCL_CURRENT == 0 {
        return mlockall(flags);
    }
    let unlock = |range| _ = change_locking(libc::SYS_munlock, &range, 0);
    // With `MCL_ONFAULT`, the call checks the flags and the right to lock, and makes nothing resident.
    let verdict = mlockall(flags | MCL_ONFAULT);
    let Ok(Mappings { ours, programs }) = Mappings::list() else {
        let verdict = mlockall(flags);
        private_ranges().for_each(unlock);
        return verdict;
    };
    let size: usize = programs.iter().map(Range::len).sum();
    let fits = || size as u64 <= soft_limit(Resource::Memlock);
    match verdict {
        Ok(()) => {}
        // The kernel refused only because it counted our mappings too. A successful call without `MCL_FUTURE`
        // would have cancelled an earlier one with it, so that is done here.
        Err(Errno::NOMEM) if fits() && had_future_locks && flags & MCL_FUTURE == 0 => {
            change_locking(libc::SYS_munlockall, &(0..0), 0)?;
        }
        Err(Errno::NOMEM) if fits() => {}
        Err(errno) => return Err(errno),
    }
    // As in `mlockall`, a mapping that cannot be locked or filled is no error.
    ours.iter().cloned().for_each(unlock);
    if flags & MCL_FUTURE != 0 {
        mlockall(flags & !MCL_CURRENT)?;
    }
    for range in &programs {
        let _ = match flags & MCL_ONFAULT {
            0 => change_locking(libc::SYS_mlock, range, 0),
            _ => change_locking(libc::SYS_mlock2, range, libc::MLOCK_ONFAULT),
        };
    }
    Ok(())
}

/// The process's mappings, split into the library's and the program's.
#[derive(Default)]
struct Mappings {
    ours: Vec<Range<usize>>,
    programs: Vec<Range<usize>>,
}

impl Mappings {
    fn list() -> Result<Self> {
        let mut all = Self::default();
        proc::each_mapping(&mut vec![0; 8192], |mapping| {
            let name = mapping.name.trim_end_matches(" (deleted)");
            match name.strip_prefix("/memfd:") {
                Some("rsocket" | stats::BOARD_NAME) => all.ours.push(mapping.range),
                // The kernel does not count this mapping.
                _ if mapping.name == "[vsyscall]" => {}
                _ => all.programs.push(mapping.range),
            }
        })?;
        // The kernel merges the library's heap and stacks with the program's anonymous memory where they touch.
        for range in private_ranges() {
            let outside = |other: &Range<usize>| {
                let before = other.start..other.end.min(range.start);
                [before, other.start.max(range.end)..other.end]
            };
            let parts = all.programs.iter().flat_map(outside);
            all.programs = parts.filter(|part| !part.is_empty()).collect();
            all.ours.push(range);
        }
        Ok(all)
    }
}

fn private_ranges() -> impl Iterator<Item = Range<usize>> {
    (heap::ranges().into_iter().chain(stack::ranges())).chain([library_image()])
}

fn library_image() -> Range<usize> {
    unsafe extern "C" {
        safe static __ehdr_start: u8;
        safe static _end: u8;
    }
    let end = (&raw const _end).addr();
    (&raw const __ehdr_start).addr()..end.next_multiple_of(rustix::param::page_size())
}
