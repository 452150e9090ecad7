//! One of the program's epoll sets, with its *hot* registrations: those whose sockets' shared rings each
//! wait polls. An idle one goes *cold*, and is left for the kernel to report.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::os::fd::RawFd;
use std::sync::Arc;

use super::socket::Socket;
use crate::fd::ObjectRef;
use crate::registration::{Adoption, KernelSet};
use crate::runtime::clock::{MICROSECOND, Nanos};
use crate::runtime::lock::Lock;

/// A registration goes cold once it has been idle for both of these. By then, polling it has cost
/// about what waking it through the kernel will.
const IDLE_POLLS: u32 = 128;
const IDLE_TIME: Nanos = 200 * MICROSECOND;

pub struct EpollSet {
    pub kernel: Arc<KernelSet>,
    /// One wait at a time works on the hot list.
    pub hot: Lock<HotList>,
}

#[derive(Default)]
pub struct HotList {
    pub entries: VecDeque<Hot>,
    /// When to make a member hot again, and its slot. These wait for output while we report their
    /// socket as not writable, which can end with time alone. A stale timer costs one needless poll.
    pub timers: BinaryHeap<Reverse<(Nanos, usize)>>,
    /// When the kernel last had no event for the program.
    pub kernel_idle_at: Nanos,
    /// The rings and the kernel take turns to go first, when there is not room for every event.
    pub rings_first: bool,
}

pub struct Hot {
    pub socket: ObjectRef<Socket>,
    pub adoption: Adoption,
    pub idleness: Idleness,
}

#[derive(Default)]
pub struct Idleness {
    since: Nanos,
    polls: u32,
}

impl EpollSet {
    pub fn new(fd: RawFd) -> Self {
        let kernel = Arc::<KernelSet>::default();
        kernel.lock_members().fds.push(fd);
        let hot = Lock::default();
        Self { kernel, hot }
    }
}

impl HotList {
    #[inline]
    pub fn next_timer(&self) -> Option<Nanos> {
        self.timers.peek().map(|&Reverse((time, _))| time)
    }
}

impl Hot {
    pub fn new(socket: ObjectRef<Socket>, adoption: Adoption) -> Self {
        Self {
            socket,
            adoption,
            idleness: Idleness::default(),
        }
    }
}

impl Idleness {
    /// Counts a poll. Returns whether the registration has been idle for long enough to go cold.
    #[inline]
    pub fn count_poll(&mut self, had_event: bool, now: Nanos) -> bool {
        if self.polls == 0 {
            self.since = now;
        }
        self.polls = if had_event { 0 } else { self.polls + 1 };
        self.polls > IDLE_POLLS && now.saturating_sub(self.since) > IDLE_TIME
    }
}
