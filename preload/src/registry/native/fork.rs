//! Native sockets across `fork`: whether a child still has a connection, and who gets a listener's port.
//!
//! A child can never use a connection that it inherits. If it wants to, the parent must not end the
//! stream cleanly, or the peer would miss what the child meant to send. The kernel's idle socket is shared
//! by both, and so carries the evidence. A child holds a record lock on it, which the kernel drops with
//! the child's fd, and shuts it down on trying to use the connection.

use std::os::fd::RawFd;
use std::sync::Arc;

use rsocket_core::engine::wait::retry::retry_until;
use rustix::event::PollFlags;
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::net::{Shutdown, shutdown};
use rustix::process::{Flock, FlockType, fcntl_getlk};

use crate::runtime::clock::{self, MILLISECOND, Nanos};
use crate::runtime::kernel_poll::poll_one;
use crate::share::holders::fork_tree::GapCursor;
use crate::sys::borrow;
use crate::sys::shared::SharedCounter;

/// A child that is going to close the socket, or to `exec`, has this long after the fork to do so.
const CLOSE_GRACE: Nanos = 100 * MILLISECOND;
/// A child that has not started by then is stopped, and has a claim for as long as it lives.
const START_TIMEOUT: Nanos = 10 * CLOSE_GRACE;

/// One fork, as both processes see it.
pub struct Fork {
    time: Nanos,
    /// Tells whether a child of that fork may have yet to start.
    gaps: GapCursor,
    /// Set once the child holds its locks.
    has_started: Option<SharedCounter>,
}

impl Fork {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            time: clock::now(),
            gaps: GapCursor::now(),
            has_started: SharedCounter::new(0).ok(),
        })
    }

    pub fn note_start(&self) {
        self.has_started
            .iter()
            .for_each(|word| word.update(|value| *value = 1));
    }

    /// Whether the child may exist, and yet not have taken its locks.
    fn is_child_starting(&self) -> bool {
        let flag = self.has_started.as_ref();
        !flag.is_some_and(|word| word.update(|value| *value > 0)) && self.gaps.has_open_gap()
    }

    /// Whether every child has let go of the socket without trying to use it. This never waits.
    pub(super) fn has_released(&self, fd: RawFd) -> bool {
        !self.is_child_starting() && !is_held(fd) && !was_used(fd)
    }

    /// Whether a child holds the socket, or has tried to use it. A new child is given time to close it.
    pub(super) fn await_claim_on(&self, fd: RawFd) -> bool {
        let is_past = |time| clock::now() - self.time > time;
        retry_until(|| !self.is_child_starting() || is_past(START_TIMEOUT));
        if self.is_child_starting() {
            return true;
        }
        retry_until(|| !is_held(fd) || was_used(fd) || is_past(CLOSE_GRACE));
        is_held(fd) || was_used(fd)
    }
}

/// Decides which process has a listener's port, since only one can. After a fork the parent keeps it, unless
/// it has never waited for a connection and a child does. Any other process takes the port once it is free.
#[derive(Default)]
pub struct PortClaim {
    /// This process has waited for a connection.
    is_claimed: bool,
    /// After a fork, how many processes have.
    claims: Option<SharedCounter>,
}

impl PortClaim {
    /// Notes that this process waits for connections. Returns whether that is new.
    #[inline]
    pub fn claim(&mut self) -> bool {
        let is_new = !std::mem::replace(&mut self.is_claimed, true);
        if let Some(claims) = self.claims.as_ref().filter(|_| is_new) {
            claims.update(|count| *count += 1);
        }
        is_new
    }

    /// Call this before a fork. If it fails, a child gets the port only when its parent closes the socket.
    pub fn share(&mut self) {
        self.claims = self.claims.take().or_else(|| SharedCounter::new(0).ok());
    }

    /// Call this in a forked child.
    pub fn forget_parents(&mut self) {
        self.is_claimed = false;
    }

    /// Whether this process must give up the port. `None` if it will never have to.
    pub fn is_wanted_elsewhere(&self) -> Option<bool> {
        let claims = self.claims.as_ref().filter(|_| !self.is_claimed)?;
        Some(claims.update(|count| *count > 0))
    }
}

/// In a child, shows the parent that the socket is open here.
pub fn hold(fd: RawFd) {
    // Without the lock, only a child that has already tried the socket is noticed.
    let _ = fcntl_lock(borrow(fd), FlockOperation::NonBlockingLockShared);
}

/// In a child, shows the parent that the program has tried to use the connection.
pub fn note_use(fd: RawFd) {
    // The call reports `ENOTCONN`, and takes effect all the same.
    let _ = shutdown(borrow(fd), Shutdown::Read);
}

fn is_held(fd: RawFd) -> bool {
    fcntl_getlk(borrow(fd), &Flock::from(FlockType::WriteLock)).is_ok_and(|lock| lock.is_some())
}

fn was_used(fd: RawFd) -> bool {
    poll_one(fd, PollFlags::RDHUP).contains(PollFlags::RDHUP)
}
