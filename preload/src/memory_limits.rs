//! Keeps our memory out of the program's `mlockall`, and gives way when it lowers a limit on memory.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;

use libc::{MCL_CURRENT, MCL_FUTURE, MCL_ONFAULT, RLIMIT_AS, RLIMIT_DATA, RLIMIT_MEMLOCK};
use rsocket_providers::mapping;
use rustix::io::{Errno, Result};
use rustix::process::Resource;

use crate::runtime::signals::Shield;
use crate::runtime::{heap, process, real, stack};
use crate::socket::reclaim;
use crate::sys::inherited_filter::MEMORY_LOCKS;
use crate::sys::lines::each_line;
use crate::sys::{errno, getrlimit, sandbox};

#[inline(never)]
pub fn note_new_limit(resource: libc::__rlimit_resource_t) {
    if matches!(resource, RLIMIT_AS | RLIMIT_DATA | RLIMIT_MEMLOCK)
        && !Shield::is_raised()
        && !sandbox::is_deadly()
        && process::owns_memory()
    {
        stack::run(|| {
            reclaim::review_budget();
            heap::follow_limits();
        });
    }
}

fn call(number: libc::c_long, range: &Range<usize>, flags: u32) -> Result<()> {
    // SAFETY: each call in this file changes only whether pages are locked.
    let result = unsafe { real::syscall(number, range.start, range.len(), flags as _, 0, 0, 0) };
    errno::from_c(result).map(drop)
}

fn mlockall(flags: c_int) -> Result<()> {
    // SAFETY: it changes only whether pages are locked.
    errno::from_c(unsafe { real::mlockall(flags) }).map(drop)
}

/// Does for the program's mappings what `mlockall` would do for all.
#[inline(never)]
pub fn lock_all(flags: c_int) -> Result<()> {
    if !process::owns_memory() || sandbox::may_kill() || !MEMORY_LOCKS.passes() {
        return mlockall(flags);
    }
    let had_future_locks = mapping::may_be_locked();
    if flags & MCL_FUTURE != 0 {
        mapping::expect_future_locks();
    }
    if flags & MCL_CURRENT == 0 {
        return mlockall(flags);
    }
    // This checks the flags and the right to lock, and makes nothing resident.
    let verdict = mlockall(flags | MCL_ONFAULT);
    let Ok(Mappings { ours, programs }) = Mappings::list() else {
        let verdict = mlockall(flags);
        for range in private_ranges() {
            let _ = call(libc::SYS_munlock, &range, 0);
        }
        return verdict;
    };
    let size: usize = programs.iter().map(Range::len).sum();
    let fits = || (getrlimit(Resource::Memlock).current).is_none_or(|limit| size as u64 <= limit);
    match verdict {
        Ok(()) => {}
        // The kernel counted our mappings too. Without `MCL_FUTURE`, it would have ended an earlier one.
        Err(Errno::NOMEM) if fits() && had_future_locks && flags & MCL_FUTURE == 0 => {
            call(libc::SYS_munlockall, &(0..0), 0)?;
        }
        Err(Errno::NOMEM) if fits() => {}
        Err(errno) => return Err(errno),
    }
    // As in `mlockall`, a mapping that cannot be locked or filled is no error.
    for range in &ours {
        let _ = call(libc::SYS_munlock, range, 0);
    }
    if flags & MCL_FUTURE != 0 {
        mlockall(flags & !MCL_CURRENT)?;
    }
    for range in &programs {
        let _ = match flags & MCL_ONFAULT {
            0 => call(libc::SYS_mlock, range, 0),
            _ => call(libc::SYS_mlock2, range, libc::MLOCK_ONFAULT),
        };
    }
    Ok(())
}

#[derive(Default)]
struct Mappings {
    ours: Vec<Range<usize>>,
    programs: Vec<Range<usize>>,
}

impl Mappings {
    fn list() -> Result<Self> {
        let mut all = Self::default();
        each_line("/proc/self/maps", |line| {
            let is_ours = line.split_once(" /memfd:").is_some_and(|(_, name)| {
                let name = name.trim_end_matches(" (deleted)");
                name == "rsocket" || name == rsocket_core::config::stats::NAME
            });
            match parse_range(line) {
                // The kernel does not count this one.
                Some(_) if line.ends_with("[vsyscall]") => {}
                Some(range) if is_ours => all.ours.push(range),
                range => all.programs.extend(range),
            }
        })?;
        // The kernel joins these to the program's anonymous memory where they touch.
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

fn parse_range(line: &str) -> Option<Range<usize>> {
    let (start, end) = line.split(' ').next()?.split_once('-')?;
    let [start, end] = [start, end].map(|digits| usize::from_str_radix(digits, 16).ok());
    Some(start?..end?)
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
