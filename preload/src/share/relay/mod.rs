//! Delivers unread ring bytes to a reader that the hooks cannot follow.
//!
//! That reader gets a *stand-in*, one end of a new local connection. A detached process writes the
//! unread bytes to the other end, and then passes both directions on. It needs nothing of the peer.

pub mod addresses;
mod children;
mod conduit;
mod detach;
mod flow;
mod origin;
pub mod reaper;
mod ticket;

use std::mem::MaybeUninit;

pub use conduit::{Claim, Conduit};
use libc::pollfd;
pub use origin::Origin;
pub use rsocket_core::config::stats::RELAY as NAME;
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
pub use ticket::Ticket;

use crate::connection::Backlog;
use crate::runtime::clock::{self, MILLISECOND, Nanos};
use crate::runtime::log::{Level, log};
use crate::share::holders::family;
use crate::sys::helper;
use crate::sys::rlimit::past_soft_limit;
use crate::sys::sleep::{doze, watch};

/// Each connection costs its maker several descriptors until the relay starts.
const MOST_CONDUITS: usize = 32;
const BUFFER: usize = 256 << 10;
/// A conduit that waits for something that no descriptor reports looks again within this time.
const LONGEST_PAUSE: Nanos = 32 * MILLISECOND;

/// The connections that one process will relay. Nothing is relayed until [`Self::start`].
///
/// No thread may fork meanwhile, or the child would keep their descriptors open.
#[derive(Default)]
#[must_use]
pub struct Relay {
    conduits: Vec<Conduit>,
    buffer: Vec<u8>,
    stack: Vec<MaybeUninit<u128>>,
}

impl Relay {
    /// Finds out by starting a process with nothing to do, which is gone before this returns.
    pub fn can_start() -> bool {
        let mut stack = helper::new_small_stack();
        past_soft_limit(&mut || helper::run(&mut stack, libc::CLONE_FILES, || Ok(()))).is_ok()
    }

    /// Starts a process for the connections so far.
    pub fn start(&mut self) {
        self.launch();
        self.conduits.clear();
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
        fill(&mut self.stack, helper::STACK, MaybeUninit::uninit())
    }

    /// What fits in the stand-in is there to be read as soon as this returns.
    pub fn add(&mut self, mut conduit: Conduit, backlog: Backlog) {
        if self.conduits.len() == MOST_CONDUITS {
            self.start();
        }
        conduit.prime(backlog, &mut self.buffer);
        self.conduits.push(conduit);
    }

    fn launch(&mut self) {
        let Self {
            conduits,
            buffer,
            stack,
        } = self;
        if conduits.is_empty() {
            return;
        }
        let mut watched = vec![[watch(-1, PollFlags::empty()); 3]; conduits.len()];
        let kept = detach::Kept {
            descriptors: conduits.iter().flat_map(Conduit::descriptors).collect(),
            memory: (conduits.iter().flat_map(Conduit::memory))
                .chain([span(conduits), span(buffer), span(&watched)])
                .collect(),
            shared_page: family::address(),
        };
        if let Err(errno) = detach::run(kept, stack, &mut || serve(conduits, buffer, &mut watched))
        {
            let count = conduits.len();
            log(
                Level::Error,
                format_args!(
                    "{count} connections with unread bytes were reset, because no relay can be started: {errno}"
                ),
            );
            conduits.iter().for_each(Conduit::reset);
        }
    }
}

fn span<T>(items: &[T]) -> std::ops::Range<usize> {
    let range = items.as_ptr_range();
    range.start.addr()..range.end.addr()
}

/// The relay's whole life. It has no heap.
fn serve(conduits: &mut [Conduit], buffer: &mut [u8], watched: &mut [[pollfd; 3]]) {
    let (mut pause, mut due) = (MILLISECOND, 0);
    loop {
        let is_due = clock::now() >= due;
        if is_due {
            due = clock::now() + pause;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
        for (conduit, watched) in conduits.iter_mut().zip(&mut *watched) {
            conduit.step(watched, is_due, buffer);
        }
        if conduits.iter().all(Conduit::is_over) {
            return;
        }
        let needs_time = conduits.iter().any(Conduit::needs_time);
        doze(
            watched.as_flattened_mut(),
            needs_time.then(|| due.saturating_sub(clock::now())),
        );
    }
}
