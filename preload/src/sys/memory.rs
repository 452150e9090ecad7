//! How much memory the host and the resource limits have left, and calls that free and test pages.

use std::ffi::c_void;
use std::ops::Range;

use rustix::io::Errno;
use rustix::mm::{self, Advice};
use rustix::process::Resource;

use super::lines::{fields, value_after};
use super::rlimit::getrlimit;
use super::syscall::syscall;

const STATUS: &str = "/proc/self/status";
const CAP_IPC_LOCK: u32 = 14;

pub fn available_on_host() -> Option<usize> {
    let [available] = fields("/proc/meminfo", ["MemAvailable:"]).ok()?;
    Some(available? << 10)
}

/// What would be left under `RLIMIT_AS`, `RLIMIT_DATA` or, for a NIC, `RLIMIT_MEMLOCK`, if we gave
/// back the `ours` bytes that we hold. `None` if there is no limit.
pub fn left_under(resource: Resource, ours: usize) -> Option<usize> {
    let limit = getrlimit(resource).current? as usize;
    let name = match resource {
        Resource::As => "VmSize:",
        Resource::Data => "VmData:",
        _ if may_lock_any_amount() => return None,
        _ => "VmPin:",
    };
    let [used] = fields(STATUS, [name]).unwrap_or_default();
    Some(limit.saturating_sub((used.unwrap_or(0) << 10).saturating_sub(ours)))
}

fn may_lock_any_amount() -> bool {
    let parse = |digits: &str| u64::from_str_radix(digits, 16).ok();
    value_after(STATUS, "CapEff:\t", parse).is_some_and(|set| set >> CAP_IPC_LOCK & 1 != 0)
}

/// Frees the whole pages in `range`, which read as zeros afterwards. Guard pages stay.
///
/// # Safety
/// The range must hold nothing that is needed again.
pub unsafe fn discard(range: Range<usize>) {
    let page = rustix::param::page_size();
    let (start, end) = (range.start.next_multiple_of(page), range.end / page * page);
    if start < end {
        // SAFETY: the caller's promise.
        let _ = unsafe { mm::madvise(start as *mut c_void, end - start, Advice::LinuxDontNeed) };
    }
}

/// How many of the `len` bytes at `start` can be read, up to the first later page that cannot.
pub fn readable_length(start: *const u8, len: usize) -> usize {
    let (page, start) = (rustix::param::page_size(), start.addr());
    let is_unreadable = |&address: &usize| {
        // SAFETY: the kernel reads a mask of 8 bytes first, and then refuses the invalid operation.
        unsafe {
            syscall!(libc::SYS_rt_sigprocmask, usize::MAX, address, 0, 8) != Err(Errno::INVAL)
        }
    };
    let mut later_pages = ((start + 1).next_multiple_of(page)..start + len).step_by(page);
    let end = later_pages.find(is_unreadable);
    end.map_or(len, |address| address - start)
}
