//! A futex lock with no state outside itself, so that it can be held across `fork`.
//!
//! A thread that holds the lock also holds a [`SignalGuard`], so no signal handler runs on it. A process with one
//! thread therefore needs no atomic instruction; libc clears its flag before it starts a second.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::thread::futex;

use super::signals::guard::SignalGuard;
use crate::sys;

const FREE: u32 = 0;
const HELD: u32 = 1;
const CONTENDED: u32 = 2;

#[derive(Default)]
pub struct Lock<T> {
    word: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through the one guard.
unsafe impl<T: Send> Sync for Lock<T> {}

pub struct LockGuard<'a, T> {
    lock: &'a Lock<T>,
    _signal_guard: SignalGuard,
}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self {
            word: AtomicU32::new(FREE),
            value: UnsafeCell::new(value),
        }
    }

    #[inline]
    pub fn lock(&self) -> LockGuard<'_, T> {
        let _signal_guard = SignalGuard::new();
        if !self.try_take() {
            self.wait();
        }
        LockGuard {
            lock: self,
            _signal_guard,
        }
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        self.word.load(Relaxed) != FREE
    }

    /// Whether a thread may be waiting for the lock.
    pub fn is_contended(&self) -> bool {
        self.word.load(Relaxed) == CONTENDED
    }

    #[inline]
    fn try_take(&self) -> bool {
        if sys::is_single_threaded() && !self.is_held() {
            self.word.store(HELD, Relaxed);
            return true;
        }
        // Acquire: pairs with the Release in `LockGuard::drop`.
        let taken = self.word.compare_exchange(FREE, HELD, Acquire, Relaxed);
        taken.is_ok()
    }

    #[cold]
    fn wait(&self) {
        for _ in 0..100 {
            std::hint::spin_loop();
            if !self.is_held() && self.try_take() {
                return;
            }
        }
        while self.word.swap(CONTENDED, Acquire) != FREE {
            // Whatever ends the wait, the word is tried again.
            let _ = futex::wait(&self.word, futex::Flags::PRIVATE, CONTENDED, None);
        }
    }
}

impl Lock<()> {
    /// Frees the lock in a forked child, where the thread that held it does not exist.
    pub fn reset(&self) {
        self.word.store(FREE, Relaxed);
    }
}

impl<T> Drop for LockGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if sys::is_single_threaded() {
            self.lock.word.store(FREE, Release);
        } else if self.lock.word.swap(FREE, Release) == CONTENDED {
            let _ = futex::wake(&self.lock.word, futex::Flags::PRIVATE, 1);
        }
    }
}

impl<T> Deref for LockGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the lock.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for LockGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the lock.
        unsafe { &mut *self.lock.value.get() }
    }
}
