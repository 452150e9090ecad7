//! One registration of a socket in a set. It is part of the socket's state.

use std::cell::Cell;
use std::os::fd::RawFd;

use libc::{
    EPOLLERR, EPOLLET, EPOLLHUP, EPOLLIN, EPOLLONESHOT, EPOLLOUT, EPOLLRDNORM, EPOLLWRNORM,
};
use rustix::event::PollFlags;

use super::Set;
use super::membership::{Adoption, Home};
use super::publish::Glimpse;
use super::scan::{Hot, Idleness};
use crate::fd::Handle;
use crate::socket::Socket;

mod entry;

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
    /// Nothing, since its descriptor was given to another file.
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
    home: Home,
    published: Published,
}

/// What the watchers of a nested set last heard of the registration.
#[derive(Default)]
struct Published {
    is_ready: bool,
    arrivals: u64,
    is_outdated: bool,
}

pub struct Watch {
    set: Handle<Set>,
    fd: RawFd,
    /// `None` once deleted. An adopted entry is kept, because many programs add it again at once.
    interest: Option<Interest>,
    entry: Entry,
    /// For a one-shot that is the program's: how often it has stood in the way of an upgrade, and
    /// whether the kernel is known to have fired it.
    refusals: Cell<u32>,
    is_spent: Cell<bool>,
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
            refusals: Cell::new(0),
            is_spent: Cell::new(false),
        }
    }

    /// A registration that the kernel does not have yet.
    pub(super) fn parked(set: Handle<Set>, fd: RawFd, interest: Interest) -> Self {
        Self {
            entry: Entry::Parked,
            ..Self::recorded(set, fd, interest)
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
        self.set.may_have_waiter()
    }

    #[inline]
    pub fn is_registered(&self) -> bool {
        self.interest.is_some()
    }

    pub(super) fn is_aside(&self) -> bool {
        matches!(&self.entry, Entry::Ours(adopted) if adopted.home == Home::Side)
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

    #[inline]
    pub(super) fn has(&self, flag: i32) -> bool {
        self.interest
            .is_some_and(|interest| interest.events & flag as u32 != 0)
    }

    /// Takes the program's new interest, or its deletion, for an adopted entry or a record.
    #[inline]
    pub(super) fn change(&mut self, interest: Option<Interest>) {
        self.interest = interest;
        self.is_spent.set(false);
        if let (Entry::Ours(adopted), Some(_)) = (&mut self.entry, interest) {
            (adopted.has_edge, adopted.has_fired) = (true, false);
            self.heat();
        }
    }

    /// For `EPOLL_CTL_ADD`. Ring bytes beyond the `read` ones are news to the set's watchers.
    pub(super) fn register(&mut self, interest: Interest, read: u64) {
        if let Entry::Ours(adopted) = &mut self.entry {
            adopted.published = Published {
                arrivals: read,
                ..Published::default()
            };
        }
        self.change(Some(interest));
    }

    /// Takes events that the kernel reported on the socket.
    pub(super) fn note_kernel_events(&mut self, events: u32) {
        let wanted = self.wanted();
        if let Entry::Ours(adopted) = &mut self.entry {
            adopted.has_edge |= events & wanted != 0;
            adopted.published.is_outdated |= events & wanted != 0;
        }
    }

    #[inline]
    pub(super) fn heat(&mut self) {
        // One that is published as ready stays hot even while its watchers sleep.
        if (self.make_hot()
            || matches!(&self.entry, Entry::Ours(adopted) if adopted.published.is_ready))
            && !self.set.wake()
        {
            self.raise_event();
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
            idleness: Idleness::default(),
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

    pub(super) fn is_armed_one_shot(&self) -> bool {
        self.has(EPOLLONESHOT) && self.wanted() != 0
    }

    #[inline]
    pub(super) fn wants_input(&self) -> bool {
        self.wanted() & INPUT != 0
    }

    pub(super) fn wants_output(&self) -> bool {
        self.wanted() & (EPOLLOUT | EPOLLWRNORM) as u32 != 0
    }

    /// As [`Self::fire`], but the event stays to be reported.
    pub(super) fn glimpse(&mut self, readiness: u32, arrivals: u64) -> Glimpse {
        let (events, wants_input) = (readiness & self.wanted(), self.wants_input());
        let is_edge_triggered = self.has(EPOLLET);
        let Entry::Ours(adopted) = &mut self.entry else {
            return Glimpse::default();
        };
        adopted.has_edge |= wants_input && adopted.arrivals != arrivals;
        adopted.has_edge &= events != 0;
        adopted.arrivals = arrivals;
        let is_ready = events != 0 && (adopted.has_edge || !is_edge_triggered);
        let now = Published {
            is_ready,
            arrivals,
            is_outdated: false,
        };
        let before = std::mem::replace(&mut adopted.published, now);
        let has_arrival = wants_input && before.arrivals != arrivals;
        Glimpse {
            is_ready,
            // Bytes that have been read since still woke the watchers, who then find any other ready member.
            is_news: has_arrival || is_ready && (!before.is_ready || before.is_outdated),
        }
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
        adopted.published.is_ready &= events != 0 && !is_edge_triggered && !is_one_shot;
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
