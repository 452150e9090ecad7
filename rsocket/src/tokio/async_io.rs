//! `AsyncRead` and `AsyncWrite`, for a stream and for its halves.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use rsocket_core::protocol::Gather;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::split::{OwnedReadHalf, OwnedWriteHalf, ReadHalf, WriteHalf};
use super::stream::Stream;

/// For a type that has an `io`, and a `Wait` of this name for its reads.
macro_rules! impl_async_read {
    ($reader:ty, $wait:ident) => {
        impl AsyncRead for $reader {
            fn poll_read(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                buf: &mut ReadBuf<'_>,
            ) -> Poll<io::Result<()>> {
                let this = self.get_mut();
                this.io.poll_read(&mut this.$wait, cx, buf)
            }
        }
    };
}

impl_async_read!(Stream, reading);
impl_async_read!(ReadHalf<'_>, wait);
impl_async_read!(OwnedReadHalf, wait);

/// For a type that has an `io`, and a `Wait` of this name for its writes.
macro_rules! impl_async_write {
    ($writer:ty, $wait:ident) => {
        impl AsyncWrite for $writer {
            fn poll_write(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                buf: &[u8],
            ) -> Poll<io::Result<usize>> {
                let this = self.get_mut();
                this.io.poll_write(&mut this.$wait, cx, Gather::new(buf))
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                bufs: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                let this = self.get_mut();
                this.io
                    .poll_write(&mut this.$wait, cx, Gather::vectored(bufs))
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
    };
}

impl_async_write!(Stream, writing);
impl_async_write!(WriteHalf<'_>, wait);
impl_async_write!(OwnedWriteHalf, wait);
