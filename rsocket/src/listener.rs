//! The counterpart of [`std::net::TcpListener`].

use std::iter::FusedIterator;
use std::net::{SocketAddr, ToSocketAddrs};
use std::{fmt, io};

use rsocket_core::engine::api::{SocketHandle, SocketState, WaitLimit};
use rustix::event::PollFlags;
use rustix::io::Errno;

use crate::builder::{Builder, first_success};
use crate::stream::Stream;

/// The backlog that `std::net` asks for.
const BACKLOG: i32 = 128;

/// Takes connections from every provider at once. It has the methods of [`std::net::TcpListener`].
///
/// About 128 clients are connected before they are accepted. Further ones wait, for up to 30 s.
pub struct Listener(pub(crate) SocketHandle);

/// The endless iterator of [`Listener::incoming`].
#[derive(Debug)]
#[must_use = "iterators do nothing until they are used"]
pub struct Incoming<'a>(&'a Listener);

impl Builder {
    /// As [`Listener::bind`].
    pub fn bind<A: ToSocketAddrs>(&self, addr: A) -> io::Result<Listener> {
        let options = self.options()?;
        first_success(addr, |address| {
            let socket = SocketHandle::new(options)?;
            socket.lock()?.bind(address)?;
            socket.lock()?.listen(BACKLOG)?;
            Ok(Listener(socket))
        })
    }
}

impl Listener {
    /// Listens on the first of the addresses that can be bound. Port 0 picks a free port.
    pub fn bind<A: ToSocketAddrs>(addr: A) -> io::Result<Self> {
        Builder::new().bind(addr)
    }

    /// Waits for a connection, and returns it with its peer's address.
    pub fn accept(&self) -> io::Result<(Stream, SocketAddr)> {
        loop {
            let limit = &mut WaitLimit::SocketDefault;
            match self.0.retry(PollFlags::IN, limit, SocketState::try_accept) {
                Err(error) if error.errno() == Errno::INTR => {}
                accepted => return Stream::with_peer(accepted?),
            }
        }
    }

    /// Accepts again and again.
    pub fn incoming(&self) -> Incoming<'_> {
        Incoming(self)
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.0.lock()?.local_address())
    }

    /// Another handle to the same listener, which closes with the last of them.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self(self.0.clone()))
    }

    /// Makes [`Self::accept`] give [`io::ErrorKind::WouldBlock`] instead of waiting. Accepted
    /// streams start in blocking mode.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.0.lock()?.options.is_nonblocking = nonblocking;
        Ok(())
    }

    /// Takes the reason why the last client was turned away, if one was.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        Ok(self.0.lock()?.take_error().map(Into::into))
    }

    /// Stores a value for [`Self::ttl`], and has no other effect.
    pub fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        Ok(self.0.lock()?.options.set_time_to_live(ttl)?)
    }

    /// What [`Self::set_ttl`] stored.
    pub fn ttl(&self) -> io::Result<u32> {
        Ok(self.0.lock()?.options.time_to_live)
    }
}

impl Iterator for Incoming<'_> {
    type Item = io::Result<Stream>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.accept().map(|(stream, _)| stream))
    }
}

impl FusedIterator for Incoming<'_> {}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Listener");
        if let Ok(addr) = self.local_addr() {
            fields.field("addr", &addr);
        }
        fields.finish()
    }
}
