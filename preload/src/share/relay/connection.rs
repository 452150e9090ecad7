//! One connection inside a relay (see the [parent module](super)). The relay forwards bytes between the real
//! socket and the far end of the proxy socket, and answers the holders' requests for either socket.

use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use libc::pollfd;
use rsocket_sys::Descriptor;
use rustix::event::PollFlags;
use rustix::io::Result;
use rustix::net::{Shutdown, connect_unspec, shutdown, sockopt};

use super::control::{ControlSocket, RelayRequest, RelayTicket};
use super::flow::{Flow, FlowState, RelaySocket};
use super::pin::ProxyPin;
use super::{addresses, pair, pin};
use crate::connection::Backlog;
use crate::runtime::kernel_poll::{events_of, poll_entry, poll_nowait, poll_one};
use crate::share::holders;
use crate::share::holders::fork_tree::GapCursor;
use crate::sys::diag::FarEnd;
use crate::sys::socket_options::OptionSet;
use crate::sys::{self, diag, socket_options, tcp};

/// Everything that is closed when the connection is over.
struct Sockets {
    real: RelaySocket,
    /// The other end of the proxy socket's connection.
    far: RelaySocket,
    /// The proxy socket and its far end have a network namespace of their own.
    is_private: bool,
    control: ControlSocket,
    /// A copy of the proxy socket, for the holders of the real socket that have yet to take it.
    proxy: Option<Descriptor>,
    /// Shows whether the relay's starter, which may have no holder lock, still needs the proxy socket.
    pin_file: Descriptor,
    /// When the real socket was first shared.
    shared_since: GapCursor,
}

pub struct RelayedConnection {
    sockets: Option<Sockets>,
    inbound: Flow,
    outbound: Flow,
}

/// What the process that starts a relay keeps of a connection.
pub struct NewProxy {
    pub ticket: RelayTicket,
    /// The relay keeps the proxy socket for this process as long as this lasts.
    pub pin: ProxyPin,
    pub proxy: Descriptor,
}

impl RelayedConnection {
    /// Makes a proxy socket for `fd`. Nothing happens to the real socket until [`Self::prime`].
    pub fn new(
        fd: RawFd,
        addresses: (SocketAddr, SocketAddr),
        shared_since: GapCursor,
    ) -> Result<(Self, NewProxy)> {
        let pair = pair::connect(addresses)?;
        let (proxy, far) = (pair.near, pair.far);
        addresses::attach(proxy.as_raw_fd(), fd, addresses)?;
        // The proxy must hold all that the real socket could, since a reset is passed on only after that.
        socket_options::grow_receive_buffer(proxy.as_raw_fd());
        let (control, mut ticket) = ControlSocket::open(fd, proxy.as_raw_fd())?;
        ticket.uncopied = socket_options::copy_all(fd, proxy.as_raw_fd(), OptionSet::default());
        if tcp::has_shut_writing(fd) {
            shutdown(&proxy, Shutdown::Write)?;
        }
        let (pin, pin_file) = ProxyPin::new()?;
        let end = |socket| RelaySocket {
            socket,
            error: None,
            has_hung_up: false,
        };
        let sockets = Sockets {
            real: end(sys::duplicate(fd)?),
            far: end(far),
            is_private: pair.is_private,
            control,
            proxy: Some(sys::duplicate(proxy.as_raw_fd())?),
            pin_file,
            shared_since,
        };
        let connection = Self {
            sockets: Some(sockets),
            inbound: Flow::default(),
            outbound: Flow::default(),
        };
        Ok((connection, NewProxy { ticket, pin, proxy }))
    }

    /// Readies both sockets for the relay, and moves all that can be moved at once.
    pub(super) fn prime(&mut self, backlog: Backlog, buffer: &mut [u8]) {
        self.inbound = Flow::after(backlog);
        let Some(Sockets { real, far, .. }) = &self.sockets else {
            return;
        };
        for end in [real, far] {
            socket_options::pass_bytes_promptly(end.fd());
            // A relay that is killed must not look like the end of the stream.
            tcp::swap_linger(end.fd(), tcp::RESET_ON_CLOSE);
        }
        // Keep-alives notice a closed proxy socket where `is_abandoned` cannot.
        let _ = sockopt::set_tcp_keepidle(&far.socket, Duration::from_secs(70));
        let _ = sockopt::set_socket_keepalive(&far.socket, true);
        let events = poll_one(real.fd(), PollFlags::RDHUP);
        self.inbound.is_read_shut = events.contains(PollFlags::RDHUP);
        for _ in 0..16 {
            if !self.pump(buffer) {
                break;
            }
        }
        self.inbound.is_read_shut &= self.shut_proxy_for_reading();
        self.finish();
    }

    /// Passes on the program's own `SHUT_RD`, and returns whether it could. A FIN would also keep later bytes
    /// out, and close a socket that is shut down for writing, so one is sent only if the proxy cannot take all
    /// bytes at once.
    fn shut_proxy_for_reading(&self) -> bool {
        self.inbound.state == FlowState::Idle
            && (self.up_to_date_proxy())
                .is_some_and(|proxy| shutdown(proxy, Shutdown::Read).is_ok())
    }

    /// The proxy socket, if we still have it and it has received all that we have sent, acknowledged or not.
    fn up_to_date_proxy(&self) -> Option<&Descriptor> {
        let Sockets { proxy, far, .. } = self.sockets.as_ref()?;
        let proxy = proxy.as_ref()?;
        let info = tcp::info(proxy.as_raw_fd()).ok()?;
        let fin = tcp::has_shut_writing(far.fd());
        (info.bytes_received == self.inbound.moved + u64::from(fin)).then_some(proxy)
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.sockets.iter().flat_map(|sockets| {
            let others = [&sockets.control.socket, &sockets.pin_file].into_iter();
            let others = others.chain(&sockets.proxy).map(AsRawFd::as_raw_fd);
            others.chain([sockets.real.fd(), sockets.far.fd()])
        })
    }

    pub(super) fn memory(&self) -> [Range<usize>; 2] {
        self.inbound.memory()
    }

    pub(super) fn is_over(&self) -> bool {
        self.sockets.is_none()
    }

    /// Whether the connection waits for something that no fd reports.
    pub(super) fn needs_timer(&self) -> bool {
        self.sockets.as_ref().is_some_and(|sockets| {
            sockets.proxy.is_some()
                || self.inbound.state == FlowState::Idle
                || self.outbound.state == FlowState::Done
                || sockets.real.error.or(sockets.far.error).is_some()
        })
    }

    pub(super) fn reset(&self) {
        // With no shutdown, a reader that still has the real socket never sees an end of file.
        if let Some(Sockets { real, far, .. }) = &self.sockets {
            let _ = (connect_unspec(&real.socket), connect_unspec(&far.socket));
        }
    }

    /// Acts on the events in `watched`, and on the timer if it `is_due`. Leaves there what to wait for next.
    pub(super) fn step(&mut self, watched: &mut [pollfd; 3], is_due: bool, buffer: &mut [u8]) {
        if !is_due && watched.iter().all(|entry| entry.revents == 0) {
            return;
        }
        self.pump(buffer);
        if watched[2].revents != 0 {
            self.answer();
        }
        if is_due && let Some(sockets) = &mut self.sockets {
            sockets.release_proxy();
            if self.outbound.state == FlowState::Done
                && !self.inbound.has_backlog()
                && sockets.is_abandoned()
            {
                self.inbound.state = FlowState::Done;
            }
        }
        self.finish();
        *watched = match &self.sockets {
            Some(sockets) => [
                interest(&sockets.real, &self.inbound, &self.outbound),
                interest(&sockets.far, &self.outbound, &self.inbound),
                poll_entry(sockets.control.socket.as_raw_fd(), PollFlags::IN),
            ],
            None => [poll_entry(-1, PollFlags::empty()); 3],
        };
    }

    /// Returns whether any byte moved.
    fn pump(&mut self, buffer: &mut [u8]) -> bool {
        let Some(Sockets { real, far, .. }) = &mut self.sockets else {
            return false;
        };
        let mut fds = [&*real, &*far].map(|end| poll_entry(end.fd(), PollFlags::PRI));
        // A poll of two fds needs no memory, and cannot fail.
        let _ = poll_nowait(&mut fds);
        let [real_events, far_events] = fds.each_ref().map(events_of);
        real.note_events(real_events);
        far.note_events(far_events);
        let before = self.inbound.moved + self.outbound.moved;
        self.inbound.step(real, far, real_events, buffer);
        self.outbound.step(far, real, far_events, buffer);
        self.inbound.moved + self.outbound.moved > before
    }

    fn answer(&mut self) {
        let Some(sockets) = &mut self.sockets else {
            return;
        };
        let Some((request, reply)) = sockets.control.take_request() else {
            return;
        };
        rsocket_sys::fault_point!("relay.asked");
        match request {
            RelayRequest::Proxy => _ = sockets.proxy.as_ref().map(|proxy| reply.give(proxy)),
            RelayRequest::Borrow => _ = reply.give(&sockets.real.socket),
            RelayRequest::Release => sockets.release_proxy(),
            RelayRequest::RealSocket { read, written } => {
                sockets.release_proxy();
                if sockets.proxy.is_none()
                    && self.inbound.may_stop()
                    && self.outbound.may_stop()
                    && read.is_none_or(|read| read == self.inbound.moved)
                    && written == self.outbound.moved
                    && reply.give(&sockets.real.socket)
                {
                    tcp::swap_linger(sockets.far.fd(), tcp::NO_LINGER);
                    self.sockets = None;
                }
            }
        }
    }

    /// Closes both sockets once they have nothing more for each other, passing any reset on.
    fn finish(&mut self) {
        let Some(sockets) = &self.sockets else { return };
        let is_drained = [self.inbound.state, self.outbound.state] == [FlowState::Done; 2];
        let survivor = match (sockets.real.error, sockets.far.error) {
            (None, None) if is_drained && sockets.proxy.is_none() => {
                for end in [&sockets.real, &sockets.far] {
                    tcp::swap_linger(end.fd(), tcp::NO_LINGER);
                }
                return self.sockets = None;
            }
            (None, None) => return,
            (Some(_), None) => Some(sockets.far.fd()),
            (None, Some(_)) => Some(sockets.real.fd()),
            (Some(_), Some(_)) => None,
        };
        // A reset would overtake the bytes that are still on their way.
        // Bytes that the receiver has no room for are lost, as on TCP, if the proxy socket has been
        // aborted or its holder is writing, and so must hear of the reset.
        let may_reset = survivor.is_none_or(|fd| {
            let has_proxy_all =
                || sockets.real.error.is_some() && self.up_to_date_proxy().is_some();
            let may_lose_bytes = || sockets.far.error.is_some() || tcp::queued(fd) > 0;
            is_drained && (has_delivered_all(fd) || has_proxy_all())
                || may_lose_bytes() && pair::is_window_closed(fd)
        });
        if may_reset {
            self.reset();
            self.sockets.take_if(|sockets| sockets.proxy.is_none());
        }
    }
}

impl RelaySocket {
    fn note_events(&mut self, events: PollFlags) {
        self.has_hung_up |= events.contains(PollFlags::HUP);
        if events.contains(PollFlags::ERR)
            && let Ok(Err(errno)) = sockopt::socket_error(&self.socket)
        {
            self.error.get_or_insert(errno);
        }
    }
}

impl Sockets {
    /// Whether the proxy socket has been closed, which otherwise looks like a half-close.
    fn is_abandoned(&self) -> bool {
        let fd = self.far.fd();
        // A private proxy has the real socket's addresses, so a lookup here would find the real one.
        tcp::addresses(fd)
            .filter(|_| !self.is_private)
            .is_some_and(|(local, peer)| diag::far_end(fd, local, peer) == Ok(FarEnd::Unheld))
    }

    fn release_proxy(&mut self) {
        let is_unclaimed = || !holders::is_held(self.real.fd());
        if self.proxy.is_some()
            && !pin::is_held(&self.pin_file)
            && self.shared_since.without_gaps(is_unclaimed) == Some(true)
        {
            self.proxy = None;
        }
    }
}

/// A closed socket goes on counting the bytes that it will never send. FIN counts as one.
fn has_delivered_all(fd: RawFd) -> bool {
    tcp::info(fd).is_ok_and(|info| info.state == tcp::CLOSED)
        || tcp::unacknowledged(fd) <= tcp::has_shut_writing(fd).into()
}

/// What to wait for on the end that `reading` takes from and `writing` gives to.
fn interest(end: &RelaySocket, reading: &Flow, writing: &Flow) -> pollfd {
    let mut events = PollFlags::empty();
    if reading.state == FlowState::Reading {
        events |= PollFlags::IN | PollFlags::PRI;
    }
    if writing.state == FlowState::Writing {
        events |= PollFlags::OUT;
    }
    // `poll` reports a hang-up unasked and for ever, so a socket that has had one is left out.
    let is_watched = !events.is_empty() || writing.state != FlowState::Done && !end.has_hung_up;
    poll_entry(if is_watched { end.fd() } else { -1 }, events)
}
