//! Putting a thread's signals off, and delivering them afterwards.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, compiler_fence};

use libc::{c_int, siginfo_t, ucontext_t};

use super::call::Kind;
use super::cancellation::{self, SIGCANCEL};
use super::order::Order;
use super::{bit, handlers, interruptible};
use crate::runtime::local::local;
use crate::runtime::real;
use crate::sys::{self, errno};

/// One thread's state. What the trampoline changes is atomic, because it interrupts that thread.
#[repr(C)]
pub struct Deferral {
    /// The signals that wait for the last shield to drop.
    pub(super) deferred: AtomicU64,
    /// The mask of the wait that is under way, or zero. A signal in it does not end that wait.
    pub(super) wait_mask: AtomicU64,
    /// The thread's own mask, once such a wait has slept. A signal's frame need not show it.
    pub(super) own_mask: AtomicU64,
    /// The deferred signals that only a wait's mask let in.
    let_in: AtomicU64,
    /// The mask of the wait that a deferred signal came in, or zero.
    interrupted_mask: AtomicU64,
    /// The frame of a copy that may meet a truncated file, or zero.
    pub(super) copy_frame: AtomicUsize,
    pub(super) shields: AtomicU32,
    /// A deferred signal lacks `SA_RESTART`.
    interrupts: AtomicBool,
    /// The thread's cancellation type was asynchronous before the first shield.
    pub(super) was_asynchronous: Cell<bool>,
    pub(super) call: Cell<Kind>,
    /// The `EINTR` that the call is about to return asks for it to be made again.
    pub(super) restarts: Cell<bool>,
    /// A cancellation has cut the call short, and is to act in place of its result.
    pub(super) is_cancelled: Cell<bool>,
    pub(super) order: Order,
}

/// Puts off the calling thread's signal handlers, and its asynchronous cancellation, until it is dropped.
pub struct Shield(PhantomData<*const ()>);

impl Shield {
    #[inline(always)]
    pub fn raise() -> Self {
        #[cold]
        fn raise_first() {
            local().signals.raise_first();
        }
        let shields = &local().signals.shields;
        match shields.load(Relaxed) {
            0 => raise_first(),
            count => shields.store(count + 1, Relaxed),
        }
        compiler_fence(SeqCst);
        Self(PhantomData)
    }

    #[inline(always)]
    pub fn is_raised() -> bool {
        local().signals.shields.load(Relaxed) > 0
    }

    /// Whether a handler is waiting to run, and should end a wait.
    #[inline]
    pub fn is_signalled(&self) -> bool {
        let signals = &local().signals;
        signals.deferred.load(Relaxed) & !signals.wait_mask.load(Relaxed) != 0
    }

    /// Whether each waiting handler asked for interrupted calls to be restarted.
    pub fn may_restart(&self) -> bool {
        !local().signals.interrupts.load(Relaxed)
    }
}

impl Drop for Shield {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        fn lower_last() {
            local().signals.lower_last(false);
        }
        let shields = &local().signals.shields;
        compiler_fence(SeqCst);
        match shields.load(Relaxed) {
            1 => lower_last(),
            count => shields.store(count - 1, Relaxed),
        }
    }
}

impl Deferral {
    #[inline(always)]
    pub(super) fn raise_first(&self) {
        let was_asynchronous = !sys::is_single_threaded() && cancellation::make_deferred();
        self.shields.store(1, Relaxed);
        compiler_fence(SeqCst);
        self.was_asynchronous.set(was_asynchronous);
    }

    /// A handler or a cancellation may leave this, and never return. If the call `was_interrupted`,
    /// handlers run under its mask, as in Linux.
    #[inline(always)]
    pub(super) fn lower_last(&self, was_interrupted: bool) {
        let was_asynchronous = self.was_asynchronous.get();
        compiler_fence(SeqCst);
        self.shields.store(0, Relaxed);
        compiler_fence(SeqCst);
        if was_asynchronous || self.deferred.load(Relaxed) != 0 {
            self.deliver(was_asynchronous, was_interrupted);
        }
    }

    /// It has nothing to drop, since cancellation can unwind from any of its instructions.
    #[cold]
    #[inline(never)]
    fn deliver(&self, was_asynchronous: bool, was_interrupted: bool) {
        let let_in = self.let_in.swap(0, Relaxed);
        let mask = self.interrupted_mask.swap(0, Relaxed);
        let is_cancelled = self.is_cancelled.take();
        self.interrupts.store(false, Relaxed);
        compiler_fence(SeqCst);
        let blocked = self.deferred.swap(0, Relaxed) & !let_in & !bit(SIGCANCEL);
        let error = errno::get();
        if was_asynchronous {
            cancellation::make_asynchronous();
        }
        if was_interrupted && mask != 0 {
            let no_time = [0u64; 2];
            let (no_time, mask) = (&raw const no_time as usize, &raw const mask as usize);
            // SAFETY: there are no descriptors, and the kernel finds a time-out and a mask.
            unsafe { real::syscall(libc::SYS_ppoll, 0, 0, no_time, mask, size_of::<u64>(), 0) };
        }
        if blocked != 0 {
            change_mask(libc::SIG_UNBLOCK, blocked);
        }
        if is_cancelled {
            cancellation::act_if_pending();
        }
        errno::set(error);
    }

    /// For a wait that is about to sleep under its own mask.
    #[cold]
    pub(super) fn note_own_mask(&self) {
        let mask = change_mask(libc::SIG_BLOCK, 0).unwrap_or(0);
        let ours = self.deferred.load(Relaxed) & !self.let_in.load(Relaxed);
        self.own_mask.store(mask & !ours, Relaxed);
    }

    /// Whether a signal must wait. One that comes as others are being delivered joins them.
    pub(super) fn is_deferring(&self) -> bool {
        self.shields.load(Relaxed) > 0 || self.deferred.load(Relaxed) != 0
    }

    /// For the trampoline. Returns false if the signal could not be queued again.
    pub(super) fn defer(&self, info: &siginfo_t, context: &mut ucontext_t) -> bool {
        let signal = info.si_signo;
        let Some(action) = handlers::query(signal) else {
            return false;
        };
        if action.sa_flags & libc::SA_NODEFER != 0 {
            change_mask(libc::SIG_BLOCK, bit(signal));
        }
        if !self.order.queue_again(info) {
            return false;
        }
        handlers::undo_reset(signal, action);
        let let_in = self.own_mask.load(Relaxed) & bit(signal);
        self.let_in.fetch_or(let_in, Relaxed);
        let mask = self.wait_mask.load(Relaxed);
        self.interrupted_mask.fetch_or(mask, Relaxed);
        if action.sa_flags & libc::SA_RESTART == 0 {
            self.interrupts.store(true, Relaxed);
        }
        self.note_deferred(signal, context);
        true
    }

    pub(super) fn note_deferred(&self, signal: c_int, context: &mut ucontext_t) {
        // What an inner frame has blocked would be let in again as an outer one returns.
        let deferred = self.deferred.fetch_or(bit(signal), Relaxed) | bit(signal);
        // SAFETY: the kernel's mask is the first word of libc's.
        unsafe { *(&raw mut context.uc_sigmask).cast::<u64>() |= deferred & !bit(SIGCANCEL) };
        interruptible::check_again(context);
    }
}

/// Makes the signal pending for the calling thread. Returns whether the kernel took it.
pub(super) fn queue_again(info: &siginfo_t) -> bool {
    let process = rustix::process::getpid().as_raw_pid() as usize;
    let thread = rustix::thread::gettid().as_raw_pid() as usize;
    let (signal, info) = (info.si_signo as usize, std::ptr::from_ref(info) as usize);
    let call = libc::SYS_rt_tgsigqueueinfo;
    // SAFETY: the kernel only reads `info`.
    unsafe { real::syscall(call, process, thread, signal, info, 0, 0) == 0 }
}

/// Returns the mask as it was, or `None` if a sandbox denies the call.
pub(in crate::runtime) fn change_mask(how: c_int, signals: u64) -> Option<u64> {
    let (mut before, size) = (0u64, size_of_val(&signals));
    let (set, old) = (&raw const signals as usize, &raw mut before as usize);
    // SAFETY: the kernel reads `size` bytes at `set`, and writes as many at `old`.
    let result = errno::kept(|| unsafe {
        real::syscall(libc::SYS_rt_sigprocmask, how as usize, set, old, size, 0, 0)
    });
    (result == 0).then_some(before)
}
