//! The counterpart of `tokio::net::TcpListener`.

use std::net::SocketAddr;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use rsocket_core::engine::api::{SocketHandle, SocketState};
use rustix::event::PollFlags;
use tokio::net::{ToSocketAddrs, lookup_host};

use super::stream::Stream;
use super::waiting::{Registered, Wait, forward};

/// The asynchronous [`crate::Listener`].
pub struct Listener {
    io: Registered<crate::listener::Listener>,
    polling: Mutex<Wait>,
}

impl Listener {
    /// Listens on the first of the addresses that can be bound. Port 0 picks a free port.
    pub async fn bind<A: ToSocketAddrs>(addr: A) -> io::Result<Self> {
        let addresses: Vec<_> = lookup_host(addr).await?.collect();
        Self::from_std(crate::listener::Listener::bind(&addresses[..])?)
    }

    /// Takes over a listener, such as one from [`crate::Builder::bind`], in either of its modes.
    pub fn from_std(listener: crate::listener::Listener) -> io::Result<Self> {
        Ok(Self {
            io: Registered::new(listener.0, crate::listener::Listener)?,
            polling: Mutex::new(Wait::new()),
        })
    }

    /// Gives the listener back for use outside the runtime, in non-blocking mode.
    pub fn into_std(self) -> io::Result<crate::listener::Listener> {
        let polling = self.polling.into_inner();
        (polling.unwrap_or_else(PoisonError::into_inner)).leave(&self.io);
        self.io.blocking.set_nonblocking(true)?;
        self.io.blocking.try_clone()
    }

    /// Waits for a connection, and returns it with its peer's address. Several tasks may wait at once.
    pub async fn accept(&self) -> io::Result<(Stream, SocketAddr)> {
        let accepted = self.io.retry(PollFlags::IN, SocketState::try_accept);
        into_async(accepted.await?)
    }

    /// As [`Self::accept`]. Only the task that called it last is woken.
    pub fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(Stream, SocketAddr)>> {
        let mut wait = self.polling.lock().unwrap_or_else(PoisonError::into_inner);
        let accepted = ready!(wait.poll(&self.io, cx, PollFlags::IN, SocketState::try_accept));
        Poll::Ready(accepted.and_then(into_async))
    }

    forward!(Listener:
        local_addr() -> io::Result<SocketAddr>;
        take_error() -> io::Result<Option<io::Error>>;
        set_ttl(ttl: u32) -> io::Result<()>;
        ttl() -> io::Result<u32>;
    );
}

fn into_async(accepted: SocketHandle) -> io::Result<(Stream, SocketAddr)> {
    let (stream, peer) = crate::stream::Stream::with_peer(accepted)?;
    Ok((Stream::from_std(stream)?, peer))
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.io.blocking.fmt(f)
    }
}
