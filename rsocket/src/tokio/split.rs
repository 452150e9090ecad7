//! The reading and writing halves of an asynchronous stream, as `tokio::net` has them.

use std::sync::Arc;

use super::stream::{Io, Stream};
use super::waiting::Wait;

/// The reading half from [`Stream::split`].
#[derive(Debug)]
pub struct ReadHalf<'a> {
    pub(super) io: &'a Io,
    pub(super) reading: &'a mut Wait,
}

/// The writing half from [`Stream::split`].
#[derive(Debug)]
pub struct WriteHalf<'a> {
    pub(super) io: &'a Io,
    pub(super) writing: &'a mut Wait,
}

/// The reading half from [`Stream::into_split`].
#[derive(Debug)]
pub struct OwnedReadHalf {
    pub(super) io: Arc<Io>,
    pub(super) reading: Wait,
}

/// The writing half from [`Stream::into_split`]. Dropping it shuts down writing.
#[derive(Debug)]
pub struct OwnedWriteHalf {
    pub(super) io: Arc<Io>,
    pub(super) writing: Wait,
    shuts_down: bool,
}

impl Stream {
    /// Halves that borrow the stream, to read and write at once in one task.
    pub fn split(&mut self) -> (ReadHalf<'_>, WriteHalf<'_>) {
        let (io, reading, writing) = (&*self.io, &mut self.reading, &mut self.writing);
        (ReadHalf { io, reading }, WriteHalf { io, writing })
    }

    /// Halves that different tasks can own.
    pub fn into_split(self) -> (OwnedReadHalf, OwnedWriteHalf) {
        let reader = OwnedReadHalf {
            io: Arc::clone(&self.io),
            reading: self.reading,
        };
        let writer = OwnedWriteHalf {
            io: self.io,
            writing: self.writing,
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
        let writing = std::mem::replace(&mut other.writing, Wait::new());
        other.forget();
        Ok(Stream {
            io: self.io,
            reading: self.reading,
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
        self.writing.leave(&self.io);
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
