//! The ways to the kernel that keep a whole process on TCP.

use rsocket_core::config::stats::Flag;
use rsocket_intercept::audit::Finding;
use rsocket_intercept::uring::Opaque;
use rustix::io::Errno;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BlindSpot {
    #[error(transparent)]
    InlineCalls(#[from] Finding),
    #[error("{0} makes system calls inline, and the program has set up a ring with it")]
    Liburing(String),
    #[error("the program uses an io_uring that {0}")]
    Uring(#[from] Opaque),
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
    /// It speaks for the connections that no hook has seen, and has the reason's code.
    pub fn flag(&self) -> Flag {
        match self {
            Self::InlineCalls(_) | Self::Liburing(_) => Flag::InlineCalls,
            _ => Flag::UnseenCalls,
        }
    }
}
