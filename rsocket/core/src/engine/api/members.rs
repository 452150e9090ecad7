//! The members of a poll set. An *active* socket is polled by each wait. A *parked* one has left a waker
//! with its socket, and has its doorbell in the kernel's epoll set, beside the ordinary fds.

use std::collections::{HashMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::{Wake, Waker};

use crossbeam_queue::SegQueue;
use rsocket_sys::Descriptor;
use rsocket_sys::clock::{self, MILLISECOND, Nanos};
use rustix::event::PollFlags;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use slab::Slab;

use super::poll::{from_socket_flags, to_socket_flags};
use super::socket::SharedSocket;
use super::waiters::{WaitFilter, WaiterId};
use crate::engine::native::{Progress, Result};
use crate::engine::wait::epoll_tag;
use crate::engine::wait::event_fd::EventFd;

/// A socket that has had nothing to report for this long is parked, even if the set never sleeps.
const IDLE: Nanos = 2 * MILLISECOND;

/// Our entries in the kernel's set carry this or a member's index. An ordinary fd's entry carries the
/// program's token, since the entry outlives the fd for as long as a duplicate is open.
const WAKE_UP: usize = (1 << epoll_tag::VALUE_BITS) - 1;

/// What a poll set reports of one member, as an `epoll_event` says.
#[derive(Clone, Copy, Debug)]
pub struct Registration {
    pub token: u64,
    pub interest: PollFlags,
    /// `EPOLLET` and `EPOLLONESHOT`.
    pub is_edge: bool,
    pub is_one_shot: bool,
}

/// Takes a member's token and its events.
pub trait Report: FnMut(u64, PollFlags) {}
impl<F: FnMut(u64, PollFlags)> Report for F {}

/// The members that have been woken. An index may be stale, which costs one needless poll.
struct Wakeups {
    indices: SegQueue<usize>,
    event_fd: EventFd,
}

struct MemberWaker(usize, Arc<Wakeups>);

impl Wake for MemberWaker {
    fn wake(self: Arc<Self>) {
        self.1.indices.push(self.0);
        self.1.event_fd.signal();
    }
}

struct Member {
    socket: Arc<SharedSocket>,
    registration: Registration,
    seen: Option<Progress>,
    /// A one-shot has fired.
    is_spent: bool,
    /// When the member last had an event, if it is in the active list.
    active_since: Option<Nanos>,
    spin: Option<Nanos>,
    is_doorbell_watched: bool,
    waker: Waker,
}

pub struct Members {
    waiter: WaiterId,
    epoll: Arc<Descriptor>,
    members: Slab<Member>,
    /// Each socket's place in `members`, by the socket's id.
    indices: HashMap<usize, usize>,
    /// The next to be polled comes first.
    active: VecDeque<usize>,
    wakeups: Arc<Wakeups>,
    /// An upper bound on the ordinary fds in the set: the kernel drops a closed one without telling.
    descriptors: usize,
    /// Ordinary fds' events, which are reported before the lock is let go.
    fd_events: VecDeque<(u64, PollFlags)>,
    /// Ordinary fds filled the caller's array last time.
    is_sockets_turn: bool,
    kernel_polled_at: Nanos,
    pub sleepers: usize,
}

impl Member {
    fn filter(&self) -> WaitFilter {
        WaitFilter {
            interest: to_socket_flags(self.registration.interest),
            seen: self.seen,
        }
    }

    /// Polls the socket, and takes what there is to report. `None` once the socket is closed.
    #[inline]
    fn take_events(&mut self) -> Option<PollFlags> {
        let mut state = self.socket.lock().ok().filter(|state| !state.is_closed())?;
        if self.is_spent {
            return Some(PollFlags::empty());
        }
        let ready = state.readiness(self.filter());
        if !ready.is_empty() {
            self.seen = self.registration.is_edge.then(|| state.progress());
            self.is_spent = self.registration.is_one_shot;
        }
        Some(from_socket_flags(ready, self.registration.interest))
    }

    /// Returns false if the member has an event, or cannot be watched, and so must stay active.
    fn park(&mut self, waiter: WaiterId, index: usize, epoll: &Descriptor) -> bool {
        let Some(mut state) = self.socket.lock().ok().filter(|state| !state.is_closed()) else {
            return false;
        };
        if let Some(doorbell) = state.doorbell().filter(|_| !self.is_doorbell_watched) {
            let data = EventData::new_u64(epoll_tag::encode(index));
            let flags = EventFlags::IN | EventFlags::ET;
            self.is_doorbell_watched = epoll::add(epoll, doorbell, data, flags).is_ok();
            if !self.is_doorbell_watched {
                return false;
            }
        }
        // A one-shot that has fired wants nothing new. It is parked so as to hear of its socket's close.
        let filter = match self.is_spent {
            true => WaitFilter {
                interest: PollFlags::empty(),
                seen: Some(state.progress()),
            },
            false => self.filter(),
        };
        state.park(waiter, filter, &self.waker)
    }
}

impl Members {
    pub fn new(epoll: Arc<Descriptor>) -> Result<Self> {
        let event_fd = EventFd::new()?;
        let flags = EventFlags::IN | EventFlags::ET;
        let data = EventData::new_u64(epoll_tag::encode(WAKE_UP));
        epoll::add(&epoll, event_fd.descriptor(), data, flags)?;
        let indices = SegQueue::new();
        Ok(Self {
            waiter: WaiterId::unique(),
            epoll,
            members: Slab::new(),
            indices: HashMap::new(),
            active: VecDeque::new(),
            wakeups: Arc::new(Wakeups { indices, event_fd }),
            descriptors: 0,
            fd_events: VecDeque::new(),
            is_sockets_turn: false,
            kernel_polled_at: 0,
            sleepers: 0,
        })
    }

    pub fn add(&mut self, socket: &SharedSocket, registration: Registration) -> Result<()> {
        if self.indices.contains_key(&socket.id()) {
            return Err(Errno::EXIST.into());
        }
        let (spin, owner) =
            (socket.lock()).map(|state| (state.options.spin_nanos(), state.owner.upgrade()))?;
        let index = self.members.vacant_key();
        if index == WAKE_UP {
            return Err(Errno::NOSPC.into());
        }
        self.members.insert(Member {
            socket: owner.ok_or(Errno::BADF)?,
            registration,
            seen: None,
            is_spent: false,
            active_since: None,
            spin,
            is_doorbell_watched: false,
            waker: Arc::new(MemberWaker(index, Arc::clone(&self.wakeups))).into(),
        });
        self.indices.insert(socket.id(), index);
        self.activate(index, self.kernel_polled_at);
        self.wake_sleeper();
        Ok(())
    }

    pub fn modify(&mut self, socket: &SharedSocket, registration: Registration) -> Result<()> {
        let index = *self.indices.get(&socket.id()).ok_or(Errno::NOENT)?;
        let member = &mut self.members[index];
        (member.registration, member.seen, member.is_spent) = (registration, None, false);
        self.activate(index, self.kernel_polled_at);
        self.wake_sleeper();
        Ok(())
    }

    pub fn remove(&mut self, socket: &SharedSocket) -> Result<()> {
        let index = *self.indices.get(&socket.id()).ok_or(Errno::NOENT)?;
        if self.members[index].active_since.is_some() {
            self.active.retain(|&active| active != index);
        }
        self.forget(index);
        Ok(())
    }

    /// Drops a member that the caller has taken off the active list.
    fn forget(&mut self, index: usize) {
        let member = self.members.remove(index);
        self.indices.remove(&member.socket.id());
        let Ok(mut state) = member.socket.lock() else {
            return;
        };
        state.unpark(self.waiter);
        // The doorbell of a connection that has ended leaves the kernel's set as its stream is dropped.
        if let Some(doorbell) = state.doorbell().filter(|_| member.is_doorbell_watched) {
            let _ = epoll::delete(&self.epoll, doorbell);
        }
    }

    pub fn watch_descriptor(
        &mut self,
        fd: BorrowedFd<'_>,
        registration: Registration,
        is_new: bool,
    ) -> Result<()> {
        let mut flags = EventFlags::from_bits_retain(registration.interest.bits().into());
        flags.set(EventFlags::ET, registration.is_edge);
        flags.set(EventFlags::ONESHOT, registration.is_one_shot);
        let data = EventData::new_u64(registration.token);
        match is_new {
            true => epoll::add(&self.epoll, fd, data, flags)?,
            false => epoll::modify(&self.epoll, fd, data, flags)?,
        }
        // The next wait must poll the kernel.
        self.kernel_polled_at = 0;
        self.descriptors += usize::from(is_new);
        Ok(())
    }

    pub fn remove_descriptor(&mut self, fd: BorrowedFd<'_>) -> Result<()> {
        epoll::delete(&self.epoll, fd)?;
        self.descriptors = self.descriptors.saturating_sub(1);
        Ok(())
    }

    fn activate(&mut self, index: usize, now: Nanos) {
        if let Some(member) = self.members.get_mut(index)
            && member.active_since.replace(now).is_none()
        {
            member.socket.unpark(self.waiter);
            self.active.push_back(index);
        }
    }

    pub fn count(&self) -> usize {
        self.members.len()
    }

    pub fn active(&self) -> usize {
        self.active.len()
    }

    pub fn spin_limit(&self) -> Option<Nanos> {
        let limit = |&index: &usize| self.members[index].spin;
        self.active.iter().filter_map(limit).max()
    }

    /// Whether the kernel may have events, and has not been polled for `period`.
    #[inline]
    pub fn is_kernel_due(&self, now: Nanos, period: Nanos) -> bool {
        let has_others = self.descriptors > 0 || self.active.len() < self.members.len();
        let is_wanted = has_others && self.fd_events.is_empty() && !self.is_sockets_turn;
        is_wanted && now.saturating_sub(self.kernel_polled_at) >= period
    }

    /// Takes in what `epoll_wait` gave. Returns how many ordinary fds have events.
    pub fn take_kernel_events(&mut self, events: &[epoll::Event]) -> usize {
        self.kernel_polled_at = clock::now();
        for event in events {
            let (data, flags) = (event.data.u64(), event.flags);
            match epoll_tag::decode(data) {
                None => {
                    let ready = PollFlags::from_bits_retain(flags.bits() as u16);
                    self.fd_events.push_back((data, ready));
                }
                Some(WAKE_UP) => {}
                Some(index) => {
                    self.activate(index, self.kernel_polled_at);
                    let member = self.members.get(index);
                    if let Some(Ok(mut state)) = member.map(|member| member.socket.lock()) {
                        state.answer_doorbell();
                    }
                }
            }
        }
        self.fd_events.len()
    }

    /// Reports up to `most` events. Ordinary fds go first. If they leave no room, the next wait starts with the sockets.
    #[inline]
    pub fn collect(&mut self, now: Nanos, most: usize, report: &mut impl Report) -> usize {
        let fd_events = self.fd_events.drain(..);
        let mut count = fd_events.map(|(token, ready)| report(token, ready)).count();
        self.is_sockets_turn = count >= most;

        while !self.wakeups.indices.is_empty()
            && let Some(index) = self.wakeups.indices.pop()
        {
            self.activate(index, now);
        }
        for _ in 0..self.active.len() {
            let Some(index) = self.active.pop_front_if(|_| count < most) else {
                break;
            };
            let member = &mut self.members[index];
            let Some(ready) = member.take_events() else {
                self.forget(index);
                continue;
            };
            if !ready.is_empty() {
                report(member.registration.token, ready);
                (member.active_since, count) = (Some(now), count + 1);
            }
            let is_idle = member.active_since.is_some_and(|since| {
                now.saturating_sub(since) > IDLE.max(member.spin.unwrap_or(0))
            });
            if !is_idle || !self.park(index) {
                self.active.push_back(index);
            }
        }
        count
    }

    fn park(&mut self, index: usize) -> bool {
        let member = &mut self.members[index];
        let is_parked = member.park(self.waiter, index, &self.epoll);
        member.active_since.take_if(|_| is_parked).is_some()
    }

    /// Returns whether the set may sleep.
    pub fn park_all(&mut self) -> bool {
        while let Some(&index) = self.active.front()
            && self.park(index)
        {
            self.active.pop_front();
        }
        self.active.is_empty() && self.fd_events.is_empty() && self.wakeups.indices.is_empty()
    }

    /// No doorbell rings for an active socket, so a thread that is asleep must take over their polling.
    #[inline]
    pub fn wake_sleeper(&self) {
        if self.sleepers > 0 && !self.active.is_empty() {
            self.wakeups.event_fd.signal();
        }
    }
}

impl Drop for Members {
    fn drop(&mut self) {
        for (_, member) in &self.members {
            member.socket.unpark(self.waiter);
        }
    }
}
