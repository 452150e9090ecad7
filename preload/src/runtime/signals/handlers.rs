//! The program's signal handlers, and the *trampoline*: the handler that the kernel has in their place.
//!
//! The trampoline defers a signal that arrives under a [`SignalGuard`], and otherwise jumps to the program's
//! handler. The `sigaction` hooks use the rest of this file to install it and to hide it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::{mem, ptr};

use libc::{SIG_DFL, SIGBUS, c_int, c_void, sigaction, sighandler_t, siginfo_t, ucontext_t};

use super::cancellation::SIGCANCEL;
use super::guard::{SignalGuard, SignalState, signal_state};
use super::{cancellation, interruptible, truncation};
use crate::runtime::{process, stack, upcalls};
use crate::sys::signal::{action_of, bit, change_mask, queue_again};
use crate::sys::{direct, errno};

/// libc adds this flag to every action that it installs.
const SA_RESTORER: c_int = 0x0400_0000;

struct Handler {
    address: AtomicUsize,
    /// The flags that the kernel's action has only for our sake.
    added_flags: AtomicI32,
}

/// The program's handler for each signal. Lock-free, and inherited by a forked child as the kernel's are.
static HANDLERS: [Handler; 65] = [const {
    Handler {
        address: AtomicUsize::new(SIG_DFL),
        added_flags: AtomicI32::new(0),
    }
}; 65];

/// Whether even the default action for `SIGBUS` is behind the trampoline. A forked child inherits both.
static INTERCEPTS_SIGBUS: AtomicBool = AtomicBool::new(false);

fn handler_of(signal: c_int) -> Option<&'static Handler> {
    HANDLERS.get(usize::try_from(signal).ok()?)
}

pub(super) fn trampoline_address() -> sighandler_t {
    trampoline as *const () as sighandler_t
}

type Function = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);

/// Ends in a jump, so that the handler finds the stack as the kernel left it, unless that is ours.
unsafe extern "C-unwind" fn trampoline(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let address = handler_of(signal).map_or(SIG_DFL, |handler| handler.address.load(Acquire));
    // SAFETY: the kernel passed these for this signal, unless a handler that chains to us passed
    // null. The program gave the function as its handler, and one that takes a single argument
    // ignores the other two registers, which the kernel sets for it as well.
    unsafe {
        let mut is_on_our_stack = false;
        if let (Some(info), Some(context)) = (info.as_mut(), context.cast::<ucontext_t>().as_mut())
            && info.si_signo == signal
        {
            if intercept(info, context, address) {
                return;
            }
            is_on_our_stack = signal != SIGCANCEL && stack::note_handler(context);
        }
        match mem::transmute::<usize, Option<Function>>(address) {
            Some(function) if is_on_our_stack => on_callers_stack(signal, info, context, function),
            Some(function) => function(signal, info, context),
            None => {}
        }
    }
}

/// Runs a handler off the library's stack, for a signal that could not be deferred, such as a fault.
#[cold]
#[inline(never)]
unsafe fn on_callers_stack(
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut c_void,
    handler: Function,
) {
    stack::on_callers_stack(|| {
        // SAFETY: these are the handler's own arguments.
        unsafe { handler(signal, info, context) };
        0
    });
}

/// Returns true if the program's handler is not to run now. A fault cannot be deferred, so its handler runs
/// unless the library's own copy caused it.
#[inline(always)]
fn intercept(info: &mut siginfo_t, context: &mut ucontext_t, handler: sighandler_t) -> bool {
    use libc::{SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    let (signal, signals) = (info.si_signo, signal_state());
    let is_fault = match signal {
        SIGSEGV | SIGBUS | SIGFPE | SIGILL | SIGTRAP | SIGSYS => info.si_code > 0,
        _ => false,
    };
    if signal == SIGCANCEL {
        if SignalGuard::is_held() {
            // glibc's handler then has nothing to do but record the request.
            cancellation::make_deferred();
            signals.note_deferred(SIGCANCEL, context);
        }
    } else if signal == SIGBUS && (is_fault || handler == SIG_DFL) {
        return on_bus_error(info, context, handler);
    } else if !is_fault && signals.is_deferring() && defer(info, context) {
        return true;
    } else if signal == libc::SIGCHLD
        && !signals.is_deferring()
        && upcalls::get().is_some_and(|upcalls| (upcalls.filter_sigchld)(info))
    {
        errno::kept(|| action_of(signal).map(|action| undo_reset(signal, action)));
        return true;
    } else if !is_fault {
        signals.order.restore(info);
    }
    false
}

#[inline(never)]
fn defer(info: &siginfo_t, context: &mut ucontext_t) -> bool {
    errno::kept(|| signal_state().defer(info, context))
}

impl SignalState {
    /// Whether a signal must wait. One that comes as others are being delivered joins them.
    fn is_deferring(&self) -> bool {
        self.guards.load(Relaxed) > 0 || self.deferred.load(Relaxed) != 0
    }

    /// Blocks the signal and queues it again. Returns false if it could not be queued.
    fn defer(&self, info: &siginfo_t, context: &mut ucontext_t) -> bool {
        let signal = info.si_signo;
        let Some(action) = action_of(signal) else {
            return false;
        };
        if action.sa_flags & libc::SA_NODEFER != 0 {
            change_mask(libc::SIG_BLOCK, bit(signal));
        }
        if !self.order.queue_again(info) {
            return false;
        }
        undo_reset(signal, action);
        let unblocked_by_wait = self.own_mask.load(Relaxed) & bit(signal);
        self.unblocked_by_wait.fetch_or(unblocked_by_wait, Relaxed);
        let mask = self.wait_mask.load(Relaxed);
        self.interrupted_mask.fetch_or(mask, Relaxed);
        if action.sa_flags & libc::SA_RESTART == 0 {
            self.interrupts.store(true, Relaxed);
        }
        self.note_deferred(signal, context);
        true
    }

    fn note_deferred(&self, signal: c_int, context: &mut ucontext_t) {
        // What an inner frame has blocked would be let in again as an outer one returns.
        let deferred = self.deferred.fetch_or(bit(signal), Relaxed) | bit(signal);
        // SAFETY: the kernel's mask is the first word of libc's.
        unsafe { *(&raw mut context.uc_sigmask).cast::<u64>() |= deferred & !bit(SIGCANCEL) };
        interruptible::check_again(context);
    }
}

#[inline(never)]
fn on_bus_error(info: &siginfo_t, context: &mut ucontext_t, handler: sighandler_t) -> bool {
    errno::kept(|| {
        let is_ours = info.si_code == libc::BUS_ADRERR && truncation::abandon_copy(context);
        if is_ours {
            action_of(SIGBUS).inspect(|&action| undo_reset(SIGBUS, action));
        } else if handler == SIG_DFL {
            // The signal then comes again as we return, with its address and registers for the core file.
            // SAFETY: the default action is valid for any signal.
            unsafe { direct::signal(SIGBUS, SIG_DFL) };
            queue_again(info);
        } else {
            // `SA_RESETHAND` may have just taken the trampoline away.
            wrap_installed(SIGBUS);
        }
        is_ours
    })
}

/// Undoes `SA_RESETHAND`, given the kernel's action after a delivery that the program's handler did not get.
fn undo_reset(signal: c_int, mut action: libc::sigaction) {
    if action.sa_flags & libc::SA_RESETHAND != 0 && action.sa_sigaction == SIG_DFL {
        action.sa_sigaction = trampoline_address();
        // SAFETY: this is the action that the kernel had a moment ago.
        unsafe { direct::sigaction(signal, &action, ptr::null_mut()) };
    }
}

/// What the program had installed for a signal when a call began.
#[derive(Clone, Copy)]
pub struct InstalledHandler {
    address: sighandler_t,
    added_flags: c_int,
}

impl InstalledHandler {
    pub fn of(signal: c_int) -> Self {
        let handler = handler_of(signal);
        Self {
            address: handler.map_or(SIG_DFL, |handler| handler.address.load(Acquire)),
            added_flags: handler.map_or(0, |handler| handler.added_flags.load(Relaxed)),
        }
    }

    /// Replaces our trampoline, in an answer from the kernel, with the program's handler.
    pub fn unwrap_handler(self, handler: sighandler_t) -> sighandler_t {
        let is_wrapped = handler == trampoline_address();
        if is_wrapped { self.address } else { handler }
    }

    /// The flags that we have added to the program's, in an answer with this handler.
    pub fn added_flags(self, handler: sighandler_t) -> c_int {
        let is_wrapped = handler == trampoline_address();
        if is_wrapped { self.added_flags } else { 0 }
    }

    pub fn unwrap_action(self, action: &mut libc::sigaction) {
        action.sa_flags &= !self.added_flags(action.sa_sigaction);
        action.sa_sigaction = self.unwrap_handler(action.sa_sigaction);
    }
}

/// Records the handler that the trampoline is about to replace.
pub(super) fn record(signal: c_int, address: sighandler_t, added_flags: c_int) -> Option<()> {
    let is_wrapped = match address {
        SIG_DFL => signal == SIGBUS && INTERCEPTS_SIGBUS.load(Relaxed),
        _ => ![libc::SIG_IGN, libc::SIG_ERR, trampoline_address()].contains(&address),
    };
    let handler = handler_of(signal).filter(|_| is_wrapped && process::check_is_owner())?;
    handler.added_flags.store(added_flags, Relaxed);
    handler.address.store(address, Release);
    Some(())
}

fn wrap_adding(signal: c_int, mut action: sigaction, flags: c_int) -> Option<sigaction> {
    record(signal, action.sa_sigaction, flags & !action.sa_flags)?;
    action.sa_sigaction = trampoline_address();
    action.sa_flags |= libc::SA_SIGINFO;
    Some(action)
}

/// Records the handler in `action`, and returns the action to give libc in its place.
pub fn wrap_action(signal: c_int, action: libc::sigaction) -> Option<libc::sigaction> {
    // libc's `sigaction` refuses `SIGCANCEL`.
    (signal != SIGCANCEL).then(|| wrap_adding(signal, action, libc::SA_SIGINFO))?
}

/// Wraps a handler that the kernel has already.
pub fn wrap_installed(signal: c_int) {
    let flags = libc::SA_SIGINFO | SA_RESTORER;
    if let Some(action) = action_of(signal).and_then(|action| wrap_adding(signal, action, flags)) {
        // SAFETY: this is the kernel's own action, with another valid handler.
        unsafe { direct::sigaction(signal, &action, ptr::null_mut()) };
    }
}

/// Puts the trampoline in front of any `SIGBUS` disposition from now on, for [`truncation`].
pub fn intercept_sigbus() {
    if !INTERCEPTS_SIGBUS.swap(true, Relaxed) {
        wrap_installed(SIGBUS);
    }
}
