//! Makes a hook look to signal handlers as a system call does.
//!
//! The program's handlers are installed behind a trampoline. While a thread holds a [`Shield`],
//! the trampoline blocks the signal and queues it again, and it is delivered for real when the
//! shield drops. So a handler never finds our state half-changed, and may call `send` or `longjmp`;
//! a wait learns of a signal during its spin; and none of it costs a system call until one comes.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, compiler_fence};
use std::{mem, ptr};

use libc::{c_int, c_void, sighandler_t, siginfo_t};
use rsocket_verbs::maker::Maker;
use rustix::event::Timespec;

use super::local::local;
use super::real;
use crate::sys::errno;

/// Atomics, though there is one thread, because the trampoline interrupts it.
pub struct Deferral {
    shields: AtomicU32,
    /// Bit `n - 1` is set if we have blocked signal `n`.
    blocked: AtomicU64,
    pending: AtomicBool,
    /// A pending signal lacks `SA_RESTART`.
    interrupts: AtomicBool,
    /// A wait with its own signal mask is under way, and the kernel must see every pending signal.
    pub defers_to_mask: AtomicBool,
    /// The process that has kept a signal in `kept`, or zero. One that carries a value is not queued
    /// again, where it would follow later ones of its number.
    keeper: AtomicU64,
    kept: UnsafeCell<siginfo_t>,
    /// The kernel reads a sleep's time-out from here, and the trampoline zeroes it. A signal that
    /// lands just before the sleep therefore cannot be left waiting.
    pub timeout: UnsafeCell<Timespec>,
}

/// Puts off the calling thread's signal handlers until it is dropped.
pub struct Shield(PhantomData<*const ()>);

impl Shield {
    #[inline(always)]
    pub fn raise() -> Self {
        let shields = &local().signals.shields;
        shields.store(shields.load(Relaxed) + 1, Relaxed);
        compiler_fence(SeqCst);
        Self(PhantomData)
    }

    pub fn is_raised() -> bool {
        local().signals.shields.load(Relaxed) > 0
    }

    /// Whether a handler is waiting to run.
    #[inline]
    pub fn is_signalled(&self) -> bool {
        local().signals.pending.load(Relaxed)
    }

    /// Lets the waiting handlers run, for a call that is then restarted. No lock may be held.
    pub fn run_handlers(&self) {
        /// Raises the shield again, even when a handler unwinds.
        struct Lowered;
        impl Drop for Lowered {
            fn drop(&mut self) {
                mem::forget(Shield::raise());
            }
        }
        let _lowered = Lowered;
        drop(Self(PhantomData));
    }

    /// Whether each waiting handler asked for interrupted calls to be restarted.
    pub fn may_restart(&self) -> bool {
        !local().signals.interrupts.load(Relaxed)
    }
}

impl Drop for Shield {
    #[inline(always)]
    fn drop(&mut self) {
        let signals = &local().signals;
        compiler_fence(SeqCst);
        let shields = signals.shields.load(Relaxed) - 1;
        signals.shields.store(shields, Relaxed);
        compiler_fence(SeqCst);
        if shields == 0 && signals.pending.load(Relaxed) {
            deliver(signals);
        }
    }
}

#[cold]
fn deliver(signals: &Deferral) {
    signals.pending.store(false, Relaxed);
    signals.interrupts.store(false, Relaxed);
    let blocked = signals.blocked.swap(0, Relaxed);
    // SAFETY: the trampoline writes it only while `keeper` is zero, and no reference to it is ever held.
    let mut info = unsafe { signals.kept.get().read_volatile() };
    compiler_fence(SeqCst);
    let keeper = signals.keeper.swap(0, Relaxed);
    // A forked child has no pending signals. It goes first, since another's handler may never return.
    if keeper != 0 && keeper == Maker::this_process().to_bits() {
        errno::kept(|| run_kept(&mut info));
    }
    change_mask(libc::SIG_UNBLOCK, blocked);
}

/// Runs a handler as the kernel would, while its signal is still blocked.
fn run_kept(info: &mut siginfo_t) {
    let Some(action) =
        query(info.si_signo).filter(|action| action.sa_sigaction == trampoline_address())
    else {
        return;
    };
    // SAFETY: zeros are a valid context, whose mask libc fills. The handler is the program's own.
    unsafe {
        let mut context: libc::ucontext_t = mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, &action.sa_mask, &mut context.uc_sigmask);
        trampoline(info.si_signo, info, (&raw mut context).cast());
        libc::pthread_sigmask(libc::SIG_SETMASK, &context.uc_sigmask, ptr::null_mut());
    }
}

fn change_mask(how: c_int, signals: u64) {
    let (set, size) = (&raw const signals as usize, size_of_val(&signals));
    // SAFETY: the kernel reads `size` bytes at `set`.
    unsafe { real::syscall(libc::SYS_rt_sigprocmask, how as usize, set, 0, size, 0, 0) };
}

struct Handler {
    address: AtomicUsize,
    takes_info: AtomicBool,
}

/// The program's handlers, by signal. Lock-free, and inherited by a forked child as the kernel's are.
static HANDLERS: [Handler; 65] = [const {
    Handler {
        address: AtomicUsize::new(0),
        takes_info: AtomicBool::new(false),
    }
}; 65];

fn trampoline_address() -> sighandler_t {
    trampoline as *const () as sighandler_t
}

/// Faults cannot wait, so their handlers are left alone.
fn handler_of(signal: c_int) -> Option<&'static Handler> {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    let is_fault = matches!(
        signal,
        SIGSEGV | SIGBUS | SIGFPE | SIGILL | SIGTRAP | SIGSYS | SIGABRT
    );
    HANDLERS
        .get(usize::try_from(signal).ok()?)
        .filter(|_| !is_fault)
}

unsafe extern "C-unwind" fn trampoline(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passed these for this signal.
    let put_off = || unsafe { defer(signal, info, context) };
    if Shield::is_raised() && errno::kept(put_off) {
        return;
    }
    type Function = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);
    let address = handler_of(signal).map_or(0, |handler| handler.address.load(Acquire));
    // SAFETY: the program gave this function as its handler. One that takes a single argument
    // ignores the other two registers, which the kernel sets for it as well.
    unsafe {
        if let Some(function) = mem::transmute::<usize, Option<Function>>(address) {
            function(signal, info, context);
        }
    }
}

/// Returns false if the signal could not be queued again.
unsafe fn defer(signal: c_int, info: *mut siginfo_t, context: *mut c_void) -> bool {
    let (signals, bit) = (&local().signals, 1 << (signal - 1));
    let Some(mut action) = query(signal) else {
        return false;
    };
    if action.sa_flags & libc::SA_NODEFER != 0 {
        change_mask(libc::SIG_BLOCK, bit);
    }
    let process = rustix::process::getpid().as_raw_pid() as usize;
    let thread = rustix::thread::gettid().as_raw_pid() as usize;
    // SAFETY: `info` and `context` are the kernel's own, and valid until the trampoline returns.
    // The time-out is this thread's, and no reference to it is ever held.
    unsafe {
        let needs_kernel = libc::SA_ONSTACK | libc::SA_RESETHAND | libc::SA_NODEFER;
        let call = libc::SYS_rt_tgsigqueueinfo;
        if signal >= libc::SIGRTMIN()
            && (*info).si_code == libc::SI_QUEUE
            && action.sa_flags & needs_kernel == 0
            && !signals.defers_to_mask.load(Relaxed)
            && signals
                .keeper
                .compare_exchange(0, Maker::this_process().to_bits(), Relaxed, Relaxed)
                .is_ok()
        {
            signals.kept.get().write_volatile(info.read());
        } else if real::syscall(call, process, thread, signal as usize, info as usize, 0, 0) != 0 {
            return false;
        }
        if action.sa_flags & libc::SA_RESETHAND != 0 && action.sa_sigaction == libc::SIG_DFL {
            action.sa_sigaction = trampoline_address();
            real::sigaction(signal, &action, ptr::null_mut());
        }
        // It is blocked here already if only the mask of a `ppoll` let it in.
        let mask = &raw mut (*context.cast::<libc::ucontext_t>()).uc_sigmask;
        if libc::sigismember(mask, signal) == 0 {
            libc::sigaddset(mask, signal);
            signals.blocked.fetch_or(bit, Relaxed);
        }
        signals.timeout.get().write_volatile(Timespec::default());
    }
    signals
        .interrupts
        .fetch_or(action.sa_flags & libc::SA_RESTART == 0, Relaxed);
    signals.pending.store(true, Relaxed);
    true
}

fn query(signal: c_int) -> Option<libc::sigaction> {
    // SAFETY: zeros are a valid `sigaction`, and libc only writes to it.
    unsafe {
        let mut action = mem::zeroed();
        (real::sigaction(signal, ptr::null(), &mut action) == 0).then_some(action)
    }
}

/// What the program had installed for a signal when a call began.
#[derive(Clone, Copy)]
pub struct Installed {
    address: sighandler_t,
    takes_info: bool,
}

impl Installed {
    pub fn on(signal: c_int) -> Self {
        let handler = handler_of(signal);
        Self {
            address: handler.map_or(0, |handler| handler.address.load(Acquire)),
            takes_info: handler.is_some_and(|handler| handler.takes_info.load(Relaxed)),
        }
    }

    /// Replaces our trampoline, in an answer from the kernel, with the program's handler.
    pub fn unwrap_handler(self, handler: sighandler_t) -> sighandler_t {
        if handler == trampoline_address() {
            self.address
        } else {
            handler
        }
    }

    /// The flags that we have added to the program's, in an answer with this handler.
    pub fn added_flags(self, handler: sighandler_t) -> c_int {
        match handler == trampoline_address() && !self.takes_info {
            true => libc::SA_SIGINFO,
            false => 0,
        }
    }

    pub fn unwrap_action(self, action: &mut libc::sigaction) {
        action.sa_flags &= !self.added_flags(action.sa_sigaction);
        action.sa_sigaction = self.unwrap_handler(action.sa_sigaction);
    }
}

/// Records the handler in `action`, and returns the action to give the kernel in its place.
pub fn wrap(signal: c_int, mut action: libc::sigaction) -> Option<libc::sigaction> {
    let address = action.sa_sigaction;
    if [
        libc::SIG_DFL,
        libc::SIG_IGN,
        libc::SIG_ERR,
        trampoline_address(),
    ]
    .contains(&address)
    {
        return None;
    }
    let handler = handler_of(signal).filter(|_| crate::process::owns_memory())?;
    handler
        .takes_info
        .store(action.sa_flags & libc::SA_SIGINFO != 0, Relaxed);
    handler.address.swap(address, AcqRel);
    action.sa_sigaction = trampoline_address();
    action.sa_flags |= libc::SA_SIGINFO;
    Some(action)
}

/// Wraps a handler that libc has just installed by itself.
pub fn wrap_installed(signal: c_int) {
    if let Some(action) = query(signal).and_then(|action| wrap(signal, action)) {
        // SAFETY: this is the kernel's own action, with another valid handler.
        unsafe { real::sigaction(signal, &action, ptr::null_mut()) };
    }
}
