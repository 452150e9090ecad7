//! A listener's connections that nobody has accepted yet. As on TCP, a caller need not wait for that.

use std::collections::VecDeque;

use rustix::io::Errno;

use super::service::Agenda;
use super::{Error, Handle, Options, Parting, Result};
use crate::engine::{Acceptor, Stream};

pub struct Backlog {
    acceptor: Acceptor,
    is_ipv6: bool,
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
    pub fn new(acceptor: Acceptor, is_ipv6: bool) -> Self {
        Self {
            acceptor,
            is_ipv6,
            ready: VecDeque::new(),
            refusal: None,
            arrivals: 0,
        }
    }

    pub fn set_limit(&mut self, backlog: u32) {
        self.acceptor.set_limit(backlog);
    }

    pub fn is_ready(&self) -> bool {
        !self.ready.is_empty() || self.refusal.as_ref().is_some_and(is_shortage)
    }

    pub fn is_full(&self) -> bool {
        self.acceptor.is_full(self.ready.len())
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
        if self.acceptor.id.is_none()
            && let Err(error) = self.acceptor.listen_again(options.id)
        {
            self.turn_away(error);
        }
        let ready = self.ready.len();
        let turn = self
            .acceptor
            .advance(ready, options.id, options.plan, |id| agenda.watch(id));
        turn.next_in.inspect(|&pause| agenda.wake_after(pause));
        for arrival in turn.arrivals {
            match arrival.map(|stream| self.admit(stream, options)) {
                Ok(Ok(())) => {}
                Ok(Err(error)) => {
                    self.turn_away(error);
                    agenda.wake_after(0);
                }
                Err(error) => self.turn_away(error),
            }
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

impl Drop for Backlog {
    fn drop(&mut self) {
        self.acceptor.id = None;
        for connection in &self.ready {
            connection.start_closing(Parting::Reset);
        }
    }
}
