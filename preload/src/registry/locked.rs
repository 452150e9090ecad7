//! A guard for a socket's lock that wakes epoll sleepers only after unlocking, so that they do not
//! wake just to wait for the lock.

use std::ops::{Deref, DerefMut};

use crate::registration::{PendingWake, Registrations};
use crate::runtime::lock::{Lock, LockGuard};

pub struct Locked<'a, T> {
    // The fields are dropped in this order.
    guard: LockGuard<'a, T>,
    wake: Option<PendingWake>,
    registrations: fn(&mut T) -> &mut Registrations,
}

impl<'a, T> Locked<'a, T> {
    #[inline(always)]
    pub(super) fn new(lock: &'a Lock<T>, registrations: fn(&mut T) -> &mut Registrations) -> Self {
        Self {
            guard: lock.lock(),
            wake: None,
            registrations,
        }
    }
}

impl<T> Drop for Locked<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let wake @ Some(_) = (self.registrations)(&mut self.guard).take_wake() {
            self.wake = wake;
        }
    }
}

impl<T> Deref for Locked<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for Locked<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}
