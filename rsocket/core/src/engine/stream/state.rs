//! The state of a [`Stream`], and the loop that polls its completion queue. The sibling files add the calls
//! for sending, receiving, sleeping and closing, which all build on this one.

use std::ops::Range;

use rsocket_cm::Id;
use rsocket_sys::clock;
use rsocket_verbs::{Completion, CompletionKind, Failure, PostError, RemoteAddress};

use super::mapped::MappedRegions;
use crate::engine::control::Report;
use crate::engine::error::{Error, Fault};
use crate::engine::resources::{Resources, StreamParams};
use crate::engine::send_queue::Position;
use crate::engine::transport::QpTransport;
use crate::engine::wait::pacing::PollPacer;
use crate::protocol::{
    Dialect, Endpoint, Geometry, Grant, Hello, Inbound, Outbound, Refused, Violation, Written,
};

/// One end of a connected stream.
///
/// No call sleeps. After any call, [`Self::is_over`] says whether the rings can still be used. What
/// had arrived stays readable in every case.
pub struct Stream {
    pub(super) endpoint: Endpoint,
    /// `None` if this end has no table of mappings.
    pub(super) mapped: Option<Box<MappedRegions>>,
    pub(super) resources: Resources,
    pub(super) id: Id,
    /// The address of the peer's control words.
    pub(super) peer_control: RemoteAddress,
    pub(super) over: bool,
    pub(super) fault: Option<Fault>,
    /// Why the send buffer could not grow, which ended the stream.
    buffer_error: Option<Box<Error>>,
    /// The peer is known to have received a message of ours, so it will notice if data goes missing.
    /// No data is sent before that.
    pub(super) is_acked_by_peer: bool,
    /// A message of the peer's has arrived. Until then, the peer has sent no data.
    pub(super) has_received: bool,
    /// Receives that have been used and not replaced. Those of data are replaced with their credits.
    used_receives: u32,
    /// RDMA reads of the peer's report that have not completed, and what the last one brought.
    pub(super) reads: u32,
    pub(super) report: Option<Report>,
    pub(super) closing: CloseState,
    pub(super) doorbell: DoorbellState,
    pub(super) pacer: PollPacer,
    pub(super) peer_ring: PeerRing,
}

/// The last message of the closing exchange that this end has sent, on a NIC.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum CloseStep {
    #[default]
    Nothing,
    Close,
    AllReceived,
}

/// How far a stream has come in stopping.
#[derive(Default)]
pub(super) struct CloseState {
    pub(super) is_stopped: bool,
    /// The connection manager has reported that the peer has gone.
    pub(super) is_disconnected: bool,
    pub(super) sent: CloseStep,
    /// On a NIC, the position of the last spill, shutdown or close message, until it is acknowledged.
    pub(super) unacked_control: Option<Position>,
}

/// The state of the completion channel. On a NIC, arming and draining it cost system calls, so
/// needless ones are skipped.
#[derive(Default)]
pub(super) struct DoorbellState {
    pub(super) is_armed: bool,
    /// An upper bound on the number of events in the channel.
    pub(super) pending_events: u32,
    /// Something has completed since the last [`Stream::ping_if_idle`].
    pub(super) has_recent_completion: bool,
}

impl Stream {
    pub(in crate::engine) fn new(
        id: Id,
        resources: Resources,
        endpoint: Endpoint,
        peer: &Hello,
    ) -> Box<Self> {
        let is_native = endpoint.inbound.dialect() == Dialect::Native;
        let mut stream = Box::new(Self {
            is_acked_by_peer: is_native || resources.transport.nic.is_none(),
            endpoint,
            mapped: MappedRegions::new(&resources.params, peer),
            resources,
            id,
            peer_control: peer.control_words(),
            over: false,
            fault: None,
            buffer_error: None,
            has_received: false,
            used_receives: 0,
            reads: 0,
            report: None,
            closing: CloseState::default(),
            doorbell: DoorbellState::default(),
            pacer: PollPacer::default(),
            peer_ring: PeerRing::default(),
        });
        stream.grant();
        stream
    }

    /// Records that the handshake has consumed a message of the peer's, which may therefore send data.
    pub(in crate::engine) fn note_received(&mut self) {
        self.has_received = true;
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

    /// Whether the device is asynchronous, so that a write arrives after its post has returned.
    #[inline]
    pub fn is_on_nic(&self) -> bool {
        self.resources.transport.nic.is_some()
    }

    /// Whether either end has left the rings, or there was a fault.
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

    /// The failure to grow the send buffer, if that is what ended the stream.
    pub fn take_buffer_error(&mut self) -> Option<Error> {
        self.buffer_error.take().map(|error| *error)
    }

    /// The stream's sizes, with the credits that the device has allowed.
    pub fn params(&self) -> &StreamParams {
        &self.resources.params
    }

    /// Handles completions, and grants what is due. Returns whether there were any. The work is
    /// bounded, because receives are posted again only at the end.
    #[inline(never)]
    pub fn poll(&mut self) -> bool {
        let (mut has_completions, mut has_data, mut was_all_data) = (false, false, true);
        while self.fault.is_none()
            && !self.closing.is_stopped
            && let Some(completion) = self.resources.queue.poll()
        {
            has_completions = true;
            let is_data = match completion.outcome {
                Ok(CompletionKind::WriteArrived { immediate, .. }) => {
                    self.used_receives += 1;
                    self.endpoint.handle_if_data(immediate)
                }
                _ => Ok(false),
            };
            match is_data {
                Ok(true) => (self.has_received, has_data) = (true, true),
                Ok(false) => {
                    was_all_data = false;
                    if let Err(fault) = self.handle_other(completion) {
                        self.fail(fault);
                    }
                }
                Err(violation) => self.fail(violation.into()),
            }
        }
        if !has_completions {
            return false;
        }
        rsocket_sys::fault_point!("receive.polled");
        (self.doorbell.is_armed, self.doorbell.has_recent_completion) = (false, true);
        if has_data && self.is_on_nic() {
            self.note_arrival();
        }
        if !was_all_data {
            self.over |= self.endpoint.inbound.is_ended();
            self.replenish();
        }
        self.grant();
        if self.mapped.is_some() {
            self.sync_mappings();
        }
        true
    }

    #[inline(never)]
    fn note_arrival(&self) {
        (self.resources.transport.control).set_arrival(clock::last_tick());
    }

    /// Runs [`MappedRegions::sync`], unless the stream is over.
    #[inline(never)]
    pub(super) fn sync_mappings(&mut self) {
        if let Some(mapped) = self.mapped.as_mut().filter(|_| !self.over) {
            let synced = mapped.sync(&mut self.endpoint.outbound, &mut self.resources.transport);
            self.unless_refused(synced);
        }
    }

    /// Handles a completion that is not of data.
    #[inline(never)]
    fn handle_other(&mut self, completion: Completion) -> Result<(), Fault> {
        let QpTransport { nic, control, .. } = &mut self.resources.transport;
        match (completion.outcome?, nic) {
            (CompletionKind::WriteArrived { bytes, immediate }, nic) => {
                let read_slot = |index| {
                    let slot = control.slot(index);
                    (self.peer_ring).note_window(Grant::from_slot(slot), nic.is_some());
                    slot
                };
                if let Some(message) = self.endpoint.handle(immediate, bytes, read_slot)? {
                    let mapped = self.mapped.as_mut().ok_or(Violation::OutOfTurn(message))?;
                    mapped.handle(message, &mut self.endpoint.inbound, control)?;
                }
                self.has_received = true;
                Ok(())
            }
            (kind @ (CompletionKind::Written | CompletionKind::Read), Some(nic)) => {
                nic.complete(completion.id);
                self.is_acked_by_peer = true;
                if kind == CompletionKind::Read {
                    self.reads = self.reads.saturating_sub(1);
                    self.report = (self.reads == 0).then(|| control.peer_report());
                }
                Ok(())
            }
            _ => Err(Failure::BadResponse.into()),
        }
    }

    /// Replaces the receives that were used, and grows a NIC's send buffer to suit the peer's windows.
    #[inline(never)]
    fn replenish(&mut self) {
        let receives = std::mem::take(&mut self.used_receives);
        if receives == 0 || self.over {
            return;
        }
        let (transport, domain) = (&mut self.resources.transport, &self.resources.domain);
        if let Some(nic) = &mut transport.nic
            && nic.is_too_small_for(self.endpoint.outbound.room())
            && let Err(error) = nic.grow(domain)
        {
            (self.over, self.buffer_error) = (true, Some(Box::new(error.into())));
        }
        if let Err(error) = transport.pair.post_empty_receives(receives) {
            self.fail(error.into());
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, fault: Fault) {
        self.over = true;
        self.fault.get_or_insert(fault);
    }

    /// Runs a step of the protocol that writes, unless the stream is over.
    #[inline(always)]
    pub(super) fn write<T: Default>(
        &mut self,
        step: impl FnOnce(&mut Endpoint, &mut QpTransport) -> Written<T>,
    ) -> T {
        if self.over {
            return T::default();
        }
        let written = step(&mut self.endpoint, &mut self.resources.transport);
        self.unless_refused(written)
    }

    #[inline(always)]
    pub(super) fn unless_refused<T: Default>(&mut self, written: Written<T>) -> T {
        written.unwrap_or_else(|Refused| {
            self.handle_refusal();
            T::default()
        })
    }

    /// Ends the stream after a write was refused, and records any fault behind that.
    #[cold]
    pub(super) fn handle_refusal(&mut self) {
        self.over = true;
        self.poll();
        match self.resources.transport.refusal {
            Some(PostError::Frozen) | None => {}
            Some(error) => self.fail(error.into()),
        }
    }

    #[inline(always)]
    pub(super) fn grant(&mut self) {
        if self.inbound().is_grant_due() {
            self.send_grants();
        }
    }

    #[inline(never)]
    fn send_grants(&mut self) {
        self.replenish();
        self.write(|endpoint, transport| endpoint.inbound.grant(transport));
    }
}

/// On shared memory an address is an offset in the peer's memfd, and its small ring ends before this.
const SMALL_RING_END: u64 = 16 << 10;

/// The span of the windows that the peer has granted outside its small ring, so that the sender can
/// budget for those pages and free them. On shared memory each page is charged to the end that touches
/// it first, which is the sender, and lasts until both ends have unmapped it unless one frees it.
#[derive(Default)]
pub struct PeerRing {
    pub key: u32,
    pub span: Range<u64>,
}

impl PeerRing {
    pub fn note_window(&mut self, Grant { start, len }: Grant, is_on_nic: bool) {
        let end = start.address.saturating_add(len.into());
        // Small windows that move on through the peer's memory cost as many pages as large ones.
        if len as usize > Geometry::DEFAULT.small_bytes() || !is_on_nic && end > SMALL_RING_END {
            if self.span.is_empty() {
                (self.key, self.span) = (start.key, start.address..end);
            }
            self.span = self.span.start.min(start.address)..self.span.end.max(end);
        }
    }
}
