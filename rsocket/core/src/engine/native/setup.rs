//! The calls that give a socket its addresses and its peer, with the answers of Linux's TCP.

use std::net::SocketAddr;

use rsocket_cm::Id;
use rustix::io::Errno;

use super::backlog::Backlog;
use super::state::Stage;
use super::{Attempt, Error, Handle, Result, State};
use crate::engine::{Acceptor, Dial, Stream, in_family};

impl State {
    pub fn bind(&mut self, address: SocketAddr) -> Result<()> {
        self.check_not_closed()?;
        if !matches!(self.stage, Stage::New) || self.local.is_some() {
            return Err(Errno::INVAL.into());
        }
        let id = self.options.id.id(Some(address))?;
        (self.local, self.is_ipv6) = (id.local_address(), address.is_ipv6());
        self.permit = id.permit();
        self.stage = Stage::Bound(Box::new(id));
        Ok(())
    }

    /// The socket must have an address.
    pub fn listen(&mut self, backlog: u32) -> Result<()> {
        self.check_not_closed()?;
        if matches!(self.stage, Stage::New | Stage::Bound(_)) {
            let acceptor = Acceptor::new(self.take_id()?)?;
            self.call_service()?;
            self.stage = Stage::Listening(Box::new(Backlog::new(acceptor, self.is_ipv6)));
        }
        let Stage::Listening(waiting) = &mut self.stage else {
            return Err(Errno::INVAL.into());
        };
        waiting.set_limit(backlog);
        Ok(())
    }

    #[inline]
    pub fn try_accept(&mut self) -> Attempt<Handle> {
        let Stage::Listening(backlog) = &mut self.stage else {
            return Attempt::Done(Err(Errno::INVAL.into()));
        };
        let was_full = backlog.is_full();
        let Some(taken) = backlog.take() else {
            return Attempt::Blocked;
        };
        if was_full {
            self.nudge_service();
        }
        Attempt::Done(taken)
    }

    /// Returns whether this call has started it. Either way, [`Self::try_finish_connect`] tells the rest.
    pub fn start_connect(&mut self, to: SocketAddr) -> Result<bool> {
        self.check_not_closed()?;
        if !matches!(self.stage, Stage::New | Stage::Bound(_)) {
            return Ok(false);
        }
        let (id, options) = (self.take_id()?, self.options);
        let dial = Dial::start(id, (self.local, to), options.id, options.plan)?;
        self.call_service()?;
        self.stage = Stage::Connecting(Box::new(dial));
        self.is_ipv6 |= to.is_ipv6();
        Ok(true)
    }

    pub fn try_finish_connect(&mut self) -> Attempt<()> {
        Attempt::Done(match self.stage {
            Stage::Connecting(_) => return Attempt::Blocked,
            Stage::Listening(_) => Err(Errno::ISCONN.into()),
            _ if self.peer.is_some() => match std::mem::replace(&mut self.is_announced, true) {
                false => Ok(()),
                true => Err(Errno::ISCONN.into()),
            },
            _ => {
                (self.stage, self.write_shut) = (Stage::New, false);
                Err(self.error.take().unwrap_or(Errno::CONNABORTED.into()))
            }
        })
    }

    pub(super) fn advance_dial(&mut self) {
        if let Stage::Connecting(dial) = &mut self.stage {
            match dial.advance() {
                Ok(None) => {}
                Ok(Some(stream)) => self.open(stream),
                Err(error) => self.fail_to_connect(error.into()),
            }
        }
    }

    pub(super) fn fail_to_connect(&mut self, error: Error) {
        (self.stage, self.error, self.write_shut) = (Stage::Over, Some(error), true);
        self.stalls += 1;
    }

    pub(super) fn open(&mut self, stream: Box<Stream>) {
        (self.local, self.peer) = (stream.id().local_address(), stream.id().peer_address());
        (self.provider, self.options.plan) = (stream.provider(), *stream.plan());
        (self.stage, self.stream) = (Stage::Open, Some(stream));
        self.stalls += 1;
        self.counters.sleeps = 0;
        // They have yet to hear of the doorbell.
        self.wake_all();
        self.notice_end();
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        let address = match &self.stage {
            Stage::Connecting(dial) => dial.id().and_then(Id::local_address).or(self.local),
            _ => self.local,
        };
        address.map(|address| in_family(address, self.is_ipv6))
    }

    pub fn peer_address(&self) -> Result<SocketAddr> {
        let is_gone = matches!(self.stage, Stage::Over) && self.write_shut && !self.has_left_first;
        let peer = self.first_peer_address().filter(|_| !is_gone);
        Ok(peer.ok_or(Errno::NOTCONN)?)
    }

    /// The peer that the connection was made with, even if it has gone since.
    pub fn first_peer_address(&self) -> Option<SocketAddr> {
        self.peer.map(|address| in_family(address, self.is_ipv6))
    }

    /// An id with the socket's address, if it has one.
    fn take_id(&mut self) -> Result<Id> {
        let options = self.options.id;
        Ok(match std::mem::replace(&mut self.stage, Stage::New) {
            Stage::Bound(mut id) => options.update(&mut id).map(|()| *id),
            _ => options.id_with(self.local, self.permit.as_ref()),
        }?)
    }

    /// Another thread may have closed it during the call.
    pub(super) fn check_not_closed(&self) -> Result<()> {
        match self.is_closed {
            true => Err(Errno::BADF.into()),
            false => Ok(()),
        }
    }
}
