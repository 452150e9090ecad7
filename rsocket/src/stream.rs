//! The counterpart of [`std::net::TcpStream`].

use std::fmt;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use rsocket_core::engine::api::{ReceiveOptions, SocketHandle, WaitLimit};
use rsocket_core::engine::native::Counters;
use rsocket_core::protocol::Gather;
use rsocket_sys::clock::Deadline;
use rustix::io::Errno;

use crate::builder::{Builder, check_timeout, first_success};

/// A connected byte stream. It has the methods of [`std::net::TcpStream`], with the same errors.
///
/// A write is on its way when it returns, so there is nothing to flush. Dropping the last clone
/// closes the stream, and on a NIC waits for the round trip that delivers the last bytes. As on
/// TCP, closing it with bytes unread resets it.
pub struct Stream(pub(crate) SocketHandle);

impl Builder {
    /// As [`Stream::connect`].
    pub fn connect<A: ToSocketAddrs>(&self, addr: A) -> io::Result<Stream> {
        first_success(addr, |address| {
            self.connect_within(address, Deadline::Never)
        })
    }

    /// As [`Stream::connect_timeout`].
    pub fn connect_timeout(&self, addr: &SocketAddr, timeout: Duration) -> io::Result<Stream> {
        let deadline = Deadline::from_duration(check_timeout(Some(timeout))?);
        self.connect_within(*addr, deadline)
    }

    fn connect_within(&self, to: SocketAddr, deadline: Deadline) -> io::Result<Stream> {
        let (socket, mut limit) = (self.start_connect(to)?, WaitLimit::Until(deadline));
        loop {
            match socket.finish_connect(&mut limit).map_err(io::Error::from) {
                Ok(()) => return Ok(Stream(socket)),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Err(io::Error::new(ErrorKind::TimedOut, "connection timed out"));
                }
                Err(error) => return Err(error),
            }
        }
    }
}

impl Stream {
    /// Connects to the first of the addresses that answers.
    pub fn connect<A: ToSocketAddrs>(addr: A) -> io::Result<Self> {
        Builder::new().connect(addr)
    }

    /// Connects, or gives [`io::ErrorKind::TimedOut`] after `timeout`, which cannot be zero.
    pub fn connect_timeout(addr: &SocketAddr, timeout: Duration) -> io::Result<Self> {
        Builder::new().connect_timeout(addr, timeout)
    }

    pub(crate) fn with_peer(accepted: SocketHandle) -> io::Result<(Self, SocketAddr)> {
        let peer = accepted.lock()?.first_peer_address();
        Ok((Self(accepted), peer.ok_or(Errno::NOTCONN)?))
    }

    /// The address of the other end.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.0.lock()?.peer_address()?)
    }

    /// The address of this end.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.0.lock()?.local_address())
    }

    /// Ends reading, writing or both, and wakes the threads that wait to do so.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        Ok(self.0.lock()?.shutdown(how)?)
    }

    /// Another handle to the same stream. They share their bytes, options and counters.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self(self.0.clone()))
    }

    /// Reads bytes, and leaves them to be read again.
    pub fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        let how = ReceiveOptions {
            peeks: true,
            ..ReceiveOptions::default()
        };
        Ok(self.0.receive(&mut [IoSliceMut::new(buf)], how)?)
    }

    /// How long a read may wait before it gives [`io::ErrorKind::WouldBlock`]. It cannot be zero.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.0.lock()?.options.read_timeout = check_timeout(timeout)?;
        Ok(())
    }

    /// As [`Self::set_read_timeout`], for writes. One that has sent some bytes returns their count.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.0.lock()?.options.write_timeout = check_timeout(timeout)?;
        Ok(())
    }

    /// What [`Self::set_read_timeout`] set.
    pub fn read_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(self.0.lock()?.options.read_timeout)
    }

    /// What [`Self::set_write_timeout`] set.
    pub fn write_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(self.0.lock()?.options.write_timeout)
    }

    /// Makes every call that would wait give [`io::ErrorKind::WouldBlock`] instead.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.0.lock()?.options.is_nonblocking = nonblocking;
        Ok(())
    }

    /// Takes the error that the next read or write would have given, if there is one.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        Ok(self.0.lock()?.take_error().map(Into::into))
    }

    /// Stores a value for [`Self::nodelay`]. No write is ever delayed.
    pub fn set_nodelay(&self, nodelay: bool) -> io::Result<()> {
        self.0.lock()?.options.no_delay = nodelay;
        Ok(())
    }

    /// What [`Self::set_nodelay`] stored.
    pub fn nodelay(&self) -> io::Result<bool> {
        Ok(self.0.lock()?.options.no_delay)
    }

    /// Stores a value for [`Self::ttl`], and has no other effect.
    pub fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        Ok(self.0.lock()?.options.set_time_to_live(ttl)?)
    }

    /// What [`Self::set_ttl`] stored.
    pub fn ttl(&self) -> io::Result<u32> {
        Ok(self.0.lock()?.options.time_to_live)
    }

    /// The name of the provider that carries it, as [`Builder::providers`] spells it.
    /// It is empty in a forked child.
    pub fn provider(&self) -> &'static str {
        self.0.lock().map_or("", |state| state.provider())
    }

    /// What it has done so far. In a forked child that is nothing.
    pub fn counters(&self) -> Counters {
        (self.0.lock()).map_or_else(|_| Counters::default(), |state| state.counters)
    }
}

macro_rules! impl_read_and_write {
    ($($stream:ty),+) => {$(
        impl Read for $stream {
            #[inline]
            fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
                self.read_vectored(&mut [IoSliceMut::new(buf)])
            }

            fn read_vectored(&mut self, bufs: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
                Ok(self.0.receive(bufs, ReceiveOptions::default())?)
            }
        }

        impl Write for $stream {
            fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
                Ok(self.0.send(Gather::new(buf), WaitLimit::SocketDefault)?)
            }

            fn write_vectored(&mut self, bufs: &[IoSlice<'_>]) -> io::Result<usize> {
                Ok(self.0.send(Gather::vectored(bufs), WaitLimit::SocketDefault)?)
            }

            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }
    )+};
}

impl_read_and_write!(Stream, &Stream);

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Stream");
        for (name, address) in [("addr", self.local_addr()), ("peer", self.peer_addr())] {
            if let Ok(address) = address {
                fields.field(name, &address);
            }
        }
        fields.field("provider", &self.provider()).finish()
    }
}
