//! Who is in a set, which of them are active, and what the kernel has said of the rest.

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

use super::Watch;
use crate::engine::native::poll::{from_socket_flags, to_socket_flags};
use crate::engine::native::readiness::{Mark, Wish};
use crate::engine::native::{Key, Result, Socket};
use crate::engine::wait::bell::Bell;
use crate::engine::wait::cookie;

/// A socket that has had nothing to report for this long is parked, even if the set never sleeps.
const IDLE: Nanos = 2 * MILLISECOND;

/// Our entries in the kernel's set carry this or a member's index. A descriptor's carries its token,
/// since it outlives its number for as long as a duplicate is open.
const BELL: usize = (1 << cookie::VALUE_BITS) - 1;

/// The members that have been woken. An index may be stale, which costs one needless look.
struct Wakeups {
    indices: SegQueue<usize>,
    bell: Bell,
}

struct MemberWaker(usize, Arc<Wakeups>);

impl Wake for MemberWaker {
    fn wake(self: Arc<Self>) {
        self.1.indices.push(self.0);
        self.1.bell.ring();
    }
}

struct Member {
    socket: Arc<Socket>,
    watch: Watch,
    seen: Option<Mark>,
    /// A one-shot has fired.
    is_spent: bool,
    /// When it last had an event, if it is in the active list.
    active_since: Option<Nanos>,
    spin: Option<Nanos>,
    hears_doorbell: bool,
    waker: Waker,
}

pub struct Members {
    key: Key,
    epoll: Arc<Descriptor>,
    members: Slab<Member>,
    indices: HashMap<Key, usize>,
    /// The next to be looked at comes first.
    active: VecDeque<usize>,
    wakeups: Arc<Wakeups>,
    /// At least as many as there are: the kernel drops a closed one without a word.
    descriptors: usize,
    /// Descriptors' events, which are reported before the lock is let go.
    heard: VecDeque<(u64, PollFlags)>,
    /// Descriptors took all the room last time.
    is_sockets_turn: bool,
    asked_at: Nanos,
    pub sleepers: usize,
}

impl Member {
    fn wish(&self) -> Wish {
        Wish {
            interest: to_socket_flags(self.watch.interest),
            seen: self.seen,
        }
    }

    /// `None` once its socket is closed.
    #[inline]
    fn take_events(&mut self) -> Option<PollFlags> {
        let mut state = self.socket.lock().ok().filter(|state| !state.is_closed)?;
        if self.is_spent {
            return Some(PollFlags::empty());
        }
        let ready = state.readiness(self.wish());
        if !ready.is_empty() {
            self.seen = self.watch.trigger.is_edge.then(|| state.mark());
            self.is_spent = self.watch.trigger.is_one_shot;
        }
        Some(from_socket_flags(ready, self.watch.interest))
    }

    /// Returns false if it has news, or cannot be watched, and so must stay active.
    fn park(&mut self, key: Key, index: usize, epoll: &Descriptor) -> bool {
        let Some(mut state) = self.socket.lock().ok().filter(|state| !state.is_closed) else {
            return false;
        };
        if let Some(doorbell) = state.doorbell().filter(|_| !self.hears_doorbell) {
            let (data, flags) = (
                EventData::new_u64(cookie::mark(index)),
                EventFlags::IN | EventFlags::ET,
            );
            self.hears_doorbell = epoll::add(epoll, doorbell, data, flags).is_ok();
            if !self.hears_doorbell {
                return false;
            }
        }
        // A spent one wishes for nothing new. It is parked so as to hear of its socket's close.
        let wish = match self.is_spent {
            true => Wish {
                interest: PollFlags::empty(),
                seen: Some(state.mark()),
            },
            false => self.wish(),
        };
        state.park(key, wish, &self.waker)
    }

    fn unpark(&self, key: Key) {
        if let Ok(mut state) = self.socket.lock() {
            state.unpark(key);
        }
    }
}

impl Members {
    pub fn new(epoll: Arc<Descriptor>) -> Result<Self> {
        let bell = Bell::new()?;
        let flags = EventFlags::IN | EventFlags::ET;
        let data = EventData::new_u64(cookie::mark(BELL));
        epoll::add(&epoll, bell.descriptor(), data, flags)?;
        let indices = SegQueue::new();
        Ok(Self {
            key: Key::unique(),
            epoll,
            members: Slab::new(),
            indices: HashMap::new(),
            active: VecDeque::new(),
            wakeups: Arc::new(Wakeups { indices, bell }),
            descriptors: 0,
            heard: VecDeque::new(),
            is_sockets_turn: false,
            asked_at: 0,
            sleepers: 0,
        })
    }

    pub fn add(&mut self, socket: &Arc<Socket>, watch: Watch) -> Result<()> {
        if self.indices.contains_key(&socket.key()) {
            return Err(Errno::EXIST.into());
        }
        let spin = socket.lock()?.options.spin_nanos();
        let index = self.members.vacant_key();
        if index == BELL {
            return Err(Errno::NOSPC.into());
        }
        self.members.insert(Member {
            socket: Arc::clone(socket),
            watch,
            seen: None,
            is_spent: false,
            active_since: None,
            spin,
            hears_doorbell: false,
            waker: Arc::new(MemberWaker(index, Arc::clone(&self.wakeups))).into(),
        });
        self.indices.insert(socket.key(), index);
        self.activate(index, self.asked_at);
        self.pass_on();
        Ok(())
    }

    pub fn modify(&mut self, socket: &Socket, watch: Watch) -> Result<()> {
        let index = *self.indices.get(&socket.key()).ok_or(Errno::NOENT)?;
        let member = &mut self.members[index];
        (member.watch, member.seen, member.is_spent) = (watch, None, false);
        self.activate(index, self.asked_at);
        self.pass_on();
        Ok(())
    }

    pub fn remove(&mut self, socket: &Socket) -> Result<()> {
        let index = *self.indices.get(&socket.key()).ok_or(Errno::NOENT)?;
        if self.members[index].active_since.is_some() {
            self.active.retain(|&active| active != index);
        }
        self.forget(index);
        Ok(())
    }

    /// The caller has taken it off the active list.
    fn forget(&mut self, index: usize) {
        let member = self.members.remove(index);
        self.indices.remove(&member.socket.key());
        let Ok(mut state) = member.socket.lock() else {
            return;
        };
        state.unpark(self.key);
        // One that is no longer open goes from the kernel's set as its stream is dropped.
        if let Some(doorbell) = state.doorbell().filter(|_| member.hears_doorbell) {
            let _ = epoll::delete(&self.epoll, doorbell);
        }
    }

    pub fn watch_descriptor(
        &mut self,
        fd: BorrowedFd<'_>,
        watch: Watch,
        is_new: bool,
    ) -> Result<()> {
        let mut flags = EventFlags::from_bits_retain(watch.interest.bits().into());
        flags.set(EventFlags::ET, watch.trigger.is_edge);
        flags.set(EventFlags::ONESHOT, watch.trigger.is_one_shot);
        let data = EventData::new_u64(watch.token);
        match is_new {
            true => epoll::add(&self.epoll, fd, data, flags)?,
            false => epoll::modify(&self.epoll, fd, data, flags)?,
        }
        // The next wait asks again.
        self.asked_at = 0;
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
            member.unpark(self.key);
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
        self.active
            .iter()
            .filter_map(|&index| self.members[index].spin)
            .max()
    }

    /// Whether the kernel may know something, and has not been asked for `period`.
    #[inline]
    pub fn is_kernel_due(&self, now: Nanos, period: Nanos) -> bool {
        let has_others = self.descriptors > 0 || self.active.len() < self.members.len();
        let is_wanted = has_others && self.heard.is_empty() && !self.is_sockets_turn;
        is_wanted && now.saturating_sub(self.asked_at) >= period
    }

    /// Returns how many descriptors have events.
    pub fn hear(&mut self, events: &[epoll::Event]) -> usize {
        self.asked_at = clock::now();
        for event in events {
            let (data, flags) = (event.data.u64(), event.flags);
            match cookie::unmark(data) {
                None => {
                    let ready = PollFlags::from_bits_retain(flags.bits() as u16);
                    self.heard.push_back((data, ready));
                }
                Some(BELL) => {}
                Some(index) => {
                    self.activate(index, self.asked_at);
                    let member = self.members.get(index);
                    if let Some(Ok(mut state)) = member.map(|member| member.socket.lock()) {
                        state.answer_doorbell();
                    }
                }
            }
        }
        self.heard.len()
    }

    /// Descriptors go first. If they leave no room, the next wait starts with the sockets.
    #[inline]
    pub fn collect(
        &mut self,
        now: Nanos,
        most: usize,
        report: &mut impl FnMut(u64, PollFlags),
    ) -> usize {
        let heard = self.heard.drain(..);
        let count = heard.map(|(token, ready)| report(token, ready)).count();
        self.is_sockets_turn = count >= most;
        count + self.collect_sockets(now, most.saturating_sub(count), report)
    }

    #[inline]
    fn collect_sockets(
        &mut self,
        now: Nanos,
        most: usize,
        report: &mut impl FnMut(u64, PollFlags),
    ) -> usize {
        while !self.wakeups.indices.is_empty()
            && let Some(index) = self.wakeups.indices.pop()
        {
            self.activate(index, now);
        }
        let mut count = 0;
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
                report(member.watch.token, ready);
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
        let is_parked = member.park(self.key, index, &self.epoll);
        member.active_since.take_if(|_| is_parked).is_some()
    }

    /// Returns whether the set may sleep.
    pub fn park_all(&mut self) -> bool {
        while let Some(&index) = self.active.front()
            && self.park(index)
        {
            self.active.pop_front();
        }
        self.active.is_empty() && self.heard.is_empty() && self.wakeups.indices.is_empty()
    }

    /// Nobody listens for an active socket, so a thread that is asleep must take them over.
    #[inline]
    pub fn pass_on(&self) {
        if self.sleepers > 0 && !self.active.is_empty() {
            self.wakeups.bell.ring();
        }
    }
}

impl Drop for Members {
    fn drop(&mut self) {
        self.members
            .iter()
            .for_each(|(_, member)| member.unpark(self.key));
    }
}
