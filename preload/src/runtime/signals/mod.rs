//! Makes a hook look to signal handlers and to `pthread_cancel` as a system call does.
//!
//! The program's handlers are installed behind a trampoline. While a thread holds a [`SignalGuard`], the
//! trampoline blocks the signal and queues it again, to be delivered when the guard is dropped. A handler thus
//! never finds the library's state half-changed, and may call `send` or `longjmp`. A wait learns of a signal
//! even while it spins, and none of this costs a system call until a signal comes.
#![allow(unsafe_code)]

pub mod call;
mod cancel_handler;
mod cancellation;
pub(super) mod guard;
mod handlers;
mod interruptible;
mod order;
mod truncation;

pub use cancel_handler::prepare_to_cancel;
pub use cancellation::note_cancel_request;
pub use guard::{CallKind, SignalGuard, forget_pending};
pub use handlers::{InstalledHandler, intercept_sigbus, wrap_action, wrap_installed};
pub use truncation::{PAGE, catch_truncation, is_readable};
