//! One relayed connection: the real socket, the stand-in's far end, and the holders' requests.

use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use libc::pollfd;
use rsocket_sys::Descriptor;
use rustix::event::PollFlags;
use rustix::io::Result;
use rustix::net::{Shutdown, connect_unspec, shutdown, sockopt};

use super::addresses;
use super::flow::{End, Flow, Stage};
use super::ticket::{Desk, Ticket, Wish};
use crate::connection::Backlog;
use crate::share::holders;
use crate::share::holders::family::Epoch;
use crate::sys::diag::{self, FarEnd};
use crate::sys::lease::{self, Lease};
use crate::sys::settings::OptionSet;
use crate::sys::sleep::{events_of, glance, glance_at, watch};
use crate::sys::{self, pair, tcp};

/// Everything that is closed when the connection ends.
struct Ends {
    real: End,
    inner: End,
    /// The stand-in and its far end have a network namespace of their own.
    is_private: bool,
    desk: Desk,
    /// Kept for the holders of the real socket that have yet to take it.
    stand_in: Option<Descriptor>,
    /// Shows whether the process that started the relay, which may have no lock, is such a holder.
    lease: Descriptor,
    /// When the real socket was first shared.
    shared_since: Epoch,
}

pub struct Conduit {
    ends: Option<Ends>,
    inbound: Flow,
    outbound: Flow,
}

/// What the process that starts a relay keeps of a connection.
pub struct Claim {
    pub ticket: Ticket,
    /// The relay keeps the stand-in for this process as long as this lasts.
    pub lease: Lease,
    pub stand_in: Descriptor,
}

impl Conduit {
    /// Nothing happens to the socket until [`Self::prime`].
    pub fn new(
        fd: RawFd,
        addresses: (SocketAddr, SocketAddr),
        shared_since: Epoch,
    ) -> Result<(Self, Claim)> {
        let pair = pair::connect(addresses)?;
        let (stand_in, inner) = (pair.near, pair.far);
        addresses::attach(stand_in.as_raw_fd(), fd, addresses)?;
        // It must hold all that the real socket could before a reset can be passed on.
        sys::settings::grow_receive_buffer(stand_in.as_raw_fd());
        let (desk, mut ticket) = Desk::open(fd, stand_in.as_raw_fd())?;
        ticket.uncopied = sys::settings::copy_all(fd, stand_in.as_raw_fd(), OptionSet::default());
        if tcp::has_shut_writing(fd) {
            shutdown(&stand_in, Shutdown::Write)?;
        }
        let (lease, leased_file) = Lease::new()?;
        let end = |socket| End {
            socket,
            error: None,
            has_hung_up: false,
        };
        let ends = Ends {
            real: end(sys::duplicate(fd)?),
            inner: end(inner),
            is_private: pair.is_private,
            desk,
            stand_in: Some(sys::duplicate(stand_in.as_raw_fd())?),
            lease: leased_file,
            shared_since,
        };
        let conduit = Self {
            ends: Some(ends),
            inbound: Flow::default(),
            outbound: Flow::default(),
        };
        Ok((
            conduit,
            Claim {
                ticket,
                lease,
                stand_in,
            },
        ))
    }

    /// Readies both sockets for the relay, and moves all that can be moved at once.
    pub(super) fn prime(&mut self, backlog: Backlog, buffer: &mut [u8]) {
        self.inbound = Flow::after(backlog);
        let Some(Ends { real, inner, .. }) = &self.ends else {
            return;
        };
        for end in [real, inner] {
            sys::settings::pass_bytes_promptly(end.socket.as_raw_fd());
            // A relay that is killed must not look like the end of the stream.
            tcp::swap_linger(end.socket.as_raw_fd(), tcp::RESET_ON_CLOSE);
        }
        // For where `is_abandoned` cannot tell.
        let _ = sockopt::set_tcp_keepidle(&inner.socket, Duration::from_secs(70));
        let _ = sockopt::set_socket_keepalive(&inner.socket, true);
        self.inbound.is_read_shut =
            glance_at(real.socket.as_raw_fd(), PollFlags::RDHUP).contains(PollFlags::RDHUP);
        for _ in 0..16 {
            if !self.pump(buffer) {
                break;
            }
        }
        self.inbound.is_read_shut &= self.shut_stand_in_for_reading();
        self.finish();
    }

    /// Passes on the program's own shutdown. FIN would also keep later bytes out, and close a socket
    /// that is shut down for writing, so it is left for bytes that the stand-in cannot take at once.
    fn shut_stand_in_for_reading(&self) -> bool {
        self.inbound.stage == Stage::Idle
            && (self.up_to_date_stand_in())
                .is_some_and(|stand_in| shutdown(stand_in, Shutdown::Read).is_ok())
    }

    /// The stand-in, if we still have it and it has received all that we have sent, acknowledged or not.
    fn up_to_date_stand_in(&self) -> Option<&Descriptor> {
        let stand_in = self.ends.as_ref()?.stand_in.as_ref()?;
        let info = tcp::info(stand_in.as_raw_fd()).ok()?;
        let fin = tcp::has_shut_writing(self.ends.as_ref()?.inner.socket.as_raw_fd());
        (info.bytes_received == self.inbound.moved + u64::from(fin)).then_some(stand_in)
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.ends.iter().flat_map(|ends| {
            [
                &ends.real.socket,
                &ends.inner.socket,
                ends.desk.descriptor(),
                &ends.lease,
            ]
            .into_iter()
            .chain(&ends.stand_in)
            .map(AsRawFd::as_raw_fd)
        })
    }

    pub(super) fn memory(&self) -> [Range<usize>; 2] {
        self.inbound.memory()
    }

    pub(super) fn is_over(&self) -> bool {
        self.ends.is_none()
    }

    /// Whether it waits for something that no descriptor reports.
    pub(super) fn needs_time(&self) -> bool {
        self.ends.as_ref().is_some_and(|ends| {
            ends.stand_in.is_some()
                || self.inbound.stage == Stage::Idle
                || self.outbound.stage == Stage::Over
                || ends.real.error.or(ends.inner.error).is_some()
        })
    }

    pub(super) fn reset(&self) {
        // With no shutdown, a reader that still has the real socket never sees an end of file.
        for end in self.ends.iter().flat_map(|ends| [&ends.real, &ends.inner]) {
            let _ = connect_unspec(&end.socket);
        }
    }

    /// Acts on the events in `watched`, and leaves there what to wait for next.
    pub(super) fn step(&mut self, watched: &mut [pollfd; 3], is_due: bool, buffer: &mut [u8]) {
        if !is_due && watched.iter().all(|entry| entry.revents == 0) {
            return;
        }
        self.pump(buffer);
        if watched[2].revents != 0 {
            self.answer();
        }
        if is_due && let Some(ends) = &mut self.ends {
            ends.release_stand_in();
            if self.outbound.stage == Stage::Over
                && !self.inbound.has_backlog()
                && ends.is_abandoned()
            {
                self.inbound.stage = Stage::Over;
            }
        }
        self.finish();
        *watched = match &self.ends {
            Some(ends) => [
                interest(&ends.real, &self.inbound, &self.outbound),
                interest(&ends.inner, &self.outbound, &self.inbound),
                watch(ends.desk.descriptor().as_raw_fd(), PollFlags::IN),
            ],
            None => [watch(-1, PollFlags::empty()); 3],
        };
    }

    /// Returns whether any byte moved.
    fn pump(&mut self, buffer: &mut [u8]) -> bool {
        let Some(Ends { real, inner, .. }) = &mut self.ends else {
            return false;
        };
        let mut fds = [&*real, &*inner].map(|end| watch(end.socket.as_raw_fd(), PollFlags::PRI));
        // With two descriptors it needs no memory, and cannot fail.
        let _ = glance(&mut fds);
        let [real_events, inner_events] = fds.each_ref().map(events_of);
        real.note_events(real_events);
        inner.note_events(inner_events);
        let before = self.inbound.moved + self.outbound.moved;
        self.inbound.step(real, inner, real_events, buffer);
        self.outbound.step(inner, real, inner_events, buffer);
        self.inbound.moved + self.outbound.moved > before
    }

    fn answer(&mut self) {
        let Some(ends) = &mut self.ends else { return };
        let Some((wish, reply)) = ends.desk.take_request() else {
            return;
        };
        rsocket_sys::fault_point!("relay.asked");
        match wish {
            Wish::StandIn => _ = ends.stand_in.as_ref().map(|stand_in| reply.give(stand_in)),
            Wish::Loan => _ = reply.give(&ends.real.socket),
            Wish::Release => ends.release_stand_in(),
            Wish::RealSocket { read, written } => {
                ends.release_stand_in();
                if ends.stand_in.is_none()
                    && self.inbound.may_stop()
                    && self.outbound.may_stop()
                    && read.is_none_or(|read| read == self.inbound.moved)
                    && written == self.outbound.moved
                    && reply.give(&ends.real.socket)
                {
                    tcp::swap_linger(ends.inner.socket.as_raw_fd(), tcp::NO_LINGER);
                    self.ends = None;
                }
            }
        }
    }

    /// Closes both sockets once they have nothing more for each other, passing any reset on.
    fn finish(&mut self) {
        let Some(ends) = &self.ends else { return };
        let is_drained = [self.inbound.stage, self.outbound.stage] == [Stage::Over; 2];
        let survivor = match (ends.real.error, ends.inner.error) {
            (None, None) if is_drained && ends.stand_in.is_none() => {
                for end in [&ends.real, &ends.inner] {
                    tcp::swap_linger(end.socket.as_raw_fd(), tcp::NO_LINGER);
                }
                return self.ends = None;
            }
            (None, None) => return,
            (Some(_), None) => Some(ends.inner.socket.as_raw_fd()),
            (None, Some(_)) => Some(ends.real.socket.as_raw_fd()),
            (Some(_), Some(_)) => None,
        };
        // A reset would overtake the bytes that are still on their way.
        // Bytes that the receiver has no room for are lost, as on TCP, if the stand-in has been
        // aborted or its holder is writing, and so must hear of the reset.
        let may_reset = survivor.is_none_or(|fd| {
            is_drained
                && (has_delivered_all(fd)
                    || ends.real.error.is_some() && self.up_to_date_stand_in().is_some())
                || (ends.inner.error.is_some() || tcp::queued(fd) > 0) && pair::is_window_closed(fd)
        });
        if may_reset {
            self.reset();
            self.ends.take_if(|ends| ends.stand_in.is_none());
        }
    }
}

impl End {
    fn note_events(&mut self, events: PollFlags) {
        self.has_hung_up |= events.contains(PollFlags::HUP);
        if events.contains(PollFlags::ERR)
            && let Ok(Err(errno)) = sockopt::socket_error(&self.socket)
        {
            self.error.get_or_insert(errno);
        }
    }
}

impl Ends {
    /// Whether the stand-in has been closed, which otherwise looks like a half-close.
    fn is_abandoned(&self) -> bool {
        let fd = self.inner.socket.as_raw_fd();
        // In the relay's own namespace, the addresses of a private one are the real socket's.
        tcp::addresses(fd)
            .filter(|_| !self.is_private)
            .is_some_and(|(local, peer)| diag::far_end(fd, local, peer) == Ok(FarEnd::Unheld))
    }

    fn release_stand_in(&mut self) {
        let is_unclaimed = || !holders::is_held(self.real.socket.as_raw_fd());
        if self.stand_in.is_some()
            && !lease::is_held(&self.lease)
            && self.shared_since.while_settled(is_unclaimed) == Some(true)
        {
            self.stand_in = None;
        }
    }
}

/// A closed socket goes on counting the bytes that it will never send. FIN counts as one.
fn has_delivered_all(fd: RawFd) -> bool {
    tcp::info(fd).is_ok_and(|info| info.state == tcp::CLOSED)
        || tcp::unacknowledged(fd) <= tcp::has_shut_writing(fd).into()
}

/// What to wait for on the end that `reading` takes from and `writing` gives to.
fn interest(end: &End, reading: &Flow, writing: &Flow) -> pollfd {
    let mut events = PollFlags::empty();
    if reading.stage == Stage::Reading {
        events |= PollFlags::IN | PollFlags::PRI;
    }
    if writing.stage == Stage::Writing {
        events |= PollFlags::OUT;
    }
    // A hang-up is reported unasked, and for ever.
    let is_watched = !events.is_empty() || writing.stage != Stage::Over && !end.has_hung_up;
    watch(
        if is_watched {
            end.socket.as_raw_fd()
        } else {
            -1
        },
        events,
    )
}
