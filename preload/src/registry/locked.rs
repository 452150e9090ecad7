//! A guard for a socket's lock that wakes epoll sleepers only after unlocking, so that they do not
//! wake just to wait for the lock.

use std::ops::{Deref, DerefMut};

use crate::registration::{PendingWake, Registrations};
use crate::runtime::lock::{Lock, LockGuard};

pub struct Locked<'a, T: AsMut<Registrations>> {
    // The fields are dropped in this order.
    guard: LockGuard<'a, T>,
    wake: Option<PendingWake>,
}

impl<'a, T: AsMut<Registrations>> Locked<'a, T> {
    #[inline(always)]
    pub(super) fn new(lock: &'a Lock<T>) -> Self {
        Self {
            guard: lock.lock(),
            wake: None,
        }
    }
}

impl<T: AsMut<Registrations>> Drop for Locked<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let wake @ Some(_) = self.guard.as_mut().take_wake() {
            self.wake = wake;
        }
    }
}

impl<T: AsMut<Registrations>> Deref for Locked<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T: AsMut<Registrations>> DerefMut for Locked<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}
