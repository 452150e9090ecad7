//! Leaving the rings, with no help from the peer.

use std::os::fd::AsRawFd;

use rustix::event::PollFlags;

use super::leftover::Leftover;
use super::link::Link;
use super::search::Search;
use super::{Path, State};
use crate::fd::tags;
use crate::runtime::log::Level;
use crate::runtime::process;
use crate::stats::reason::Reason;
use crate::sys::sleep::glance_at;
use crate::sys::tcp;
use crate::{epoll, service};

impl State {
    /// Records why the connection is on TCP. A final reason is never replaced.
    pub(super) fn explain(&mut self, reason: Reason) {
        if reason.is_inherited() {
            self.legacy.take_if(|legacy| !legacy.is_final());
            self.legacy.get_or_insert_with(|| reason.clone());
        }
        if self.reason.is_final() || self.reason == reason {
            return;
        }
        // Each new try starts without an answer, which says less than the last one's refusal.
        if reason == Reason::NoAnswer && matches!(self.reason, Reason::Distrust(_)) {
            return;
        }
        let level = match reason {
            Reason::Fault(_) | Reason::Cut => Level::Error,
            Reason::Failed(_)
            | Reason::Budget(_)
            | Reason::NoNetlink(_)
            | Reason::UnmappedUser
            | Reason::OtherRelease(_)
            | Reason::Sandbox(_)
            | Reason::KeyFile(_)
            | Reason::Distrust(_)
            | Reason::NoLocks(_) => Level::Warn,
            // It is said at each upgrade's first step, and again at the close if it stays true.
            Reason::NoAnswer | Reason::Scanning => Level::Debug,
            _ if self.addresses.is_some() => Level::Info,
            _ => Level::Debug,
        };
        self.log(level, format_args!("on TCP, because {reason}"));
        self.reason = reason;
        self.show();
    }

    /// Puts the connection on TCP. Bytes that have arrived on the ring are still read first. On a
    /// card this waits for the peer's, which [`Self::start_hand_back`] does not.
    #[cold]
    pub fn hand_back(&mut self, reason: Reason) {
        let fd = self.fd();
        if let Path::Native(native) = &self.path {
            if reason == Reason::StandardStream {
                native.note_use(fd);
            }
            return self.log(
                Level::Warn,
                format_args!("native mode has no TCP to go back to, though {reason}"),
            );
        }
        let is_open =
            matches!(&self.path, Path::Tcp(search) if search.is_open()) || self.link().is_some();
        if is_open && !process::owns_memory() {
            // A `vfork` child must not close its parent's descriptors. Stopping wakes the parent,
            // which does the rest.
            match self.link() {
                Some(link) if link.stream.is_on_nic() => {
                    link.is_evicted = true;
                    self.nudge_service();
                }
                Some(link) => _ = link.stop(),
                None => {}
            }
            return self.explain(reason);
        }
        if let Path::Tcp(search) = &mut self.path {
            search.pause();
        }
        self.retire(false);
        self.warn_holders(&reason);
        self.explain(reason);
    }

    /// Closes every descriptor of ours that the connection holds. A card's go a round trip later.
    pub fn give_way(&mut self) {
        match &mut self.path {
            Path::Tcp(search) => search.pause(),
            Path::Rings(_) => self.start_hand_back(crate::descriptors::room::SHORTAGE),
            Path::Draining(_) | Path::Native(_) => {}
        }
    }

    /// Drops the rings, keeping what is unread. If the stream cannot be whole, or `reset` says so,
    /// the connection is reset; as after a real reset, what had arrived can still be read.
    pub(super) fn retire(&mut self, reset: bool) {
        let fd = self.fd();
        let Some(link) = self.link() else { return };
        let (is_whole, was_leaving) = (link.stop(), link.is_leaving());
        let mut leftover = Box::new(Leftover::new(&link.stream, link.short_upgrades()));
        link.pass_on_oob_inline(fd, &mut leftover);
        let fault = link.stream.fault().map(Reason::Fault);
        if reset || !is_whole {
            // A reader that is in the kernel has no way to what we would take from there.
            if link.stream.inbound().is_offering() {
                leftover.absorb(fd);
            }
            let lacks_input = link.stream.is_on_nic() && link.stream.may_lack_input();
            tcp::reset(fd);
            self.owes_reset =
                lacks_input && !glance_at(fd, PollFlags::empty()).contains(PollFlags::ERR);
        }
        self.send_owed_fin();
        if let Path::Rings(mut link) = std::mem::replace(&mut self.path, Path::Draining(leftover)) {
            link.stream.disconnect();
            self.counters.ring_received += link.stream.inbound().received();
            self.counters.ring_sent += link.stream.outbound().sent();
            self.history.add(&link);
            if link.stream.is_on_nic() {
                self.nudge_service();
            }
            self.bury(link);
        }
        if let Some(reason) = fault.or((!is_whole).then_some(Reason::Cut)) {
            if was_leaving && self.reason.is_final() {
                self.log(Level::Error, format_args!("on TCP, because {reason}"));
            }
            self.explain(reason);
        }
        rsocket_sys::fault_point!("hand_back.rings_dropped");
        self.show();
        self.reset_on_close_if_unread();
        self.finish_draining();
        if was_leaving {
            // A write may have been refused meanwhile.
            epoll::note_events(&mut self.watches, PollFlags::OUT);
        }
        epoll::notify_all(&mut self.watches);
        rsocket_sys::fault_point!("hand_back.done");
    }

    /// Drops rings once they have stopped, which native ones may not have yet. A card takes back the
    /// event that wakes their sleepers when its queue is destroyed, so the last of those does it.
    pub(super) fn bury(&mut self, link: Box<Link>) {
        let doorbell = link.doorbell().map(|doorbell| doorbell.as_raw_fd());
        self.watches
            .iter()
            .for_each(|watch| watch.forget_doorbell(doorbell));
        match (link.stream.is_on_nic(), link.sleepers) {
            (false, 0) => {}
            (false, _) => _ = doorbell.inspect(|&fd| tags::set(fd, tags::PRIVATE | tags::CLOSING)),
            (true, 0) if link.stream.is_stopped() => service::dispose(link),
            (true, _) => self.buried.push(link),
        }
    }

    /// Returns wholly to the kernel once nothing is left over.
    pub fn finish_draining(&mut self) {
        if let Path::Draining(leftover) = &mut self.path
            && leftover.is_spent()
        {
            let search = Search::new(leftover.upgrades);
            self.restore_linger();
            self.restore_oob_inline();
            self.path = Path::Tcp(search);
            self.clear_ring_tags();
        }
        if !self.reads_ring() {
            self.watches.retain_mut(|watch| watch.return_to_kernel());
        }
    }

    /// Bytes that only we can deliver, of a connection that the kernel could go on with.
    pub fn unread(&mut self) -> usize {
        match &mut self.path {
            Path::Tcp(_) | Path::Native(_) => 0,
            Path::Rings(link) => link.stream.inbound().unread(),
            Path::Draining(leftover) => leftover.unread(),
        }
    }

    /// Other threads and later destructors may go on reading, so nothing is dropped.
    pub fn prepare_to_exit(&mut self) {
        if self.any_link().is_some() {
            self.log_ending("open at exit");
        }
        self.stop_showing();
        let fd = self.fd();
        self.with_native(|native| native.exit(fd));
        if self.link().is_some_and(|link| !link.stop()) {
            self.retire(true);
        }
        match &mut self.path {
            Path::Rings(_) => self.reason = Reason::Closed,
            Path::Tcp(search) if search.is_away() => search.pause(),
            _ => {}
        }
        if self.link().is_some() {
            self.reset_on_close_if_unread();
        }
        rsocket_sys::fault_point!("exit.prepared");
    }

    pub(super) fn discard(&mut self) {
        if let Path::Draining(leftover) = &mut self.path {
            leftover.discard();
        }
        self.finish_draining();
    }

    pub(super) fn abandon(&mut self, cause: &str) {
        let unread = self.unread();
        self.log(
            Level::Error,
            format_args!("reset with {unread} bytes unread, because {cause}"),
        );
        tcp::reset(self.fd());
        self.discard();
    }
}
