//! The reading and writing halves of an asynchronous stream, as `tokio::net` has them.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use super::stream::{Io, Stream};
use super::waiting::Wait;

/// The reading half from [`Stream::split`].
#[derive(Debug)]
pub struct ReadHalf<'a> {
    pub(super) io: &'a Io,
    pub(super) wait: &'a mut Wait,
}

/// The writing half from [`Stream::split`].
#[derive(Debug)]
pub struct WriteHalf<'a> {
    pub(super) io: &'a Io,
    pub(super) wait: &'a mut Wait,
}

/// The reading half from [`Stream::into_split`].
#[derive(Debug)]
pub struct OwnedReadHalf {
    pub(super) io: Arc<Io>,
    pub(super) wait: Wait,
}

/// The writing half from [`Stream::into_split`]. Dropping it shuts down writing.
#[derive(Debug)]
pub struct OwnedWriteHalf {
    pub(super) io: Arc<Io>,
    pub(super) wait: Wait,
    shuts_down: bool,
}

impl Stream {
    /// Halves that borrow the stream, to read and write at once in one task.
    pub fn split(&mut self) -> (ReadHalf<'_>, WriteHalf<'_>) {
        let (io, reading, writing) = (&*self.io, &mut self.reading, &mut self.writing);
        (
            ReadHalf { io, wait: reading },
            WriteHalf { io, wait: writing },
        )
    }

    /// Halves that different tasks can own.
    pub fn into_split(self) -> (OwnedReadHalf, OwnedWriteHalf) {
        let reader = OwnedReadHalf {
            io: Arc::clone(&self.io),
            wait: self.reading,
        };
        let writer = OwnedWriteHalf {
            io: self.io,
            wait: self.writing,
            shuts_down: true,
        };
        (reader, writer)
    }
}

impl OwnedReadHalf {
    /// Joins the halves again, or gives them back if they are of different streams.
    pub fn reunite(self, mut other: OwnedWriteHalf) -> Result<Stream, ReuniteError> {
        if !Arc::ptr_eq(&self.io, &other.io) {
            return Err(ReuniteError(self, other));
        }
        let writing = std::mem::replace(&mut other.wait, Wait::new());
        other.forget();
        Ok(Stream {
            io: self.io,
            reading: self.wait,
            writing,
        })
    }
}

impl OwnedWriteHalf {
    /// As [`OwnedReadHalf::reunite`].
    pub fn reunite(self, other: OwnedReadHalf) -> Result<Stream, ReuniteError> {
        other.reunite(self)
    }

    /// Drops this half and leaves writing open, until the other half is dropped too.
    pub fn forget(mut self) {
        self.shuts_down = false;
    }
}

impl Drop for OwnedWriteHalf {
    fn drop(&mut self) {
        self.wait.leave(&self.io);
        if self.shuts_down {
            // The shutdown fails only in a forked child.
            let _ = self.io.shut_down();
        }
    }
}

/// Two halves that are not of one stream.
#[derive(Debug, thiserror::Error)]
#[error("the halves are of different streams")]
pub struct ReuniteError(pub OwnedReadHalf, pub OwnedWriteHalf);

macro_rules! impl_addresses {
    ($($half:ty),+) => {$(
        impl $half {
            /// The address of the other end.
            pub fn peer_addr(&self) -> io::Result<SocketAddr> {
                self.io.blocking.peer_addr()
            }

            /// The address of this end.
            pub fn local_addr(&self) -> io::Result<SocketAddr> {
                self.io.blocking.local_addr()
            }
        }
    )+};
}

macro_rules! impl_peek {
    ($($half:ty),+) => {$(
        impl $half {
            /// As [`Stream::peek`].
            pub async fn peek(&mut self, buf: &mut [u8]) -> io::Result<usize> {
                self.io.peek(buf).await
            }
        }
    )+};
}

impl_addresses!(ReadHalf<'_>, WriteHalf<'_>, OwnedReadHalf, OwnedWriteHalf);
impl_peek!(ReadHalf<'_>, OwnedReadHalf);
