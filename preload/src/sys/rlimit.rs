//! Reads resource limits. The functions that return a number give `u64::MAX` for no limit.

use std::os::fd::RawFd;

use rustix::process::{Resource, Rlimit};

use super::errno;
use super::syscall::syscall;

/// A limit that a seccomp filter hides counts as none. rustix's version panics if the call fails.
pub fn getrlimit(resource: Resource) -> Rlimit {
    let mut limit = [libc::RLIM_INFINITY; 2];
    // SAFETY: the kernel writes two words there.
    let _ =
        errno::kept(|| unsafe { syscall!(libc::SYS_prlimit64, 0, resource, 0, &raw mut limit) });
    let [current, maximum] = limit.map(|value| (value != libc::RLIM_INFINITY).then_some(value));
    Rlimit { current, maximum }
}

pub fn hard_limit(resource: Resource) -> u64 {
    getrlimit(resource).maximum.unwrap_or(u64::MAX)
}

pub fn soft_limit(resource: Resource) -> u64 {
    getrlimit(resource).current.unwrap_or(u64::MAX)
}

/// No fd is this high, unless the program has lowered its limit since it opened one.
pub fn hard_fd_limit() -> RawFd {
    hard_limit(Resource::Nofile).min(RawFd::MAX as u64) as RawFd
}
