//! The program's signal handlers, and the trampoline that stands before them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::{mem, ptr};

use libc::{SIG_DFL, SIGBUS, c_int, c_void, sighandler_t, siginfo_t, ucontext_t};

use super::cancellation::{self, SIGCANCEL};
use super::{deferral, truncation};
use crate::runtime::local::local;
use crate::runtime::{real, stack};
use crate::share::relay::reaper;
use crate::sys::errno;

/// libc adds it to every action that it installs.
const SA_RESTORER: c_int = 0x0400_0000;

struct Handler {
    address: AtomicUsize,
    /// The flags that the kernel's action has only for our sake.
    added_flags: AtomicI32,
}

/// By signal. Lock-free, and inherited by a forked child as the kernel's are.
static HANDLERS: [Handler; 65] = [const {
    Handler {
        address: AtomicUsize::new(SIG_DFL),
        added_flags: AtomicI32::new(0),
    }
}; 65];

fn handler_of(signal: c_int) -> Option<&'static Handler> {
    HANDLERS.get(usize::try_from(signal).ok()?)
}

pub(super) fn trampoline_address() -> sighandler_t {
    trampoline as *const () as sighandler_t
}

type Function = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);

/// It ends in a jump, so the handler finds the stack as the kernel left it, unless that is ours.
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

/// For a signal that could not be put off, such as a fault.
#[cold]
#[inline(never)]
unsafe fn on_callers_stack(
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut c_void,
    handler: Function,
) {
    stack::on_callers(|| {
        // SAFETY: these are the handler's own arguments.
        unsafe { handler(signal, info, context) };
        0
    });
}

/// Returns whether the signal has been dealt with for now. A fault cannot wait, so it never is
/// unless our own copy caused it.
#[inline(always)]
fn intercept(info: &mut siginfo_t, context: &mut ucontext_t, handler: sighandler_t) -> bool {
    use libc::{SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    let (signal, signals) = (info.si_signo, &local().signals);
    let is_fault = matches!(
        signal,
        SIGSEGV | SIGBUS | SIGFPE | SIGILL | SIGTRAP | SIGSYS
    ) && info.si_code > 0;
    if signal == SIGCANCEL {
        cancellation::put_off(context);
    } else if signal == SIGBUS && (is_fault || handler == SIG_DFL) {
        return on_bus_error(info, context, handler);
    } else if !is_fault && signals.is_deferring() && defer(info, context) {
        return true;
    } else if signal == libc::SIGCHLD && !signals.is_deferring() && reaper::takes_signal(info) {
        errno::kept(|| query(signal).map(|action| undo_reset(signal, action)));
        return true;
    } else if !is_fault {
        signals.order.restore(info);
    }
    false
}

#[inline(never)]
fn defer(info: &siginfo_t, context: &mut ucontext_t) -> bool {
    errno::kept(|| local().signals.defer(info, context))
}

#[inline(never)]
fn on_bus_error(info: &siginfo_t, context: &mut ucontext_t, handler: sighandler_t) -> bool {
    errno::kept(|| {
        let is_ours = info.si_code == libc::BUS_ADRERR && truncation::abandon_copy(context);
        if is_ours {
            query(SIGBUS).inspect(|&action| undo_reset(SIGBUS, action));
        } else if handler == SIG_DFL {
            // It then comes again as we return, with its address and registers for the core file.
            // SAFETY: the default action is valid for any signal.
            unsafe { real::signal(SIGBUS, SIG_DFL) };
            deferral::queue_again(info);
        } else {
            // `SA_RESETHAND` may have just taken the trampoline away.
            wrap_installed(SIGBUS);
        }
        is_ours
    })
}

pub(super) fn query(signal: c_int) -> Option<libc::sigaction> {
    // SAFETY: zeros are a valid `sigaction`, and libc only writes to it.
    unsafe {
        let mut action = mem::zeroed();
        (real::sigaction(signal, ptr::null(), &mut action) == 0).then_some(action)
    }
}

/// Takes the kernel's action after a delivery that the program's handler did not get.
pub(super) fn undo_reset(signal: c_int, mut action: libc::sigaction) {
    if action.sa_flags & libc::SA_RESETHAND != 0 && action.sa_sigaction == SIG_DFL {
        action.sa_sigaction = trampoline_address();
        // SAFETY: this is the action that the kernel had a moment ago.
        unsafe { real::sigaction(signal, &action, ptr::null_mut()) };
    }
}

/// What the program had installed for a signal when a call began.
#[derive(Clone, Copy)]
pub struct Installed {
    address: sighandler_t,
    added_flags: c_int,
}

impl Installed {
    pub fn on(signal: c_int) -> Self {
        let handler = handler_of(signal);
        Self {
            address: handler.map_or(SIG_DFL, |handler| handler.address.load(Acquire)),
            added_flags: handler.map_or(0, |handler| handler.added_flags.load(Relaxed)),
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
        if handler == trampoline_address() {
            self.added_flags
        } else {
            0
        }
    }

    pub fn unwrap_action(self, action: &mut libc::sigaction) {
        action.sa_flags &= !self.added_flags(action.sa_sigaction);
        action.sa_sigaction = self.unwrap_handler(action.sa_sigaction);
    }
}

/// Records the handler that the trampoline is about to replace.
pub(super) fn record(signal: c_int, address: sighandler_t, added_flags: c_int) -> Option<()> {
    let is_wrapped = match address {
        SIG_DFL => signal == SIGBUS && truncation::is_guarded(),
        _ => ![libc::SIG_IGN, libc::SIG_ERR, trampoline_address()].contains(&address),
    };
    let handler =
        handler_of(signal).filter(|_| is_wrapped && crate::runtime::process::owns_memory())?;
    handler.added_flags.store(added_flags, Relaxed);
    handler.address.store(address, Release);
    Some(())
}

fn wrap_adding(
    signal: c_int,
    mut action: libc::sigaction,
    flags: c_int,
) -> Option<libc::sigaction> {
    record(signal, action.sa_sigaction, flags & !action.sa_flags)?;
    action.sa_sigaction = trampoline_address();
    action.sa_flags |= libc::SA_SIGINFO;
    Some(action)
}

/// Records the handler in `action`, and returns the action to give libc in its place.
pub fn wrap(signal: c_int, action: libc::sigaction) -> Option<libc::sigaction> {
    // libc refuses that one.
    (signal != SIGCANCEL).then(|| wrap_adding(signal, action, libc::SA_SIGINFO))?
}

/// Wraps a handler that the kernel has already.
pub fn wrap_installed(signal: c_int) {
    let flags = libc::SA_SIGINFO | SA_RESTORER;
    if let Some(action) = query(signal).and_then(|action| wrap_adding(signal, action, flags)) {
        // SAFETY: this is the kernel's own action, with another valid handler.
        unsafe { real::sigaction(signal, &action, ptr::null_mut()) };
    }
}
