//! Reading, writing and waiting for readiness, which an asynchronous stream and its halves do alike.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use rsocket_core::engine::api::{ReceiveOptions, SocketState, WaitLimit};
use rsocket_core::engine::native::{Attempt, SEND_ROOM};
use rsocket_core::protocol::Gather;
use rustix::event::PollFlags;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf, Ready};

use super::split::{OwnedReadHalf, OwnedWriteHalf, ReadHalf, WriteHalf};
use super::stream::{Io, Stream};
use super::waiting::{Wait, forward};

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

    async fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        if buf.is_empty() {
            return Ok(0);
        }
        let attempt =
            |state: &mut SocketState| state.try_fill(buf.len()).map(|_| state.copy_unread(0, buf));
        self.retry(PollFlags::IN, attempt).await
    }

    #[inline]
    fn read(&self, wait: &mut Wait, cx: &mut Context, buf: &mut ReadBuf) -> Poll<io::Result<()>> {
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
}

/// For types that have an `io`.
macro_rules! impl_end {
    ($($end:ty),+) => {$(
        impl $end {
            /// Waits for any of `interest`, or for the connection to end, and says which has come.
            pub async fn ready(&self, interest: Interest) -> io::Result<Ready> {
                self.io.ready(interest).await
            }

            forward!(Stream:
                peer_addr() -> io::Result<SocketAddr>;
                local_addr() -> io::Result<SocketAddr>;
            );
        }
    )+};
}

/// For types that have an `io`, and a [`Wait`] named `reading`. As in tokio, a half's `peek` takes `&mut self`.
macro_rules! impl_reader {
    ($($reader:ty $(: $mutable:tt)?),+) => {$(
        impl $reader {
            /// Reads bytes, and leaves them to be read again.
            pub async fn peek(&$($mutable)? self, buf: &mut [u8]) -> io::Result<usize> {
                self.io.peek(buf).await
            }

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

        impl AsyncRead for $reader {
            fn poll_read(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                buf: &mut ReadBuf<'_>,
            ) -> Poll<io::Result<()>> {
                let this = self.get_mut();
                this.io.read(&mut this.reading, cx, buf)
            }
        }
    )+};
}

/// For types that have an `io`, and a [`Wait`] named `writing`.
macro_rules! impl_writer {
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

            #[inline]
            fn poll_send(&mut self, cx: &mut Context, mut data: Gather) -> Poll<io::Result<usize>> {
                self.writing.poll(&self.io, cx, SEND_ROOM, |state| state.try_send(&mut data))
            }
        }

        impl AsyncWrite for $writer {
            fn poll_write(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                buf: &[u8],
            ) -> Poll<io::Result<usize>> {
                self.get_mut().poll_send(cx, Gather::new(buf))
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                bufs: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                self.get_mut().poll_send(cx, Gather::vectored(bufs))
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(self.io.shut_down())
            }
        }
    )+};
}

impl_end!(Stream, ReadHalf<'_>, OwnedReadHalf);
impl_end!(WriteHalf<'_>, OwnedWriteHalf);
impl_reader!(Stream, ReadHalf<'_>: mut, OwnedReadHalf: mut);
impl_writer!(Stream, WriteHalf<'_>, OwnedWriteHalf);
