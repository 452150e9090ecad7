//! Stopping a [`Stream`] for good, and knowing whether any byte was lost.
//!
//! On shared memory an end *freezes* its queue pair, after which the peer's sends fail. A NIC cannot
//! do that, and the peer's program may be asleep. On a NIC, therefore, an end that leaves sets the peer's
//! `FROZEN` control word, reads how many bytes the peer has promised, and waits until those have
//! arrived. It needs the peer's own answer only if the peer was in the middle of a send.

use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use rsocket_verbs::{Freeze, RemoteAddress, Transition};

use super::state::{CloseStep, Stream};
use crate::engine::control::FROZEN;
use crate::engine::error::Fault;
use crate::protocol::{Dialect, MAX_MESSAGE, Message, Transport};

/// A native stream reads nothing from TCP, so that count in its report holds this, or zero.
const CLEAN_ON_DEATH: u64 = 1;

impl Stream {
    /// Whether the last spill, shutdown or close message had been acknowledged at the last poll.
    #[inline]
    pub fn is_control_acked(&mut self) -> bool {
        self.is_last_message_acked() || self.closing.sent == CloseStep::AllReceived
    }

    #[inline]
    fn is_last_message_acked(&mut self) -> bool {
        if let Some(nic) = &self.resources.transport.nic {
            let unacked = &mut self.closing.unacked_control;
            unacked.take_if(|&mut position| nic.has_completed(position));
        }
        self.closing.unacked_control.is_none()
    }

    /// Whether all data has been acknowledged, or never will be. If not, this forces a completion,
    /// and the caller should ask again.
    pub fn flush(&mut self) -> bool {
        self.process_events();
        let transport = &mut self.resources.transport;
        let Some(nic) = transport.nic.as_mut().filter(|_| !self.over) else {
            return true;
        };
        if !nic.expects_completion()
            && nic.unconfirmed.is_some()
            && let Err(error) = nic.ping(&mut transport.pair)
        {
            self.fail(error.into());
            return true;
        }
        nic.unconfirmed.is_none()
    }

    /// Records that the peer has disconnected and will acknowledge nothing more, and polls for its
    /// last messages.
    pub fn handle_disconnect(&mut self) {
        (self.over, self.closing.is_disconnected) = (true, true);
        self.poll();
    }

    /// Leaves both rings. After [`Freeze::Pending`], call it again until it is done, or give up with
    /// [`Self::abort`]. Then ask [`Self::is_intact`], and last of all [`Self::disconnect`].
    pub fn stop(&mut self) -> Freeze {
        if self.closing.is_stopped {
            return Freeze::Done;
        }
        self.over = true;
        if self.is_on_nic() {
            if !self.advance_nic_close() {
                return Freeze::Pending;
            }
        } else {
            rsocket_sys::fault_point!("freeze.starting");
            // A peer that refuses this has left already.
            let _ = self.endpoint.outbound.end(&mut self.resources.transport);
            rsocket_sys::fault_point!("freeze.end_sent");
            let _ = self.resources.transport.pair.freeze();
            rsocket_sys::fault_point!("freeze.frozen");
        }
        self.abort();
        rsocket_sys::fault_point!("freeze.hung_up");
        Freeze::Done
    }

    /// Whether [`Self::stop`] is done, or [`Self::abort`] has been called.
    pub fn is_stopped(&self) -> bool {
        self.closing.is_stopped
    }

    /// Takes the next step of closing on a NIC, and returns whether there is nothing more to wait for.
    fn advance_nic_close(&mut self) -> bool {
        self.process_events();
        if self.fault.is_some()
            || self.closing.is_disconnected
            || self.inbound().has_peer_received_all()
        {
            return true;
        }
        let has_peer_left = self.inbound().is_ended();
        match (self.inbound().dialect(), self.closing.sent) {
            (Dialect::Native, _) if has_peer_left => return true,
            (Dialect::Native, CloseStep::Nothing) => {
                self.post_close_step(CloseStep::Close, Message::Disconnect)
            }
            (Dialect::Native, _) => return self.is_control_acked(),
            (Dialect::BesideTcp, CloseStep::Nothing) => {
                self.post_close_step(CloseStep::Close, Message::End);
                self.report = None;
                if !self.has_all_input() {
                    self.post_report_read();
                }
            }
            (Dialect::BesideTcp, CloseStep::Close)
                if self.is_control_acked() && self.has_all_input() =>
            {
                if has_peer_left {
                    return true;
                }
                // The peer may poll our close message long after we can acknowledge anything.
                self.post_close_step(CloseStep::AllReceived, Message::AllReceived);
            }
            (Dialect::BesideTcp, CloseStep::Close) => {}
            (Dialect::BesideTcp, CloseStep::AllReceived) => {
                return has_peer_left || self.is_last_message_acked();
            }
        }
        false
    }

    fn post_close_step(&mut self, sent: CloseStep, message: Message) {
        self.endpoint.outbound.close();
        let (to, bytes) = match message {
            Message::End => (self.peer_control.offset(FROZEN as u64), &[1; 8][..]),
            _ => (RemoteAddress::default(), &[][..]),
        };
        let transport = &mut self.resources.transport;
        transport.refusal = None;
        if transport.write(to, bytes, Some(message)).is_err() {
            self.handle_refusal();
        }
        (self.closing.sent, self.closing.unacked_control) = (sent, self.position());
    }

    /// Stops at once, with no close message, and wakes whoever sleeps on the doorbell.
    pub fn abort(&mut self) {
        self.over = true;
        self.poll();
        if std::mem::replace(&mut self.closing.is_stopped, true) {
            return;
        }
        if self.is_on_nic() {
            // The transition fails only on a device that has gone, whose doorbell has hung up.
            let _ = self.resources.transport.pair.modify(Transition::Error);
        } else {
            self.disconnect();
        }
    }

    /// Tells the peer's connection manager. On a NIC the peer then assumes that its bytes have
    /// arrived, and may go on over TCP, so a connection that is not intact must be reset before this.
    pub fn disconnect(&mut self) {
        // If the call fails, the peer finds out when the id is dropped.
        let _ = self.id.disconnect(&mut self.resources.transport.pair);
    }

    /// Says in our report whether the peer may take this process's death for a close.
    pub fn set_clean_on_death(&mut self, is_clean: bool) {
        let word = if is_clean { CLEAN_ON_DEATH } else { 0 };
        self.resources.transport.control.set_tcp_read(word);
    }

    /// Says in our report that the [reservation](Self::reserve) holds `len` bytes, which outlive this process.
    pub fn note_uncommitted(&mut self, len: usize) {
        // The bytes must be in the peer's ring before the count is.
        fence(Release);
        let total = self.outbound().sent() + len as u64;
        self.resources.transport.control.promise(total);
    }

    /// On shared memory, reads the report of a peer that has gone with no close message, and takes in
    /// the bytes that it never committed. Returns whether TCP would have ended cleanly: the peer allows
    /// that, and has read all of the `sent` bytes.
    pub fn recover_from_dead_peer(&mut self, sent: u64) -> bool {
        if self.is_on_nic() || self.fault.is_some() {
            return false;
        }
        self.post_report_read();
        let Some(report) = self.report.take() else {
            return false;
        };
        let missing = report.promised.saturating_sub(self.inbound().received());
        let has_all_input = missing == 0
            || missing <= MAX_MESSAGE as u64
                && self.endpoint.handle_if_data(missing as u32).is_ok();
        has_all_input && report.cursor.tcp == CLEAN_ON_DEATH && report.cursor.ring == sent
    }

    /// Whether the peer may have sent ring bytes that have not come.
    pub fn may_lack_input(&self) -> bool {
        self.has_received && !self.has_all_input()
    }

    fn has_all_input(&self) -> bool {
        let inbound = self.inbound();
        let is_closing = self.closing.sent != CloseStep::Nothing;
        let report = self.report.filter(|_| is_closing);
        !inbound.is_offering()
            || inbound.is_shut()
            || inbound.is_ended()
            || report.is_some_and(|report| inbound.received() >= report.promised)
    }

    /// Once stopped: whether every ring byte that either end accepted has reached the other.
    pub fn is_intact(&self) -> bool {
        let inbound = self.inbound();
        let Some(nic) = &self.resources.transport.nic else {
            return self.fault.is_none() || inbound.received() + self.outbound().sent() == 0;
        };
        let is_delivered = nic.unconfirmed.is_none()
            || inbound.has_peer_received_all()
            || inbound.is_ended() && self.closing.is_disconnected;
        is_delivered && !self.may_lack_input() && !matches!(self.fault, Some(Fault::Violation(_)))
    }
}
