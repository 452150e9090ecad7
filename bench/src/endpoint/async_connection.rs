//! What the tokio workload asks of a socket, answered by `tokio::net` and by `rsocket::tokio`.

use std::io;
use std::net::SocketAddr;

use tokio::io::{AsyncRead, AsyncWrite};

use super::account::Account;

/// Each connection is made with `TCP_NODELAY`.
pub trait AsyncConnection: AsyncRead + AsyncWrite + Unpin + Send + Sized + 'static {
    type Listener;

    /// Also returns the port that it took.
    async fn listen(address: SocketAddr) -> io::Result<(Self::Listener, u16)>;
    async fn accept(listener: &Self::Listener) -> io::Result<Self>;
    async fn connect(server: SocketAddr) -> io::Result<Self>;
    fn account(&self) -> Option<Account>;
}

/// One text for both, so that they cannot come to differ.
macro_rules! async_connection {
    ($stream:ty, $listener:ty, $account:expr) => {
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

            fn account(&self) -> Option<Account> {
                $account(self)
            }
        }
    };
}

async_connection!(tokio::net::TcpStream, tokio::net::TcpListener, |_| None);
async_connection!(
    rsocket::tokio::Stream,
    rsocket::tokio::Listener,
    |stream: &Self| Some(Account::new(stream.provider(), stream.counters()))
);
