//! A listener's connections that nobody has accepted yet. As on TCP, a caller need not wait for that.

use std::collections::VecDeque;
use std::net::SocketAddr;

use rsocket_cm::{Event, Id, Setting};
use rustix::io::Errno;

use super::service::Agenda;
use super::{Error, Handle, Options, Parting, Result};
use crate::engine::{Handshake, LONGEST_BACKLOG, Step, Stream, WAITING_CALLERS, may_last};
use crate::protocol::Dialect;
use crate::wait::clock::{MILLISECOND, Nanos};

/// After a failure whose cause may last, as a lack of descriptors does.
const PAUSE: Nanos = 20 * MILLISECOND;

pub struct Backlog {
    /// `None` after its device has gone, until another can be made.
    id: Option<Id>,
    address: Option<SocketAddr>,
    is_ipv6: bool,
    limit: usize,
    shaking: VecDeque<Box<Handshake>>,
    ready: VecDeque<Handle>,
    /// Why the last caller was turned away.
    refusal: Option<Error>,
    /// How often there has been something new for `accept`.
    pub arrivals: u64,
}

/// Only this process's own lack of something is an error of `accept`, as on TCP.
fn is_shortage(error: &Error) -> bool {
    matches!(error.errno(), Errno::MFILE | Errno::NFILE | Errno::NOMEM)
}

impl Backlog {
    pub fn new(id: Id, is_ipv6: bool) -> Self {
        Self {
            address: id.local_address(),
            id: Some(id),
            is_ipv6,
            limit: 1,
            shaking: VecDeque::new(),
            ready: VecDeque::new(),
            refusal: None,
            arrivals: 0,
        }
    }

    pub fn set_limit(&mut self, backlog: u32) {
        self.limit = (backlog as usize + 1).min(LONGEST_BACKLOG);
    }

    pub fn is_ready(&self) -> bool {
        !self.ready.is_empty() || self.refusal.as_ref().is_some_and(is_shortage)
    }

    pub fn is_full(&self) -> bool {
        self.shaking.len() + self.ready.len() >= self.limit
    }

    pub fn take(&mut self) -> Option<Result<Handle>> {
        let connection = self.ready.pop_front().map(Ok);
        connection.or_else(|| self.refusal.take_if(|error| is_shortage(error)).map(Err))
    }

    pub fn take_refusal(&mut self) -> Option<Error> {
        self.refusal.take()
    }

    fn turn_away(&mut self, error: impl Into<Error>) {
        self.arrivals += u64::from(is_shortage(self.refusal.insert(error.into())));
    }

    pub fn tend(&mut self, agenda: &mut Agenda<'_>, options: &Options) {
        if self.id.is_none() {
            self.id = self
                .listen_again(options)
                .map_err(|error| self.turn_away(error))
                .ok();
        }
        self.take_requests(agenda, options);
        for handshake in std::mem::take(&mut self.shaking) {
            let step = handshake.advance().map_err(Error::from);
            let done = step.and_then(|step| match step {
                Step::Waiting(handshake) => {
                    agenda.watch(handshake.id());
                    self.shaking.push_back(handshake);
                    Ok(())
                }
                Step::Done(stream) => self.admit(stream, options),
            });
            if let Err(error) = done {
                self.turn_away(error);
                agenda.wake_after(0);
            }
        }
    }

    fn listen_again(&self, options: &Options) -> Result<Id> {
        let mut id = options.id.id(self.address)?;
        id.listen(WAITING_CALLERS)?;
        Ok(id)
    }

    fn take_requests(&mut self, agenda: &mut Agenda<'_>, options: &Options) {
        for _ in 0..self.limit {
            let is_full = self.is_full();
            let id = self.id.as_mut().filter(|_| !is_full);
            match id.and_then(Id::next_event) {
                None => break,
                Some(Event::ConnectRequest { id, private_data }) => {
                    match answer(*id, &private_data, options) {
                        Ok(handshake) => self.shaking.push_back(handshake),
                        Err(error) => self.turn_away(error),
                    }
                }
                Some(Event::TurnedAway(error)) => {
                    let may_last = may_last(&error);
                    self.turn_away(error);
                    if may_last {
                        return agenda.wake_after(PAUSE);
                    }
                }
                // Its device has gone, or the kernel refuses it. Another id may fare better.
                Some(_) => {
                    self.id = None;
                    return agenda.wake_after(PAUSE);
                }
            }
        }
        if let Some(id) = self.id.as_ref().filter(|_| !self.is_full()) {
            agenda.watch(id);
        }
    }

    fn admit(&mut self, stream: Box<Stream>, options: &Options) -> Result<()> {
        let connection = Handle::new(Options {
            is_nonblocking: false,
            ..*options
        })?;
        let mut state = connection.lock()?;
        (state.is_announced, state.is_ipv6) = (true, self.is_ipv6);
        state.open(stream);
        state.call_service()?;
        drop(state);
        self.ready.push_back(connection);
        self.arrivals += 1;
        Ok(())
    }
}

fn answer(mut id: Id, greeting: &[u8], options: &Options) -> Result<Box<Handshake>> {
    // It may have been set after `listen`.
    if let Some(class) = options.id.type_of_service {
        id.set(Setting::TypeOfService(class))?;
    }
    Ok(Handshake::accept(
        id,
        greeting,
        Dialect::Native,
        options.plan,
    )?)
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.id = None;
        for connection in &self.ready {
            connection.start_closing(Parting::Reset);
        }
    }
}
