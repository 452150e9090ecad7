//! What a caller needs to sleep on a [`Stream`], and to learn of failures that no completion reports.
//!
//! The *doorbell* is the completion channel's fd. Once the queue is *armed*, the next completion
//! makes that fd readable.

use std::sync::Arc;

use rsocket_cm::Event;
use rsocket_sys::Descriptor;
use rsocket_verbs::{ChannelEvent, Failure};
use rustix::event::{PollFd, Timespec, poll};
use rustix::io::Errno;

use super::state::Stream;
use crate::engine::error::Fault;

impl Stream {
    /// Asks that the next completion make [`Self::doorbell`] readable. Poll again afterwards.
    #[inline]
    pub fn arm(&mut self) {
        if self.is_on_nic() {
            if std::mem::replace(&mut self.doorbell.is_armed, true) {
                return;
            }
            self.doorbell.pending_events = self.doorbell.pending_events.saturating_add(1);
        }
        if self.resources.queue.arm().is_err() {
            self.poll();
            self.fail(Failure::Flushed.into());
        }
        rsocket_sys::fault_point!("wake.armed");
    }

    /// The fd to sleep on. It also becomes readable when this end stops, for as long as the stream
    /// exists. On shared memory it stays readable once the peer stops or dies.
    pub fn doorbell(&self) -> Option<&Arc<Descriptor>> {
        self.resources.channel.descriptor()
    }

    /// Whether a completion has come since the queue was armed, so that the doorbell may be readable.
    #[inline]
    pub fn is_doorbell_pending(&self) -> bool {
        self.doorbell.pending_events > 0 && !self.doorbell.is_armed
    }

    /// Reads the doorbell's pending events. Returns false if the peer or the device has gone.
    pub fn drain_doorbell(&mut self) -> bool {
        self.doorbell.is_armed = false;
        for _ in 0..std::mem::take(&mut self.doorbell.pending_events).max(1) {
            match self.resources.channel.next_event() {
                Ok(Some(ChannelEvent::Completions { .. })) => {}
                Ok(None) => break,
                _ => return false,
            }
        }
        true
    }

    /// Polls, and handles the events of the connection manager and the device. Call this when one of
    /// the id's fds is ready, and every second or so.
    pub fn process_events(&mut self) {
        self.poll();
        let device = self.resources.domain.device().clone();
        // A queue pair that fails also flushes its requests, so of the device's events only its loss
        // matters.
        while !device.is_lost() && matches!(device.next_event(), Ok(Some(_))) {}
        let has_event = self.may_have_cm_event();
        let event = has_event.then(|| self.id.next_event()).flatten();
        if device.is_lost() || matches!(event, Some(Event::DeviceRemoved)) {
            self.fail(Fault::DeviceLost);
        } else if matches!(event, Some(Event::Failed(_))) {
            self.fail(Fault::ManagerLost);
        } else if event.is_some() {
            self.handle_disconnect();
        }
    }

    /// Whether the id may have an event. The kernel refuses a read by a thread with other credentials
    /// even when there is none, and that would end the id.
    fn may_have_cm_event(&self) -> bool {
        let interests = self.id.interests().into_iter();
        let mut watched = Vec::from_iter(interests.map(|(fd, flags)| PollFd::new(fd, flags)));
        self.id.deadline().is_some()
            // `poll` refuses more entries than `RLIMIT_NOFILE`.
            || matches!(poll(&mut watched, Some(&Timespec::default())), Ok(1..) | Err(Errno::INVAL))
    }

    /// Posts an empty write if nothing has completed since the last call, because a NIC learns of a
    /// dead link only by sending.
    pub fn ping_if_idle(&mut self) {
        let transport = &mut self.resources.transport;
        if let Some(nic) = &mut transport.nic
            && !std::mem::take(&mut self.doorbell.has_recent_completion)
            && !self.over
            && !nic.expects_completion()
            && let Err(error) = nic.ping(&mut transport.pair)
        {
            self.fail(error.into());
        }
    }
}
