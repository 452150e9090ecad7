//! The steps that move a connection from TCP onto its rings. The [parent module](super) defines the terms.
//!
//! 1. **Link.** The two ends find each other, and connect a queue pair.
//! 2. **Offer.** Each reader offers its ring, once no thread waits for it where only TCP could wake it.
//! 3. **Mark.** Each sender says how many of its bytes went by TCP, and goes on in the peer's ring.
//!
//! No step waits for the peer, and every half-finished state is plain TCP.

use rustix::event::PollFlags;

use super::host::Host;
use super::kernel_socket::KernelSocket;
use super::leftover::{Leftover, Unread};
use super::link::{Growth, Link, Overrides};
use super::machines::{Obstacle, Owner, Policy};
use super::search::{Found, Search};
use super::state::{Connection, Path};
use crate::budget::Cost;
use crate::runtime::log::Level;
use crate::runtime::service::TaskId;
use crate::stats::reason::{Hindrance, Reason};

/// Most hindrances to an offer pass within a few calls. One that lasts this many is worth a message.
const OFFERS_BEFORE_LOGGING: u32 = 256;

impl<H: Host> Connection<H> {
    /// Takes the next step of the upgrade, if one is due. Each read and write starts with this.
    #[inline(always)]
    pub fn advance_upgrade(&mut self) {
        self.reset_if_proxy_lost();
        if let Path::Tcp(search) = &mut self.path {
            let is_due = search.count_call();
            if self.stats.note_call(is_due) {
                self.start_stats();
            }
            if is_due && !self.can_never_upgrade() {
                self.search_for_peer();
            }
        }
        // A sender that never reads must poll here too, to learn of its peer's offer.
        if self.has_rings() && !(self.reads_ring() && self.writes_ring()) {
            self.try_offer(None);
            self.poll_ring();
        }
    }

    /// With `RSOCKET_UPGRADE=eager`, a call also takes a step as it ends.
    #[inline]
    pub fn upgrade_if_eager(&mut self) {
        if H::upgrades_eagerly() && !self.life.is_closed() {
            self.advance_upgrade();
        }
    }

    /// Whether a long call should go in pieces, since a later piece may find the connection on its rings.
    pub fn may_upgrade(&self) -> bool {
        match (&self.path, self.policy) {
            (Path::Rings(_) | Path::Leaving(..), _) => true,
            _ if self.can_never_upgrade() => false,
            (_, Policy::BackingOff(Obstacle::Route | Obstacle::Option)) => false,
            (Path::Tcp(search), _) => !search.has_given_up() && self.host.may_split_calls(),
            (Path::Draining(_), _) => true,
        }
    }

    fn with_search(&mut self, work: impl FnOnce(&mut Search)) {
        if let Path::Tcp(search) = &mut self.path {
            work(search);
        }
    }

    #[cold]
    fn search_for_peer(&mut self) {
        // The `setsockopt` that turns the obstructing socket option off changes the policy.
        if self.policy == Policy::BackingOff(Obstacle::Option) {
            return self.with_search(Search::postpone);
        }
        match self.check_obstacles() {
            Err(Reason::Scanning) => self.keep_on_tcp(Reason::Scanning),
            Err(reason) if reason.is_permanent() => self.fall_back(reason),
            Err(reason) => {
                self.with_search(Search::postpone);
                self.keep_on_tcp(reason);
            }
            Ok(()) => {
                if let Path::Tcp(search) = &mut self.path {
                    let found = search.step(&mut self.host, &mut self.addresses, self.was_accepted);
                    self.take_outcome(found);
                }
            }
        }
    }

    fn check_obstacles(&mut self) -> Result<(), Reason> {
        self.host.check_resources()?;
        // Most calls must cost nothing while the program's code is scanned for inline system calls, so
        // this check comes before any that asks the kernel.
        if self.policy == Policy::BackingOff(Obstacle::Scan) {
            self.host.continue_scan()?;
            self.resume_search();
        }
        H::check_sandbox(false)?;
        if !matches!(self.owner, Owner::Sole) {
            self.regain_sole_ownership()?;
            self.resume_search();
        }
        if !self.is_searching() {
            H::check_sandbox(true)?;
        }
        Ok(())
    }

    /// Call this when what kept the connection on TCP has passed.
    pub(super) fn resume_search(&mut self) {
        if self.policy != Policy::Never {
            self.with_search(Search::resume);
            (self.policy, self.reason) = (Policy::Eligible, Reason::NotBusy);
            self.publish_stats();
        }
    }

    /// Fails, with the reason, until this process alone has the real socket.
    pub fn regain_sole_ownership(&mut self) -> Result<(), Reason> {
        if let Owner::Proxied(ticket) = self.owner {
            self.host.check_sole_holder(true)?;
            self.host.check_relay()?;
            self.leave_proxy(ticket)?;
        }
        self.host.check_sole_holder(false)?;
        self.owner = Owner::Sole;
        self.counters.invalidate();
        self.ending.is_write_shut |= self.host.socket().has_shut_writing();
        Ok(())
    }

    /// For the proxy socket's only holder: takes the real socket back from the relay.
    pub fn leave_proxy(&mut self, ticket: H::Ticket) -> Result<(), Reason> {
        if self.calls.kernel_readers + self.calls.kernel_writers > 0 {
            return Err(Reason::Proxied);
        }
        let unread = self.host.recall_real_socket(ticket)?;
        self.owner = Owner::Shared;
        self.stats.note_new_file(self.host.fd());
        self.publish_stats();
        match unread {
            Ok(bytes) => {
                let bytes = Unread::before_tcp(bytes);
                self.path = Path::Draining(Leftover::new(bytes, Overrides::default(), 1));
            }
            Err(errno) => {
                self.abort(&format!("its proxy socket's bytes cannot be kept: {errno}"));
                self.host.release_waits();
            }
        }
        if self.unread() > 0 {
            self.reset_on_close_if_unread();
            self.with_overrides(Overrides::force_oob_inline);
        }
        self.finish_draining();
        self.host.notify_sets(PollFlags::empty());
        Ok(())
    }

    /// False once the kernel's connection is over, when a new one may have its addresses.
    pub fn is_connected(&self) -> bool {
        self.addresses.is_some() && self.host.socket().addresses() == self.addresses
    }

    /// Takes what the service thread's task has found, unless that task has been cancelled.
    pub fn finish_remote_search(&mut self, task_id: TaskId, outcome: Result<Found, Reason>) {
        // A `vfork` child can change the policy and the owner, but cannot cancel the task.
        if let Path::Tcp(search) = &mut self.path
            && search.finish_remote(task_id)
            && !self.can_never_upgrade()
            && matches!(self.owner, Owner::Sole)
        {
            self.take_outcome(outcome);
        }
    }

    fn take_outcome(&mut self, outcome: Result<Found, Reason>) {
        if let Err(reason) = outcome.and_then(|found| self.link_rings(found)) {
            self.keep_on_tcp(reason);
        }
    }

    fn link_rings(&mut self, found: Found) -> Result<(), Reason> {
        let (Path::Tcp(search), Some((stream, reserved))) = (&self.path, found) else {
            return Ok(());
        };
        let (provider, is_on_nic) = (stream.provider(), stream.is_on_nic());
        let nic_buffers = is_on_nic.then(|| H::reserve(Cost::NicSmallBuffers));
        let reserved = [reserved, nic_buffers.transpose()?.unwrap_or_default()];
        self.host.confirm_upgrade(is_on_nic)?;
        let mut link = Box::new(Link::new(stream, reserved, search.upgrades + 1, H::tick()));
        if search.is_bulky() {
            // If the small ring proves too small, this is tried again and reported.
            let _ = link.grow::<H>();
        }
        link.stream.send_first_message(self.ending.is_write_shut);
        self.path = Path::Rings(link);
        // A peer that found us by our addresses is ours only if we still had them after hearing it.
        if !self.is_connected() {
            self.start_fall_back(Reason::PeerLeft);
            return Ok(());
        }
        (self.policy, self.reason) = (Policy::Eligible, Reason::NotBusy);
        self.start_stats();
        rsocket_sys::fault_point!("offer.linked");
        self.log(Level::Info, format_args!("upgraded, on {provider}"));
        Ok(())
    }

    /// Offers our ring to the peer, if nothing can be waiting where the ring could not wake it.
    /// `rearmed` is a one-shot epoll registration that the program is arming at this moment.
    #[cold]
    pub fn try_offer(&mut self, rearmed: Option<usize>) {
        if !matches!(&self.path, Path::Rings(link) if link.is_offer_pending()) {
            return;
        }
        let hindrance = self.offer(rearmed).err();
        let Some(link) = self.link_mut() else { return };
        let receiver = &mut link.receiver;
        let has_changed = std::mem::replace(&mut receiver.hindrance, hindrance) != hindrance;
        receiver.failed_offers = receiver.failed_offers.saturating_add(1);
        if let (Some(hindrance), OFFERS_BEFORE_LOGGING) = (hindrance, receiver.failed_offers) {
            let message = format_args!("input is still on TCP, because {hindrance}");
            self.log(Level::Info, message);
        }
        if has_changed {
            self.publish_stats();
        }
    }

    /// If the ring can never be offered, the connection falls back instead.
    fn offer(&mut self, rearmed: Option<usize>) -> Result<(), Hindrance> {
        if self.calls.kernel_readers > 0 {
            return Err(Hindrance::KernelWaiter);
        }
        self.host.claim_waits(rearmed)?;
        let is_counted = self.verify_read_count();
        rsocket_sys::fault_point!("offer.input_claimed");
        if !is_counted.inspect_err(|_| self.host.release_waits())? {
            self.fall_back(Reason::UnseenCalls);
        } else if self.host.adopt_registrations(self.doorbell()).is_err() {
            self.fall_back(Reason::NO_REGISTRATIONS);
        } else if let Path::Rings(link) = &mut self.path {
            link.overrides.force_oob_inline(self.host.socket());
            link.stream.offer(self.counters.tcp_read);
        }
        self.host.notify_sets(PollFlags::empty());
        Ok(())
    }

    /// Whether our count of bytes read agrees with the kernel's. A stale count is first replaced.
    fn verify_read_count(&mut self) -> Result<bool, Hindrance> {
        let Ok(bounds) = self.host.socket().read_so_far() else {
            return Ok(false);
        };
        let (bounds, counters) = (bounds.ok_or(Hindrance::TooLate)?, &mut self.counters);
        if counters.is_read_count_stale {
            if bounds.start() != bounds.end() {
                return Err(Hindrance::Uncounted);
            }
            (counters.tcp_read, counters.is_read_count_stale) = (*bounds.start(), false);
        }
        Ok(bounds.contains(&counters.tcp_read))
    }

    /// Starts a run of ring bytes, if the peer has room and the count of TCP bytes is certain.
    #[cold]
    pub(super) fn try_mark(&mut self) {
        let is_due = |link: &Link| link.stream.outbound().needs_mark() && link.stream.room() > 0;
        if self.calls.kernel_writers > 0 || !self.link_is(is_due) {
            return;
        }
        if self.can_never_upgrade() {
            return self.leave_rings();
        }
        let (socket, counters) = (self.host.socket(), &mut self.counters);
        let Ok(written) = socket.written() else {
            return self.fall_back(Reason::UnseenCalls);
        };
        if counters.is_write_count_stale || written != counters.tcp_written {
            let Some(used) = socket.sequence_used() else {
                return;
            };
            // The end that connected has used a sequence number for its SYN.
            let written = written.min(used.saturating_sub(u64::from(!self.was_accepted)));
            let was_stale = std::mem::take(&mut counters.is_write_count_stale);
            if !was_stale && written != counters.tcp_written {
                return self.fall_back(Reason::UnseenCalls);
            }
            counters.tcp_written = written;
        }
        let counted = counters.tcp_written;
        let Some(link) = self.link_mut() else { return };
        // The reader cannot pass the mark while the kernel holds bytes back for more to come.
        socket.push();
        rsocket_sys::fault_point!("mark.counted");
        link.sender.has_marked = true;
        link.stream.mark(counted);
        rsocket_sys::fault_point!("mark.sent");
    }

    /// Takes in what the peer has sent, and acts on any control message.
    #[inline(always)]
    pub fn poll_ring(&mut self) {
        let Some(link) = self.link_mut() else { return };
        link.stream.poll();
        if link.has_control_work() {
            self.do_control_work();
        }
    }

    #[inline(never)]
    fn do_control_work(&mut self) {
        if self.link_is(|link| link.stream.inbound().has_urgent()) {
            return self.fall_back(Reason::URGENT_DATA);
        }
        let Path::Rings(link) = &mut self.path else {
            return self.continue_leaving();
        };
        if link.sender.has_faulted {
            return self.start_fall_back(Reason::Interrupted("wrote from a truncated file"));
        }
        if link.stream.is_over() {
            let shortage = link.stream.take_buffer_error();
            return self.start_fall_back(shortage.map_or(Reason::PeerLeft, Reason::from));
        }
        if link.has_peer_ring_grown()
            && let Err(reason) = link.reserve_for_peer_ring::<H>()
        {
            return self.shed_rings(reason);
        }
        if link.stream.inbound().wants_large_ring() {
            if !Growth::is_worth_trying(&link.stream) {
                link.growth.refuse(&mut link.stream);
            } else if let Err(reason) = link.grow::<H>() {
                return self.refuse_growth(reason);
            } else {
                Growth::note_grown(&link.stream);
            }
        }
        // Marking before there is anything to send spares the peer asking TCP about an idle direction.
        if !link.sender.has_marked && link.stream.room() > 0 {
            self.try_mark();
        }
    }

    /// Deals with a reader that cannot have the large ring that its traffic calls for.
    #[cold]
    fn refuse_growth(&mut self, reason: Reason) {
        let Some(link) = self.link_mut() else { return };
        if link.stream.is_on_nic() {
            // Each spill would cost a round trip.
            link.growth.declare_lost();
            self.shed_rings(reason);
        } else if link.growth.refuse(&mut link.stream) {
            let message = format_args!("large writes come by TCP, because {reason}");
            self.log(Level::Warn, message);
        }
    }
}
