//! The steps that move each direction of a connection onto its ring: link, offer and mark.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use rsocket_core::config::settings::Upgrade;

use super::link::Link;
use super::search::{Outcome, Subject};
use super::{Path, Socket, State};
use crate::descriptors::room;
use crate::fd::{Handle, tags};
use crate::runtime::config;
use crate::runtime::log::Level;
use crate::service::Key;
use crate::stats::reason::{Hindrance, Reason};
use crate::sys::{self, sandbox, tcp};
use crate::{coverage, epoll};

/// Most hindrances pass within a few calls. One that lasts this many is worth a message.
const LASTING: u32 = 256;
/// Each may have cost a new process, which is more than the rings would save.
const MOST_RELAYED_MARKS: u8 = 4;

impl State {
    /// Moves the upgrade on, at the start of a read or write.
    #[inline(always)]
    pub(super) fn advance(&mut self, socket: &Handle<Socket>) {
        self.reset_if_stranded();
        if let Path::Tcp(search) = &mut self.path {
            let is_due = search.is_due();
            self.note_use(is_due);
            if is_due && !self.reason.is_final() {
                self.search(socket);
            }
        }
        // A sender that never reads must poll here too, to learn of its peer's offer.
        if self.link().is_some() && !(self.reads_ring() && self.writes_ring()) {
            self.try_offer(socket, None);
            self.poll_ring();
        }
    }

    /// With `RSOCKET_UPGRADE=eager`, also moves it on as a call ends.
    #[inline]
    pub fn hurry(&mut self, socket: &Handle<Socket>) {
        if config::settings().upgrade == Upgrade::Eager && !self.is_closed() {
            self.advance(socket);
        }
    }

    /// Whether a long call should go in pieces, since a later one may find the connection on its rings.
    pub(super) fn is_hopeful(&self) -> bool {
        match &self.path {
            Path::Rings(_) => true,
            _ if self.reason.is_final() => false,
            _ if matches!(
                self.reason,
                Reason::PeerElsewhere | Reason::NoProvider | Reason::Option(_)
            ) =>
            {
                false
            }
            // Until the scan has passed, an inline call may have given its number to another file.
            Path::Tcp(search) => {
                !search.has_given_up() && sandbox::is_permissive() && tcp::is_tcp(self.fd())
            }
            Path::Draining(_) | Path::Native(_) => true,
        }
    }

    #[cold]
    fn search(&mut self, socket: &Handle<Socket>) {
        if let Some(reason) = self.fds.iter().find_map(|&fd| Reason::for_streams_on(fd)) {
            return self.hand_back(reason);
        }
        // The `setsockopt` that turns the option off changes the reason.
        if let (Reason::Option(_), Path::Tcp(search)) = (&self.reason, &mut self.path) {
            return search.put_off();
        }
        if let (true, Path::Tcp(search)) = (crate::runtime::stack::is_missing(), &mut self.path)
            && !sandbox::is_restricted()
        {
            search.put_off();
            return self.explain(Reason::Budget("address space for stacks"));
        }
        if let Path::Tcp(search) = &mut self.path
            && room::is_short()
        {
            search.put_off();
            return self.explain(room::SHORTAGE);
        }
        // Most calls during the scan must cost nothing, so this comes before the probes.
        let fd = self.fd();
        if let (Reason::Scanning, Path::Tcp(search)) = (&self.reason, &mut self.path)
            && !sandbox::is_deadly()
        {
            match coverage::check(fd, &mut search.scan_calls) {
                Ok(()) => self.search_again(),
                Err(reason) => return self.explain(reason),
            }
        }
        if !sandbox::is_permissive()
            && let Some(denial) = sandbox::probe()
        {
            return self.hand_back(Reason::Sandbox(denial));
        }
        if self.is_shared() {
            match self.regain(socket) {
                Ok(()) => self.search_again(),
                Err(reason) => {
                    if let Path::Tcp(search) = &mut self.path {
                        search.put_off();
                    }
                    return self.explain(reason);
                }
            }
        }
        if matches!(&self.path, Path::Tcp(search) if !search.is_open())
            && let Some(denial) = sandbox::probe()
        {
            return self.hand_back(Reason::Sandbox(denial));
        }
        if self.relaying.relayed_marks >= MOST_RELAYED_MARKS {
            return self.hand_back(Reason::Feature("ever-changing socket options"));
        }
        let Path::Tcp(search) = &mut self.path else {
            return;
        };
        let outcome = search.step(Subject {
            socket,
            fd,
            was_accepted: self.was_accepted,
            addresses: &mut self.addresses,
        });
        self.take_outcome(socket, outcome);
    }

    /// What kept the connection on TCP has passed.
    pub(super) fn search_again(&mut self) {
        if let Path::Tcp(search) = &mut self.path {
            search.resume();
        }
        self.reason = Reason::NotBusy;
        self.show();
    }

    /// False once the kernel's connection is over, when a new one may have its addresses.
    pub(super) fn is_connected(&self) -> bool {
        tcp::addresses(self.fd()).is_some_and(|now| self.addresses == Some(now))
    }

    /// Takes what the service thread has found, unless the errand has been called off.
    pub(super) fn end_errand(&mut self, socket: &Socket, key: Key, outcome: Outcome) {
        // A `vfork` child can give a reason, but cannot call the errand off.
        if let Path::Tcp(search) = &mut self.path
            && search.end_errand(key)
            && !self.reason.is_final()
            && !self.is_shared()
        {
            self.take_outcome(socket, outcome);
        }
    }

    fn take_outcome(&mut self, socket: &Socket, outcome: Outcome) {
        let (stream, mut ration, search) = match (outcome, &self.path) {
            (Outcome::Found(stream, ration), Path::Tcp(search)) => (stream, ration, search),
            (Outcome::Setback(reason), _) => return self.explain(reason),
            _ => return,
        };
        socket.has_upgraded.store(true, SeqCst);
        // With the fence in `expose_all`: either that sees the store, or this sees its reason.
        fence(SeqCst);
        if let Some(reason) = coverage::reason() {
            return self.explain(reason);
        }
        if stream.is_on_nic()
            && let Err(reason) = ration.add_nic_buffers()
        {
            return self.explain(reason);
        }
        if stream.is_on_nic()
            && let Err(errno) = self.call_service()
        {
            return self.explain(Reason::from_service(errno));
        }
        let provider = stream.provider();
        let mut link = Box::new(Link::new(stream, search.upgrades + 1, Some(ration)));
        if search.is_bulky() {
            // If the small ring proves too small, that is tried again and reported.
            let _ = link.go_bulk();
        }
        link.stream.greet(self.write_shut);
        // A peer that found us by our addresses is ours only if we still had them after hearing it.
        if !self.is_connected() {
            self.path = Path::Rings(link);
            return self.start_hand_back(Reason::PeerLeft);
        }
        self.relaying.inode = sys::inode(self.fd());
        (self.path, self.reason) = (Path::Rings(link), Reason::NotBusy);
        self.start_showing();
        rsocket_sys::fault_point!("offer.linked");
        self.log(Level::Info, format_args!("upgraded, on {provider}"));
    }

    /// Offers our ring to the peer, if nothing can be waiting where the ring could not wake it.
    /// `rearmed` is a one-shot registration that the program is arming at this moment.
    #[cold]
    pub fn try_offer(&mut self, socket: &Handle<Socket>, rearmed: Option<usize>) {
        if !self
            .link()
            .is_some_and(|link| link.is_offer_pending() && !link.is_leaving())
        {
            return;
        }
        let hindrance = self.offer(socket, rearmed).err();
        let Some(link) = self.link() else { return };
        let has_changed = std::mem::replace(&mut link.hindrance, hindrance) != hindrance;
        link.hindered = link.hindered.saturating_add(1);
        let hindered = link.hindered;
        if has_changed {
            self.show();
        }
        if let (Some(hindrance), LASTING) = (hindrance, hindered) {
            self.log(
                Level::Info,
                format_args!("input is still on TCP, because {hindrance}"),
            );
        }
    }

    /// Makes the socket's reads and waits ours, if nothing can be waiting where only the kernel wakes it.
    pub(super) fn claim_input(&mut self, rearmed: Option<usize>) -> Result<(), Hindrance> {
        if self.kernel_readers > 0 {
            return Err(Hindrance::KernelWaiter);
        }
        let live = || {
            self.watches
                .iter()
                .enumerate()
                .filter(|(_, watch)| watch.is_live())
        };
        if !live().all(|(index, watch)| watch.can_be_adopted(rearmed == Some(index))) {
            return Err(Hindrance::Registration);
        }
        if !self.fds.iter().all(|&fd| tags::try_set_ring(fd)) {
            self.clear_ring_tags();
            return Err(Hindrance::KernelWaiter);
        }
        self.watches.retain(|watch| watch.is_live());
        Ok(())
    }

    /// If the ring can never be offered, the connection is handed back instead.
    fn offer(&mut self, socket: &Handle<Socket>, rearmed: Option<usize>) -> Result<(), Hindrance> {
        self.claim_input(rearmed)?;
        let bounds = tcp::read_so_far(self.fd());
        if let (true, Ok(Some(bounds))) = (self.counters.lacks_reads, &bounds) {
            if bounds.start() != bounds.end() {
                self.clear_ring_tags();
                return Err(Hindrance::Uncounted);
            }
            (self.counters.tcp_read, self.counters.lacks_reads) = (*bounds.start(), false);
        }
        rsocket_sys::fault_point!("offer.input_claimed");
        let (tcp_read, doorbell) = (self.counters.tcp_read, self.doorbell());
        match bounds {
            Ok(None) => {
                self.clear_ring_tags();
                return Err(Hindrance::TooLate);
            }
            Ok(Some(bounds)) if bounds.contains(&tcp_read) => {
                match self
                    .watches
                    .iter_mut()
                    .try_for_each(|watch| watch.adopt(socket, doorbell))
                {
                    Ok(()) => {
                        let fd = self.fd();
                        if let Some(link) = self.link() {
                            link.force_oob_inline(fd);
                            link.stream.offer(tcp_read);
                        }
                    }
                    Err(_) => self.hand_back(Reason::NO_REGISTRATIONS),
                }
            }
            _ => self.hand_back(Reason::UnseenCalls),
        }
        epoll::notify_all(&mut self.watches);
        Ok(())
    }

    pub(super) fn clear_ring_tags(&self) {
        self.fds.iter().for_each(|&fd| tags::clear(fd, tags::RING));
    }

    /// Starts a run of ring data, if the peer has room and the count of TCP bytes is certain.
    #[cold]
    pub(super) fn try_mark(&mut self) {
        let is_due =
            |link: &mut Link| link.stream.outbound().needs_mark() && link.stream.room() > 0;
        if self.kernel_writers > 0 || !self.link().is_some_and(is_due) {
            return;
        }
        if self.reason.is_final() {
            return self.hand_back(self.reason.clone());
        }
        let (fd, counters) = (self.fd(), &mut self.counters);
        let Ok(written) = tcp::written(fd) else {
            return self.hand_back(Reason::UnseenCalls);
        };
        if counters.lacks_writes || written != counters.tcp_written {
            let Some(used) = tcp::sequence_used(fd) else {
                return;
            };
            let written = written.min(used.saturating_sub(u64::from(!self.was_accepted)));
            if !std::mem::take(&mut counters.lacks_writes) && written != counters.tcp_written {
                return self.hand_back(Reason::UnseenCalls);
            }
            counters.tcp_written = written;
        }
        let counted = counters.tcp_written;
        let Some(link) = self.link() else { return };
        // The reader cannot pass the mark while the kernel holds bytes back for more to come.
        tcp::push(fd);
        rsocket_sys::fault_point!("mark.counted");
        link.has_marked = true;
        link.stream.mark(counted);
        rsocket_sys::fault_point!("mark.sent");
    }

    /// Takes in what the peer has sent, and does what that calls for.
    #[inline(always)]
    pub(super) fn poll_ring(&mut self) {
        let Some(link) = self.link() else { return };
        link.stream.poll();
        if link.needs_attention() {
            self.attend();
        }
    }

    #[inline(never)]
    fn attend(&mut self) {
        let Some(link) = self.link() else { return };
        if link.stream.inbound().has_urgent() {
            return self.hand_back(Reason::URGENT_DATA);
        }
        if link.is_leaving() {
            return self.go_on_leaving();
        }
        if link.has_faulted {
            return self.start_hand_back(Reason::Interrupted("wrote from a truncated file"));
        }
        if link.stream.is_over() {
            let shortage = link.stream.take_shortage();
            return self.start_hand_back(shortage.map_or(Reason::PeerLeft, Reason::from));
        }
        if link.has_peer_ring_grown()
            && let Err(reason) = link.budget_for_peer_ring()
        {
            return self.shed(reason);
        }
        if link.stream.inbound().wants_bulk()
            && let Err(reason) = link.grow_or_defer()
        {
            return self.refuse_growth(reason);
        }
        // Marking before there is anything to send spares the peer asking TCP about an idle direction.
        if !link.has_marked && link.stream.room() > 0 {
            self.try_mark();
        }
    }
}
