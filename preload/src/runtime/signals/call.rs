//! A hook as a system call: it is shielded from start to end, and its sleeps end when a signal
//! comes. Handlers and cancellation then act once its frames are gone, so they can lose nothing of
//! ours, and a call that is to be restarted starts again from the top.

use std::sync::atomic::Ordering::Relaxed;

use libc::{c_int, c_long, sigset_t};
use rustix::io::Errno;

use super::cancellation::{self, SIGCANCEL};
use super::{Shield, bit, interruptible};
use crate::runtime::local::local;
use crate::sys::{self, errno, sandbox};

/// What the calling thread is in.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// No such hook, or one that was called with a shield raised already.
    None = 0,
    Plain,
    CancellationPoint,
}

/// Runs a hook's body, which fails with -1 and `errno`. On success `errno` is as it was.
///
/// Cancellation can unwind from any instruction outside the shield. The frame that this is inlined
/// into must therefore have nothing to drop, and `body` must not be inlined.
#[inline(always)]
pub fn run(kind: Kind, body: impl Fn() -> isize) -> isize {
    let signals = &local().signals;
    if Shield::is_raised() {
        let outer = signals.call.replace(Kind::None);
        let result = body();
        signals.call.set(outer);
        return result;
    }
    let error = errno::location();
    // SAFETY: the location is this thread's, and always valid.
    let before = unsafe { *error };
    loop {
        if kind == Kind::CancellationPoint {
            cancellation::act_if_pending();
        }
        signals.raise_first();
        signals.call.set(kind);
        let result = body();
        signals.call.set(Kind::None);
        let restarts = signals.restarts.take();
        // SAFETY: as above.
        let is_interrupted = unsafe {
            if result != -1 {
                *error = before;
            }
            result == -1 && *error == libc::EINTR
        };
        signals.lower_last(is_interrupted && !restarts);
        if !is_interrupted {
            return result;
        } else if restarts {
            errno::set(before);
        } else {
            if kind == Kind::CancellationPoint {
                cancellation::act_if_pending();
            }
            return result;
        }
    }
}

/// Wraps a hook's body. A cancellation that is pending as it goes to sleep unwinds from there.
#[inline(always)]
pub fn unwinding<T>(body: impl FnOnce() -> T) -> T {
    struct Cancelled;
    impl Drop for Cancelled {
        fn drop(&mut self) {
            let signals = &local().signals;
            if signals.call.replace(Kind::None) != Kind::None {
                signals.lower_last(false);
            }
        }
    }
    let cancelled = Cancelled;
    let result = body();
    std::mem::forget(cancelled);
    result
}

#[inline(always)]
pub fn is_running() -> bool {
    local().signals.call.get() != Kind::None
}

/// For a call that has done less than it was asked to. If a cancellation stopped it, glibc acts on
/// that up to 2.40, and from then on returns the result.
#[inline]
pub fn note_cut_short() {
    let signals = &local().signals;
    if signals.deferred.load(Relaxed) & bit(SIGCANCEL) != 0
        && signals.call.get() == Kind::CancellationPoint
    {
        (signals.is_cancelled).set(cancellation::acts_after_side_effects());
    }
}

#[inline]
pub fn noting_short(wanted: usize, moved: Result<usize, Errno>) -> Result<usize, Errno> {
    if moved.is_ok_and(|moved| moved < wanted) {
        note_cut_short();
    }
    moved
}

/// Whether the hook holds no lock, and so may sleep.
#[inline]
pub fn may_sleep() -> bool {
    is_running() && local().signals.shields.load(Relaxed) == 1
}

/// The error that has the call made again, once any waiting handlers have run.
pub fn restart() -> Errno {
    local().signals.restarts.set(true);
    Errno::INTR
}

/// While it lives, the signals in a wait's own mask do not end that wait.
pub struct WaitMask(());

impl WaitMask {
    #[inline]
    pub fn apply(mask: Option<&sigset_t>) -> Self {
        // SAFETY: the kernel's mask is the first word of libc's.
        let mask = mask.map_or(0, |mask| unsafe {
            // No mask can block it, so its bit tells an empty mask from none.
            std::ptr::from_ref(mask).cast::<u64>().read_unaligned() | bit(libc::SIGKILL)
        });
        let signals = &local().signals;
        signals.wait_mask.store(mask & !bit(SIGCANCEL), Relaxed);
        Self(())
    }
}

impl Drop for WaitMask {
    #[inline]
    fn drop(&mut self) {
        local().signals.wait_mask.store(0, Relaxed);
        local().signals.own_mask.store(0, Relaxed);
    }
}

/// Makes a system call that may sleep, and returns as libc does. `None` if it was not made, or is to
/// be restarted, because a signal is waiting. No lock may be held.
///
/// # Safety
/// The arguments must be valid for that call.
#[inline]
pub unsafe fn unless_signalled(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> Option<c_long> {
    /// Raises the shield again, even when a handler unwinds.
    struct Lowered {
        call: Kind,
        was_asynchronous: bool,
        wait_mask: u64,
    }
    impl Drop for Lowered {
        fn drop(&mut self) {
            let signals = &local().signals;
            signals.raise_first();
            signals.call.set(self.call);
            signals.was_asynchronous.set(self.was_asynchronous);
            signals.wait_mask.store(self.wait_mask, Relaxed);
        }
    }
    let (signals, words) = (&local().signals, [number as usize, a, b, c, d, e, f]);
    let can_be_cancelled = !sys::is_single_threaded()
        && (signals.call.get() == Kind::CancellationPoint || signals.was_asynchronous.get());
    // A filter may forbid the calls that defer a signal, so there the handlers run in the sleep.
    let lowered = (sandbox::is_restricted()
        && signals.shields.load(Relaxed) == 1
        && signals.deferred.load(Relaxed) == 0)
        .then(|| {
            let lowered = Lowered {
                call: signals.call.replace(Kind::None),
                was_asynchronous: signals.was_asynchronous.get(),
                wait_mask: signals.wait_mask.swap(0, Relaxed),
            };
            signals.lower_last(false);
            lowered
        });
    if signals.wait_mask.load(Relaxed) != 0 {
        signals.note_own_mask();
    }
    // SAFETY: the caller's promise.
    let result = unsafe {
        match can_be_cancelled {
            true => cancellable(&words),
            false => interruptible::syscall(&words, signals),
        }
    };
    drop(lowered);
    match result {
        interruptible::SKIPPED => None,
        -4095..0 => {
            errno::set(-result as c_int);
            Some(-1)
        }
        _ => Some(result),
    }
}

/// It has nothing to drop: if glibc's handler could not be wrapped, any instruction here can unwind.
#[inline(never)]
unsafe fn cancellable(words: &[usize; 7]) -> c_long {
    cancellation::make_asynchronous();
    // SAFETY: the caller's promise.
    let result = unsafe { interruptible::syscall(words, &local().signals) };
    cancellation::make_deferred();
    result
}
