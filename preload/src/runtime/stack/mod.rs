//! The library's own stack, so that a hook takes almost none of its caller's.
//!
//! A thread gets one at its first need and keeps it until it ends. The stack is used only under a [`SignalGuard`].
//! The program's code that can run even so, such as the handler of a fault, is [moved back](on_callers_stack) to
//! the stack that the hook was called on. A thread that can get no stack runs the library's code where it is.
#![allow(unsafe_code)]

mod pool;
mod switch;

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, compiler_fence};

use libc::ucontext_t;
use pool::PooledStack;
pub use pool::ranges;
pub(super) use switch::Work;
use switch::stack_pointer;

use super::on_drop::OnDrop;
use super::signals::guard::SignalGuard;
use super::{config, sandbox};
use crate::sys::signal::{bit, change_mask};
use crate::sys::{errno, tls};

/// A thread that found no stack asks again after so many calls.
const CALLS_BEFORE_RETRY: u8 = u8::MAX;
/// Every signal but those that a fault raises, for which a blocked thread would be killed.
const MASKABLE: u64 = !(bit(libc::SIGSEGV)
    | bit(libc::SIGBUS)
    | bit(libc::SIGILL)
    | bit(libc::SIGFPE)
    | bit(libc::SIGTRAP)
    | bit(libc::SIGSYS));

/// One more than the key whose destructor frees a thread's stack. While it is zero no thread gets one.
static KEY: AtomicU32 = AtomicU32::new(0);

/// One thread's state. A `vfork` child shares its parent's, and has left the stack before `exec`.
#[repr(C)]
struct StackState {
    /// The stack's top, or zero if the next switch must take the slow path.
    top: Cell<usize>,
    /// Where the hook left its caller's stack, or zero outside one.
    left_at: Cell<usize>,
    slot: Cell<PooledStack>,
    /// The start and the size of the `sigaltstack` that a handler last ran on.
    alternate: Cell<(usize, usize)>,
    /// The mask to go back to, while `is_masked`.
    mask: Cell<u64>,
    is_masked: Cell<bool>,
    /// Hooks must not switch: the stack holds frames that wait for the program, or is shared.
    is_unusable: Cell<bool>,
    /// The key's destructor has run, so each call must give the stack back itself.
    is_exiting: Cell<bool>,
    /// The thread's last request for a stack failed.
    is_missing: Cell<bool>,
    calls_before_retry: Cell<u8>,
}

#[inline(always)]
fn stack_state() -> &'static StackState {
    // SAFETY: this is the slot's only use, and every field may be zero.
    unsafe { tls::block().stack.get() }
}

/// Lets threads have stacks. Call this at start-up: only glibc's first 32 keys are set without `malloc`.
pub fn enable() {
    extern "C" fn on_thread_exit(_: *mut c_void) {
        let (stack, _signal_guard) = (stack_state(), SignalGuard::new());
        stack.is_exiting.set(true);
        stack.release();
    }
    let mut key = 0;
    // SAFETY: libc fills in the key.
    if unsafe { libc::pthread_key_create(&mut key, Some(on_thread_exit)) } == 0 && key < 32 {
        KEY.store(key + 1, Relaxed);
    }
}

/// Runs a part of an unguarded hook on our stack and behind a signal guard, and leaves `errno` as it was.
/// `work` must not call the program back, or make the program's own call.
#[inline(never)]
pub fn run<T>(work: impl FnOnce() -> T) -> T {
    let (mut work, mut result) = (Some(work), None);
    let mut once = || {
        result = work.take().map(|work| work());
        0
    };
    // SAFETY: the closure outlives the call.
    errno::kept(|| unsafe { run_nested(Work::new(&mut once)) });
    result.expect("it has run")
}

/// A value that an unguarded hook holds across the program's call, and that is dropped on our stack.
pub struct DropOnOurStack<T>(Option<T>);

impl<T> DropOnOurStack<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T> Drop for DropOnOurStack<T> {
    fn drop(&mut self) {
        run(|| self.0 = None);
    }
}

/// Runs `work` on our stack and behind a signal guard, for a caller that may be in a hook already.
///
/// # Safety
/// The closure must still be borrowed.
#[inline(never)]
pub(super) unsafe fn run_nested(work: Work) -> isize {
    // The stack pointer would not tell: a subprocess has its own stack while its parent waits on ours.
    let is_in_use = SignalGuard::is_held() && stack_state().left_at.get() != 0;
    let _signal_guard = SignalGuard::new();
    // SAFETY: the caller's promise.
    unsafe {
        match is_in_use {
            true => work.run_here(),
            false => switch_slow_path(work),
        }
    }
}

/// Runs `work` on our stack.
///
/// # Safety
/// The closure must still be borrowed, and the caller has just raised the thread's first signal guard.
#[inline(always)]
pub(super) unsafe fn run_outermost(work: Work) -> isize {
    let stack = stack_state();
    // SAFETY: with no signal guard before this one, the stack has frames only during `on_callers_stack`, and
    // `top` is then zero.
    unsafe {
        match stack.top.get() {
            0 if !config::is_on() => run_unswitched(work),
            0 => switch_slow_path(work),
            top => stack.switch(top, work),
        }
    }
}

/// Once the library is off, a system call is only passed on, which is not worth masking signals for.
#[cold]
#[inline(never)]
unsafe fn run_unswitched(work: Work) -> isize {
    // SAFETY: the caller's closure is still borrowed.
    unsafe { work.run_here() }
}

#[cold]
#[inline(never)]
unsafe fn switch_slow_path(work: Work) -> isize {
    let stack = stack_state();
    let leave = || {
        stack.unmask();
        if stack.is_exiting.get() {
            stack.release();
        }
    };
    // Once we have left a `sigaltstack`, the kernel would put the next signal on the frames there.
    // While the library is off, no trampoline puts signals off or notices such a stack.
    let must_mask = stack.is_on_alternate() || !config::is_on();
    let leaving = (!stack.is_unusable.get()).then(|| OnDrop(leave));
    let is_ready = leaving.is_some()
        && (stack.slot.get().is_some() || stack.acquire())
        && (!must_mask || stack.mask());
    if !is_ready {
        // SAFETY: the caller's closure is still borrowed.
        return unsafe { work.run_here() };
    }
    let top = stack.slot.get().stack().end;
    if !must_mask && !stack.is_exiting.get() {
        stack.top.set(top);
    }
    // SAFETY: as above, and the stack is this thread's and has no frames.
    unsafe { stack.switch(top, work) }
}

impl StackState {
    #[inline(always)]
    unsafe fn switch(&self, top: usize, work: Work) -> isize {
        // SAFETY: the caller vouches for both.
        let result = unsafe { work.run_at(top, &self.left_at) };
        self.left_at.set(0);
        result
    }

    #[inline(never)]
    fn acquire(&self) -> bool {
        let Some(key) = KEY.load(Relaxed).checked_sub(1) else {
            return false;
        };
        if let Some(left) = self.calls_before_retry.get().checked_sub(1) {
            self.calls_before_retry.set(left);
            return false;
        }
        let slot = errno::kept(PooledStack::take);
        self.is_missing.set(slot.is_none());
        let Some(slot) = slot else {
            self.calls_before_retry.set(CALLS_BEFORE_RETRY);
            return false;
        };
        self.slot.set(slot);
        if !self.is_exiting.get() {
            // SAFETY: the key is ours, and its value only has the destructor run.
            unsafe { libc::pthread_setspecific(key, ptr::dangling()) };
        }
        true
    }

    fn release(&self) {
        self.top.set(0);
        let slot = self.slot.take();
        if slot.is_some() {
            // SAFETY: the thread is not on it, and has just forgotten it.
            unsafe { slot.release() };
        }
    }

    fn is_on_alternate(&self) -> bool {
        let (start, size) = self.alternate.get();
        stack_pointer().wrapping_sub(start) < size
    }

    /// Blocks every signal but faults. Returns false if a sandbox may not allow that.
    fn mask(&self) -> bool {
        let block = || change_mask(libc::SIG_BLOCK, MASKABLE);
        let before = (!sandbox::may_have_kill_filter()).then(block).flatten();
        self.mask.set(before.unwrap_or(0));
        self.is_masked.set(before.is_some());
        before.is_some()
    }

    fn unmask(&self) {
        if self.is_masked.take() {
            change_mask(libc::SIG_UNBLOCK, MASKABLE & !self.mask.get());
        }
    }
}

/// Whether the thread has asked for a stack in vain, and so should start nothing that goes deep.
pub fn is_missing() -> bool {
    stack_state().is_missing.get()
}

/// Whether a sleep must be [elsewhere](sleep_on_callers_stack) for signals to end it safely: they are
/// blocked on our stack, or the library is off and new handlers have no trampoline.
#[inline(always)]
pub(super) fn is_unfit_for_sleep() -> bool {
    stack_state().is_masked.get() || !config::is_on()
}

/// Runs `sleep` on the caller's stack and under the caller's mask.
pub(super) fn sleep_on_callers_stack(mut sleep: impl FnMut() -> isize) -> isize {
    on_callers_stack(|| {
        let stack = stack_state();
        let _mask_again = stack.is_masked.get().then(|| OnDrop(|| _ = stack.mask()));
        stack.unmask();
        sleep()
    })
}

/// Runs `work`, which may run the program's code, off the library's stack. Hooks that it calls do not switch
/// stacks. If it never returns they never do again, since `siglongjmp` cannot be told from `swapcontext`.
pub(super) fn on_callers_stack(mut work: impl FnMut() -> isize) -> isize {
    let (stack, work) = (stack_state(), Work::new(&mut work));
    let was_unusable = stack.is_unusable.replace(true);
    let _restore = OnDrop(|| stack.is_unusable.set(was_unusable));
    stack.top.set(0);
    compiler_fence(SeqCst);
    // SAFETY: the closure outlives the call, and the caller's stack is free below where it was left.
    unsafe {
        match stack.slot.get().stack().contains(&stack_pointer()) {
            true => work.run_at(stack.left_at.get(), &Cell::new(0)),
            false => work.run_here(),
        }
    }
}

/// For the trampoline, before a handler runs. Returns whether the signal found the thread on our stack.
#[inline(always)]
pub(super) fn note_handler(context: &ucontext_t) -> bool {
    let stack = stack_state();
    let (start, size) = (context.uc_stack.ss_sp.addr(), context.uc_stack.ss_size);
    if stack_pointer().wrapping_sub(start) < size {
        stack.alternate.set((start, size));
        stack.top.set(0);
    }
    #[cfg(target_arch = "x86_64")]
    let interrupted = context.uc_mcontext.gregs[libc::REG_RSP as usize] as usize;
    #[cfg(target_arch = "aarch64")]
    let interrupted = context.uc_mcontext.sp as usize;
    let own = stack.slot.get().stack();
    own.start < interrupted && interrupted <= own.end
}

/// Keeps the thread off the library's stack for good, before it shares its TLS with a task that runs beside it.
pub fn stop_using() {
    let stack = stack_state();
    stack.is_unusable.set(true);
    stack.top.set(0);
}

/// The lower half of the thread's stack, which our frames do not reach. A `vfork` child can fill it
/// and call `exec`, where a mapping would stay behind in its parent.
pub fn spare_words() -> *mut [usize] {
    let stack = stack_state().slot.get().stack();
    let start = ptr::with_exposed_provenance_mut(stack.start.max(align_of::<usize>()));
    ptr::slice_from_raw_parts_mut(start, stack.len() / 2 / size_of::<usize>())
}

/// # Safety
/// The caller must be a child that has just been forked.
pub unsafe fn reset_after_fork() {
    // SAFETY: such a child has one thread.
    unsafe { pool::release_all_but(stack_state().slot.get()) };
}
