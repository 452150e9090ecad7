//! `poll`, over any mixture of ring sockets and other descriptors.

use std::cell::Cell;
use std::os::fd::RawFd;

use libc::{pollfd, sigset_t};
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};

use super::census::Census;
use super::{ASK_WHEN_BUSY, ASK_WHEN_SPINNING, Spin, shorten};
use crate::epoll::{self, Asleep, Set};
use crate::fd::{Handle, tags};
use crate::runtime::clock::{self, Deadline, MILLISECOND, Nanos};
use crate::runtime::local::local;
use crate::runtime::signals::Shield;
use crate::socket::{Sleeper, Socket, State, reclaim};
use crate::sys::sleep::{self, glance};
use crate::{descriptors, sys};

const OUTPUT: i16 = libc::POLLOUT | libc::POLLWRNORM;

/// When this thread last asked the kernel and found nothing, and about which descriptors.
#[derive(Default)]
pub struct History {
    asked: Cell<Nanos>,
    fingerprint: Cell<u64>,
}

/// A socket whose readiness is ours to say, and its place among the program's descriptors.
struct Member {
    index: usize,
    socket: Handle<Socket>,
    /// What the kernel knows it by: the program's number, until another thread closes that.
    fd: Cell<RawFd>,
}

impl Member {
    /// The events to report for `entry`.
    #[inline]
    fn wanted(&self, entry: &pollfd, state: &mut State) -> i16 {
        self.fd.set(state.number_for(entry.fd));
        let events = if self.fd.get() < 0 {
            PollFlags::NVAL
        } else {
            state.readiness()
        };
        reportable(entry, events)
    }

    fn kernel_fd(&self) -> RawFd {
        if self.socket.is_native {
            -1
        } else {
            self.fd.get()
        }
    }
}

struct Poll<'a, 'm> {
    census: &'a Census,
    fds: &'a mut [pollfd],
    members: &'m [Member],
    /// The places of the other descriptors.
    others: Vec<usize>,
    /// The epoll sets that are wanted for input, and their places.
    sets: Vec<(usize, Handle<Set>)>,
    /// The members, the others, the sets and then the doorbells.
    kernel: Vec<pollfd>,
    fingerprint: u64,
    has_slept: bool,
    /// Another thread has closed a member's number.
    has_lost_member: bool,
}

/// `census` has seen each of `fds`.
pub fn poll(
    census: &Census,
    fds: &mut [pollfd],
    deadline: &mut Deadline,
    mask: Option<&sigset_t>,
) -> Result<usize> {
    let shield = &Shield::raise();
    let mut members = Vec::new();
    let mut poll = Poll::new(census, fds, &mut members);
    let mut holds = Vec::new();
    let members = poll.members;
    let hold = || {
        holds.extend(
            members
                .iter()
                .filter_map(|member| member.socket.hold_open()),
        )
    };
    let result = poll.run(shield, deadline, mask, hold);
    if poll.has_lost_member && result.is_ok() {
        return poll_again(fds, deadline, mask);
    }
    result
}

/// Linux sleeps on the files that it began with, and looks the numbers up again when it wakes.
#[cold]
#[inline(never)]
fn poll_again(
    fds: &mut [pollfd],
    deadline: &mut Deadline,
    mask: Option<&sigset_t>,
) -> Result<usize> {
    let mut census = Census::default();
    fds.iter()
        .for_each(|entry| census.add(entry.fd, wants_input(entry)));
    poll(&census, fds, deadline, mask)
}

impl<'a, 'm> Poll<'a, 'm> {
    #[inline(always)]
    fn new(census: &'a Census, fds: &'a mut [pollfd], members: &'m mut Vec<Member>) -> Self {
        let (mut others, mut sets, mut fingerprint) = (Vec::new(), Vec::new(), 0u64);
        let mut entered = census.entered.iter().peekable();
        for (index, entry) in fds.iter_mut().enumerate() {
            entry.revents = 0;
            let word = u64::from(entry.fd as u32) << 16 | u64::from(entry.events as u16);
            fingerprint = (fingerprint.rotate_left(5) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let found = tags::get(entry.fd);
            if found & tags::EPOLL_SET != 0
                && wants_input(entry)
                && let Some(set) = descriptors::set(entry.fd)
            {
                sets.push((index, set));
                continue;
            }
            // With other threads about, a socket that the census did not hold may change at any time.
            let is_held = !wants_input(entry) || entered.next_if_eq(&&entry.fd).is_some();
            let is_ours = found & tags::RING != 0 || !is_held && !sys::is_single_threaded();
            match is_ours.then(|| descriptors::socket(entry.fd)).flatten() {
                Some(socket) => members.push(Member {
                    index,
                    socket,
                    fd: Cell::new(entry.fd),
                }),
                None if entry.fd >= 0 => others.push(index),
                None => {}
            }
        }
        census.were_open.set(others.is_empty());
        Self {
            census,
            fds,
            members,
            others,
            sets,
            kernel: Vec::new(),
            fingerprint,
            has_slept: false,
            has_lost_member: false,
        }
    }

    /// `hold` keeps the members open, as the kernel does the files that it sleeps on.
    fn run(
        &mut self,
        shield: &Shield,
        deadline: &mut Deadline,
        mask: Option<&sigset_t>,
        mut hold: impl FnMut(),
    ) -> Result<usize> {
        let (history, mut spin) = (&local().poll, Spin::new());
        if history.fingerprint.replace(self.fingerprint) != self.fingerprint {
            history.asked.set(0);
        }
        loop {
            let (mut ready, is_quiet) = self.scan();
            let now = clock::now();
            let is_last_turn = deadline.has_passed(now) || shield.is_signalled();
            let interval = match (!self.others.is_empty(), ready) {
                (_, 0) if is_last_turn => 0,
                (true, 0) => ASK_WHEN_SPINNING,
                (true, _) => ASK_WHEN_BUSY,
                // Only a killed peer needs the kernel.
                (false, _) => MILLISECOND,
            };
            if now - history.asked.get() >= interval {
                let others = self.ask()?;
                if others == 0 {
                    self.census.were_open.set(true);
                }
                history.asked.set(if others == 0 { now } else { 0 });
                ready = others + self.scan().0;
            }
            if ready > 0 {
                spin.paid();
                return Ok(ready);
            }
            if shield.is_signalled() {
                return Err(Errno::INTR);
            }
            // A mask may let in a signal that was pending before the call.
            if is_last_turn && mask.is_none() {
                reclaim::sweep_if_due();
                return Ok(0);
            }
            if is_last_turn || !is_quiet || !spin.again() {
                if !std::mem::replace(&mut self.has_slept, true) {
                    hold();
                }
                let others = self.sleep(shield, reclaim::before_wait(deadline.left()), mask)?;
                history
                    .asked
                    .set(if others == 0 { clock::now() } else { 0 });
                let ready = others + self.scan().0;
                if ready > 0 {
                    return Ok(ready);
                } else if deadline.left() == Some(0) {
                    // The kernel looks for signals only if nothing is ready, not even a doorbell.
                    return mask.map_or(Ok(0), |_| sleep::sleep(shield, &mut [], Some(0), mask));
                }
            }
        }
    }

    /// Fills in the members' events. Returns how many have some, and whether all are quiet.
    #[inline]
    fn scan(&mut self) -> (usize, bool) {
        let (mut ready, mut is_quiet) = (0, self.members.len() + self.sets.len() > 0);
        for member in self.members {
            let mut state = member.socket.lock();
            let entry = &mut self.fds[member.index];
            entry.revents = member.wanted(entry, &mut state);
            self.has_lost_member |= member.fd.get() != entry.fd;
            ready += usize::from(entry.revents != 0);
            is_quiet &= state.is_quiet();
        }
        if !self.sets.is_empty() {
            let (sets, hot) = self.scan_sets();
            ready += sets;
            is_quiet &= hot + self.members.len() > 0;
        }
        (ready, is_quiet)
    }

    /// Fills in the sets' events. Returns how many have some, and how many of their rings are hot.
    #[cold]
    fn scan_sets(&mut self) -> (usize, usize) {
        let (mut ready, mut hot) = (0, 0);
        for (index, set) in &self.sets {
            let entry = &mut self.fds[*index];
            let (events, outlook) = epoll::readiness(set, entry.fd);
            entry.revents = reportable(entry, events);
            ready += usize::from(entry.revents != 0);
            hot += outlook.hot;
        }
        (ready, hot)
    }

    /// Asks the kernel without waiting. Returns how many of the other descriptors are ready.
    fn ask(&mut self) -> Result<usize> {
        self.list_for_kernel();
        for entry in &mut self.kernel[..self.members.len()] {
            // Whatever the program wants, we want to hear of an ending.
            entry.events = libc::POLLIN | libc::POLLRDHUP;
        }
        glance(&mut self.kernel)?;
        for (member, _) in self
            .members
            .iter()
            .zip(&self.kernel)
            .filter(|(_, entry)| entry.revents != 0)
        {
            member.socket.lock().expect_news();
        }
        Ok(self.take_others())
    }

    fn sleep(
        &mut self,
        shield: &Shield,
        mut timeout: Option<Nanos>,
        mask: Option<&sigset_t>,
    ) -> Result<usize> {
        self.list_for_kernel();
        let asleep: Vec<_> = self.sets.iter().map(|(_, set)| Asleep::new(set)).collect();
        for asleep in &asleep {
            timeout = shorten(timeout, asleep.prepare());
        }
        self.kernel
            .extend(self.sets.iter().map(|&(index, _)| self.fds[index]));
        let first_doorbell = self.kernel.len();
        let mut sleepers = Vec::with_capacity(self.members.len());
        for (place, member) in self.members.iter().enumerate() {
            let (mut state, entry) = (member.socket.lock(), &self.fds[member.index]);
            let sleeper = Sleeper::new(&member.socket, &mut state, wants_input(entry));
            if member.wanted(entry, &mut state) != 0 || sleeper.is_none() {
                timeout = Some(0);
            }
            self.kernel[place].fd = member.kernel_fd();
            if entry.events & OUTPUT != 0 && state.send_blocked_until().is_some() {
                self.kernel[place].events &= !OUTPUT;
                timeout = shorten(timeout, state.send_blocked_until());
            }
            drop(state);
            sleepers.extend(sleeper.map(|sleeper| (place, sleeper)));
        }
        if sleepers.len() < self.members.len() {
            rustix::thread::sched_yield();
        }
        self.kernel
            .extend(sleepers.iter().map(|(_, sleeper)| sleeper.doorbell()));
        sleep::sleep(shield, &mut self.kernel, timeout, mask)?;
        drop(asleep);
        for ((place, mut sleeper), doorbell) in
            sleepers.into_iter().zip(&self.kernel[first_doorbell..])
        {
            sleeper.woke(&self.kernel[place], doorbell);
        }
        Ok(self.take_others())
    }

    fn list_for_kernel(&mut self) {
        let places = self
            .members
            .iter()
            .map(|member| member.index)
            .chain(self.others.iter().copied());
        self.kernel.clear();
        self.kernel.extend(places.map(|index| self.fds[index]));
        for (member, entry) in self.members.iter().zip(&mut self.kernel) {
            entry.fd = member.kernel_fd();
        }
    }

    /// Copies the kernel's answers about the other descriptors, and counts those that are ready.
    fn take_others(&mut self) -> usize {
        let mut ready = 0;
        for (&index, answer) in self.others.iter().zip(&self.kernel[self.members.len()..]) {
            self.fds[index].revents = answer.revents;
            ready += usize::from(answer.revents != 0);
        }
        ready
    }
}

pub fn wants_input(entry: &pollfd) -> bool {
    entry.events & (libc::POLLIN | libc::POLLRDNORM) != 0
}

#[inline]
fn reportable(entry: &pollfd, events: PollFlags) -> i16 {
    events.bits() as i16 & (entry.events | libc::POLLERR | libc::POLLHUP | libc::POLLNVAL)
}
