//! Level-triggered, edge-triggered and one-shot reporting, as Linux does it, for an epoll registration
//! whose socket is read from a shared ring, where the kernel cannot see its input.

use libc::{EPOLLERR, EPOLLET, EPOLLHUP, EPOLLONESHOT, c_int, epoll_event};

pub const INPUT: u32 = (libc::EPOLLIN | libc::EPOLLRDNORM) as u32;
pub const OUTPUT: u32 = (libc::EPOLLOUT | libc::EPOLLWRNORM) as u32;

/// An `epoll_event` without its packed layout.
#[derive(Clone, Copy)]
pub struct Interest {
    pub events: u32,
    pub data: u64,
}

impl Interest {
    #[inline]
    pub fn has(self, flag: c_int) -> bool {
        self.events & flag as u32 != 0
    }

    /// The nearest that `epoll_ctl` can make to a one-shot that has fired. Unlike that, it reports an
    /// error or a hang-up, once.
    pub fn disarmed(self) -> Self {
        let events = EPOLLONESHOT as u32;
        Self { events, ..self }
    }
}

impl From<epoll_event> for Interest {
    #[inline]
    fn from(epoll_event { events, u64: data }: epoll_event) -> Self {
        Self { events, data }
    }
}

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
    /// After `EPOLL_CTL_ADD` or `EPOLL_CTL_MOD`, whatever is ready gets reported.
    #[inline]
    pub fn rearm(&mut self) {
        (self.has_edge, self.has_fired) = (true, false);
    }

    /// The events that would be reported now.
    #[inline]
    pub fn wanted(&self, interest: Interest) -> u32 {
        let events = interest.events | (EPOLLERR | EPOLLHUP) as u32;
        if self.has_fired { 0 } else { events }
    }

    pub fn note_edge(&mut self, interest: Interest, events: u32) {
        self.has_edge |= events & self.wanted(interest) != 0;
    }

    /// Takes the event to report, given the socket's readiness and its count of ring bytes.
    #[inline]
    pub fn fire(&mut self, interest: Interest, readiness: u32, received: u64) -> Option<Interest> {
        let wanted = self.wanted(interest);
        let has_edge = self.has_edge || wanted & INPUT != 0 && self.ring_received != received;
        (self.has_edge, self.ring_received) = (false, received);
        let events = readiness & wanted;
        if events == 0 || interest.has(EPOLLET) && !has_edge {
            return None;
        }
        self.has_fired = interest.has(EPOLLONESHOT);
        Some(Interest { events, ..interest })
    }
}
