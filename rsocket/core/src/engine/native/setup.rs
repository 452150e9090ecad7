//! Binding, listening, connecting and accepting on a native socket, with the answers of Linux's TCP.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use rsocket_cm::Id;
use rustix::io::Errno;

use super::backlog::Backlog;
use super::binding::{Binding, in_family};
use super::dial::Dial;
use super::error::{Attempt, Error, Result};
use super::options::Options;
use super::socket::{NativeSocket, SocketEvent, SocketPhase};
use crate::config::settings::Level;
use crate::engine;
use crate::engine::stream::Stream;

impl NativeSocket {
    pub fn bind(&mut self, address: SocketAddr) -> Result<()> {
        self.check_not_closed()?;
        if !self.is_idle() || self.binding.address.is_some() {
            return Err(Errno::INVAL.into());
        }
        let binding = Binding::new(address, self.options.id);
        self.binding = binding.map_err(|error| self.log_failure("bind", error))?;
        self.options.is_ipv6 = address.is_ipv6();
        Ok(())
    }

    /// As in the kernel, a negative `backlog` is the longest.
    pub fn listen(&mut self, backlog: i32) -> Result<()> {
        self.check_not_closed()?;
        if self.is_idle() {
            if self.binding.address.is_none() {
                self.bind(self.wildcard())?;
            }
            let mut queue = Box::<Backlog>::default();
            let listening = queue.listen(&mut self.binding, &self.options);
            listening.map_err(|error| self.log_failure("listen", error))?;
            self.enter(SocketPhase::Listening(queue));
        }
        let SocketPhase::Listening(queue) = &mut self.phase else {
            return Err(Errno::INVAL.into());
        };
        queue.set_limit(backlog as u32);
        self.request_service();
        Ok(())
    }

    /// The new socket has this one's options, and events of its own for its owner.
    pub fn try_accept(&mut self) -> Attempt<Self> {
        let SocketPhase::Listening(backlog) = &mut self.phase else {
            return Attempt::Done(Err(Errno::INVAL.into()));
        };
        let was_full = backlog.is_full();
        let Some(stream) = backlog.pop() else {
            return Attempt::Blocked;
        };
        if was_full {
            self.request_service();
        }
        Attempt::Done(stream.map(|stream| {
            let mut accepted = Self::new(Options {
                is_nonblocking: false,
                ..self.options
            });
            accepted.is_connect_reported = true;
            accepted.request_service();
            accepted.open(stream);
            accepted
        }))
    }

    /// Returns whether this call has started the connection. Either way, [`Self::try_finish_connect`]
    /// gives the result.
    pub fn start_connect(&mut self, to: SocketAddr) -> Result<bool> {
        self.check_not_closed()?;
        if !self.is_idle() {
            return Ok(false);
        }
        if self.options.id.is_ipv6_only && to.ip().to_canonical().is_ipv4() {
            return Err(Errno::NETUNREACH.into());
        }
        let dial = Dial::start(&mut self.binding, to, self.options);
        let dial = dial.map_err(|error| self.log_failure("connect", error))?;
        self.enter(SocketPhase::Connecting(Box::new(dial)));
        self.options.is_ipv6 |= to.is_ipv6();
        self.request_service();
        Ok(true)
    }

    /// Once this has reported a failure, the socket can connect again.
    pub fn try_finish_connect(&mut self) -> Attempt<()> {
        Attempt::Done(match self.phase {
            SocketPhase::Connecting(_) => return Attempt::Blocked,
            SocketPhase::Listening(_) | SocketPhase::Orphaned => Err(Errno::ISCONN.into()),
            _ if self.endpoints.is_none() => {
                (self.phase, self.write_shut) = (SocketPhase::Idle, false);
                Err(self.error.take().unwrap_or(Errno::CONNABORTED.into()))
            }
            _ if std::mem::replace(&mut self.is_connect_reported, true) => {
                Err(Errno::ISCONN.into())
            }
            _ => Ok(()),
        })
    }

    pub(super) fn advance_connect(&mut self) {
        if let SocketPhase::Connecting(dial) = &mut self.phase {
            match dial.advance(&mut self.binding) {
                Ok(None) => {}
                Ok(Some(stream)) => self.open(stream),
                Err(error) => {
                    let error = self.log_failure("connect", error);
                    self.abort(error);
                }
            }
        }
    }

    fn open(&mut self, stream: Box<Stream>) {
        self.endpoints = stream.id().local_address().zip(stream.id().peer_address());
        (self.provider, self.options.params) = (stream.provider(), *stream.params());
        self.is_on_nic = stream.is_on_nic();
        self.first_window = stream.outbound().window_bytes();
        (self.phase, self.stream) = (SocketPhase::Open, Some(stream));
        self.stalls += 1;
        self.counters.sleeps = 0;
        self.events.push(SocketEvent::Connected);
        self.set_resets_on_close(self.options.resets_on_close);
        self.notice_end();
    }

    /// Takes the bound port again, after a listener, a failed `connect` or a stream has freed it. A
    /// connection on a NIC is left unbound, since a bound id would hold up the device's removal.
    pub fn restore_binding(&mut self) {
        if matches!(self.phase, SocketPhase::Idle | SocketPhase::Ended) && !self.is_on_nic {
            self.binding.restore(self.options.id);
        }
    }

    /// Replaces the ids that hold the port, which the kernel refuses after a change of credentials.
    pub fn renew_ids(&mut self) {
        if self.binding.id.take().is_some() {
            self.restore_binding();
        }
        if let SocketPhase::Listening(backlog) = &mut self.phase
            && backlog.renew_id(&mut self.binding, &self.options)
        {
            self.request_service();
        }
    }

    /// Frees a listener's port for another process, and resets the clients that wait. The next
    /// [`Self::step`] tries to take the port again.
    pub fn suspend_listening(&mut self) {
        if let SocketPhase::Listening(backlog) = &mut self.phase {
            self.events.push(SocketEvent::Retired(backlog.suspend()));
        }
    }

    /// In a forked child, closes the child's copies of the fds and disturbs nothing of the parent's.
    /// A listener is suspended, and a connection is orphaned.
    pub fn detach_from_parent(&mut self) {
        match &mut self.phase {
            SocketPhase::Idle => {}
            SocketPhase::Listening(backlog) => drop(backlog.suspend()),
            phase => *phase = SocketPhase::Orphaned,
        }
        (self.stream, self.binding.id) = (None, None);
        (self.leftover, self.events) = Default::default();
    }

    /// The unspecified address of the socket's family, with port 0.
    pub fn wildcard(&self) -> SocketAddr {
        match self.options.is_ipv6 {
            true => (Ipv6Addr::UNSPECIFIED, 0).into(),
            false => (Ipv4Addr::UNSPECIFIED, 0).into(),
        }
    }

    /// The local address and the peer's, as the connection manager gives them.
    pub fn addresses(&self) -> (Option<SocketAddr>, Option<SocketAddr>) {
        let (local, peer) = match &self.phase {
            SocketPhase::Connecting(dial) => (dial.id().and_then(Id::local_address), None),
            _ => self.endpoints.unzip(),
        };
        (local.or(self.binding.address), peer)
    }

    /// What `getsockname` gives.
    pub fn local_address(&self) -> SocketAddr {
        let address = self.addresses().0.unwrap_or(self.wildcard());
        in_family(address, self.options.is_ipv6)
    }

    /// Polls, and gives what `getpeername` should.
    pub fn peer_address(&mut self) -> Result<SocketAddr> {
        self.poll();
        let peer = self.first_peer_address().filter(|_| self.is_connected());
        Ok(peer.ok_or(Errno::NOTCONN)?)
    }

    /// The peer that the connection was made with, even if it has gone since.
    pub fn first_peer_address(&self) -> Option<SocketAddr> {
        (self.endpoints).map(|(_, peer)| in_family(peer, self.options.is_ipv6))
    }

    /// Another thread may have closed the socket during the call.
    fn check_not_closed(&self) -> Result<()> {
        match self.is_closed {
            true => Err(Errno::BADF.into()),
            false => Ok(()),
        }
    }

    /// Logs the cause, which `errno` alone would not tell.
    fn log_failure(&mut self, call: &str, error: impl Into<engine::error::Error>) -> Error {
        let error = error.into();
        let message = format!("{call} failed: {error}");
        self.events.push(SocketEvent::Log(Level::Warn, message));
        error.into()
    }
}
