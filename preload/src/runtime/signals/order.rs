//! Keeping deferred real-time signals in their order.
//!
//! A signal that is queued again follows later ones of its number. So the oldest is kept here, and
//! each delivery of that number trades places with it.

use std::cell::UnsafeCell;
use std::ptr;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;

use libc::{c_int, siginfo_t};

use super::deferral;
use crate::runtime::local::local;

/// In `si_errno`, which no real-time signal uses, it marks the queued copy of a kept signal.
const PLACEHOLDER: c_int = 0x7273_6b74;

/// The part of a `siginfo_t` that a real-time signal uses.
type Head = [u64; 4];

struct Slot {
    /// Zero while it is free. Trampolines can nest, but not those of one number.
    signal: AtomicI32,
    oldest: UnsafeCell<Head>,
}

/// A slot for each number that is deferred at one time. Every thread's stack pays for them.
pub struct Order([Slot; 8]);

impl Order {
    fn slot_of(&self, signal: c_int) -> Option<&Slot> {
        (self.0.iter()).find(|slot| slot.signal.load(SeqCst) == signal)
    }

    /// For the trampoline. Returns whether the kernel took the signal.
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
        let is_queued = deferral::queue_again(&copy);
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
}

/// For a forked child, which has no pending signals.
pub fn forget_pending() {
    for slot in &local().signals.order.0 {
        slot.signal.store(0, SeqCst);
    }
}
