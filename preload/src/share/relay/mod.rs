//! Delivers unread ring bytes to a reader that the hooks cannot follow.
//!
//! That reader gets a *proxy socket* in place of the real one: one end of a new local TCP connection. A detached
//! process, the *relay*, writes the unread bytes to the other end, and then forwards both directions between
//! that end and the real socket. The peer takes no part in this.

pub mod addresses;
mod children;
mod connection;
mod control;
mod detach;
mod flow;
pub mod pair;
pub mod pin;
mod real_socket;
pub mod reaper;

use std::mem::MaybeUninit;

pub use connection::{NewProxy, RelayedConnection};
pub use control::RelayTicket;
use detach::span;
use libc::pollfd;
pub use real_socket::RealSocketInfo;
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};

use super::holders::fork_tree;
use crate::connection::Backlog;
use crate::runtime::clock::{self, MILLISECOND, Nanos};
use crate::runtime::kernel_poll::{poll_entry, poll_timeout};
use crate::runtime::log::{Level, log};
use crate::runtime::soft_limit::past_soft_limit;
use crate::sys::subprocess::{self, STACK_BYTES};

/// The most connections for one relay. Each costs the program several fds until the relay starts.
const MOST_CONNECTIONS: usize = 32;
const BUFFER: usize = 256 << 10;
/// A connection that waits for something that no fd reports is checked again within this time.
const LONGEST_PAUSE: Nanos = 32 * MILLISECOND;

/// The connections that one process will relay. Nothing is relayed until [`Self::start`].
///
/// No thread may fork meanwhile, or the child would keep their descriptors open.
#[derive(Default)]
#[must_use]
pub struct Relay {
    connections: Vec<RelayedConnection>,
    buffer: Vec<u8>,
    stack: Vec<MaybeUninit<u128>>,
}

impl Relay {
    /// Whether a relay could start now. Starts a process with nothing to do, which is gone before this returns.
    pub fn probe_can_start() -> bool {
        let mut stack = subprocess::new_small_stack();
        past_soft_limit(&mut || subprocess::run(&mut stack, libc::CLONE_FILES, || Ok(()))).is_ok()
    }

    /// Starts a relay for the connections so far. If that fails, they are reset.
    pub fn start(&mut self) {
        self.launch();
        self.connections.clear();
    }

    /// Takes the memory that [`Self::add`] and the process will need.
    pub fn reserve(&mut self) -> Result<()> {
        fn fill<T: Clone>(items: &mut Vec<T>, bytes: usize, item: T) -> Result<()> {
            let len = bytes / size_of::<T>();
            (items.try_reserve_exact(len - items.len())).map_err(|_| Errno::NOMEM)?;
            items.resize(len, item);
            Ok(())
        }
        fill(&mut self.buffer, BUFFER, 0)?;
        fill(&mut self.stack, STACK_BYTES, MaybeUninit::uninit())
    }

    /// Adds a connection, after starting a relay for the others if there are many. What fits in the proxy socket
    /// can be read there as soon as this returns.
    pub fn add(&mut self, mut connection: RelayedConnection, backlog: Backlog) {
        if self.connections.len() == MOST_CONNECTIONS {
            self.start();
        }
        connection.prime(backlog, &mut self.buffer);
        self.connections.push(connection);
    }

    fn launch(&mut self) {
        let (connections, buffer) = (&mut self.connections, &mut self.buffer);
        if connections.is_empty() {
            return;
        }
        let mut watched = vec![[poll_entry(-1, PollFlags::empty()); 3]; connections.len()];
        let fds = connections.iter().flat_map(RelayedConnection::descriptors);
        let backlogs = connections.iter().flat_map(RelayedConnection::memory);
        let own = [span(connections), span(buffer), span(&watched)];
        let kept = detach::Retained {
            fds: fds.collect(),
            memory: backlogs.chain(own).collect(),
            shared_page: fork_tree::shared_page_address(),
        };
        let work = &mut || serve(connections, buffer, &mut watched);
        if let Err(errno) = detach::run(kept, &mut self.stack, work) {
            let count = connections.len();
            let message = format_args!(
                "{count} connections with unread bytes were reset, because no relay can be started: {errno}"
            );
            log(Level::Error, message);
            connections.iter().for_each(RelayedConnection::reset);
        }
    }
}

/// The relay's main loop. It must not allocate, since the relay has discarded the heap.
fn serve(connections: &mut [RelayedConnection], buffer: &mut [u8], watched: &mut [[pollfd; 3]]) {
    let (mut pause, mut due) = (MILLISECOND, 0);
    loop {
        let is_due = clock::now() >= due;
        if is_due {
            due = clock::now() + pause;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
        for (connection, watched) in connections.iter_mut().zip(&mut *watched) {
            connection.step(watched, is_due, buffer);
        }
        if connections.iter().all(RelayedConnection::is_over) {
            return;
        }
        let needs_timer = connections.iter().any(RelayedConnection::needs_timer);
        let timeout = needs_timer.then(|| due.saturating_sub(clock::now()));
        poll_timeout(watched.as_flattened_mut(), timeout);
    }
}
