//! What a fork asks of the cards and the service thread.
//!
//! This runs around libc's `fork`, and so outside every `pthread_atfork` handler. libibverbs and
//! `pthread_create` use the program's allocator, whose own handler may hold its locks by the time
//! that ours runs.

pub mod handlers;

use std::os::fd::RawFd;
use std::sync::Arc;

use rsocket_sys::process_id::ProcessId;

use crate::descriptors::{self, each_socket};
use crate::fd::private;
use crate::runtime::{config, process, stack};
use crate::service::{self, Stillness};
use crate::share::holders::family;
use crate::socket::{Fork, leave_cards};
use crate::stats::reason::Reason;

/// While it lasts, nothing that holds a lock of ours enters the program's allocator.
pub struct Preparation {
    parent: ProcessId,
    fork: Option<Arc<Fork>>,
    stillness: Stillness,
}

impl Preparation {
    /// `None` if there is nothing to prepare.
    pub fn begin() -> Option<Self> {
        stack::run(|| {
            let mut stillness = service::hold_still()?;
            leave_cards(Reason::Forked);
            stillness.shun_allocator();
            // Passing every lock also waits for the threads that were in the allocator already.
            drop(descriptors::TABLE.lock());
            let fork = config::is_native().then(Fork::new);
            each_socket(|state| fork.iter().for_each(|fork| state.expect_child(fork)));
            Some(Self {
                parent: ProcessId::current(),
                fork,
                stillness,
            })
        })
    }

    /// Call this in both processes.
    pub fn end(mut self) {
        stack::run(|| {
            if !self.parent.is_current() && process::owns_memory() {
                self.stillness.forget_parents();
                self.fork.iter().for_each(|fork| fork.note_start());
            }
            drop(self);
        });
    }
}

/// `fork` returns as libc's does.
pub fn around<T: Copy + Into<i64>>(fork: impl FnOnce() -> T) -> T {
    let preparation = Preparation::begin();
    // Closing a link starts a thread if the peer has left descriptors in it.
    if private::floor() != RawFd::MAX && stack::run(process::owns_memory) {
        stack::run(|| each_socket(|state| state.close_links(Reason::Forked)));
    }
    let result = fork();
    let child = result.into();
    stack::run(|| {
        family::note_child(child);
        preparation.into_iter().for_each(Preparation::end);
    });
    result
}
