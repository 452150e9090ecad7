//! Per-thread state of the layers above the runtime, in the [static TLS block](tls).
#![allow(unsafe_code)]

use std::cell::Cell;

use rsocket_core::engine::wait::spin;
use rsocket_sys::clock::Nanos;

use crate::sys::tls;

/// A thread starts with all of this zero, which must be a valid value of every field.
pub struct Local {
    /// The thread is the service thread, or has paused it.
    pub holds_service: Cell<bool>,
    /// The shared counter that the thread's `fork` has raised until the child runs, or zero.
    pub fork_gap: Cell<usize>,
    pub spin: spin::SpinHistory,
    pub poll: PollHistory,
    /// When the thread's last slice of the scan for inline calls ended, or zero if it has waited since.
    pub slice_ended: Cell<Nanos>,
}

/// When the thread's `poll` last asked the kernel and found nothing, and a hash of the fds that it named.
pub struct PollHistory {
    pub asked: Cell<Nanos>,
    pub fingerprint: Cell<u64>,
}

impl spin::HistoryStore for Local {
    #[inline]
    fn with<T>(work: impl FnOnce(&spin::SpinHistory) -> T) -> T {
        work(&local().spin)
    }
}

#[inline(always)]
pub fn local() -> &'static Local {
    // SAFETY: this is the slot's only use, and every field may be zero.
    unsafe { tls::block().upper_layers.get() }
}
