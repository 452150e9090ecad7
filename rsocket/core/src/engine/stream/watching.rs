//! Sleeping until a stream has work, and hearing of trouble that no completion reports.

use std::sync::Arc;

use rsocket_cm::Event;
use rsocket_sys::Descriptor;
use rsocket_verbs::{ChannelEvent, Failure};
use rustix::event::{PollFd, Timespec, poll};
use rustix::io::Errno;

use super::Stream;
use crate::engine::Fault;

/// On a card, arming and answering are system calls or worse, so needless ones are left out.
#[derive(Default)]
pub struct Alarm {
    is_armed: bool,
    /// At least the number of events in the channel.
    unanswered: u32,
    /// Something has completed since the last probe.
    is_lively: bool,
}

impl Alarm {
    #[inline]
    pub fn note_completion(&mut self) {
        (self.is_armed, self.is_lively) = (false, true);
    }
}

impl Stream {
    /// Asks that the next completion make [`Self::doorbell`] readable. Poll again afterwards.
    #[inline]
    pub fn arm(&mut self) {
        if self.is_on_nic() {
            if std::mem::replace(&mut self.alarm.is_armed, true) {
                return;
            }
            self.alarm.unanswered = self.alarm.unanswered.saturating_add(1);
        }
        if self.resources.queue.arm().is_err() {
            self.poll();
            self.fail(Failure::Flushed.into());
        }
        rsocket_sys::fault_point!("wake.armed");
    }

    /// Also becomes readable when this end stops, for as long as the stream exists. On shared memory
    /// it does so, for good, when the peer stops or dies too.
    pub fn doorbell(&self) -> Option<&Arc<Descriptor>> {
        self.resources.channel.descriptor()
    }

    /// Whether a completion has come since the queue was armed, with nobody there to hear the doorbell.
    #[inline]
    pub fn may_have_rung(&self) -> bool {
        self.alarm.unanswered > 0 && !self.alarm.is_armed
    }

    /// Silences the doorbell. Returns false if the peer or the device has gone.
    pub fn answer_doorbell(&mut self) -> bool {
        self.alarm.is_armed = false;
        for _ in 0..std::mem::take(&mut self.alarm.unanswered).max(1) {
            match self.resources.channel.next_event() {
                Ok(Some(ChannelEvent::Completions { .. })) => {}
                Ok(None) => break,
                _ => return false,
            }
        }
        true
    }

    /// Polls, and takes the news of the connection manager and the device. Call it when one of the
    /// id's interests is ready, and every second or so.
    pub fn attend(&mut self) {
        self.poll();
        let device = self.resources.domain.device().clone();
        // A queue pair that fails also flushes its requests, so only the device's loss is news.
        while !device.is_lost() && matches!(device.next_event(), Ok(Some(_))) {}
        let event = self
            .has_manager_news()
            .then(|| self.id.next_event())
            .flatten();
        if device.is_lost() || matches!(event, Some(Event::DeviceRemoved)) {
            self.fail(Fault::DeviceLost);
        } else if matches!(event, Some(Event::Failed(_))) {
            self.fail(Fault::ManagerLost);
        } else if event.is_some() {
            self.note_hang_up();
        }
    }

    /// The kernel refuses a thread with other credentials even when it has nothing to tell, and
    /// that would end the id.
    fn has_manager_news(&self) -> bool {
        let interests = self.id.interests().into_iter();
        let mut watched: Vec<_> = interests
            .map(|(fd, flags)| PollFd::new(fd, flags))
            .collect();
        self.id.deadline().is_some()
            // `poll` refuses more entries than `RLIMIT_NOFILE`.
            || matches!(poll(&mut watched, Some(&Timespec::default())), Ok(1..) | Err(Errno::INVAL))
    }

    /// A card learns of a dead link only by sending. This sends nothing of substance, if nothing has
    /// completed since the last call.
    pub fn probe(&mut self) {
        let poster = &mut self.resources.poster;
        if let Some(card) = &mut poster.card
            && !std::mem::take(&mut self.alarm.is_lively)
            && !self.over
            && !card.outbox.expects_completion()
            && let Err(error) = card.outbox.ping(&mut poster.pair)
        {
            self.fail(error.into());
        }
    }
}
