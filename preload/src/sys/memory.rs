//! How much memory the host has left, and the process under its resource limits.

use rustix::process::Resource;

use super::lines::{each_line, fields};
use crate::sys::getrlimit;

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
    let mut capabilities = 0;
    let _ = each_line(STATUS, |line| {
        if let Some(digits) = line.strip_prefix("CapEff:\t") {
            capabilities = u64::from_str_radix(digits, 16).unwrap_or(0);
        }
    });
    capabilities >> CAP_IPC_LOCK & 1 != 0
}
