//! A futex lock with no state outside itself, so that it can be held across `fork`.
//!
//! Its guard is a [`Shield`]: no signal handler runs on a thread that holds one. A process with one
//! thread therefore needs no atomic instruction, and libc says so before it starts a second.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::thread::futex;

use super::signals::Shield;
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

pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    _shield: Shield,
}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self {
            word: AtomicU32::new(FREE),
            value: UnsafeCell::new(value),
        }
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        let _shield = Shield::raise();
        if !self.try_take() {
            self.wait();
        }
        Guard {
            lock: self,
            _shield,
        }
    }

    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        let _shield = Shield::raise();
        self.try_take().then(|| Guard {
            lock: self,
            _shield,
        })
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        self.word.load(Relaxed) != FREE
    }

    /// Whether a thread may be waiting for it.
    pub fn is_contended(&self) -> bool {
        self.word.load(Relaxed) == CONTENDED
    }

    #[inline]
    fn try_take(&self) -> bool {
        if sys::is_single_threaded() && !self.is_held() {
            self.word.store(HELD, Relaxed);
            return true;
        }
        // Acquire: pairs with the Release in `Guard::drop`.
        self.word
            .compare_exchange(FREE, HELD, Acquire, Relaxed)
            .is_ok()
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
    /// For a forked child, where its holder is a thread that does not exist.
    pub fn reset(&self) {
        self.word.store(FREE, Relaxed);
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if sys::is_single_threaded() {
            self.lock.word.store(FREE, Release);
        } else if self.lock.word.swap(FREE, Release) == CONTENDED {
            let _ = futex::wake(&self.lock.word, futex::Flags::PRIVATE, 1);
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the lock.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the lock.
        unsafe { &mut *self.lock.value.get() }
    }
}
