//! What `poll` should say of a socket, and when the kernel must be asked.

use std::os::fd::{AsRawFd, RawFd};

use rustix::event::PollFlags;

use super::merge::Source;
use super::{Native, Path, State};
use crate::runtime::clock;
use crate::stats::reason::Reason;
use crate::sys::sleep::{events_of, glance, watch};
use crate::sys::tcp;

/// After any of these, no more bytes will come by TCP.
pub const ENDED: PollFlags = PollFlags::RDHUP.union(PollFlags::HUP).union(PollFlags::ERR);
/// A socket is read and written in one turn of its event loop. One with more calls than that asks for itself.
const TICKS_PER_TURN: u8 = 2;

impl State {
    pub fn doorbell(&self) -> Option<RawFd> {
        match &self.path {
            Path::Rings(link) => link.doorbell().map(|doorbell| doorbell.as_raw_fd()),
            Path::Native(native) => native
                .stream()?
                .doorbell()
                .map(|doorbell| doorbell.as_raw_fd()),
            _ => None,
        }
    }

    /// The socket's events. It makes no system call if [`Self::is_quiet`].
    #[inline]
    pub fn readiness(&mut self) -> PollFlags {
        let mut events = self
            .with_native(Native::readiness)
            .unwrap_or_else(|| self.readiness_beside_tcp());
        if events.contains(PollFlags::IN) {
            events |= PollFlags::RDNORM;
        }
        if events.contains(PollFlags::OUT) {
            events |= PollFlags::WRNORM;
        }
        events
    }

    #[inline]
    fn readiness_beside_tcp(&mut self) -> PollFlags {
        self.poll_ring();
        let mut events = if self.is_quiet() {
            PollFlags::OUT
        } else {
            self.consult()
        };
        if self.update_backpressure() {
            events -= PollFlags::OUT;
        }
        let has_ring_bytes = match &mut self.path {
            Path::Tcp(_) | Path::Native(_) => false,
            Path::Rings(link) => link.stream.lanes().next(0).is_some(),
            Path::Draining(leftover) => leftover.with(|rest| rest.lanes().next(0).is_some()),
        };
        if has_ring_bytes {
            events | PollFlags::IN
        } else {
            events
        }
    }

    /// Whether the ring alone can say what is ready, which makes spinning cheap.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        match &self.path {
            Path::Rings(link) => link.is_quiet(),
            Path::Native(native) => native.stream().is_some(),
            _ => false,
        }
    }

    /// The kernel has signalled something on the socket or its doorbell, so ask before relying on it.
    pub fn expect_news(&mut self) {
        if let Some(link) = self.link() {
            link.kernel |= PollFlags::IN;
        }
    }

    /// A caller that stays off the kernel would miss a killed peer, so it asks once a tick. An epoll
    /// set that has asked about all its sockets spares each of them that.
    #[inline]
    pub(super) fn consult_if_due(&mut self) {
        let Path::Rings(link) = &mut self.path else {
            return;
        };
        let tick = clock::last_tick();
        if link.consulted == tick {
            return;
        }
        let asked = self
            .watches
            .iter()
            .filter_map(|watch| watch.adopter()?.asked_this_turn(tick))
            .max();
        link.spared_ticks = match asked {
            Some(asked) if asked >= link.consulted => 1,
            _ => link.spared_ticks.saturating_add(1),
        };
        if asked.is_some() && link.spared_ticks <= TICKS_PER_TURN && link.is_quiet_for_reading() {
            link.consulted = tick;
        } else {
            self.consult();
        }
    }

    /// Asks the kernel about the socket, then polls the ring, and deals with a peer that has gone.
    #[inline(never)]
    pub(super) fn consult(&mut self) -> PollFlags {
        self.reset_if_stranded();
        let interest = PollFlags::IN | PollFlags::OUT | PollFlags::PRI | PollFlags::RDHUP;
        let mut fds = [
            watch(self.fd(), interest),
            watch(self.doorbell().unwrap_or(-1), PollFlags::RDHUP),
        ];
        // With two descriptors it needs no memory, and cannot fail.
        let _ = glance(&mut fds);
        let (events, has_hung_up) = (events_of(&fds[0]), fds[1].revents != 0);
        let Some(link) = self.link() else {
            self.finish_draining();
            return events;
        };
        (link.kernel, link.consulted) = (events, clock::last_tick());
        if events.contains(PollFlags::PRI) {
            self.hand_back(Reason::URGENT_DATA);
            if self.link().is_none() {
                // Under our `SO_OOBINLINE`, the urgent byte counted as input.
                return self.consult();
            }
        }
        self.poll_ring();
        let Some(link) = self.link() else {
            return events;
        };
        let events = link.with_owed_fin(events);
        link.kernel = events;

        // A peer that closes or hands back says so first, and the poll has dealt with that.
        let fin_is_unexplained =
            events.contains(PollFlags::RDHUP) && !link.stream.inbound().is_shut();
        let is_reset = events.contains(PollFlags::ERR | PollFlags::HUP);
        if link.stream.is_on_nic()
            && (is_reset || !events.intersects(PollFlags::ERR | PollFlags::NVAL))
        {
            if fin_is_unexplained && link.stream.may_lack_input() && !link.is_only_read_shut() {
                // It was killed or TCP was reset, and its last writes may have gone too.
                link.stream.abort();
                self.retire(true);
                return self.consult();
            }
            if is_reset {
                self.start_hand_back(Reason::PeerLeft);
            }
        } else if events.intersects(PollFlags::ERR | PollFlags::NVAL) {
            self.hand_back(Reason::PeerLeft);
        } else if has_hung_up || fin_is_unexplained {
            let sent = link.stream.outbound().sent();
            if link
                .stream
                .peer_cursor()
                .is_some_and(|cursor| cursor.ring < sent)
            {
                // Its kernel would have sent a reset, had it known of the unread bytes.
                self.retire(true);
                self.explain(Reason::PeerDied);
                return self.consult();
            }
            if has_hung_up {
                self.hand_back(Reason::PeerLeft);
            }
        }
        // With no shutdown of ours, it is a reset whose error a call in the kernel has taken.
        if events.contains(PollFlags::HUP) && !self.write_shut && self.link().is_some() {
            self.start_hand_back(Reason::PeerLeft);
        }
        events
    }

    /// Asks what TCP holds and then polls the ring, in the order that the lanes need. The count is
    /// of use only if the connection is still on its rings afterwards.
    pub(super) fn queued_before_polling(&mut self) -> usize {
        let fd = self.fd();
        let queued = self.link().map_or(0, |_| tcp::queued(fd));
        match queued {
            0 => self.poll_ring(),
            // Under our `SO_OOBINLINE`, the count may take in an urgent byte.
            _ => _ = self.consult(),
        }
        queued
    }

    pub fn has_ring_bytes(&mut self) -> bool {
        self.poll_ring();
        self.unread() > 0
    }

    pub(super) fn has_received_fin(&mut self) -> bool {
        if let Some(events) = self.with_native(Native::readiness) {
            return events & (PollFlags::RDHUP | PollFlags::ERR) == PollFlags::RDHUP;
        }
        let fd = self.fd();
        !self.link().is_some_and(|link| link.is_quiet_for_reading())
            && tcp::info(fd).is_ok_and(|info| tcp::has_received_fin(fd, &info))
    }

    /// What `FIONREAD` should say, which stops at an urgent byte.
    pub fn readable_bytes(&mut self) -> usize {
        let (queued, fd) = (self.queued_bytes(), self.fd());
        if !self.is_draining() || !self.is_oob_inline_forced() {
            return queued;
        }
        let before_mark = self.with_own_oob_inline(|| tcp::queued(fd));
        match &mut self.path {
            Path::Draining(leftover) => leftover.with(|rest| rest.lanes().deliverable(before_mark)),
            _ => before_mark,
        }
    }

    /// The unread bytes that have arrived, on both lanes.
    pub(super) fn queued_bytes(&mut self) -> usize {
        self.with_native(Native::readiness);
        self.consult_if_due();
        self.poll_ring();
        if let Some(link) = self.link()
            && link.is_quiet_for_reading()
        {
            return link.stream.inbound().unread();
        }
        let fd = self.fd();
        let queued = self.queued_before_polling();
        match &mut self.path {
            Path::Tcp(_) => tcp::queued(fd),
            Path::Native(native) => native.unread(),
            Path::Rings(link) => link.stream.lanes().deliverable(queued),
            Path::Draining(leftover) => {
                leftover.with(|rest| rest.lanes().deliverable(tcp::queued(fd)))
            }
        }
    }
}
