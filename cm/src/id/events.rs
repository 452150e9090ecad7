//! An id's events: where each one leaves it, and how to wait for the next.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rsocket_providers::Any;
use rsocket_sys::Descriptor;
use rsocket_verbs::Device;
use rustix::event::{PollFd, PollFlags, epoll};
use rustix::io::Errno;

use super::{Id, Role};
use crate::channel::sleep;
use crate::connection::{Connection, Details, Phase};
use crate::options::Options;
use crate::{Error, Event, Result, host};

impl Id {
    /// The id that a listener's back end hands out with a request.
    pub(crate) fn requested(
        connection: impl Connection + 'static,
        device: Device<Any>,
        (mut local, mut peer): (SocketAddr, SocketAddr),
        options: Options,
    ) -> Box<Self> {
        host::add_scopes(&mut local, &mut peer);
        Box::new(Self {
            phase: Phase::Requested,
            role: Role::Connection(Box::new(connection)),
            details: Details {
                options,
                device: Some(device),
                local: Some(local),
                peer: Some(peer),
            },
            ..Self::default()
        })
    }

    /// Moves to the phase that follows `event`, and queues it.
    pub(super) fn report(&mut self, event: Event) {
        let event = self.fall_back(event);
        match &event {
            Event::AddressResolved => self.enter(Phase::AddressResolved),
            Event::RouteResolved => self.enter(Phase::RouteResolved),
            Event::ConnectResponse { .. } => self.enter(Phase::Responded),
            Event::Established => self.enter(Phase::Connected),
            // The back end stays, to hear if the device is removed while the owner still holds it.
            Event::Disconnected => self.enter(Phase::Closed),
            Event::Rejected { .. } | Event::Failed(_) => self.close(),
            Event::DeviceRemoved => {
                self.device().inspect(|device| device.mark_lost());
                self.close();
            }
            Event::ConnectRequest { .. } | Event::TurnedAway(_) => {}
        }
        self.events.push_back(event);
    }

    /// Gives [`Event::Established`] now, for a request that was accepted on shared memory. The caller's
    /// last message then rings the doorbell, and no caller can stall there.
    #[doc(hidden)]
    pub fn presume_established(&mut self) {
        let is_local = self
            .device()
            .is_some_and(|device| device.attributes().synchronous);
        if is_local && self.phase == Phase::Accepted {
            self.report(Event::Established);
        }
    }

    /// Takes one event without blocking.
    pub fn next_event(&mut self) -> Option<Event> {
        if self.events.is_empty() {
            let options = self.details.options;
            let heard = match &mut self.role {
                Role::None => None,
                Role::Bound(binding) => binding.kernel.as_ref()?.next_event(options),
                Role::Listener(listener) => listener.next_event(options),
                Role::Connection(connection) => {
                    connection.next_event(self.phase, &mut self.details)
                }
            };
            // An answer that has come counts, however late the owner asks for it.
            let event = heard.or_else(|| self.time_out())?;
            self.report(event);
        }
        self.events.pop_front()
    }

    fn time_out(&self) -> Option<Event> {
        let (step, deadline) = (self.phase.wait()?, self.deadline()?);
        (deadline <= Instant::now()).then_some(Event::Failed(Error::TimedOut(step)))
    }

    /// Sleeps until there is an event, or returns `None` after `timeout`.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Option<Event>> {
        let limit = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        loop {
            if let Some(event) = self.next_event() {
                return Ok(Some(event));
            }
            let interests = self.interests().into_iter();
            let mut watched: Vec<_> = interests
                .map(|(fd, flags)| PollFd::new(fd, flags))
                .collect();
            let until = self.deadline().into_iter().chain(limit).min();
            if !sleep(&mut watched, until)? && until == limit {
                return Ok(None);
            }
        }
    }

    /// What to poll for the next event. It can change with any call, so ask again before each sleep.
    #[doc(hidden)]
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

    /// Has `epoll` report `data` when one of [`Self::interests`] is ready. It does so once, because
    /// a queue pair may keep a socket open after its id has lost interest in it.
    #[doc(hidden)]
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
