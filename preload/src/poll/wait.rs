//! A `poll` that includes ring sockets, its *members*.
//!
//! The wait polls their rings, and the kernel now and then, for as long as spinning pays. It then asks the
//! peers for a wake-up, and sleeps on the program's fds and on the members' *doorbells*, the fds through
//! which the peers wake it.

use std::cell::Cell;
use std::os::fd::RawFd;

use libc::{pollfd, sigset_t};
use rsocket_core::engine::wait::{KERNEL_POLL_WHEN_BUSY, KERNEL_POLL_WHEN_SPINNING};
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};

use super::classify::{Classification, wants_input};
use crate::fd::{ObjectRef, tags};
use crate::registry::{LockedSocket, Socket, table};
use crate::runtime::clock::{self, Deadline, MILLISECOND, Nanos};
use crate::runtime::kernel_poll;
use crate::runtime::kernel_poll::poll_nowait;
use crate::runtime::local::local;
use crate::runtime::signals::SignalGuard;
use crate::socket::{OpenGuard, Sleeper, Spin, shorten, sweep};
use crate::sys;

const OUTPUT: i16 = libc::POLLOUT | libc::POLLWRNORM;

/// A socket whose readiness the library reports, and its position in the program's array.
struct Member {
    index: usize,
    socket: ObjectRef<Socket>,
    /// The fd to give the kernel: the program's, until another thread closes that.
    fd: Cell<RawFd>,
}

impl Member {
    /// The events to report for `entry`.
    #[inline]
    fn poll(&self, entry: &pollfd, socket: &mut LockedSocket<'_>) -> i16 {
        self.fd.set(socket.file().fd_for(entry.fd));
        let events = match self.fd.get() {
            ..0 => PollFlags::NVAL,
            _ => socket.readiness(),
        };
        events.bits() as i16 & (entry.events | libc::POLLERR | libc::POLLHUP | libc::POLLNVAL)
    }

    fn kernel_fd(&self) -> RawFd {
        self.socket.tcp().map_or(-1, |_| self.fd.get())
    }
}

struct Poll<'a, 'm> {
    classes: &'a Classification,
    fds: &'a mut [pollfd],
    members: &'m [Member],
    /// The positions of the other fds.
    others: Vec<usize>,
    /// The array for the kernel: the members, the others and then the doorbells.
    kernel: Vec<pollfd>,
    /// A hash of the program's array, by which a repeated call is recognised.
    fingerprint: u64,
    has_slept: bool,
    /// Another thread has closed a member's fd.
    has_lost_member: bool,
}

/// Waits as `ppoll` does. `classes` must have seen each of `fds`.
pub fn poll(
    classes: &Classification,
    fds: &mut [pollfd],
    deadline: &mut Deadline,
    mask: Option<&sigset_t>,
) -> Result<usize> {
    let signal_guard = &SignalGuard::new();
    let mut members = Vec::new();
    let mut poll = Poll::new(classes, fds, &mut members);
    let mut open_guards = Vec::new();
    let tcp_sockets = poll.members.iter().filter_map(|member| member.socket.tcp());
    let keep_open = || open_guards.extend(tcp_sockets.clone().filter_map(OpenGuard::new));
    let result = poll.run(signal_guard, deadline, mask, keep_open);
    if poll.has_lost_member && result.is_ok() {
        return poll_again(fds, deadline, mask);
    }
    result
}

/// Polls afresh after a member's fd was closed: Linux sleeps on the files that it began with, and looks the
/// fds up again when it wakes.
#[cold]
#[inline(never)]
fn poll_again(
    fds: &mut [pollfd],
    deadline: &mut Deadline,
    mask: Option<&sigset_t>,
) -> Result<usize> {
    let mut classes = Classification::default();
    classes.add_all(fds);
    poll(&classes, fds, deadline, mask)
}

impl<'a, 'm> Poll<'a, 'm> {
    #[inline(always)]
    fn new(classes: &'a Classification, fds: &'a mut [pollfd], found: &'m mut Vec<Member>) -> Self {
        let (mut others, mut fingerprint) = (Vec::new(), 0u64);
        let mut entered = classes.held_in_kernel.iter().peekable();
        for (index, entry) in fds.iter_mut().enumerate() {
            entry.revents = 0;
            let word = u64::from(entry.fd as u32) << 16 | u64::from(entry.events as u16);
            fingerprint = (fingerprint.rotate_left(5) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let has_ring = tags::get(entry.fd) & tags::RING != 0;
            // If there are other threads, a socket that is not held in the kernel may upgrade at any time.
            let is_held = !wants_input(entry) || entered.next_if_eq(&&entry.fd).is_some();
            let is_ours = has_ring || !is_held && !sys::is_single_threaded();
            let fd = Cell::new(entry.fd);
            match is_ours.then(|| table::socket(entry.fd)).flatten() {
                Some(socket) => found.push(Member { index, socket, fd }),
                None if entry.fd >= 0 => others.push(index),
                None => {}
            }
        }
        classes.were_open.set(others.is_empty());
        Self {
            classes,
            fds,
            members: found,
            others,
            kernel: Vec::new(),
            fingerprint,
            has_slept: false,
            has_lost_member: false,
        }
    }

    /// `keep_open` keeps the members open, as the kernel does the files that it sleeps on.
    fn run(
        &mut self,
        signal_guard: &SignalGuard,
        deadline: &mut Deadline,
        mask: Option<&sigset_t>,
        mut keep_open: impl FnMut(),
    ) -> Result<usize> {
        let (history, mut spin) = (&local().poll, Spin::new());
        if history.fingerprint.replace(self.fingerprint) != self.fingerprint {
            history.asked.set(0);
        }
        loop {
            let (mut ready, may_spin) = self.poll_members();
            let now = clock::now();
            let is_last_turn = deadline.has_passed(now) || signal_guard.is_signalled();
            let interval = match (!self.others.is_empty(), ready) {
                (_, 0) if is_last_turn => 0,
                (true, 0) => KERNEL_POLL_WHEN_SPINNING,
                (true, _) => KERNEL_POLL_WHEN_BUSY,
                // With only members, the kernel is needed just to notice a killed peer.
                (false, _) => MILLISECOND,
            };
            if now - history.asked.get() >= interval {
                let others = self.poll_kernel()?;
                if others == 0 {
                    self.classes.were_open.set(true);
                }
                history.asked.set(if others == 0 { now } else { 0 });
                ready = others + self.poll_members().0;
            }
            if ready > 0 {
                spin.record_success();
                return Ok(ready);
            }
            if signal_guard.is_signalled() {
                return Err(Errno::INTR);
            }
            // A mask may let in a signal that was pending before the call.
            if is_last_turn && mask.is_none() {
                sweep::sweep_if_due();
                return Ok(0);
            }
            if is_last_turn || !may_spin || !spin.spin_once() {
                if !std::mem::replace(&mut self.has_slept, true) {
                    keep_open();
                }
                let others = self.sleep(signal_guard, sweep::before_wait(deadline.left()), mask)?;
                let asked = if others == 0 { clock::now() } else { 0 };
                history.asked.set(asked);
                let ready = others + self.poll_members().0;
                if ready > 0 {
                    return Ok(ready);
                } else if deadline.left() == Some(0) {
                    // The kernel checks for signals only if nothing is ready, not even a doorbell.
                    return mask.map_or(Ok(0), |_| {
                        kernel_poll::sleep(signal_guard, &mut [], Some(0), mask)
                    });
                }
            }
        }
    }

    /// Fills in the members' events. Returns how many have some, and whether all are worth spinning on.
    #[inline]
    fn poll_members(&mut self) -> (usize, bool) {
        let (mut ready, mut may_spin) = (0, !self.members.is_empty());
        for member in self.members {
            let mut socket = member.socket.lock_and_take_proxy();
            let entry = &mut self.fds[member.index];
            entry.revents = member.poll(entry, &mut socket);
            self.has_lost_member |= member.fd.get() != entry.fd;
            ready += usize::from(entry.revents != 0);
            may_spin &= socket.is_worth_spinning_on();
        }
        (ready, may_spin)
    }

    /// Asks the kernel without waiting. Returns how many of the other fds are ready.
    fn poll_kernel(&mut self) -> Result<usize> {
        self.list_for_kernel();
        for entry in &mut self.kernel[..self.members.len()] {
            // A close or a reset matters whatever events the program has asked for.
            entry.events = libc::POLLIN | libc::POLLRDHUP;
        }
        poll_nowait(&mut self.kernel)?;
        for (Member { socket, .. }, entry) in self.members.iter().zip(&self.kernel) {
            if entry.revents != 0 {
                socket.lock_and_take_proxy().invalidate_kernel_state();
            }
        }
        Ok(self.take_others())
    }

    fn sleep(
        &mut self,
        signal_guard: &SignalGuard,
        mut timeout: Option<Nanos>,
        mask: Option<&sigset_t>,
    ) -> Result<usize> {
        self.list_for_kernel();
        let first_doorbell = self.kernel.len();
        let mut sleepers = Vec::with_capacity(self.members.len());
        for (position, member) in self.members.iter().enumerate() {
            let mut socket = member.socket.lock_and_take_proxy();
            let entry = &self.fds[member.index];
            let sleeper = Sleeper::new(member.socket.as_ref(), &mut socket, wants_input(entry));
            if member.poll(entry, &mut socket) != 0 || sleeper.is_none() {
                timeout = Some(0);
            }
            self.kernel[position].fd = member.kernel_fd();
            if entry.events & OUTPUT != 0 && socket.send_blocked_until().is_some() {
                self.kernel[position].events &= !OUTPUT;
                timeout = shorten(timeout, socket.send_blocked_until());
            }
            drop(socket);
            if let Some(sleeper) = sleeper {
                sleeper.waiter.watch_alarm(&mut self.kernel[position]);
                sleepers.push((position, sleeper));
            }
        }
        if sleepers.len() < self.members.len() {
            rustix::thread::sched_yield();
        }
        let doorbells = sleepers.iter().map(|(_, one)| one.waiter.doorbell_entry());
        self.kernel.extend(doorbells);
        kernel_poll::sleep(signal_guard, &mut self.kernel, timeout, mask)?;
        let doorbells = &self.kernel[first_doorbell..];
        for ((position, mut sleeper), doorbell) in sleepers.into_iter().zip(doorbells) {
            sleeper.waiter.note_wake(&self.kernel[position], doorbell);
        }
        Ok(self.take_others())
    }

    fn list_for_kernel(&mut self) {
        let members = self.members.iter().map(|member| member.index);
        let positions = members.chain(self.others.iter().copied());
        self.kernel.clear();
        self.kernel.extend(positions.map(|index| self.fds[index]));
        for (member, entry) in self.members.iter().zip(&mut self.kernel) {
            entry.fd = member.kernel_fd();
        }
    }

    /// Copies the kernel's answers about the other fds, and counts those that are ready.
    fn take_others(&mut self) -> usize {
        let mut ready = 0;
        for (&index, answer) in self.others.iter().zip(&self.kernel[self.members.len()..]) {
            self.fds[index].revents = answer.revents;
            ready += usize::from(answer.revents != 0);
        }
        ready
    }
}
