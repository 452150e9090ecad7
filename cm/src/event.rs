//! The events that an [`Id`] gives its owner, and waiting for the next: in [`Id::wait`], or in the
//! caller's own loop.

use std::time::{Duration, Instant};

use rsocket_sys::Descriptor;
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::io::Errno;

use crate::backend::BackendEvent;
use crate::error::{Error, Rejection, Result};
use crate::id::{Id, Role};

#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// The id now has a device and a local address.
    AddressResolved,
    RouteResolved,
    /// On a listener. Accept or reject the new id; dropping it rejects too.
    #[non_exhaustive]
    ConnectRequest {
        id: Box<Id>,
        private_data: Vec<u8>,
    },
    /// On a listener, which goes on listening: a connection request was refused for this reason.
    TurnedAway(Error),
    /// The peer has accepted. Call [`Id::establish`].
    #[non_exhaustive]
    ConnectResponse {
        private_data: Vec<u8>,
    },
    /// On the side that accepted: the peer is ready too.
    Established,
    #[non_exhaustive]
    Rejected {
        reason: Rejection,
        private_data: Vec<u8>,
    },
    /// Resolving or connecting has failed, or the kernel refuses the id after a fork or a change of
    /// credentials. The id is of no more use.
    Failed(Error),
    /// The peer has disconnected or died. On the side that accepted it may come instead of
    /// [`Self::Established`]. The queue pair is left as it is, until [`Id::disconnect`].
    Disconnected,
    /// The device has gone. Drop the id and all that was made from the device: its removal waits.
    DeviceRemoved,
}

impl Event {
    fn new(event: BackendEvent) -> Self {
        match event {
            BackendEvent::AddressResolved => Self::AddressResolved,
            BackendEvent::RouteResolved => Self::RouteResolved,
            BackendEvent::ConnectRequest(connection, details, private_data) => {
                let id = Box::new(Id::requested(connection, *details));
                Self::ConnectRequest { id, private_data }
            }
            BackendEvent::TurnedAway(error) => Self::TurnedAway(error),
            BackendEvent::ConnectResponse(private_data) => Self::ConnectResponse { private_data },
            BackendEvent::Established => Self::Established,
            BackendEvent::Rejected(reason, private_data) => Self::Rejected {
                reason,
                private_data,
            },
            BackendEvent::Failed(error) => Self::Failed(error),
            BackendEvent::Disconnected => Self::Disconnected,
            BackendEvent::DeviceRemoved => Self::DeviceRemoved,
        }
    }
}

impl Id {
    /// Takes one event without blocking.
    pub fn next_event(&mut self) -> Option<Event> {
        if self.events.is_empty() {
            let options = self.details.options;
            let received = match &mut self.role {
                Role::None => None,
                Role::Bound(binding) => binding.kernel.as_ref()?.next_event(options),
                Role::Listener(listener) => listener.next_event(options),
                Role::Connection(connection) => {
                    connection.next_event(self.phase, &mut self.details)
                }
            };
            // An answer that has come counts, however late the owner asks for it.
            let event = received.or_else(|| self.time_out())?;
            self.report(event);
        }
        self.events.pop_front().map(Event::new)
    }

    fn time_out(&self) -> Option<BackendEvent> {
        let (step, deadline) = (self.phase.pending_step()?, self.deadline()?);
        (deadline <= Instant::now()).then_some(BackendEvent::Failed(Error::TimedOut(step)))
    }

    /// Sleeps until there is an event, or returns `None` after `timeout`.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Option<Event>> {
        let limit = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        loop {
            if let Some(event) = self.next_event() {
                return Ok(Some(event));
            }
            let interests = self.interests().into_iter();
            let mut watched = Vec::from_iter(interests.map(|(fd, flags)| PollFd::new(fd, flags)));
            let until = self.deadline().into_iter().chain(limit).min();
            if !sleep(&mut watched, until)? && until == limit {
                return Ok(None);
            }
        }
    }

    /// The descriptors to poll, in a loop of the caller's own, before calling [`Self::next_event`].
    /// They can change with any call, so ask again before each sleep. See also [`Self::deadline`].
    pub fn interests(&self) -> Vec<(&Descriptor, PollFlags)> {
        let readable = |descriptor| (descriptor, PollFlags::IN);
        match &self.role {
            Role::None => Vec::new(),
            Role::Bound(binding) => {
                let kernel = binding.kernel.iter();
                kernel.map(|port| readable(port.descriptor())).collect()
            }
            Role::Listener(listener) => listener.descriptors().map(readable).collect(),
            Role::Connection(connection) => connection.interest(self.phase).into_iter().collect(),
        }
    }

    /// Adds [`Self::interests`] to `epoll`, which reports `data` when one is ready. Call it before
    /// each sleep: the registration is one-shot, because a queue pair may keep a socket open after
    /// its id has lost interest in it.
    pub fn watch(&self, epoll: &Descriptor, data: u64) -> Result<()> {
        let data = epoll::EventData::new_u64(data);
        for (descriptor, flags) in self.interests() {
            let flags = epoll::EventFlags::from_bits_retain(flags.bits().into())
                | epoll::EventFlags::ONESHOT;
            match epoll::modify(epoll, descriptor, data, flags) {
                Err(Errno::NOENT) => epoll::add(epoll, descriptor, data, flags),
                other => other,
            }
            .map_err(Error::from_call("epoll_ctl"))?;
        }
        Ok(())
    }

    /// When [`Self::next_event`] will have an event even if none of [`Self::interests`] is ready:
    /// now if one is queued, or else when [`crate::Setting::Timeout`] ends the step under way.
    pub fn deadline(&self) -> Option<Instant> {
        if !self.events.is_empty() {
            return Some(Instant::now());
        }
        self.since?.checked_add(self.details.options.timeout?)
    }
}

/// Polls until `deadline`. Returns false, without sleeping, once that has passed.
pub(crate) fn sleep(watched: &mut [PollFd<'_>], deadline: Option<Instant>) -> Result<bool> {
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    if left.is_some_and(|left| left.is_zero()) {
        return Ok(false);
    }
    let timeout = left.and_then(|left| Timespec::try_from(left).ok());
    match poll(watched, timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(true),
        Err(errno) => Err(Error::from_call("poll")(errno)),
    }
}
