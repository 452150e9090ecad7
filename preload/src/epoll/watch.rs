//! One registration of a socket in a set. It is part of the socket's state.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use libc::{
    EPOLLERR, EPOLLET, EPOLLHUP, EPOLLIN, EPOLLONESHOT, EPOLLOUT, EPOLLPRI, EPOLLRDHUP,
    EPOLLRDNORM, EPOLLWRNORM,
};
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};

use super::Set;
use super::set::{Adoption, Hot, Operation};
use super::token::Token;
use crate::descriptors::Handle;
use crate::socket::Socket;

const SOCKET_EVENTS: u32 =
    (EPOLLIN | EPOLLRDNORM | EPOLLOUT | EPOLLWRNORM | EPOLLPRI | EPOLLRDHUP | EPOLLET) as u32;
const DOORBELL_EVENTS: u32 = (EPOLLIN | EPOLLET) as u32;
const INPUT: u32 = (EPOLLIN | EPOLLRDNORM) as u32;

/// What the program asked for.
#[derive(Clone, Copy)]
pub(super) struct Interest {
    pub events: u32,
    pub data: u64,
}

/// What the kernel's set holds for the registration.
enum Entry {
    Programs,
    Ours(Adopted),
    /// Nothing: it is a one-shot that has fired, which the kernel has no way to be told.
    Parked,
    /// Nothing, while its descriptor is given to another file.
    Withdrawn,
}

struct Adopted {
    socket: Handle<Socket>,
    adoption: Adoption,
    is_hot: bool,
    /// Something has happened since an edge-triggered registration was last reported.
    has_edge: bool,
    arrivals: u64,
    has_fired: bool,
}

pub struct Watch {
    set: Handle<Set>,
    fd: RawFd,
    /// `None` once deleted. An adopted entry is kept, because many programs add it again at once.
    interest: Option<Interest>,
    entry: Entry,
}

/// Has every set that has adopted the socket look at it again.
pub fn notify_all(watches: &mut [Watch]) {
    watches.iter_mut().for_each(Watch::heat);
}

/// Tells every set of events that no kernel socket reports, as it would have.
pub fn note_events(watches: &mut [Watch], events: PollFlags) {
    let mut events = u32::from(events.bits());
    for (event, twin) in [(EPOLLIN, EPOLLRDNORM), (EPOLLOUT, EPOLLWRNORM)] {
        if events & event as u32 != 0 {
            events |= twin as u32;
        }
    }
    for watch in watches.iter_mut().filter(|_| events != 0) {
        watch.note_kernel_events(events);
        watch.heat();
    }
}

impl Watch {
    /// Records a registration that the kernel has just taken.
    pub(super) fn recorded(set: Handle<Set>, fd: RawFd, interest: Interest) -> Self {
        Self {
            set,
            fd,
            interest: Some(interest),
            entry: Entry::Programs,
        }
    }

    /// A registration that the kernel does not have yet.
    pub(super) fn parked(set: Handle<Set>, fd: RawFd, interest: Interest) -> Self {
        Self {
            set,
            fd,
            interest: Some(interest),
            entry: Entry::Parked,
        }
    }

    pub fn fd(&self) -> RawFd {
        self.fd
    }

    #[inline]
    pub(super) fn is_in(&self, set: &Handle<Set>) -> bool {
        self.set == *set
    }

    pub fn is_live(&self) -> bool {
        !self.set.is_closed.load(SeqCst)
    }

    #[inline]
    pub fn is_registered(&self) -> bool {
        self.interest.is_some()
    }

    pub fn is_nested(&self) -> bool {
        self.set.is_nested.load(SeqCst)
    }

    #[inline]
    pub(super) fn is_the_programs(&self) -> bool {
        matches!(self.entry, Entry::Programs)
    }

    #[inline]
    pub(super) fn adoption(&self) -> Option<Adoption> {
        match &self.entry {
            Entry::Ours(adopted) => Some(adopted.adoption),
            _ => None,
        }
    }

    /// The set, if it hears from the kernel about this socket on our behalf.
    #[inline]
    pub fn adopter(&self) -> Option<&Set> {
        self.adoption().map(|_| &*self.set)
    }

    /// We cannot tell whether the kernel has fired a one-shot, except as the program arms it.
    pub fn can_be_adopted(&self, is_being_armed: bool) -> bool {
        let is_known = is_being_armed || !self.is_the_programs() || !self.has(EPOLLONESHOT);
        is_known && self.set.is_waited_on.load(Relaxed)
    }

    #[inline]
    fn has(&self, flag: i32) -> bool {
        self.interest
            .is_some_and(|interest| interest.events & flag as u32 != 0)
    }

    pub fn adopt(&mut self, socket: &Handle<Socket>, doorbell: Option<RawFd>) -> Result<()> {
        let (operation, has_fired) = match self.entry {
            Entry::Programs => (Operation::Modify, false),
            Entry::Parked => (Operation::Add, true),
            Entry::Withdrawn => (Operation::Add, false),
            Entry::Ours(_) => return Ok(()),
        };
        let adoption = self.set.admit(socket)?;
        self.control_doorbell(doorbell, adoption)
            .and_then(|()| {
                self.set.control(
                    operation,
                    self.fd,
                    SOCKET_EVENTS,
                    Token::Socket(adoption.key).encode(),
                )
            })
            .inspect_err(|_| self.set.dismiss(adoption))?;
        let socket = socket.clone();
        self.entry = Entry::Ours(Adopted {
            socket,
            adoption,
            is_hot: false,
            has_edge: false,
            arrivals: 0,
            has_fired,
        });
        Ok(())
    }

    fn control_doorbell(&self, doorbell: Option<RawFd>, adoption: Adoption) -> Result<()> {
        let Some(doorbell) = doorbell else {
            return Ok(());
        };
        let token = Token::Doorbell(adoption.key).encode();
        match self
            .set
            .control(Operation::Add, doorbell, DOORBELL_EVENTS, token)
        {
            // Another number of this socket is in the set, and the doorbell heats them all.
            Err(Errno::EXIST) => Ok(()),
            added => added,
        }
    }

    /// For a socket that was adopted before it had a doorbell.
    pub fn add_doorbell(&self, doorbell: Option<RawFd>) -> Result<()> {
        let adoption = self.adoption().filter(|_| self.is_live());
        adoption.map_or(Ok(()), |adoption| self.control_doorbell(doorbell, adoption))
    }

    pub fn forget_doorbell(&self, doorbell: Option<RawFd>) {
        if let (Some(doorbell), Entry::Ours(_)) = (doorbell, &self.entry) {
            // It has gone already if another number of the socket was in this set.
            let _ = self.set.control(Operation::Delete, doorbell, 0, 0);
        }
    }

    /// Gives the program its own registration back. Returns false if there is none left to record.
    pub fn return_to_kernel(&mut self) -> bool {
        if self.adoption().is_some() && self.set.is_inherited.load(Relaxed) {
            // Our record may be stale. If the set is ours after all, its next wait comes back here.
            self.heat();
            return true;
        }
        self.give_back();
        self.is_registered()
    }

    fn give_back(&mut self) {
        if let Entry::Ours(Adopted {
            adoption,
            has_fired,
            ref socket,
            ..
        }) = self.entry
        {
            // The kernel's socket behind a native one would report a hang-up for ever.
            let has_fired = has_fired || socket.is_native;
            // These fail only if the set or the registration has gone.
            let _ = match self.interest {
                Some(Interest { events, data }) if !has_fired => {
                    self.set.control(Operation::Modify, self.fd, events, data)
                }
                _ => self.set.control(Operation::Delete, self.fd, 0, 0),
            };
            self.entry = if has_fired {
                Entry::Parked
            } else {
                Entry::Programs
            };
            self.set.dismiss(adoption);
        }
    }

    /// Takes it out of the kernel's set, before its number is given to another file. An ancestor's
    /// set is left alone: the entry there is for the ancestor's descriptor, which does not change.
    pub fn withdraw(&mut self) {
        if self.set.is_foreign() {
            self.adoption()
                .inspect(|&adoption| self.set.dismiss(adoption));
            self.entry = Entry::Parked;
            return;
        }
        self.give_back();
        if !self.is_the_programs() {
            return;
        }
        let has_fired = self.has(EPOLLONESHOT) && self.has_kernel_fired() == Some(true);
        let was_there = self.set.control(Operation::Delete, self.fd, 0, 0).is_ok();
        self.interest = self.interest.filter(|_| was_there);
        self.entry = if has_fired || !was_there {
            Entry::Parked
        } else {
            Entry::Withdrawn
        };
    }

    /// Registers the file that has the number now. Returns false if there is nothing left to record.
    pub fn restore(&mut self) -> bool {
        if let (Entry::Withdrawn, Some(Interest { events, data })) = (&self.entry, self.interest) {
            self.entry = match self.set.control(Operation::Add, self.fd, events, data) {
                Ok(()) => Entry::Programs,
                // The program's next change tries again, and gets the error.
                Err(_) => Entry::Parked,
            };
        }
        self.is_registered()
    }

    /// Of a one-shot that is the program's. The kernel clears its events as it fires.
    fn has_kernel_fired(&self) -> Option<bool> {
        let entry = self.set.look_up(self.fd).ok()??;
        Some(entry.events & EPOLLERR as u32 == 0)
    }

    /// Its descriptor is about to be closed. The kernel keeps the entry while the socket has others.
    pub fn close(mut self) {
        self.return_to_kernel();
        self.abandon();
    }

    /// Forgets it without touching the kernel's set.
    pub fn abandon(self) {
        self.adoption()
            .inspect(|&adoption| self.set.dismiss(adoption));
    }

    /// Takes the program's new interest, or its deletion, for an adopted entry or a record.
    #[inline]
    pub(super) fn change(&mut self, interest: Option<Interest>) {
        self.interest = interest;
        if let (Entry::Ours(adopted), Some(_)) = (&mut self.entry, interest) {
            (adopted.has_edge, adopted.has_fired) = (true, false);
            self.heat();
        }
    }

    /// Takes events that the kernel reported on the socket.
    pub(super) fn note_kernel_events(&mut self, events: u32) {
        let wanted = self.wanted();
        if let Entry::Ours(adopted) = &mut self.entry {
            adopted.has_edge |= events & wanted != 0;
        }
    }

    #[inline]
    pub(super) fn heat(&mut self) {
        if self.make_hot() {
            self.set.wake();
        }
    }

    /// For a waiter, which needs nobody woken. Returns whether it was cold.
    #[inline]
    pub(super) fn make_hot(&mut self) -> bool {
        let Entry::Ours(adopted @ Adopted { is_hot: false, .. }) = &mut self.entry else {
            return false;
        };
        adopted.is_hot = true;
        let (socket, adoption) = (adopted.socket.clone(), adopted.adoption);
        self.set.incoming.push(Hot {
            socket,
            adoption,
            idle_since: 0,
            idle_scans: 0,
        });
        true
    }

    pub(super) fn cool(&mut self) {
        if let Entry::Ours(adopted) = &mut self.entry {
            adopted.is_hot = false;
        }
    }

    /// The events that it would report now.
    #[inline]
    pub(super) fn wanted(&self) -> u32 {
        match (&self.entry, self.interest) {
            (Entry::Ours(adopted), Some(interest)) if !adopted.has_fired => {
                interest.events | (EPOLLERR | EPOLLHUP) as u32
            }
            _ => 0,
        }
    }

    #[inline]
    pub(super) fn wants_input(&self) -> bool {
        self.wanted() & INPUT != 0
    }

    /// The event to report, given the socket's readiness and its count of ring bytes.
    #[inline]
    pub(super) fn fire(&mut self, readiness: u32, arrivals: u64) -> Option<Interest> {
        let (events, wants_input) = (readiness & self.wanted(), self.wants_input());
        let (is_edge_triggered, is_one_shot) = (self.has(EPOLLET), self.has(EPOLLONESHOT));
        let Entry::Ours(adopted) = &mut self.entry else {
            return None;
        };
        let has_edge = adopted.has_edge || wants_input && adopted.arrivals != arrivals;
        (adopted.has_edge, adopted.arrivals) = (false, arrivals);
        if events == 0 || is_edge_triggered && !has_edge {
            return None;
        }
        adopted.has_fired = is_one_shot;
        Some(Interest {
            events,
            data: self.interest?.data,
        })
    }
}
