//! Keeps deferred real-time signals in the order in which they were sent.
//!
//! A signal that is queued again would follow later ones of its number. The oldest is therefore kept here, and
//! each delivery of that number trades places with it.

use std::cell::UnsafeCell;
use std::ptr;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;

use libc::{c_int, siginfo_t};

use crate::sys::signal::queue_again;

/// Put in `si_errno`, which no real-time signal uses, to identify the queued copy of a kept signal.
const PLACEHOLDER: c_int = 0x7273_6b74;

/// The part of a `siginfo_t` that a real-time signal uses.
type Head = [u64; 4];

struct Slot {
    /// Zero while the slot is free. Trampolines can nest, but not those of one signal number.
    signal: AtomicI32,
    oldest: UnsafeCell<Head>,
}

/// A slot for each signal number that is deferred at one time. There are few, since every thread's TLS has them.
pub struct RealtimeOrder([Slot; 8]);

impl RealtimeOrder {
    fn slot_of(&self, signal: c_int) -> Option<&Slot> {
        (self.0.iter()).find(|slot| slot.signal.load(SeqCst) == signal)
    }

    /// Queues a deferred signal again. Returns whether the kernel took it.
    pub(super) fn queue_again(&self, info: &siginfo_t) -> bool {
        let (signal, mut copy) = (info.si_signo, *info);
        let keeps = signal >= libc::SIGRTMIN()
            && info.si_code == libc::SI_QUEUE
            && self.slot_of(signal).is_none();
        let claim =
            |slot: &&Slot| (slot.signal.compare_exchange(0, signal, SeqCst, SeqCst)).is_ok();
        let slot = keeps.then(|| self.0.iter().find(claim)).flatten();
        if let Some(slot) = slot {
            // SAFETY: the slot is this number's, and a `siginfo_t` starts with a head.
            unsafe { *slot.oldest.get() = ptr::from_ref(info).cast::<Head>().read() };
            copy.si_errno = PLACEHOLDER;
        }
        let is_queued = queue_again(&copy);
        if let Some(slot) = slot.filter(|_| !is_queued) {
            slot.signal.store(0, SeqCst);
        }
        is_queued
    }

    /// For the trampoline, before a handler runs: gives `info` the oldest signal of its number.
    pub(super) fn restore(&self, info: &mut siginfo_t) {
        if let Some(slot) = self.slot_of(info.si_signo) {
            let is_last = info.si_errno == PLACEHOLDER;
            // SAFETY: as in `queue_again`.
            unsafe { ptr::swap(slot.oldest.get(), ptr::from_mut(info).cast()) };
            if is_last {
                slot.signal.store(0, SeqCst);
            }
        }
    }

    pub(super) fn clear(&self) {
        self.0.iter().for_each(|slot| slot.signal.store(0, SeqCst));
    }
}
