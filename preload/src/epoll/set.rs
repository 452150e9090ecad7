//! One of the program's epoll sets.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use crossbeam_queue::SegQueue;
use rsocket_core::engine::wait::bell::Bell;
use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};

use super::membership::{Adoption, Home, Membership, Operation};
use super::scan::{Hot, Scan};
use super::sharing::Sharing;
use super::token::Token;
use super::watch::Interest;
use super::{listing, nesting};
use crate::fd::Handle;
use crate::runtime::clock::{MILLISECOND, Nanos};
use crate::runtime::lock::{Guard, Lock};
use crate::socket::Socket;
use crate::stats::reason::Reason;
use crate::sys;

const LARGE: usize = 128;
const LARGE_LOOP_TURN: Nanos = 100 * MILLISECOND;

#[derive(Default)]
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
    /// The kernel has a first event for a new entry of ours, which must not pass for a later edge.
    pub(super) has_new_entry: AtomicBool,
    /// This process has waited on it through the hooks.
    pub(super) is_waited_on: AtomicBool,
    /// The process has forked and not used it since, so it may be the other process's to change.
    pub(super) is_inherited: AtomicBool,
    pub(super) sharing: Sharing,
    /// It has itself been watched, by `poll` or another set.
    pub(super) is_nested: AtomicBool,
    has_side: AtomicBool,
    pub(super) has_side_news: AtomicBool,
    pub(super) is_closed: AtomicBool,
    /// Adopted registrations, and inner sets that have some.
    members: AtomicUsize,
}

impl Set {
    pub fn new(fd: RawFd) -> Self {
        let set = Self::default();
        set.add_descriptor(fd);
        set
    }

    #[inline]
    pub fn lock_scan(&self) -> Guard<'_, Scan> {
        self.scan.lock()
    }

    pub(super) fn lock_membership(&self) -> Guard<'_, Membership> {
        self.membership.lock()
    }

    /// Whether the kernel alone cannot say what is ready in it.
    #[inline]
    pub fn has_members(&self) -> bool {
        self.members.load(SeqCst) > 0
    }

    #[inline]
    pub(super) fn has_side(&self) -> bool {
        self.has_side.load(SeqCst)
    }

    pub(super) fn note_members(&self, membership: &Membership) {
        let members = membership.sockets.len() + membership.inners.len();
        self.members.store(members, SeqCst);
        self.has_side.store(membership.side.is_some(), SeqCst);
    }

    /// The kernel keeps a closed set for the threads that were asleep on it.
    pub(super) fn is_live(&self) -> bool {
        !self.is_closed.load(SeqCst) || self.sleepers.load(SeqCst) > 0
    }

    /// When its waits last heard from the kernel, if that was in this turn of the event loop. A large
    /// loop's turn lasts many ticks, and a call for each socket would make it last many more.
    #[inline]
    pub fn asked_this_turn(&self, tick: Nanos) -> Option<Nanos> {
        let slack = if self.members.load(Relaxed) > LARGE {
            LARGE_LOOP_TURN
        } else {
            0
        };
        Some(self.asked.load(Relaxed)).filter(|asked| tick <= asked + slack)
    }

    pub fn add_descriptor(&self, fd: RawFd) {
        self.membership.lock().fds.push(fd);
    }

    /// The number under which a wait that began on `fd` can go on.
    pub(super) fn number_for(&self, fd: RawFd) -> Option<RawFd> {
        let fds = &self.membership.lock().fds;
        fds.contains(&fd).then_some(fd).or(fds.first().copied())
    }

    /// The kernel's own entry for `fd`.
    pub(super) fn look_up(&self, fd: RawFd) -> Result<Option<Interest>> {
        let membership = self.membership.lock();
        // Finding that there is none is cheap. A wait that meets the probe ignores it.
        let (once, ignored) = (EventFlags::ONESHOT.bits(), Token::Waker.encode());
        let probe = |operation| membership.control(Home::Main, operation, fd, once, ignored);
        match probe(Operation::Add) {
            Ok(()) => probe(Operation::Delete).map(|()| None),
            Err(Errno::EXIST) => listing::entries(membership.descriptor(Home::Main)?, fd)
                .map(|entries| listing::find(&entries, fd)),
            Err(errno) => Err(errno),
        }
    }

    /// Makes a system call on the kernel's set.
    pub(super) fn control(
        &self,
        home: Home,
        operation: Operation,
        fd: RawFd,
        events: u32,
        data: u64,
    ) -> Result<()> {
        let membership = self.membership.lock();
        membership.control(home, operation, fd, events, data)
    }

    /// Where new entries of ours go.
    fn home(&self) -> Home {
        if self.is_nested.load(SeqCst) && self.has_side() {
            Home::Side
        } else {
            Home::Main
        }
    }

    pub(super) fn member(&self, key: usize) -> Option<Handle<Socket>> {
        let membership = self.membership.lock();
        Some(membership.sockets.get(key)?.0.clone())
    }

    pub(super) fn sockets(&self) -> Vec<Handle<Socket>> {
        let membership = self.membership.lock();
        let sockets = membership.sockets.iter();
        sockets.map(|(_, (socket, _))| socket.clone()).collect()
    }

    #[inline]
    pub(super) fn take_incoming(&self, scan: &mut Scan) {
        while !self.incoming.is_empty() {
            scan.hot.extend(self.incoming.pop());
        }
    }

    /// Drops the hot registrations that have ended, each of which keeps its socket's memory. A wait
    /// does that too, but none may ever come.
    fn prune(&self) {
        // The lock order forbids waiting here, and its holder is most likely such a wait.
        let Some(mut scan) = self.scan.try_lock() else {
            return;
        };
        self.membership.lock().dismissed = 0;
        let is_current = |hot: &Hot| self.membership.lock().has(hot.adoption);
        scan.hot.retain(is_current);
        let incoming = (0..self.incoming.len()).filter_map(|_| self.incoming.pop());
        for hot in incoming.filter(is_current) {
            self.incoming.push(hot);
        }
        if !self.incoming.is_empty() {
            // A thread that went to sleep just now may have found the queue empty.
            self.wake();
        }
    }

    pub(super) fn move_waker(&self) -> Result<()> {
        let mut membership = self.membership.lock();
        let Some(waker) = membership.waker.take() else {
            return Ok(());
        };
        // Closing it is not enough while a forked child has a copy.
        let fd = waker.descriptor().as_raw_fd();
        let _ = membership.control(Home::Main, Operation::Delete, fd, 0, 0);
        membership.waker(self.home()).map(drop)
    }

    /// Wakes a sleeper, if there is one, to look at the hot registrations. Returns false if there is
    /// no descriptor to do that with.
    #[inline]
    pub(super) fn wake(&self) -> bool {
        // SeqCst: a sleeper counts itself in before it looks at `incoming` for the last time.
        !(self.sleepers.load(SeqCst) > 0 || self.is_nested.load(SeqCst) && self.is_awaited())
            || self.ring_waker()
    }

    fn ring_waker(&self) -> bool {
        let mut membership = self.membership.lock();
        // It is edge-triggered, so nobody needs to read it.
        membership.sockets.is_empty() || membership.waker(self.home()).map(Bell::ring).is_ok()
    }
}

impl Handle<Set> {
    pub fn remove_descriptor(&self, fd: RawFd) {
        let is_last = self.membership.lock().fds.iter().all(|&other| other == fd);
        if !is_last {
            return self.membership.lock().fds.retain(|&other| other != fd);
        }
        self.is_closed.store(true, SeqCst);
        if sys::is_single_threaded() {
            self.sleepers.store(0, SeqCst);
        }
        if self.is_live() {
            // Its sleepers go on waiting, where only the kernel's own events can reach them.
            self.hand_back_all(&Reason::Interrupted(
                "closed an epoll set during a wait on it",
            ));
        }
        self.sharing.leave(fd);
        let (mut scan, sockets) = (self.scan.lock(), self.sockets());
        self.membership.lock().fds.clear();
        for socket in sockets {
            let mut state = socket.lock();
            state
                .watches
                .retain(|watch| !watch.is_in(self) || watch.adoption().is_none());
        }
        let mut membership = self.membership.lock();
        membership.waker = None;
        membership.sockets.clear();
        membership.inners.clear();
        self.note_members(&membership);
        drop(membership);
        if self.has_side() {
            // Needing less cannot fail.
            let _ = nesting::adjust(self);
        }
        self.membership.lock().outers.clear();
        scan.hot.clear();
        while self.incoming.pop().is_some() {}
    }

    /// Puts the sockets that it and the sets in it have adopted on TCP.
    pub(super) fn hand_back_all(&self, reason: &Reason) {
        for inner in self.inners() {
            inner.hand_back_all(reason);
        }
        for socket in self.sockets().iter().filter(|socket| !socket.is_native) {
            let mut state = socket.lock();
            // Stopping the rings would otherwise wake the set's sleepers for nothing.
            let doorbell = state.doorbell();
            let watches = state.watches.iter().filter(|watch| watch.is_in(self));
            watches.for_each(|watch| watch.forget_doorbell(doorbell));
            state.hand_back(reason.clone());
        }
    }

    pub(super) fn admit(
        &self,
        socket: &Handle<Socket>,
        needs_waker: bool,
    ) -> Result<(Adoption, Home)> {
        let mut membership = self.membership.lock();
        let adoption = membership.admit(socket)?;
        self.note_members(&membership);
        if self.is_nested.load(SeqCst) {
            drop(membership);
            nesting::adjust(self).inspect_err(|_| self.dismiss(adoption))?;
            membership = self.membership.lock();
        }
        let home = self.home();
        let waker = membership.waker(home).map(drop);
        drop(membership);
        if needs_waker {
            waker.inspect_err(|_| self.dismiss(adoption))?;
        }
        Ok((adoption, home))
    }

    pub(super) fn dismiss(&self, adoption: Adoption) {
        let mut membership = self.membership.lock();
        membership.sockets.try_remove(adoption.key);
        membership.dismissed += 1;
        self.note_members(&membership);
        let (members, dismissed) = (membership.sockets.len(), membership.dismissed);
        if members == 0 {
            membership.waker = None;
        }
        drop(membership);
        // Pruning looks at every member, so it is done once for as many dismissals.
        if dismissed > members {
            self.prune();
        }
        if self.has_side() && members == 0 {
            // Needing less cannot fail.
            let _ = nesting::adjust(self);
        } else if self.has_side() {
            // The beacon may be lit for it.
            self.wake();
        }
    }
}
