//! What `poll` should say of a connection, when the kernel must be asked, and how a thread sleeps on it.
//!
//! A sleeper *arms* the ring, so that the peer's next message rings a *doorbell* fd. Several threads
//! and epoll sets may wait on one doorbell, and whoever drains it could take the others' wake-up. So it
//! is drained only while no thread sleeps on it, and the sets are then told.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use libc::pollfd;
use rsocket_sys::Descriptor;
use rustix::event::PollFlags;

use super::host::Host;
use super::kernel_socket::KernelSocket;
use super::link::Link;
use super::merge::RingSource;
use super::state::{Connection, Path};
use crate::runtime::kernel_poll::{events_of, poll_entry};
use crate::stats::reason::Reason;

/// A socket is read and written in one turn of its event loop. One with calls in more ticks of the
/// coarse clock than that polls the kernel for itself.
const TICKS_PER_TURN: u8 = 2;

/// One thread's sleep on a socket and its doorbell, and what that sleep found.
#[derive(Default)]
pub struct Waiter {
    /// Kept open for the sleep, even if the rings go.
    pub doorbell: Option<Arc<Descriptor>>,
    /// A native socket's eventfd, to watch in place of the kernel's socket.
    pub alarm: Option<Arc<Descriptor>>,
    /// The thread relies on the kernel's socket for input.
    reads_kernel: bool,
    pub has_rung: bool,
    /// The kernel's socket has an event, or the doorbell has hung up.
    has_kernel_event: bool,
    /// The kernel has just reported no input and no ending.
    has_polled_input: bool,
}

impl Waiter {
    pub fn new(doorbell: Option<Arc<Descriptor>>, reads_kernel: bool) -> Self {
        Self {
            doorbell,
            reads_kernel,
            ..Self::default()
        }
    }

    pub fn doorbell_entry(&self) -> pollfd {
        let fd = self.doorbell.as_ref().map(|doorbell| doorbell.as_raw_fd());
        poll_entry(fd.unwrap_or(-1), PollFlags::IN)
    }

    /// Puts the alarm, if there is one, in the entry of the kernel's socket.
    pub fn watch_alarm(&self, socket: &mut pollfd) {
        if let Some(alarm) = &self.alarm {
            *socket = poll_entry(alarm.as_raw_fd(), PollFlags::IN);
        }
    }

    /// Takes what `poll` has said of the socket and of the doorbell.
    pub fn note_wake(&mut self, socket: &pollfd, doorbell: &pollfd) {
        self.has_rung = doorbell.revents != 0;
        self.has_kernel_event =
            socket.revents != 0 || !(events_of(doorbell) - PollFlags::IN).is_empty();
        self.has_polled_input = !self.has_kernel_event && socket.events & libc::POLLIN != 0;
    }
}

impl<H: Host> Connection<H> {
    /// Polls the ring, and gives the socket's events. It makes no system call if [`Self::is_tcp_idle`].
    #[inline]
    pub fn readiness(&mut self) -> PollFlags {
        self.poll_ring();
        let mut events = match self.is_tcp_idle() {
            true => PollFlags::OUT,
            false => self.refresh_kernel_state(),
        };
        if self.update_backpressure() {
            events -= PollFlags::OUT;
        }
        let has_ring_bytes = match &mut self.path {
            Path::Tcp(_) => false,
            Path::Rings(link) | Path::Leaving(link, _) => link.stream.lanes().next(0).is_some(),
            Path::Draining(left) => left.with_bytes(|bytes| bytes.lanes().next(0).is_some()),
        };
        if has_ring_bytes {
            events |= PollFlags::IN;
        }
        events
    }

    /// Whether the ring alone can say what is ready, which makes spinning cheap.
    #[inline]
    pub fn is_tcp_idle(&self) -> bool {
        self.link_is(|link| link.is_tcp_input_idle() && link.kernel.events.contains(PollFlags::OUT))
    }

    /// Makes the next call poll the kernel, which has signalled something on the socket or its doorbell.
    pub fn invalidate_kernel_state(&mut self) {
        if let Some(link) = self.link_mut() {
            link.kernel.events |= PollFlags::IN;
        }
    }

    /// Gives epoll an edge for unread ring bytes. On Linux any change of a socket's state is an edge
    /// for all that is ready, but the kernel does not know of those bytes.
    pub(super) fn raise_edge_if_unread(&mut self) {
        if self.unread() > 0 {
            self.host.notify_sets(PollFlags::IN);
        }
    }

    /// Polls the kernel once a tick, since a caller that stays off it would miss a killed peer. An epoll
    /// set that has polled the kernel for all its sockets spares each of them that.
    #[inline]
    pub fn refresh_kernel_state_if_due(&mut self) {
        let (Path::Rings(link) | Path::Leaving(link, _)) = &mut self.path else {
            return;
        };
        let tick = H::tick();
        if link.kernel.tick == tick {
            return;
        }
        let polled_by_set = self.host.polled_by_set(tick);
        link.kernel.spared_ticks = match polled_by_set {
            Some(polled) if polled >= link.kernel.tick => 1,
            _ => link.kernel.spared_ticks.saturating_add(1),
        };
        if polled_by_set.is_some()
            && link.kernel.spared_ticks <= TICKS_PER_TURN
            && link.is_tcp_input_idle()
        {
            link.kernel.tick = tick;
        } else {
            self.refresh_kernel_state();
        }
    }

    /// Asks the kernel about the socket, then polls the ring, and falls back if the peer has gone or
    /// sent urgent data. Returns the kernel's events.
    #[inline(never)]
    pub fn refresh_kernel_state(&mut self) -> PollFlags {
        self.reset_if_proxy_lost();
        let (events, has_hung_up) = self.host.socket().poll(self.doorbell());
        let Some(link) = self.link_mut() else {
            self.finish_draining();
            return events;
        };
        (link.kernel.events, link.kernel.tick) = (events, H::tick());
        if events.contains(PollFlags::PRI) {
            self.fall_back(Reason::URGENT_DATA);
            if !self.has_rings() {
                // Under our `SO_OOBINLINE`, the urgent byte counted as input.
                return self.refresh_kernel_state();
            }
        }
        self.poll_ring();
        let Some(link) = self.link_mut() else {
            return events;
        };
        let events = link.shutdown.apply_to(events);
        link.kernel.events = events;
        if self.handle_lost_peer(events, has_hung_up) {
            return self.refresh_kernel_state();
        }
        // With no shutdown of ours, a hang-up is a reset whose error a call in the kernel has taken.
        if events.contains(PollFlags::HUP) && !self.ending.is_write_shut && self.has_rings() {
            self.start_fall_back(Reason::PeerLeft);
        }
        events
    }

    /// Deals with a peer that has gone without a message on the ring, as one that closes or falls back
    /// would send. Returns whether that has reset the connection.
    fn handle_lost_peer(&mut self, events: PollFlags, has_hung_up: bool) -> bool {
        let Some(link) = self.link_mut() else {
            return false;
        };
        let is_fin_unexplained =
            events.contains(PollFlags::RDHUP) && !link.stream.inbound().is_shut();
        let is_reset = events.contains(PollFlags::ERR | PollFlags::HUP);
        let has_error = events.intersects(PollFlags::ERR | PollFlags::NVAL);
        if link.stream.is_on_nic() && (is_reset || !has_error) {
            if is_fin_unexplained && link.stream.may_lack_input() && !link.is_only_read_shut() {
                // The peer was killed or TCP was reset, and its last writes may have gone too.
                link.stream.abort();
                self.drop_rings(true);
                return true;
            } else if is_reset {
                self.start_fall_back(Reason::PeerLeft);
            }
        } else if has_error {
            self.fall_back(Reason::PeerLeft);
        } else if has_hung_up || is_fin_unexplained {
            let cursor = link.stream.fetch_peer_cursor();
            if cursor.is_some_and(|cursor| cursor.ring < link.stream.outbound().sent()) {
                // The peer's kernel would have sent a reset, had it known of the unread bytes.
                self.drop_rings(true);
                self.keep_on_tcp(Reason::PeerDied);
                return true;
            } else if has_hung_up {
                self.fall_back(Reason::PeerLeft);
            }
        }
        false
    }

    /// Has the peer ring the doorbell with its next message. Poll the ring again afterwards. Returns
    /// false if the doorbell is still ringing for other threads.
    pub fn arm(&mut self) -> bool {
        let Some(link) = self.link_mut() else {
            return true;
        };
        let drains = (link.doorbell.has_rung || link.stream.is_doorbell_pending())
            && link.doorbell.sleepers == 0;
        if drains {
            link.doorbell.has_rung = false;
            if !link.stream.drain_doorbell() {
                link.kernel.events |= PollFlags::IN;
                if link.stream.is_on_nic() {
                    link.stream.process_events();
                }
            }
        }
        link.stream.arm();
        let is_silent = !link.doorbell.has_rung;
        if drains {
            self.host.notify_sets(PollFlags::empty());
        }
        is_silent
    }

    pub fn note_doorbell(&mut self) {
        if let Some(link) = self.link_mut() {
            link.doorbell.has_rung = true;
        }
    }

    /// Arms the ring, and counts the caller as asleep. `None` means that it should yield and try again.
    pub fn begin_sleep(&mut self, for_input: bool) -> Option<Waiter> {
        if !self.arm() {
            return None;
        }
        // No ring may be offered while a thread relies on the kernel for input.
        let reads_kernel = for_input && !self.reads_ring();
        self.calls.kernel_readers += u32::from(reads_kernel);
        let doorbell = self.link_mut().and_then(|link| {
            let doorbell = link.stream.doorbell().cloned()?;
            link.doorbell.sleepers += 1;
            Some(doorbell)
        });
        Some(Waiter::new(doorbell, reads_kernel))
    }

    pub fn end_sleep(&mut self, waiter: &Waiter) {
        self.calls.kernel_readers -= u32::from(waiter.reads_kernel);
        if waiter.has_kernel_event {
            self.invalidate_kernel_state();
        }
        // The rings that the thread slept on may have gone since, and others may have come.
        let count_out = |link: &mut Link| {
            let doorbells = link.stream.doorbell().zip(waiter.doorbell.as_ref());
            if doorbells.is_some_and(|(own, slept_on)| Arc::ptr_eq(own, slept_on)) {
                link.doorbell.sleepers -= 1;
                link.doorbell.has_rung |= waiter.has_rung;
                if waiter.has_polled_input && link.stream.is_on_nic() {
                    link.kernel.tick = H::tick();
                }
            }
            waiter.doorbell.is_some() && link.doorbell.sleepers == 0
        };
        if let Some(link) = self.link_mut()
            && count_out(link)
            && link.stream.is_on_nic()
            && (link.doorbell.has_rung || link.stream.is_doorbell_pending())
        {
            // Some NICs ignore an arming until the last event has been read, and a set may have armed meanwhile.
            self.host.notify_sets(PollFlags::empty());
        }
        (self.stopped_links.extract_if(.., |link| count_out(link))).for_each(H::defer_drop);
    }
}
