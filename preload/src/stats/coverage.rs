//! Whether the hooks see every way in which this process can touch a socket.
//!
//! No connection upgrades until the program's code has been scanned for inline system calls. One
//! [`BlindSpot`], a way to the kernel that no hook sees, keeps the process and its forked children on TCP.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use once_cell::race::OnceBox;
use rsocket_core::config::stats::ProcessFlag;
use rsocket_intercept::audit::AuditFinding;
use rsocket_intercept::uring::OpaqueRing;
use rustix::io::Errno;

use crate::runtime::log::{Level, log};

/// The first blind spot that was found. It is set once, and a forked child inherits it.
static BLIND_SPOT: OnceBox<BlindSpot> = OnceBox::new();
/// Whether the scan has passed every ELF object whose code can have run. Set under the scanner's lock.
pub static IS_CODE_CLEAN: AtomicBool = AtomicBool::new(false);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BlindSpot {
    #[error(transparent)]
    InlineCalls(#[from] AuditFinding),
    #[error("{0} makes system calls inline, and the program has set up a ring with it")]
    Liburing(String),
    #[error("the program uses an io_uring that {0}")]
    Uring(#[from] OpaqueRing),
    #[error("the program has a task that shares only part of the process, through {0}")]
    PartialTask(&'static str),
    #[error("another library's constructor ran before this one's, and may call libc unseen")]
    LateStart,
    #[error("valgrind makes the program's system calls, and could not check bytes on a ring")]
    Valgrind,
    #[error("libc's functions cannot be redirected: {0}")]
    Unhooked(Errno),
}

impl BlindSpot {
    /// The process-wide flag that gives `rsocket ss` the reason for connections that no hook has seen.
    pub fn flag(&self) -> ProcessFlag {
        match self {
            Self::InlineCalls(_) | Self::Liburing(_) => ProcessFlag::InlineCalls,
            _ => ProcessFlag::UnseenCalls,
        }
    }
}

#[inline]
pub fn blind_spot() -> Option<&'static BlindSpot> {
    BLIND_SPOT.get()
}

/// Stops further upgrades, and returns the first blind spot. Upgraded connections are left to the caller.
pub fn record(blind_spot: BlindSpot) -> &'static BlindSpot {
    let is_first = BLIND_SPOT.set(Box::new(blind_spot)).is_ok();
    let first = BLIND_SPOT.get().expect("it has just been set");
    if is_first {
        std::mem::forget(first.flag().publish());
        log(Level::Info, format_args!("on TCP, because {first}"));
    }
    first
}

/// Whether every call of this process is known to reach the hooks.
pub fn is_complete() -> bool {
    IS_CODE_CLEAN.load(SeqCst) && blind_spot().is_none()
}
