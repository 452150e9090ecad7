//! Leaving the ring for a while or for good, and knowing whether any byte was lost.
//!
//! A card cannot be frozen, and the peer's program may be asleep. So an end that leaves sets the
//! peer's frozen word, reads how many bytes the peer has promised, and waits until those have come.
//! It needs the peer's own answer only if the peer was in the middle of a send.

use rsocket_verbs::{Freeze, RemoteAddress, Transition};

use super::Stream;
use crate::engine::Fault;
use crate::engine::control::Control;
use crate::engine::outbox::Position;
use crate::engine::poster::Poster;
use crate::protocol::{Dialect, Message, Outbound, Refused, Transport};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Said {
    #[default]
    Nothing,
    Farewell,
    Settled,
}

#[derive(Default)]
pub struct Ending {
    pub is_stopped: bool,
    /// The connection manager has reported that the peer has gone.
    has_hung_up: bool,
    said: Said,
    /// On a card, the last announcement, until it is known to have landed.
    awaited: Option<Position>,
}

impl Stream {
    pub(super) fn announce(
        &mut self,
        step: impl FnOnce(&mut Outbound, &mut Poster) -> Result<(), Refused>,
    ) {
        let before = self.position();
        self.write(|endpoint, poster| step(&mut endpoint.outbound, poster));
        if self.position() != before {
            self.ending.awaited = self.position();
        }
    }

    fn position(&self) -> Option<Position> {
        Some(self.resources.poster.card.as_ref()?.outbox.posted())
    }

    /// Whether the last spill, shutdown or farewell had reached the peer's queue at the last poll.
    #[inline]
    pub fn has_landed(&mut self) -> bool {
        self.has_last_message_landed() || self.ending.said == Said::Settled
    }

    #[inline]
    fn has_last_message_landed(&mut self) -> bool {
        if let (Some(card), Some(awaited)) = (&self.resources.poster.card, self.ending.awaited)
            && card.outbox.has_completed(awaited)
        {
            self.ending.awaited = None;
        }
        self.ending.awaited.is_none()
    }

    /// Whether all that was sent has landed, or never will. If not, ask again.
    pub fn flush(&mut self) -> bool {
        self.attend();
        let poster = &mut self.resources.poster;
        let Some(card) = poster.card.as_mut().filter(|_| !self.over) else {
            return true;
        };
        if !card.outbox.expects_completion()
            && card.unconfirmed.is_some()
            && let Err(error) = card.outbox.ping(&mut poster.pair)
        {
            self.fail(error.into());
            return true;
        }
        card.unconfirmed.is_none()
    }

    /// The peer has gone, and will acknowledge nothing more.
    pub fn note_hang_up(&mut self) {
        (self.over, self.ending.has_hung_up) = (true, true);
        self.poll();
    }

    /// Leaves both rings. After [`Freeze::Pending`], call it again until it is done, or give up with
    /// [`Self::abort`]. Then ask [`Self::is_whole`], and last of all [`Self::disconnect`].
    pub fn stop(&mut self) -> Freeze {
        if self.ending.is_stopped {
            return Freeze::Done;
        }
        self.over = true;
        if self.is_on_nic() {
            if !self.leave_card() {
                return Freeze::Pending;
            }
        } else {
            rsocket_sys::fault_point!("freeze.starting");
            // A peer that refuses this has left already.
            let _ = self.endpoint.outbound.end(&mut self.resources.poster);
            rsocket_sys::fault_point!("freeze.end_sent");
            let _ = self.resources.poster.pair.freeze();
            rsocket_sys::fault_point!("freeze.frozen");
        }
        self.abort();
        rsocket_sys::fault_point!("freeze.hung_up");
        Freeze::Done
    }

    /// Whether [`Self::stop`] is done, or [`Self::abort`] has been called.
    pub fn is_stopped(&self) -> bool {
        self.ending.is_stopped
    }

    /// Takes the next step, and returns whether there is nothing more to wait for.
    fn leave_card(&mut self) -> bool {
        self.attend();
        if self.fault.is_some() || self.ending.has_hung_up || self.inbound().is_settled() {
            return true;
        }
        let has_peer_left = self.inbound().is_ended();
        match (self.inbound().dialect(), self.ending.said) {
            (Dialect::Native, _) if has_peer_left => return true,
            (Dialect::Native, Said::Nothing) => self.say(Said::Farewell, Message::Disconnect),
            (Dialect::Native, _) => return self.has_landed(),
            (Dialect::BesideTcp, Said::Nothing) => {
                self.say(Said::Farewell, Message::End);
                self.report = None;
                if !self.has_all_input() {
                    self.ask_for_report();
                }
            }
            (Dialect::BesideTcp, Said::Farewell) if self.has_landed() && self.has_all_input() => {
                if has_peer_left {
                    return true;
                }
                // The peer may come to our farewell long after we can acknowledge anything.
                self.say(Said::Settled, Message::Settled);
            }
            (Dialect::BesideTcp, Said::Farewell) => {}
            (Dialect::BesideTcp, Said::Settled) => {
                return has_peer_left || self.has_last_message_landed();
            }
        }
        false
    }

    fn say(&mut self, said: Said, message: Message) {
        self.endpoint.outbound.close();
        let (to, bytes) = match message {
            Message::End => (Control::frozen_word(self.peer_words), &[1; 8][..]),
            _ => (RemoteAddress::default(), &[][..]),
        };
        self.resources.poster.refusal = None;
        if self
            .resources
            .poster
            .write(to, bytes, Some(message))
            .is_err()
        {
            self.explain_refusal();
        }
        (self.ending.said, self.ending.awaited) = (said, self.position());
    }

    /// Stops at once, with no farewell, and wakes whoever sleeps on the doorbell.
    pub fn abort(&mut self) {
        self.over = true;
        self.poll();
        if std::mem::replace(&mut self.ending.is_stopped, true) {
            return;
        }
        if self.is_on_nic() {
            // It fails only on a device that has gone, whose doorbell has hung up.
            let _ = self.resources.poster.pair.modify(Transition::Error);
        } else {
            self.disconnect();
        }
    }

    /// Tells the peer's connection manager. On a card the peer then takes its bytes to have arrived,
    /// and may go on over TCP, so a connection that is not whole must be reset before this.
    pub fn disconnect(&mut self) {
        // If it fails, the peer hears when the id is dropped.
        let _ = self.id.disconnect(&mut self.resources.poster.pair);
    }

    /// Whether the peer may have sent ring bytes that have not come.
    pub fn may_lack_input(&self) -> bool {
        self.has_heard && !self.has_all_input()
    }

    fn has_all_input(&self) -> bool {
        let inbound = self.inbound();
        let report = self.report.filter(|_| self.ending.said != Said::Nothing);
        !inbound.is_offering()
            || inbound.is_shut()
            || inbound.is_ended()
            || report.is_some_and(|report| inbound.received() >= report.promised)
    }

    /// Once stopped: whether every ring byte that either end accepted has reached the other.
    pub fn is_whole(&self) -> bool {
        let inbound = self.inbound();
        let Some(card) = &self.resources.poster.card else {
            return self.fault.is_none() || inbound.received() + self.outbound().sent() == 0;
        };
        let is_delivered = card.unconfirmed.is_none()
            || inbound.is_settled()
            || inbound.is_ended() && self.ending.has_hung_up;
        is_delivered && !self.may_lack_input() && !matches!(self.fault, Some(Fault::Violation(_)))
    }
}
