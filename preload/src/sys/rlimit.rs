//! Resource limits, and raising a soft one for a moment.

use std::os::fd::{AsFd, RawFd};

use rustix::io::{Errno, Result};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::sys::{self, getrlimit, sandbox};

pub fn hard_limit(resource: Resource) -> u64 {
    getrlimit(resource).maximum.unwrap_or(u64::MAX)
}

pub fn soft_limit(resource: Resource) -> u64 {
    getrlimit(resource).current.unwrap_or(u64::MAX)
}

/// Runs a step towards a relay. If a soft limit stops it, it runs again with that limit raised for the moment.
pub fn past_soft_limit<T>(step: &mut dyn FnMut() -> Result<T>) -> Result<T> {
    let (resource, failure) = match step() {
        Err(Errno::MFILE) => (Resource::Nofile, Errno::MFILE),
        Err(Errno::AGAIN) => (Resource::Nproc, Errno::AGAIN),
        Err(Errno::NOMEM) => (Resource::As, Errno::NOMEM),
        other => return other,
    };
    let before = getrlimit(resource);
    let (current, maximum) = (before.maximum, before.maximum);
    let raised = Rlimit { current, maximum };
    if raised == before || sandbox::has_met_deadly_filter() || setrlimit(resource, raised).is_err()
    {
        return Err(failure);
    }
    let result = past_soft_limit(step);
    // Another thread may have set it meanwhile.
    if getrlimit(resource) == raised {
        let _ = setrlimit(resource, before);
    }
    result
}

/// As [`sys::replace`], for a number that may be above the soft limit by now.
pub fn replace_fd(target: RawFd, file: impl AsFd) {
    let _ = past_soft_limit(&mut || {
        let is_allowed = (target as u64) < soft_limit(Resource::Nofile);
        is_allowed
            .then(|| sys::replace(target, &file))
            .ok_or(Errno::MFILE)
    });
}
