//! Level-triggered, edge-triggered and one-shot reporting, as Linux does it, for an adopted registration.

use libc::{EPOLLERR, EPOLLET, EPOLLHUP, EPOLLIN, EPOLLONESHOT, EPOLLRDNORM};

use super::interest::Interest;

pub const INPUT: u32 = (EPOLLIN | EPOLLRDNORM) as u32;

#[derive(Default)]
pub struct Trigger {
    /// Something has happened since an edge-triggered registration was last reported.
    has_edge: bool,
    /// The socket's count of ring bytes at that time. Any more are an edge.
    ring_received: u64,
    /// A one-shot has been reported, and not armed again.
    pub has_fired: bool,
}

impl Trigger {
    pub fn new(has_fired: bool) -> Self {
        Self {
            has_fired,
            ..Self::default()
        }
    }

    /// After `EPOLL_CTL_ADD` or `EPOLL_CTL_MOD`, whatever is ready gets reported.
    #[inline]
    pub fn rearm(&mut self) {
        (self.has_edge, self.has_fired) = (true, false);
    }

    /// The events that would be reported now.
    #[inline]
    pub fn wanted(&self, interest: Interest) -> u32 {
        match self.has_fired {
            true => 0,
            false => interest.events | (EPOLLERR | EPOLLHUP) as u32,
        }
    }

    pub fn note_edge(&mut self, interest: Interest, events: u32) {
        self.has_edge |= events & self.wanted(interest) != 0;
    }

    /// Takes the event to report, given the socket's readiness and its count of ring bytes.
    #[inline]
    pub fn fire(
        &mut self,
        interest: Interest,
        readiness: u32,
        ring_received: u64,
    ) -> Option<Interest> {
        let wanted = self.wanted(interest);
        let has_edge = self.has_edge || wanted & INPUT != 0 && self.ring_received != ring_received;
        (self.has_edge, self.ring_received) = (false, ring_received);
        let events = readiness & wanted;
        if events == 0 || interest.has(EPOLLET) && !has_edge {
            return None;
        }
        self.has_fired = interest.has(EPOLLONESHOT);
        Some(Interest { events, ..interest })
    }
}
