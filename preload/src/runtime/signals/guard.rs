//! [`SignalGuard`], which defers a thread's signals, and their delivery when the last guard is dropped.
//!
//! The trampoline in `handlers` does the deferring: it blocks the signal and queues it again. Delivery is then
//! only a matter of unblocking it.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, compiler_fence};

use super::cancellation::{self, SIGCANCEL};
use super::order::RealtimeOrder;
use crate::sys::signal::{bit, change_mask};
use crate::sys::syscall::syscall;
use crate::sys::{self, errno, tls};

/// Which kind of hook the calling thread is in.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum CallKind {
    /// None that acts as a system call, or one that was called with a guard held already.
    None = 0,
    Plain,
    CancellationPoint,
}

/// One thread's signal state. What the trampoline changes is atomic, because it interrupts that thread.
#[repr(C)]
pub(super) struct SignalState {
    /// The signals that wait for the last signal guard to drop.
    pub(super) deferred: AtomicU64,
    /// The mask of the wait that is under way, or zero. A signal in it does not end that wait.
    pub(super) wait_mask: AtomicU64,
    /// The thread's own mask, once such a wait has slept. A signal's frame need not show it.
    pub(super) own_mask: AtomicU64,
    /// The deferred signals that the thread's own mask blocks, and that only a wait's mask let in.
    pub(super) unblocked_by_wait: AtomicU64,
    /// The mask of the wait that a deferred signal came in, or zero.
    pub(super) interrupted_mask: AtomicU64,
    /// The frame of a copy that may meet a truncated file, or zero.
    pub(super) copy_frame: AtomicUsize,
    /// How many guards the thread holds.
    pub(super) guards: AtomicU32,
    /// A deferred signal lacks `SA_RESTART`.
    pub(super) interrupts: AtomicBool,
    /// The thread's cancellation type was asynchronous before the first signal guard.
    pub(super) was_asynchronous: Cell<bool>,
    pub(super) call: Cell<CallKind>,
    /// The `EINTR` that the call is about to return asks for it to be made again.
    pub(super) restarts: Cell<bool>,
    /// A cancellation has cut the call short, and is to act in place of its result.
    pub(super) is_cancelled: Cell<bool>,
    pub(super) order: RealtimeOrder,
}

#[inline(always)]
pub(super) fn signal_state() -> &'static SignalState {
    // SAFETY: this is the slot's only use, and every field may be zero.
    unsafe { tls::block().signals.get() }
}

/// Defers the calling thread's signal handlers, and its asynchronous cancellation, until it is dropped.
pub struct SignalGuard(PhantomData<*const ()>);

impl SignalGuard {
    #[inline(always)]
    pub fn new() -> Self {
        #[cold]
        fn enter_first_guard() {
            signal_state().enter_first_guard();
        }
        let guards = &signal_state().guards;
        match guards.load(Relaxed) {
            0 => enter_first_guard(),
            count => guards.store(count + 1, Relaxed),
        }
        compiler_fence(SeqCst);
        Self(PhantomData)
    }

    #[inline(always)]
    pub fn is_held() -> bool {
        signal_state().guards.load(Relaxed) > 0
    }

    /// Whether a handler is waiting to run, and should end a wait.
    #[inline]
    pub fn is_signalled(&self) -> bool {
        let signals = signal_state();
        signals.deferred.load(Relaxed) & !signals.wait_mask.load(Relaxed) != 0
    }

    /// Whether each waiting handler asked for interrupted calls to be restarted.
    pub fn may_restart(&self) -> bool {
        !signal_state().interrupts.load(Relaxed)
    }
}

impl Drop for SignalGuard {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        fn leave_last_guard() {
            signal_state().leave_last_guard(false);
        }
        let guards = &signal_state().guards;
        compiler_fence(SeqCst);
        match guards.load(Relaxed) {
            1 => leave_last_guard(),
            count => guards.store(count - 1, Relaxed),
        }
    }
}

impl SignalState {
    #[inline(always)]
    pub(super) fn enter_first_guard(&self) {
        let was_asynchronous = !sys::is_single_threaded() && cancellation::make_deferred();
        self.guards.store(1, Relaxed);
        compiler_fence(SeqCst);
        self.was_asynchronous.set(was_asynchronous);
    }

    /// Runs the deferred handlers, so a `longjmp` or a cancellation may keep this from returning. If the call
    /// `was_interrupted`, handlers run under its mask, as in Linux.
    #[inline(always)]
    pub(super) fn leave_last_guard(&self, was_interrupted: bool) {
        let was_asynchronous = self.was_asynchronous.get();
        compiler_fence(SeqCst);
        self.guards.store(0, Relaxed);
        compiler_fence(SeqCst);
        if was_asynchronous || self.deferred.load(Relaxed) != 0 {
            self.deliver(was_asynchronous, was_interrupted);
        }
    }

    /// The frame has nothing to drop, since cancellation can unwind from any of its instructions.
    #[cold]
    #[inline(never)]
    fn deliver(&self, was_asynchronous: bool, was_interrupted: bool) {
        let unblocked_by_wait = self.unblocked_by_wait.swap(0, Relaxed);
        let mask = self.interrupted_mask.swap(0, Relaxed);
        let is_cancelled = self.is_cancelled.take();
        self.interrupts.store(false, Relaxed);
        compiler_fence(SeqCst);
        let blocked = self.deferred.swap(0, Relaxed) & !unblocked_by_wait & !bit(SIGCANCEL);
        let error = errno::get();
        if was_asynchronous {
            cancellation::make_asynchronous();
        }
        if was_interrupted && mask != 0 {
            let (no_time, mask) = ([0u64; 2], &raw const mask);
            // SAFETY: there are no descriptors, and the kernel finds a timeout and a mask.
            let _ = unsafe { syscall!(libc::SYS_ppoll, 0, 0, &raw const no_time, mask, 8) };
        }
        if blocked != 0 {
            change_mask(libc::SIG_UNBLOCK, blocked);
        }
        if is_cancelled {
            cancellation::act_if_pending();
        }
        errno::set(error);
    }

    /// Records the thread's mask, before a wait sleeps under another.
    #[cold]
    pub(super) fn note_own_mask(&self) {
        let mask = change_mask(libc::SIG_BLOCK, 0).unwrap_or(0);
        let ours = self.deferred.load(Relaxed) & !self.unblocked_by_wait.load(Relaxed);
        self.own_mask.store(mask & !ours, Relaxed);
    }
}

/// For a forked child, which has no pending signals.
pub fn forget_pending() {
    signal_state().order.clear();
}
