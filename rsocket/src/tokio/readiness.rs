//! Waiting for readiness, and the calls that never wait, on a stream and on its halves.

use std::io::{self, IoSlice, IoSliceMut};

use rsocket_core::engine::api::{ReceiveOptions, SocketState, WaitLimit};
use rsocket_core::engine::native::Attempt;
use rsocket_core::protocol::Gather;
use rustix::event::PollFlags;
use tokio::io::{Interest, Ready};

use super::split::{OwnedReadHalf, OwnedWriteHalf, ReadHalf, WriteHalf};
use super::stream::{Io, Stream};

impl Io {
    async fn until(&self, interest: PollFlags) -> io::Result<PollFlags> {
        let attempt = |state: &mut SocketState| match state.readiness(interest) {
            events if events.is_empty() => Attempt::Blocked,
            events => Attempt::Done(Ok(events)),
        };
        self.retry(interest, attempt).await
    }

    async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        let (reads, writes) = (interest.is_readable(), interest.is_writable());
        let mut wanted = PollFlags::empty();
        wanted.set(PollFlags::IN | PollFlags::RDHUP, reads);
        wanted.set(PollFlags::OUT, writes);
        let events = self.until(wanted).await?;
        let meanings = [
            (reads, PollFlags::IN, Ready::READABLE),
            (reads, PollFlags::RDHUP, Ready::READ_CLOSED),
            (writes, PollFlags::OUT, Ready::WRITABLE),
            (writes, PollFlags::HUP, Ready::WRITE_CLOSED),
            (interest.is_error(), PollFlags::ERR, Ready::ERROR),
        ];
        Ok((meanings.into_iter())
            .filter(|&(is_wanted, event, _)| is_wanted && events.contains(event))
            .fold(Ready::EMPTY, |all, (.., ready)| all | ready))
    }
}

macro_rules! impl_ready {
    ($($end:ty),+) => {$(
        impl $end {
            /// Waits for any of `interest`, or for the connection to end, and says which has come.
            pub async fn ready(&self, interest: Interest) -> io::Result<Ready> {
                self.io.ready(interest).await
            }
        }
    )+};
}

macro_rules! impl_try_read {
    ($($reader:ty),+) => {$(
        impl $reader {
            /// Waits until [`Self::try_read`] would not give [`io::ErrorKind::WouldBlock`].
            pub async fn readable(&self) -> io::Result<()> {
                self.io.until(PollFlags::IN).await.map(drop)
            }

            /// Reads what has come, or gives [`io::ErrorKind::WouldBlock`].
            pub fn try_read(&self, buf: &mut [u8]) -> io::Result<usize> {
                self.try_read_vectored(&mut [IoSliceMut::new(buf)])
            }

            /// As [`Self::try_read`], into several buffers.
            pub fn try_read_vectored(&self, bufs: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
                let how = ReceiveOptions {
                    limit: WaitLimit::NO_WAIT,
                    ..ReceiveOptions::default()
                };
                Ok(self.io.blocking.0.receive(bufs, how)?)
            }
        }
    )+};
}

macro_rules! impl_try_write {
    ($($writer:ty),+) => {$(
        impl $writer {
            /// Waits until [`Self::try_write`] would not give [`io::ErrorKind::WouldBlock`].
            pub async fn writable(&self) -> io::Result<()> {
                self.io.until(PollFlags::OUT).await.map(drop)
            }

            /// Writes what there is room for, or gives [`io::ErrorKind::WouldBlock`].
            pub fn try_write(&self, buf: &[u8]) -> io::Result<usize> {
                Ok(self.io.blocking.0.send(Gather::new(buf), WaitLimit::NO_WAIT)?)
            }

            /// As [`Self::try_write`], from several buffers.
            pub fn try_write_vectored(&self, bufs: &[IoSlice<'_>]) -> io::Result<usize> {
                Ok(self.io.blocking.0.send(Gather::vectored(bufs), WaitLimit::NO_WAIT)?)
            }
        }
    )+};
}

impl_ready!(
    Stream,
    ReadHalf<'_>,
    WriteHalf<'_>,
    OwnedReadHalf,
    OwnedWriteHalf
);
impl_try_read!(Stream, ReadHalf<'_>, OwnedReadHalf);
impl_try_write!(Stream, WriteHalf<'_>, OwnedWriteHalf);
