//! One of the program's epoll sets.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, AtomicUsize};

use crossbeam_queue::SegQueue;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, test_kill_process};
use slab::Slab;

use super::listing;
use super::token::{MAX_KEY, Token};
use super::watch::Interest;
use crate::descriptors::Handle;
use crate::process::this_process;
use crate::reason::Reason;
use crate::runtime::clock::{MILLISECOND, Nanos};
use crate::runtime::lock::{Guard, Lock};
use crate::socket::Socket;
use crate::sys::bell::Bell;
use crate::sys::borrow;

const LARGE: usize = 128;
const LARGE_LOOP_TURN: Nanos = 100 * MILLISECOND;

pub struct Set {
    scan: Lock<Scan>,
    membership: Lock<Membership>,
    /// Registrations that have become hot. It changes only under `scan` or a socket's lock, so a
    /// fork never finds it half-changed.
    pub(super) incoming: SegQueue<Hot>,
    /// Threads asleep in the kernel on it.
    pub(super) sleepers: AtomicU32,
    /// The tick at which the kernel last told us all that it had.
    pub(super) asked: AtomicU64,
    /// This process has waited on it through the hooks.
    pub(super) is_waited_on: AtomicBool,
    /// The process has forked and not used it since, so it may be the other process's to change.
    pub(super) is_inherited: AtomicBool,
    pub(super) has_crossed_fork: AtomicBool,
    /// The process that used it last before a fork.
    last_user: AtomicI32,
    /// It is itself watched by `poll` or another set, which only the kernel's events can wake.
    pub(super) is_nested: AtomicBool,
    pub(super) is_closed: AtomicBool,
    /// Adopted registrations.
    members: AtomicUsize,
}

/// What one wait at a time works on.
#[derive(Default)]
pub struct Scan {
    pub(super) hot: VecDeque<Hot>,
    /// When the kernel last had nothing for the program.
    pub(super) kernel_idle_at: Nanos,
    /// Who goes first when there is not room for every event.
    pub(super) rings_first: bool,
}

pub(super) struct Hot {
    pub socket: Handle<Socket>,
    pub adoption: Adoption,
    pub idle_since: Nanos,
    pub idle_scans: u32,
}

/// Names one adoption of a registration. The key is reused, and the serial number is not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Adoption {
    pub key: usize,
    serial: u64,
}

pub struct Membership {
    fds: Vec<RawFd>,
    sockets: Slab<Handle<Socket>>,
    serial: u64,
    /// An eventfd in the kernel's set, for waking sleepers from inside this process.
    waker: Option<Bell>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Operation {
    Add,
    Modify,
    Delete,
}

impl Membership {
    fn control(&self, operation: Operation, fd: RawFd, events: u32, data: u64) -> Result<()> {
        let set = borrow(*self.fds.first().ok_or(Errno::NOENT)?);
        let (events, data) = (
            EventFlags::from_bits_retain(events),
            EventData::new_u64(data),
        );
        match operation {
            Operation::Add => epoll::add(set, borrow(fd), data, events),
            Operation::Modify => epoll::modify(set, borrow(fd), data, events),
            Operation::Delete => epoll::delete(set, borrow(fd)),
        }
    }

    fn waker(&mut self) -> Result<&Bell> {
        let waker = match self.waker.take() {
            Some(waker) => waker,
            None => {
                let waker = Bell::new()?;
                let events = (EventFlags::IN | EventFlags::ET).bits();
                self.control(
                    Operation::Add,
                    waker.descriptor().as_raw_fd(),
                    events,
                    Token::Waker.encode(),
                )?;
                waker
            }
        };
        Ok(self.waker.insert(waker))
    }
}

impl Set {
    pub fn new(fd: RawFd) -> Self {
        Self {
            scan: Lock::default(),
            membership: Lock::new(Membership {
                fds: vec![fd],
                sockets: Slab::new(),
                serial: 0,
                waker: None,
            }),
            incoming: SegQueue::new(),
            sleepers: AtomicU32::new(0),
            asked: AtomicU64::new(0),
            is_waited_on: AtomicBool::new(false),
            is_inherited: AtomicBool::new(false),
            has_crossed_fork: AtomicBool::new(false),
            last_user: AtomicI32::new(0),
            is_nested: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            members: AtomicUsize::new(0),
        }
    }

    #[inline]
    pub fn lock_scan(&self) -> Guard<'_, Scan> {
        self.scan.lock()
    }

    #[inline]
    pub(super) fn has_members(&self) -> bool {
        self.members.load(SeqCst) > 0
    }

    /// Whether its waits have heard from the kernel lately enough to notice a killed peer. One turn of
    /// a large event loop lasts many ticks, and a call for each socket would make it last many more.
    #[inline]
    pub fn is_watching(&self, tick: Nanos) -> bool {
        let slack = if self.members.load(Relaxed) > LARGE {
            LARGE_LOOP_TURN
        } else {
            0
        };
        tick <= self.asked.load(Relaxed) + slack
    }

    pub fn add_descriptor(&self, fd: RawFd) {
        self.membership.lock().fds.push(fd);
    }

    pub fn remove_descriptor(&self, fd: RawFd) {
        let mut scan = self.scan.lock();
        let mut membership = self.membership.lock();
        membership.fds.retain(|&other| other != fd);
        if !membership.fds.is_empty() {
            return;
        }
        self.is_closed.store(true, SeqCst);
        membership.waker = None;
        let sockets: Vec<_> = membership.sockets.drain().collect();
        drop(membership);
        for socket in sockets {
            socket.lock().watches.retain(|watch| watch.is_live());
        }
        scan.hot.clear();
        while self.incoming.pop().is_some() {}
    }

    /// Only one of the two processes will go on waiting, and it has yet to show itself.
    pub fn prepare_to_fork(&self) -> Guard<'_, Membership> {
        self.is_waited_on.store(false, Relaxed);
        self.has_crossed_fork.store(true, Relaxed);
        if !self.is_inherited.swap(true, Relaxed) {
            self.last_user.store(this_process(), Relaxed);
        }
        self.membership.lock()
    }

    /// For a change that cannot wait to see who uses the set next: whether it is an ancestor's.
    pub(super) fn is_foreign(&self) -> bool {
        let user = self.last_user.load(Relaxed);
        self.is_inherited.load(Relaxed)
            && user != this_process()
            && Pid::from_raw(user).is_some_and(|user| test_kill_process(user) != Err(Errno::SRCH))
    }

    /// The kernel's own entry for `fd`.
    pub(super) fn look_up(&self, fd: RawFd) -> Result<Option<Interest>> {
        let membership = self.membership.lock();
        // Finding that there is none is cheap. A wait that meets the probe ignores it.
        let (once, ignored) = (EventFlags::ONESHOT.bits(), Token::Waker.encode());
        match membership.control(Operation::Add, fd, once, ignored) {
            Ok(()) => membership
                .control(Operation::Delete, fd, 0, 0)
                .map(|()| None),
            Err(Errno::EXIST) => listing::look_up(membership.fds[0], fd),
            Err(errno) => Err(errno),
        }
    }

    /// Puts its sockets on TCP for good: a watcher of the set itself would not see their rings.
    pub fn nest(&self) {
        if self.is_nested.swap(true, SeqCst) {
            return;
        }
        let sockets: Vec<_> = self
            .membership
            .lock()
            .sockets
            .iter()
            .map(|(_, socket)| socket.clone())
            .collect();
        for socket in sockets {
            socket.lock().hand_back(Reason::NESTED_EPOLL);
        }
    }

    /// Makes a system call on the kernel's set.
    pub(super) fn control(
        &self,
        operation: Operation,
        fd: RawFd,
        events: u32,
        data: u64,
    ) -> Result<()> {
        self.membership.lock().control(operation, fd, events, data)
    }

    pub(super) fn admit(&self, socket: &Handle<Socket>) -> Result<Adoption> {
        let mut membership = self.membership.lock();
        if membership.sockets.vacant_key() > MAX_KEY {
            return Err(Errno::NOSPC);
        }
        membership.waker()?;
        membership.serial += 1;
        self.members.fetch_add(1, SeqCst);
        Ok(Adoption {
            key: membership.sockets.insert(socket.clone()),
            serial: membership.serial,
        })
    }

    pub(super) fn dismiss(&self, adoption: Adoption) {
        let mut membership = self.membership.lock();
        membership.sockets.try_remove(adoption.key);
        self.members.store(membership.sockets.len(), SeqCst);
        if membership.sockets.is_empty() {
            membership.waker = None;
        }
    }

    pub(super) fn member(&self, key: usize) -> Option<Handle<Socket>> {
        self.membership.lock().sockets.get(key).cloned()
    }

    /// It is made again when it is next needed.
    pub fn close_waker(&self) {
        self.membership.lock().waker = None;
    }

    /// Wakes a sleeper, if there is one, to look at the hot registrations.
    #[inline]
    pub(super) fn wake(&self) {
        // SeqCst: a sleeper counts itself in before it looks at `incoming` for the last time.
        let is_awaited = self.sleepers.load(SeqCst) > 0 || self.is_nested.load(Relaxed);
        if is_awaited && self.has_members() {
            // It is edge-triggered, so nobody needs to read it.
            let _ = self.membership.lock().waker().map(Bell::ring);
        }
    }
}
