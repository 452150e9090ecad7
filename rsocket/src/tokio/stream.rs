//! The counterpart of `tokio::net::TcpStream`.

use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::{fmt, io};

use rsocket_core::engine::api::SocketState;
use rsocket_core::engine::native::{Counters, SEND_ROOM};
use rsocket_core::protocol::Gather;
use rustix::event::PollFlags;
use tokio::io::ReadBuf;
use tokio::net::{ToSocketAddrs, lookup_host};

use super::waiting::{Registered, Wait};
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
        let mut io =
            Registered::without_doorbell(crate::stream::Stream(builder.start_connect(address)?));
        io.retry(PollFlags::OUT, |state| state.try_finish_connect())
            .await?;
        io.find_doorbell()?;
        Ok(Self::new(io))
    }

    /// Takes over a stream, in either of its modes. Its time-outs do not apply here.
    pub fn from_std(stream: crate::stream::Stream) -> io::Result<Self> {
        Registered::new(stream).map(Self::new)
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

    /// Reads bytes, and leaves them to be read again.
    pub async fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.io.peek(buf).await
    }

    /// The address of the other end.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.io.blocking.peer_addr()
    }

    /// The address of this end.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.io.blocking.local_addr()
    }

    /// As [`crate::Stream::take_error`].
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.io.blocking.take_error()
    }

    /// As [`crate::Stream::set_nodelay`].
    pub fn set_nodelay(&self, nodelay: bool) -> io::Result<()> {
        self.io.blocking.set_nodelay(nodelay)
    }

    /// As [`crate::Stream::nodelay`].
    pub fn nodelay(&self) -> io::Result<bool> {
        self.io.blocking.nodelay()
    }

    /// As [`crate::Stream::set_ttl`].
    pub fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        self.io.blocking.set_ttl(ttl)
    }

    /// As [`crate::Stream::ttl`].
    pub fn ttl(&self) -> io::Result<u32> {
        self.io.blocking.ttl()
    }

    /// As [`crate::Stream::provider`].
    pub fn provider(&self) -> &'static str {
        self.io.blocking.provider()
    }

    /// As [`crate::Stream::counters`].
    pub fn counters(&self) -> Counters {
        self.io.blocking.counters()
    }
}

impl Io {
    pub(super) async fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        if buf.is_empty() {
            return Ok(0);
        }
        let attempt =
            |state: &mut SocketState| state.try_fill(buf.len()).map(|_| state.copy_unread(0, buf));
        self.retry(PollFlags::IN, attempt).await
    }

    #[inline]
    pub(super) fn poll_read(
        &self,
        wait: &mut Wait,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let wanted = buf.remaining();
        if wanted == 0 {
            return Poll::Ready(Ok(()));
        }
        wait.poll(self, cx, PollFlags::IN, |state| {
            state.try_fill(wanted).map(|unread| {
                let copied = state.copy_unread(0, buf.initialize_unfilled_to(unread.min(wanted)));
                buf.advance(copied);
                state.consume(copied);
            })
        })
    }

    #[inline]
    pub(super) fn poll_write(
        &self,
        wait: &mut Wait,
        cx: &mut Context<'_>,
        mut data: Gather<'_>,
    ) -> Poll<io::Result<usize>> {
        wait.poll(self, cx, SEND_ROOM, |state| state.try_send(&mut data))
    }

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
