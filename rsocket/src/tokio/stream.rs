//! The counterpart of `tokio::net::TcpStream`.

use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::{fmt, io};

use rsocket_core::engine::native::Counters;
use rustix::event::PollFlags;
use tokio::net::{ToSocketAddrs, lookup_host};

use super::waiting::{Registered, Wait, forward};
use crate::builder::{Builder, no_address};

/// The asynchronous [`crate::Stream`]. Dropping it closes it without waiting.
pub struct Stream {
    pub(super) io: Arc<Io>,
    pub(super) reading: Wait,
    pub(super) writing: Wait,
}

/// What a stream shares with its halves.
pub(super) type Io = Registered<crate::stream::Stream>;

impl Stream {
    /// Connects to the first of the addresses that answers.
    pub async fn connect<A: ToSocketAddrs>(addr: A) -> io::Result<Self> {
        Self::connect_with(&Builder::new(), addr).await
    }

    /// As [`Self::connect`], with a builder's options.
    pub async fn connect_with<A: ToSocketAddrs>(builder: &Builder, addr: A) -> io::Result<Self> {
        let mut last_error = None;
        for address in lookup_host(addr).await? {
            match Self::connect_to(builder, address).await {
                Ok(stream) => return Ok(stream),
                Err(error) => last_error = Some(error),
            }
        }
        Err(last_error.unwrap_or_else(no_address))
    }

    async fn connect_to(builder: &Builder, address: SocketAddr) -> io::Result<Self> {
        let handle = builder.start_connect(address)?;
        // The doorbell, the fd that signals the peer's messages, is registered once the stream is connected.
        let mut io = Registered::without_doorbell(handle, crate::stream::Stream);
        io.retry(PollFlags::OUT, |state| state.try_finish_connect())
            .await?;
        io.find_doorbell()?;
        Ok(Self::new(io))
    }

    /// Takes over a stream, whether blocking or not. Its time-outs do not apply here.
    pub fn from_std(stream: crate::stream::Stream) -> io::Result<Self> {
        Registered::new(stream.0, crate::stream::Stream).map(Self::new)
    }

    fn new(io: Io) -> Self {
        Self {
            io: Arc::new(io),
            reading: Wait::new(),
            writing: Wait::new(),
        }
    }

    /// Gives the stream back for use outside the runtime, in non-blocking mode.
    pub fn into_std(mut self) -> io::Result<crate::stream::Stream> {
        self.reading.leave(&self.io);
        self.writing.leave(&self.io);
        self.io.blocking.set_nonblocking(true)?;
        self.io.blocking.try_clone()
    }

    forward!(Stream:
        take_error() -> io::Result<Option<io::Error>>;
        set_nodelay(nodelay: bool) -> io::Result<()>;
        nodelay() -> io::Result<bool>;
        set_ttl(ttl: u32) -> io::Result<()>;
        ttl() -> io::Result<u32>;
        provider() -> &'static str;
        counters() -> Counters;
    );
}

impl Io {
    /// As in tokio, it is no error that the connection has gone already.
    pub(super) fn shut_down(&self) -> io::Result<()> {
        match self.blocking.shutdown(Shutdown::Write) {
            Err(error) if error.kind() == io::ErrorKind::NotConnected => Ok(()),
            other => other,
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.io.fmt(f)
    }
}
