//! A hook as a system call: it is shielded from start to end, and its sleeps end when a signal
//! comes. Handlers and cancellation then act once its frames are gone, so they can lose nothing of
//! ours, and a call that is to be restarted starts again from the top.

use std::sync::atomic::Ordering::Relaxed;

use libc::{c_int, c_long, sigset_t};
use rustix::io::Errno;

use super::cancellation::{self, SIGCANCEL};
use super::{Shield, bit, interruptible};
use crate::runtime::local::local;
use crate::runtime::stack::{self, Work};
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

/// Runs a hook's body on the library's stack. The body fails with -1 and `errno`. On success `errno`
/// is as it was.
///
/// Cancellation can unwind from any instruction outside the shield. The frame that this is inlined
/// into must therefore have nothing to drop.
#[inline(always)]
pub fn run(kind: Kind, mut body: impl FnMut() -> isize) -> isize {
    let work = Work::new(&mut body);
    // SAFETY: `body` outlives these calls. The location is this thread's, and always valid.
    unsafe {
        if Shield::is_raised() {
            return run_nested(work);
        }
        let error = errno::location();
        let before = *error;
        match attempt(kind, work) {
            -1 => finish_failed(kind, work, before),
            result => finish(error, before, result),
        }
    }
}

/// It returns with the shield raised.
#[inline(always)]
unsafe fn attempt(kind: Kind, work: Work) -> isize {
    let signals = &local().signals;
    if kind == Kind::CancellationPoint {
        cancellation::act_if_pending();
    }
    signals.raise_first();
    signals.call.set(kind);
    // SAFETY: the caller's closure is still borrowed.
    let result = unsafe { stack::run_outermost(work) };
    signals.call.set(Kind::None);
    result
}

#[inline(always)]
unsafe fn finish(error: *mut c_int, before: c_int, result: isize) -> isize {
    let signals = &local().signals;
    signals.restarts.set(false);
    // SAFETY: the caller passes the location of `errno`.
    unsafe { *error = before };
    signals.lower_last(false);
    result
}

#[inline(never)]
unsafe fn finish_failed(kind: Kind, work: Work, before: c_int) -> isize {
    let signals = &local().signals;
    loop {
        let restarts = signals.restarts.replace(false);
        let is_interrupted = errno::get() == libc::EINTR;
        signals.lower_last(is_interrupted && !restarts);
        if !is_interrupted {
            return -1;
        } else if !restarts {
            if kind == Kind::CancellationPoint {
                cancellation::act_if_pending();
            }
            return -1;
        }
        errno::set(before);
        // SAFETY: the caller's closure is still borrowed.
        unsafe {
            match attempt(kind, work) {
                -1 => {}
                result => return finish(errno::location(), before, result),
            }
        }
    }
}

/// For a hook that another has called.
#[cold]
#[inline(never)]
unsafe fn run_nested(work: Work) -> isize {
    let signals = &local().signals;
    let outer = signals.call.replace(Kind::None);
    // SAFETY: the caller's closure is still borrowed.
    let result = unsafe { stack::run_nested(work) };
    signals.call.set(outer);
    result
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
    let (signals, words) = (&local().signals, [number as usize, a, b, c, d, e, f]);
    let can_be_cancelled = !sys::is_single_threaded()
        && (signals.call.get() == Kind::CancellationPoint || signals.was_asynchronous.get());
    // SAFETY: the caller's promise.
    let result = unsafe {
        match sandbox::is_restricted() || stack::is_unfit_for_sleep() {
            true => sleep_on_callers_stack(&words, can_be_cancelled),
            false => sleep(&words, can_be_cancelled),
        }
    };
    match result {
        interruptible::SKIPPED => None,
        -4095..0 => {
            errno::set(-result as c_int);
            Some(-1)
        }
        _ => Some(result),
    }
}

#[inline(always)]
unsafe fn sleep(words: &[usize; 7], can_be_cancelled: bool) -> c_long {
    let signals = &local().signals;
    if signals.wait_mask.load(Relaxed) != 0 {
        signals.note_own_mask();
    }
    // SAFETY: the caller's promise.
    unsafe {
        match can_be_cancelled {
            true => cancellable(words),
            false => interruptible::syscall(words, signals),
        }
    }
}

/// For a sleep whose signals cannot come on the library's stack.
#[cold]
#[inline(never)]
unsafe fn sleep_on_callers_stack(words: &[usize; 7], can_be_cancelled: bool) -> c_long {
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
    stack::sleep_on_callers(|| {
        let signals = &local().signals;
        // A filter may forbid the calls that defer a signal, so there the handlers run in the sleep.
        let _lowered = (sandbox::is_restricted()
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
        // SAFETY: the caller's promise.
        unsafe { sleep(words, can_be_cancelled) as isize }
    }) as c_long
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
