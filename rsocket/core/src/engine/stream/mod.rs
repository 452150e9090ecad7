//! A connected stream.

mod ending;
mod in_place;
mod large_rings;
mod mapped;
mod reading;
mod timing;
mod watching;

pub use mapped::MapError;
use rsocket_cm::Id;
use rsocket_verbs::{Completion, CompletionKind, Failure, PostError, RemoteAddress};

use super::control::Report;
use super::poster::Poster;
use super::resources::Resources;
use super::{Error, Fault, Plan};
use crate::engine::wait::flood::Flood;
use crate::protocol::{
    Dialect, Endpoint, Gather, Grant, Hello, Inbound, Message, Outbound, Refused, Transport,
};

/// After any call, [`Self::is_over`] says whether the rings can still be used. What had arrived
/// stays readable in every case.
pub struct Stream {
    endpoint: Endpoint,
    /// `None` if this end's plan has no mappings.
    mapped: Option<Box<mapped::Mapped>>,
    resources: Resources,
    id: Id,
    peer_words: RemoteAddress,
    over: bool,
    fault: Option<Fault>,
    /// Why the send buffer could not grow, which ended the stream.
    shortage: Option<Box<Error>>,
    /// The peer is known to have had a message of ours, so it will notice if data goes missing.
    is_heard: bool,
    /// A message of the peer's has come. Until then, it has sent no data.
    has_heard: bool,
    /// Receives that have been used and not replaced. Those of data are replaced with their credits.
    used_receives: u32,
    /// Reads of the peer's report that have not completed, and what the last one brought.
    reads: u32,
    report: Option<Report>,
    ending: ending::Ending,
    alarm: watching::Alarm,
    flood: Flood,
    peer_ring: large_rings::PeerRing,
}

impl Stream {
    pub(super) fn new(id: Id, resources: Resources, endpoint: Endpoint, peer: &Hello) -> Box<Self> {
        let is_native = endpoint.inbound.dialect() == Dialect::Native;
        let mut stream = Box::new(Self {
            is_heard: is_native || resources.poster.card.is_none(),
            endpoint,
            mapped: mapped::Mapped::new(&resources.plan, peer),
            resources,
            id,
            peer_words: peer.words(),
            over: false,
            fault: None,
            shortage: None,
            has_heard: false,
            used_receives: 0,
            reads: 0,
            report: None,
            ending: ending::Ending::default(),
            alarm: watching::Alarm::default(),
            flood: Flood::default(),
            peer_ring: large_rings::PeerRing::default(),
        });
        stream.grant();
        stream
    }

    /// The handshake has taken a message of the peer's, which may therefore send data.
    pub(super) fn note_heard(&mut self) {
        self.has_heard = true;
    }

    /// Beside TCP, this comes first. Until then the stream can be dropped with no harm to the peer.
    pub fn greet(&mut self, is_shut: bool) {
        if is_shut {
            self.shutdown();
        } else if self.is_on_nic() {
            let greeting = Some(Message::KeepAlive);
            self.write(|_, poster| poster.write(RemoteAddress::default(), &[], greeting));
        }
    }

    #[inline]
    pub fn inbound(&self) -> &Inbound {
        &self.endpoint.inbound
    }

    #[inline]
    pub fn outbound(&self) -> &Outbound {
        &self.endpoint.outbound
    }

    pub fn id(&self) -> &Id {
        &self.id
    }

    pub fn provider(&self) -> &'static str {
        self.resources.domain.device().attributes().provider
    }

    /// Whether its device works in its own time, so that a write lands after its post has returned.
    #[inline]
    pub fn is_on_nic(&self) -> bool {
        self.resources.poster.card.is_some()
    }

    /// One of the ends has left the rings, or there was a fault.
    #[inline]
    pub fn is_over(&self) -> bool {
        self.over
    }

    pub fn is_device_lost(&self) -> bool {
        self.resources.domain.device().is_lost()
    }

    pub fn fault(&self) -> Option<Fault> {
        self.fault
    }

    pub fn take_shortage(&mut self) -> Option<Error> {
        self.shortage.take().map(|error| *error)
    }

    /// Whether the peer has offered its ring, and we may still use it.
    #[inline]
    pub fn may_send(&self) -> bool {
        self.is_heard && self.outbound().is_granted() && self.outbound().is_open()
    }

    /// With the credits that the device has allowed.
    pub fn plan(&self) -> &Plan {
        &self.resources.plan
    }

    /// How much the next message can carry.
    #[inline]
    pub fn room(&self) -> usize {
        if !self.is_heard {
            return 0;
        }
        self.outbound().room().min(self.resources.poster.room())
    }

    /// Takes in what the peer has sent, and grants what is due. Returns whether there was anything.
    /// The work is bounded, because receives are posted again only at the end.
    #[inline(never)]
    pub fn poll(&mut self) -> bool {
        let (mut has_news, mut has_data, mut was_all_data) = (false, false, true);
        while self.fault.is_none()
            && !self.ending.is_stopped
            && let Some(completion) = self.resources.queue.poll()
        {
            has_news = true;
            let is_data = match completion.outcome {
                Ok(CompletionKind::WriteArrived { immediate, .. }) => {
                    self.used_receives += 1;
                    self.endpoint.handle_if_data(immediate)
                }
                _ => Ok(false),
            };
            match is_data {
                Ok(true) => (self.has_heard, has_data) = (true, true),
                Ok(false) => {
                    was_all_data = false;
                    self.handle_other(completion);
                }
                Err(violation) => self.fail(violation.into()),
            }
        }
        if !has_news {
            return false;
        }
        rsocket_sys::fault_point!("receive.polled");
        self.alarm.note_completion();
        if has_data && self.is_on_nic() {
            self.note_arrival();
        }
        if !was_all_data {
            self.over |= self.endpoint.inbound.is_ended();
            self.make_room();
        }
        self.grant();
        if self.mapped.is_some() {
            self.tend_mappings();
        }
        true
    }

    #[inline(never)]
    fn handle_other(&mut self, completion: Completion) {
        if let Err(fault) = self.handle(completion) {
            self.fail(fault);
        }
    }

    fn handle(&mut self, completion: Completion) -> Result<(), Fault> {
        let Poster { card, control, .. } = &mut self.resources.poster;
        match (completion.outcome?, card) {
            (CompletionKind::WriteArrived { bytes, immediate }, card) => {
                let read_slot = |index| {
                    let slot = control.slot(index);
                    (self.peer_ring).note_window(Grant::from_slot(slot), card.is_some());
                    slot
                };
                if let Some(message) = self.endpoint.handle(immediate, bytes, read_slot)? {
                    self.handle_mapped(message)?;
                }
                self.has_heard = true;
                Ok(())
            }
            (kind @ (CompletionKind::Written | CompletionKind::Read), Some(card)) => {
                card.complete(completion.id);
                self.is_heard = true;
                if kind == CompletionKind::Read {
                    self.reads = self.reads.saturating_sub(1);
                    self.report = (self.reads == 0).then(|| control.peer_report());
                }
                Ok(())
            }
            _ => Err(Failure::BadResponse.into()),
        }
    }

    /// Replaces the receives that were used, and keeps the send buffer up with the peer's windows.
    #[inline(never)]
    fn make_room(&mut self) {
        let receives = std::mem::take(&mut self.used_receives);
        if receives == 0 || self.over {
            return;
        }
        let Resources { poster, domain, .. } = &mut self.resources;
        if let Some(card) = &mut poster.card
            && card.outbox.is_too_small_for(self.endpoint.outbound.room())
            && let Err(error) = card.outbox.grow(domain)
        {
            (self.over, self.shortage) = (true, Some(Box::new(error.into())));
        }
        if let Err(error) = poster.pair.post_empty_receives(receives) {
            self.fail(error.into());
        }
    }

    #[cold]
    fn fail(&mut self, fault: Fault) {
        self.over = true;
        self.fault.get_or_insert(fault);
    }

    /// Runs a step of the protocol that writes, unless the stream is over.
    #[inline(always)]
    fn write<T: Default>(
        &mut self,
        step: impl FnOnce(&mut Endpoint, &mut Poster) -> Result<T, Refused>,
    ) -> T {
        if self.over {
            return T::default();
        }
        step(&mut self.endpoint, &mut self.resources.poster).unwrap_or_else(|Refused| {
            self.explain_refusal();
            T::default()
        })
    }

    #[cold]
    fn explain_refusal(&mut self) {
        self.over = true;
        self.poll();
        match self.resources.poster.refusal {
            Some(PostError::Frozen) | None => {}
            Some(error) => self.fail(error.into()),
        }
    }

    #[inline(always)]
    fn grant(&mut self) {
        if self.inbound().is_grant_due() {
            self.send_grants();
        }
    }

    #[inline(never)]
    fn send_grants(&mut self) {
        self.make_room();
        self.write(|endpoint, poster| endpoint.inbound.grant(poster));
    }

    /// See [`Inbound::offer`].
    pub fn offer(&mut self, tcp_read: u64) {
        self.endpoint.inbound.offer(tcp_read);
        self.grant();
    }

    /// See [`Inbound::refuse_bulk`].
    pub fn refuse_bulk(&mut self) {
        self.endpoint.inbound.refuse_bulk();
    }

    /// See [`Inbound::go_bulk`].
    pub fn go_bulk(&mut self) -> Result<(), Error> {
        let bytes = self.inbound().geometry().large_bytes();
        let start = self.resources.add_large_blocks(bytes)?;
        rsocket_sys::fault_point!("receive.ring_grown");
        self.endpoint.inbound.go_bulk(start);
        self.grant();
        Ok(())
    }

    /// See [`Outbound::send`]. Returns zero if there is no room or the stream is over.
    #[inline(never)]
    pub fn send(&mut self, data: &mut Gather<'_>) -> usize {
        let sent = self.write(|endpoint, poster| endpoint.outbound.send(data, poster));
        rsocket_sys::fault_point!("send.committed");
        sent
    }

    /// See [`Outbound::send_up_to`]. It is for shared memory alone.
    pub fn send_up_to(&mut self, most: usize, data: &mut Gather<'_>) -> usize {
        self.write(|endpoint, poster| endpoint.outbound.send_up_to(most, data, poster))
    }

    /// See [`Outbound::send_short`].
    #[inline(always)]
    pub fn send_short(&mut self, bytes: &[u8]) -> bool {
        let is_sent = self.is_heard
            && self.write(|endpoint, poster| endpoint.outbound.send_short(bytes, poster));
        if is_sent {
            rsocket_sys::fault_point!("send.committed");
        }
        is_sent
    }

    /// See [`Outbound::mark`]. It needs [`Self::room`].
    pub fn mark(&mut self, tcp_bytes: u64) {
        if self.is_heard {
            self.write(|endpoint, poster| endpoint.outbound.mark(tcp_bytes, poster));
        }
    }

    /// See [`Outbound::spill`]. No byte may go to TCP until [`Self::has_landed`].
    pub fn spill(&mut self) {
        self.announce(Outbound::spill);
    }

    /// See [`Outbound::urgent`].
    pub fn announce_urgent(&mut self, offset: u64) {
        self.announce(|outbound, poster| outbound.urgent(offset, poster));
    }

    /// See [`Outbound::detour`] and [`Self::spill`].
    pub fn detour(&mut self) {
        self.announce(Outbound::detour);
    }

    /// FIN may not go until [`Self::has_landed`].
    pub fn shutdown(&mut self) {
        self.announce(Outbound::shutdown);
    }
}
