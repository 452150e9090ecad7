//! Takes connections off the NICs and pauses the service thread for a fork.
//!
//! This runs around libc's `fork`, and so outside every `pthread_atfork` handler. libibverbs and `pthread_create` use
//! the program's allocator, whose own handler may hold its locks by the time that ours runs.

use std::os::fd::RawFd;
use std::sync::Arc;

use rsocket_sys::process_id::ProcessId;

use crate::fd::private;
use crate::lifecycle::all_sockets;
use crate::registry::native::Fork;
use crate::registry::{nic_service, table};
use crate::runtime::service::{self, PauseGuard};
use crate::runtime::{config, process, stack};
use crate::share::holders::fork_tree;
use crate::stats::reason::Reason;

/// Held across a fork. Meanwhile nothing that holds a lock of ours enters the program's allocator.
pub struct ForkPreparation {
    parent: ProcessId,
    fork: Option<Arc<Fork>>,
    pause_guard: PauseGuard,
}

impl ForkPreparation {
    /// `None` if there is nothing to prepare.
    pub fn begin() -> Option<Self> {
        stack::run(|| {
            let mut pause_guard = service::pause()?;
            nic_service::leave_nics(Reason::Forked);
            pause_guard.defer_allocations();
            // Taking and dropping each lock waits for the threads that were in the allocator already.
            drop(table::TABLE.lock());
            let fork = config::is_native().then(Fork::new);
            fork.iter()
                .for_each(|fork| nic_service::each_native(|native| native.expect_child(fork)));
            Some(Self {
                parent: ProcessId::current(),
                fork,
                pause_guard,
            })
        })
    }

    /// Call this in both processes.
    pub fn end(mut self) {
        stack::run(|| {
            if !self.parent.is_current() && process::check_is_owner() {
                self.pause_guard.forget_parents(private::close_orphan);
                drop(std::mem::take(&mut *nic_service::SERVED.lock()));
                self.fork.iter().for_each(|fork| fork.note_start());
            }
            drop(self);
        });
    }
}

/// Runs `fork`, which must return as libc's does, between the preparation and its end.
pub fn around<T: Copy + Into<i64>>(fork: impl FnOnce() -> T) -> T {
    let preparation = ForkPreparation::begin();
    // Closing a doorbell starts a thread if the peer has sent fds there, which no fork handler may do.
    if private::floor() != RawFd::MAX && stack::run(process::check_is_owner) {
        stack::run(|| all_sockets::close_doorbells(&Reason::Forked));
    }
    let result = fork();
    let child = result.into();
    stack::run(|| {
        fork_tree::note_fork_result(child);
        preparation.into_iter().for_each(ForkPreparation::end);
    });
    result
}
