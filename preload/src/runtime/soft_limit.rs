//! Raises a soft resource limit for a moment, where failing would lose a connection's unread bytes.

use std::os::fd::{AsFd, RawFd};

use rustix::io::{Errno, Result};
use rustix::process::{Resource, Rlimit, setrlimit};

use super::sandbox;
use crate::sys;
use crate::sys::rlimit::{getrlimit, soft_limit};

/// Runs `step`. If a soft limit on fds, processes or memory stops it, it runs again with that limit raised.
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
    if raised == before || sandbox::may_have_kill_filter() || setrlimit(resource, raised).is_err() {
        return Err(failure);
    }
    let result = past_soft_limit(step);
    // Another thread may have set it meanwhile.
    if getrlimit(resource) == raised {
        let _ = setrlimit(resource, before);
    }
    result
}

/// As [`sys::replace`], for an fd that may be above the soft limit by now.
pub fn replace_fd(target: RawFd, file: impl AsFd) {
    let _ = past_soft_limit(&mut || {
        if target as u64 >= soft_limit(Resource::Nofile) {
            return Err(Errno::MFILE);
        }
        sys::replace(target, &file);
        Ok(())
    });
}
