//! Makes a hook look to signal handlers and to `pthread_cancel` as a system call does.
//!
//! The program's handlers are installed behind a trampoline. While a thread holds a [`Shield`], the
//! trampoline blocks the signal and queues it again, and it is delivered for real when the shield
//! drops. So a handler never finds our state half-changed, and may call `send` or `longjmp`; a wait
//! learns of a signal during its spin; and none of it costs a system call until one comes.
#![allow(unsafe_code)]

pub mod call;
mod cancellation;
mod deferral;
mod handlers;
mod interruptible;
mod order;
mod truncation;

pub use cancellation::{note_cancel_request, prepare_to_cancel};
pub(super) use deferral::change_mask;
pub use deferral::{Deferral, Shield};
pub use handlers::{Installed, wrap, wrap_installed};
pub use order::forget_pending;
pub use truncation::{PAGE, catch_truncation, guard_against_truncation, is_readable};

/// A signal's bit in the kernel's masks.
pub(super) const fn bit(signal: libc::c_int) -> u64 {
    1 << (signal - 1)
}
