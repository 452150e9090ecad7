//! `poll`, over any mixture of ring sockets and other descriptors.

use std::cell::Cell;
use std::os::fd::RawFd;

use libc::{pollfd, sigset_t};
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};

use super::spin::Spin;
use super::{ASK_WHEN_BUSY, ASK_WHEN_SPINNING};
use crate::descriptors::{self, Handle, tags};
use crate::runtime::clock::{self, Deadline, MILLISECOND, Nanos};
use crate::runtime::local::local;
use crate::runtime::signals::Shield;
use crate::socket::{Sleeper, Socket};
use crate::sys::sleep::{self, glance};
use crate::{process, sys};

/// When this thread last asked the kernel and found nothing, and about which descriptors.
#[derive(Default)]
pub struct History {
    asked: Cell<Nanos>,
    fingerprint: Cell<u64>,
}

/// Sorts the descriptors of one wait. While it lives, no ring is offered on the plain sockets among
/// them, because a thread that sleeps on those in the kernel would not hear it.
#[derive(Default)]
pub struct Census {
    entered: Vec<RawFd>,
    pub has_rings: bool,
}

impl Census {
    #[inline]
    pub fn add(&mut self, fd: RawFd, for_input: bool) {
        let found = tags::get(fd);
        if found & (tags::SOCKET | tags::EPOLL_SET) != 0 {
            self.add_tracked(fd, found, for_input);
        }
    }

    #[inline]
    fn add_tracked(&mut self, fd: RawFd, found: u32, for_input: bool) {
        if found & tags::POLLED == 0 {
            tags::set(fd, tags::POLLED);
            descriptors::set(fd).inspect(|set| set.nest());
        }
        if found & tags::RING != 0 {
            self.has_rings |= process::trusts_table();
        } else if for_input && !sys::is_single_threaded() && process::trusts_table() {
            if tags::try_enter(fd) {
                self.entered.push(fd);
            } else {
                self.has_rings = true;
            }
        }
    }
}

impl Drop for Census {
    fn drop(&mut self) {
        self.entered.iter().copied().for_each(tags::leave);
    }
}

/// A socket whose readiness is ours to say, and its place among the program's descriptors.
struct Member {
    index: usize,
    socket: Handle<Socket>,
}

struct Poll<'a> {
    fds: &'a mut [pollfd],
    members: Vec<Member>,
    /// The places of the other descriptors.
    others: Vec<usize>,
    /// The members, the others, and then the members' doorbells. Unused entries are left out, or the
    /// doorbells could take it past the kernel's limit.
    kernel: Vec<pollfd>,
    fingerprint: u64,
}

/// `census` has seen each of `fds`.
pub fn poll(
    census: &Census,
    fds: &mut [pollfd],
    deadline: &mut Deadline,
    mask: Option<&sigset_t>,
) -> Result<usize> {
    sys::cancellation_point();
    sleep::shielded(mask, |shield| {
        Poll::new(census, fds).run(shield, deadline, mask)
    })
}

impl<'a> Poll<'a> {
    fn new(census: &Census, fds: &'a mut [pollfd]) -> Self {
        let (mut members, mut others, mut fingerprint) = (Vec::new(), Vec::new(), 0u64);
        let mut entered = census.entered.iter().peekable();
        for (index, entry) in fds.iter_mut().enumerate() {
            entry.revents = 0;
            let word = u64::from(entry.fd as u32) << 16 | u64::from(entry.events as u16);
            fingerprint = (fingerprint.rotate_left(5) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            // With other threads about, a socket that the census did not hold may change at any time.
            let is_held = !wants_input(entry) || entered.next_if_eq(&&entry.fd).is_some();
            let is_ours =
                tags::get(entry.fd) & tags::RING != 0 || !is_held && !sys::is_single_threaded();
            match is_ours.then(|| descriptors::socket(entry.fd)).flatten() {
                Some(socket) => members.push(Member { index, socket }),
                None if entry.fd >= 0 => others.push(index),
                None => {}
            }
        }
        Self {
            fds,
            members,
            others,
            kernel: Vec::new(),
            fingerprint,
        }
    }

    fn run(
        &mut self,
        shield: &Shield,
        deadline: &mut Deadline,
        mask: Option<&sigset_t>,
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
                history.asked.set(if others == 0 { now } else { 0 });
                ready = others + self.scan().0;
            }
            if ready > 0 {
                spin.paid();
                return Ok(ready);
            }
            if shield.is_signalled() && mask.is_none() {
                return Err(Errno::INTR);
            }
            if is_last_turn && mask.is_none() {
                return Ok(0);
            }
            if is_last_turn || !is_quiet || !spin.again() {
                let others = self.sleep(shield, deadline.left(), mask)?;
                history
                    .asked
                    .set(if others == 0 { clock::now() } else { 0 });
                let ready = others + self.scan().0;
                if ready > 0 || deadline.left() == Some(0) {
                    return Ok(ready);
                }
            }
        }
    }

    /// Fills in the members' events. Returns how many have some, and whether all are quiet.
    #[inline]
    fn scan(&mut self) -> (usize, bool) {
        let (mut ready, mut is_quiet) = (0, true);
        for member in &self.members {
            let mut state = member.socket.lock();
            let entry = &mut self.fds[member.index];
            entry.revents = wanted_of(entry, &mut state);
            ready += usize::from(entry.revents != 0);
            is_quiet &= state.is_quiet();
        }
        (ready, is_quiet)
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
        let first_doorbell = self.kernel.len();
        let mut sleepers = Vec::with_capacity(self.members.len());
        for (place, member) in self.members.iter().enumerate() {
            let (mut state, entry) = (member.socket.lock(), &self.fds[member.index]);
            let sleeper = Sleeper::new(&member.socket, &mut state, wants_input(entry));
            if sleeper.is_none() || wanted_of(entry, &mut state) != 0 {
                timeout = Some(0);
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
            if member.socket.is_native {
                entry.fd = -1;
            }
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
fn wanted_of(entry: &pollfd, state: &mut crate::socket::State) -> i16 {
    let events = if state.is_closed() {
        PollFlags::NVAL
    } else {
        state.readiness()
    };
    events.bits() as i16 & (entry.events | libc::POLLERR | libc::POLLHUP | libc::POLLNVAL)
}
