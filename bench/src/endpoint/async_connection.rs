//! The socket operations that the `tokio` workload needs, for `tokio::net` and `rsocket::tokio`.

use std::io;
use std::net::SocketAddr;

use tokio::io::{AsyncRead, AsyncWrite};

use super::providers::{self, StreamUsage};

/// Each connection is made with `TCP_NODELAY`.
pub trait AsyncConnection: AsyncRead + AsyncWrite + Unpin + Send + Sized + 'static {
    type Listener;

    /// Returns the listener and its port.
    async fn listen(address: SocketAddr) -> io::Result<(Self::Listener, u16)>;
    async fn accept(listener: &Self::Listener) -> io::Result<Self>;
    async fn connect(server: SocketAddr) -> io::Result<Self>;
    fn usage(&self) -> Option<StreamUsage>;
}

/// Gives both socket types the same implementation, so that the comparison stays fair.
macro_rules! async_connection {
    ($stream:ty, $listener:ty, $usage:expr) => {
        impl AsyncConnection for $stream {
            type Listener = $listener;

            async fn listen(address: SocketAddr) -> io::Result<(Self::Listener, u16)> {
                let listener = <$listener>::bind(address).await?;
                let port = listener.local_addr()?.port();
                Ok((listener, port))
            }

            async fn accept(listener: &Self::Listener) -> io::Result<Self> {
                let (stream, _) = listener.accept().await?;
                stream.set_nodelay(true)?;
                Ok(stream)
            }

            async fn connect(server: SocketAddr) -> io::Result<Self> {
                let stream = <$stream>::connect(server).await?;
                stream.set_nodelay(true)?;
                Ok(stream)
            }

            fn usage(&self) -> Option<StreamUsage> {
                $usage(self)
            }
        }
    };
}

async_connection!(tokio::net::TcpStream, tokio::net::TcpListener, |_| None);
async_connection!(
    rsocket::tokio::Stream,
    rsocket::tokio::Listener,
    |stream: &Self| Some(providers::usage(stream.provider(), stream.counters()))
);
