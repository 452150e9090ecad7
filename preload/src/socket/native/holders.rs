//! Whether a forked child has a claim on a native connection, which it can never use.
//!
//! Its parent must not then end the stream cleanly: the peer would miss what the child meant to
//! send. The kernel's idle socket is shared by both, and so carries the evidence. A child holds a
//! record lock on it, which the kernel drops with its descriptor, and shuts it down if it tries to use it.

use std::os::fd::RawFd;
use std::sync::Arc;

use rsocket_core::engine::wait::settle::settle;
use rustix::event::PollFlags;
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::net::{Shutdown, shutdown};
use rustix::process::{Flock, FlockType, fcntl_getlk};

use crate::runtime::clock::{self, MILLISECOND, Nanos};
use crate::share::holders::family::Epoch;
use crate::sys::borrow;
use crate::sys::shared::SharedCounter;
use crate::sys::sleep::glance_at;

/// A child that is going to close the socket, or to `exec`, has this long after the fork to do so.
const GRACE: Nanos = 100 * MILLISECOND;
/// A child that has not started by then is stopped, and has a claim for as long as it lives.
const START: Nanos = 10 * GRACE;

/// One fork, as both processes see it.
pub struct Fork {
    time: Nanos,
    epoch: Epoch,
    /// Set once the child holds its locks.
    has_started: Option<SharedCounter>,
}

impl Fork {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            time: clock::now(),
            epoch: Epoch::now(),
            has_started: SharedCounter::new(0).ok(),
        })
    }

    pub fn note_start(&self) {
        self.has_started
            .iter()
            .for_each(|word| word.update(|value| *value = 1));
    }

    /// Whether a child holds the socket, or has tried to use it.
    pub fn has_claim_on(&self, fd: RawFd) -> bool {
        let has_started = || {
            self.has_started
                .as_ref()
                .is_some_and(|word| word.update(|value| *value > 0))
        };
        let is_past = |time| clock::now() - self.time > time;
        let is_unborn = || !has_started() && self.epoch.has_open_gap();
        settle(|| !is_unborn() || is_past(START));
        if is_unborn() {
            return true;
        }
        settle(|| !is_held(fd) || was_used(fd) || is_past(GRACE));
        is_held(fd) || was_used(fd)
    }
}

pub fn hold(fd: RawFd) {
    // Without it, only a child that has already tried the socket is noticed.
    let _ = fcntl_lock(borrow(fd), FlockOperation::NonBlockingLockShared);
}

pub fn note_use(fd: RawFd) {
    // This reports `ENOTCONN`, and takes effect all the same.
    let _ = shutdown(borrow(fd), Shutdown::Read);
}

fn is_held(fd: RawFd) -> bool {
    matches!(
        fcntl_getlk(borrow(fd), &Flock::from(FlockType::WriteLock)),
        Ok(Some(_))
    )
}

fn was_used(fd: RawFd) -> bool {
    glance_at(fd, PollFlags::RDHUP).contains(PollFlags::RDHUP)
}
