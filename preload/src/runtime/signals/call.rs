//! Runs a hook's body so that, to the program, it behaves as one system call.
//!
//! Signals are deferred from its start to its end, and end its sleeps. Handlers and cancellation act only once
//! its frames are gone, so they cannot lose a lock or a byte. A restarted call runs the whole body again.

use std::sync::atomic::Ordering::Relaxed;

use libc::{c_int, c_long, sigset_t};
use rustix::io::Errno;

use super::cancellation::SIGCANCEL;
use super::guard::{CallKind, SignalGuard, signal_state};
use super::{cancellation, interruptible};
use crate::runtime::on_drop::OnDrop;
use crate::runtime::stack::Work;
use crate::runtime::{sandbox, stack};
use crate::sys::signal::bit;
use crate::sys::{self, errno};

/// Runs a hook's body, which fails with -1 and `errno`, on the library's stack. Success keeps `errno`.
///
/// Cancellation can unwind from any instruction outside the signal guard. The frame that this is inlined into
/// must therefore have nothing to drop.
#[inline(always)]
pub fn run(kind: CallKind, mut body: impl FnMut() -> isize) -> isize {
    let work = Work::new(&mut body);
    // SAFETY: `body` outlives these calls. The location is this thread's, and always valid.
    unsafe {
        if SignalGuard::is_held() {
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

/// Runs the body once, and returns with the signal guard still held.
#[inline(always)]
unsafe fn attempt(kind: CallKind, work: Work) -> isize {
    let signals = signal_state();
    if kind == CallKind::CancellationPoint {
        cancellation::act_if_pending();
    }
    signals.enter_first_guard();
    signals.call.set(kind);
    // SAFETY: the caller's closure is still borrowed.
    let result = unsafe { stack::run_outermost(work) };
    signals.call.set(CallKind::None);
    result
}

#[inline(always)]
unsafe fn finish(error: *mut c_int, before: c_int, result: isize) -> isize {
    let signals = signal_state();
    signals.restarts.set(false);
    // SAFETY: the caller passes the location of `errno`.
    unsafe { *error = before };
    signals.leave_last_guard(false);
    result
}

#[inline(never)]
unsafe fn finish_failed(kind: CallKind, work: Work, before: c_int) -> isize {
    let signals = signal_state();
    loop {
        let restarts = signals.restarts.replace(false);
        let is_interrupted = errno::get() == libc::EINTR;
        signals.leave_last_guard(is_interrupted && !restarts);
        if !is_interrupted {
            return -1;
        } else if !restarts {
            if kind == CallKind::CancellationPoint {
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

/// Runs the body of a hook that another hook has called, and leaves signals to the outer one.
#[cold]
#[inline(never)]
unsafe fn run_nested(work: Work) -> isize {
    let signals = signal_state();
    let outer = signals.call.replace(CallKind::None);
    // SAFETY: the caller's closure is still borrowed.
    let result = unsafe { stack::run_nested(work) };
    signals.call.set(outer);
    result
}

/// Wraps a hook's body, to release the signal guard if a cancellation unwinds from one of its sleeps.
#[inline(always)]
pub fn with_unwind_cleanup<T>(body: impl FnOnce() -> T) -> T {
    let cancelled = OnDrop(|| {
        let signals = signal_state();
        if signals.call.replace(CallKind::None) != CallKind::None {
            signals.leave_last_guard(false);
        }
    });
    let result = body();
    std::mem::forget(cancelled);
    result
}

/// Whether the thread is in the body of a hook that [`run`] has started.
#[inline(always)]
pub fn is_running() -> bool {
    signal_state().call.get() != CallKind::None
}

/// Records that the call has done less than it was asked to. If a cancellation stopped it, glibc up to 2.40 acts
/// on that cancellation, and later versions return the result.
#[inline]
pub fn note_cut_short() {
    let signals = signal_state();
    if signals.deferred.load(Relaxed) & bit(SIGCANCEL) != 0
        && signals.call.get() == CallKind::CancellationPoint
    {
        (signals.is_cancelled).set(cancellation::acts_after_side_effects());
    }
}

/// Passes `moved` on, after [`note_cut_short`] if it is less than `wanted`.
#[inline]
pub fn note_if_short(wanted: usize, moved: Result<usize, Errno>) -> Result<usize, Errno> {
    if moved.is_ok_and(|moved| moved < wanted) {
        note_cut_short();
    }
    moved
}

/// Whether the hook holds no lock, and so may sleep.
#[inline]
pub fn may_sleep() -> bool {
    is_running() && signal_state().guards.load(Relaxed) == 1
}

/// Asks for the hook to be run again once any waiting handlers have run. The body must return this error.
pub fn request_restart() -> Errno {
    signal_state().restarts.set(true);
    Errno::INTR
}

/// Applies the mask of a `ppoll`, `pselect` or `epoll_pwait`: until the drop, its signals end no wait.
pub struct WaitMask(());

impl WaitMask {
    #[inline]
    pub fn apply(mask: Option<&sigset_t>) -> Self {
        // SAFETY: the kernel's mask is the first word of libc's.
        let mask = mask.map_or(0, |mask| unsafe {
            // No mask can block `SIGKILL`, so its bit tells an empty mask from none.
            std::ptr::from_ref(mask).cast::<u64>().read_unaligned() | bit(libc::SIGKILL)
        });
        let signals = signal_state();
        signals.wait_mask.store(mask & !bit(SIGCANCEL), Relaxed);
        Self(())
    }
}

impl Drop for WaitMask {
    #[inline]
    fn drop(&mut self) {
        signal_state().wait_mask.store(0, Relaxed);
        signal_state().own_mask.store(0, Relaxed);
    }
}

/// Makes a system call that may sleep, and returns as libc does. `None` if it was not made, or is to
/// be restarted, because a signal is waiting. No lock may be held.
///
/// # Safety
/// The arguments must be valid for that call.
#[inline]
pub unsafe fn unless_signalled(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> Option<c_long> {
    let (signals, words) = (signal_state(), [number as usize, a, b, c, d, e, f]);
    let can_be_cancelled = !sys::is_single_threaded()
        && (signals.call.get() == CallKind::CancellationPoint || signals.was_asynchronous.get());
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
    let signals = signal_state();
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

/// Sleeps off the library's stack, for when signals cannot be delivered or deferred there.
#[cold]
#[inline(never)]
unsafe fn sleep_on_callers_stack(words: &[usize; 7], can_be_cancelled: bool) -> c_long {
    stack::sleep_on_callers_stack(|| {
        let signals = signal_state();
        // A filter may forbid the calls that defer a signal, so there the handlers run in the sleep.
        let runs_handlers = sandbox::is_restricted()
            && signals.guards.load(Relaxed) == 1
            && signals.deferred.load(Relaxed) == 0;
        let _guard_again = runs_handlers.then(|| {
            let call = signals.call.replace(CallKind::None);
            let was_asynchronous = signals.was_asynchronous.get();
            let wait_mask = signals.wait_mask.swap(0, Relaxed);
            OnDrop(move || {
                signals.enter_first_guard();
                signals.call.set(call);
                signals.was_asynchronous.set(was_asynchronous);
                signals.wait_mask.store(wait_mask, Relaxed);
            })
        });
        if runs_handlers {
            signals.leave_last_guard(false);
        }
        // SAFETY: the caller's promise.
        unsafe { sleep(words, can_be_cancelled) as isize }
    }) as c_long
}

/// Sleeps as a cancellation point. The frame has nothing to drop: if glibc's handler could not be wrapped, any
/// instruction here can unwind.
#[inline(never)]
unsafe fn cancellable(words: &[usize; 7]) -> c_long {
    cancellation::make_asynchronous();
    // SAFETY: the caller's promise.
    let result = unsafe { interruptible::syscall(words, signal_state()) };
    cancellation::make_deferred();
    result
}
