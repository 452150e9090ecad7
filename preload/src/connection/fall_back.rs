//! Taking a connection off its rings and back to TCP, with no help from the peer's program.
//!
//! On one host that is a single step. On a NIC it needs a round trip, which most callers do not wait
//! for: they post the `End` message and return, and the service thread or a later call does the rest.
//! Neither a byte nor FIN goes to TCP until the peer's NIC has acknowledged `End`, or it could overtake the ring.

use std::os::fd::AsRawFd;

use rsocket_core::engine::wait::retry::{RETRY_TIMEOUT, retry_delay, retry_until};
use rsocket_verbs::Freeze;
use rustix::event::PollFlags;
use rustix::net::Shutdown;

use super::host::Host;
use super::kernel_socket::KernelSocket;
use super::leftover::{Leftover, Unread};
use super::link::{Link, Overrides};
use super::machines::{Life, Owner};
use super::search::Search;
use super::state::{Connection, Path};
use crate::fd::tags;
use crate::runtime::clock::Nanos;
use crate::runtime::log::Level;
use crate::stats::reason::Reason;

impl<H: Host> Connection<H> {
    /// Puts the connection on TCP. Bytes that have arrived on the ring are still read first. On a NIC
    /// this waits for the round trip, which [`Self::start_fall_back`] does not.
    #[cold]
    pub fn fall_back(&mut self, reason: Reason) {
        self.leave_rings();
        if reason.outlasts_holder() && !matches!(self.owner, Owner::Sole) {
            self.host.bar_other_holders();
        }
        self.keep_on_tcp(reason);
    }

    /// As [`Self::fall_back`], but a connection on a NIC may still be leaving when this returns.
    #[cold]
    pub fn start_fall_back(&mut self, reason: Reason) {
        if self.start_leaving() {
            return self.keep_on_tcp(reason);
        }
        self.fall_back(reason);
    }

    /// Falls back to give the rings' memory up.
    pub fn shed_rings(&mut self, reason: Reason) {
        if let Some(link) = self.link_mut() {
            link.is_shed = true;
        }
        self.start_fall_back(reason);
    }

    /// Closes every fd of ours that the connection holds. Those of a NIC go a round trip later.
    pub fn release_private_fds(&mut self) {
        match &mut self.path {
            Path::Tcp(search) => search.cancel(),
            Path::Rings(_) | Path::Leaving(..) => self.start_fall_back(Reason::NO_FDS),
            Path::Draining(_) => {}
        }
    }

    /// Drops the rings, or the search for them, and leaves the policy as it is.
    pub fn leave_rings(&mut self) {
        if !self.is_searching() && !self.has_rings() {
            return;
        }
        // A `vfork` child must not close its parent's fds. Stopping the rings wakes the parent, which
        // does the rest.
        match (&mut self.path, H::owns_memory()) {
            (Path::Tcp(search), true) => search.cancel(),
            (_, true) => self.drop_rings(false),
            (Path::Rings(link) | Path::Leaving(link, _), false) if link.stream.is_on_nic() => {
                link.must_fall_back = true;
                self.host.wake_service();
            }
            (Path::Rings(link), false) => _ = link.stop(),
            _ => {}
        }
    }

    /// Stops and drops the rings, keeping what is unread. If a byte has been lost, or `resets` says
    /// so, the connection is reset. As after a real reset, what had arrived can still be read.
    pub fn drop_rings(&mut self, resets: bool) {
        let (socket, was_leaving) = (self.host.socket(), self.is_leaving());
        let (Path::Rings(link) | Path::Leaving(link, _)) = &mut self.path else {
            return;
        };
        let is_whole = link.stop();
        let mut unread = Unread::copied_from(&link.stream);
        if link.stream.inbound().unread() == 0 {
            link.overrides.drop_urgent_bytes(socket, &link.stream);
        }
        if resets || !is_whole {
            // A reader that is in the kernel has no way to what we would take from there.
            if link.stream.inbound().is_offering() {
                unread.absorb(socket);
            }
            let lacks_input = link.stream.is_on_nic() && link.stream.may_lack_input();
            socket.reset();
            self.ending.owes_reset = lacks_input && !socket.poll(None).0.contains(PollFlags::ERR);
        }
        let leftover = Leftover::new(unread, link.overrides, link.unpaid_upgrades(H::tick()));
        let failure = (link.stream.fault().map(Reason::Fault))
            .or((!is_whole).then_some(Reason::NoCloseMessage));
        self.send_owed_fin();
        if let Path::Rings(link) | Path::Leaving(link, _) =
            std::mem::replace(&mut self.path, Path::Draining(leftover))
        {
            self.dispose_of(link);
        }
        if let Some(reason) = failure {
            // A lost byte is an error even where `keep_on_tcp` would say nothing more.
            if was_leaving && self.reason.is_permanent() || self.life != Life::Open {
                self.log(Level::Error, format_args!("on TCP, because {reason}"));
            }
            self.keep_on_tcp(reason);
        }
        rsocket_sys::fault_point!("fall_back.rings_dropped");
        self.publish_stats();
        self.reset_on_close_if_unread();
        self.finish_draining();
        // A write may have been refused while the connection was leaving.
        let mut edges = PollFlags::empty();
        edges.set(PollFlags::OUT, was_leaving);
        self.host.notify_sets(edges);
        rsocket_sys::fault_point!("fall_back.done");
    }

    fn dispose_of(&mut self, mut link: Box<Link>) {
        link.stream.disconnect();
        self.counters.ring_received += link.stream.inbound().received();
        self.counters.ring_sent += link.stream.outbound().sent();
        self.history.totals.add(&link);
        let (doorbell, is_on_nic) = (link.doorbell_fd(), link.stream.is_on_nic());
        if is_on_nic {
            self.host.wake_service();
        }
        self.host.unregister_doorbell(doorbell);
        match (is_on_nic, link.doorbell.sleepers) {
            (false, 0) => {}
            // The last sleeper closes the doorbell.
            (false, _) => _ = doorbell.inspect(|&fd| tags::set(fd, tags::PRIVATE | tags::CLOSING)),
            (true, 0) => H::defer_drop(link),
            // Destroying the NIC's queue would take back the event that wakes the sleepers.
            (true, _) => self.stopped_links.push(link),
        }
    }

    /// Has the kernel answer the last `close` with a reset, as it would if it knew of the unread bytes.
    pub(super) fn reset_on_close_if_unread(&mut self) {
        if self.unread() > 0 {
            self.with_overrides(Overrides::force_reset_on_close);
        }
    }

    /// Returns reads, waits and options wholly to the kernel, once no ring byte is left.
    pub fn finish_draining(&mut self) {
        if let Path::Draining(leftover) = &mut self.path
            && leftover.is_spent()
        {
            let search = Search::new::<H>(leftover.unpaid_upgrades);
            self.with_overrides(Overrides::restore);
            self.path = Path::Tcp(search);
            self.host.release_waits();
        }
        if !self.reads_ring() {
            self.host.restore_registrations();
        }
    }

    pub(super) fn discard_unread(&mut self) {
        if let Path::Draining(leftover) = &mut self.path {
            leftover.with_bytes(Unread::take_backlog);
        }
        self.finish_draining();
    }

    /// Resets a connection whose unread bytes cannot be delivered.
    pub fn abort(&mut self, cause: &str) {
        let unread = self.unread();
        let message = format_args!("reset with {unread} bytes unread, because {cause}");
        self.log(Level::Error, message);
        self.host.socket().reset();
        self.discard_unread();
    }

    /// Forgets the ring bytes, which a relay has taken over.
    pub(super) fn forget_rings(&mut self) {
        self.drop_rings(false);
        self.path = Path::Tcp(Search::new::<H>(1));
        self.host.release_waits();
        self.host.restore_registrations();
    }

    /// Resets the connection if its proxy socket could not be fetched, since the relay's bytes would be missed.
    #[inline(always)]
    pub(super) fn reset_if_proxy_lost(&mut self) {
        if let Owner::ProxyLost(..) = self.owner {
            self.reset_for_lost_proxy();
        }
    }

    #[cold]
    fn reset_for_lost_proxy(&mut self) {
        if let Owner::ProxyLost(_, errno) = std::mem::replace(&mut self.owner, Owner::Shared) {
            self.log_lost_proxy(errno);
        }
        self.host.disconnect_real_socket();
        self.forget_rings();
        self.host.socket().shutdown(Shutdown::Both);
        // The relay has the socket too, and may take its error first.
        self.ending.owes_reset = true;
    }

    pub fn log_lost_proxy(&self, errno: rustix::io::Errno) {
        let message = format_args!("reset, because its relay cannot be reached: {errno}");
        self.log(Level::Error, message);
    }

    /// Posts `End` if the connection is on a NIC. Returns whether the service thread has the rest to do.
    pub fn start_leaving(&mut self) -> bool {
        if !self.is_on_nic() || !H::owns_memory() {
            return false;
        }
        self.path = match std::mem::replace(&mut self.path, Path::Tcp(Search::new::<H>(0))) {
            Path::Rings(link) => Path::Leaving(link, H::now()),
            leaving => leaving,
        };
        if self.try_stop() {
            return false;
        }
        if let Some(link) = self.link() {
            // These fds are about to go, so no other connection need fall back for the sake of their numbers.
            let interests = link.stream.id().interests();
            let manager_fds = interests.into_iter().map(|(fd, _)| fd.as_raw_fd());
            for fd in manager_fds.chain(link.doorbell_fd()) {
                tags::set(fd, tags::PRIVATE | tags::CLOSING);
            }
        }
        self.host.wake_service();
        true
    }

    /// Takes the next step of leaving. Returns whether the rings have stopped.
    fn try_stop(&mut self) -> bool {
        let Path::Leaving(link, since) = &mut self.path else {
            return false;
        };
        let has_stopped = link.stream.stop() == Freeze::Done || H::now() - *since >= RETRY_TIMEOUT;
        if has_stopped {
            link.stream.abort();
        }
        has_stopped
    }

    pub(super) fn continue_leaving(&mut self) {
        if H::owns_memory() && self.try_stop() {
            self.drop_rings(false);
        } else {
            self.send_fin_if_acked();
        }
    }

    /// When the service thread should next poll a connection that waits for the peer's NIC.
    pub fn next_service_step(&self) -> Option<Nanos> {
        let fin_owed_since = self.link()?.shutdown.fin_owed_since;
        let since = match self.path {
            Path::Leaving(_, since) => fin_owed_since.unwrap_or(since).max(since),
            _ => fin_owed_since?,
        };
        let now = H::now();
        Some(now + retry_delay(now - since))
    }

    /// Whether a byte for TCP could overtake our `End`. On a connection that has ended, none can.
    pub(super) fn is_end_in_flight(&mut self) -> bool {
        let Path::Leaving(link, _) = &mut self.path else {
            return false;
        };
        let has_ended = link.kernel.events.contains(PollFlags::HUP) && !link.shutdown.owes_fin();
        !has_ended && !link.stream.is_control_acked()
    }

    /// Waits until bytes may go to TCP, and sends any FIN that comes before them.
    pub(super) fn await_end_ack(&mut self) {
        let is_acked = |connection: &mut Self| {
            connection.continue_leaving();
            !connection.is_end_in_flight()
        };
        if self.is_end_in_flight() && !retry_until(|| is_acked(self)) {
            self.fall_back(Reason::PeerLeft);
        }
        self.send_fin_if_acked();
    }

    /// Sends the FIN of a deferred `shutdown`, once it can no longer overtake the ring.
    pub fn send_fin_if_acked(&mut self) {
        let is_leaving = self.is_leaving();
        let Some(link) = self.link_mut() else { return };
        let Some(since) = link.shutdown.fin_owed_since else {
            return;
        };
        // A stream that is over may have refused the shutdown message, so its `End` must be acknowledged instead.
        if link.stream.is_control_acked() && (is_leaving || !link.stream.is_over()) {
            self.send_owed_fin();
        } else if !is_leaving && H::now() - since >= RETRY_TIMEOUT {
            link.stream.abort();
            self.fall_back(Reason::PeerLeft);
        }
    }

    fn send_owed_fin(&mut self) {
        if (self.link_mut()).is_some_and(|link| link.shutdown.fin_owed_since.take().is_some()) {
            self.host.socket().shutdown(Shutdown::Write);
            self.invalidate_kernel_state();
        }
    }
}
