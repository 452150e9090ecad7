//! The socket operations that the blocking workloads need, for TCP sockets, Unix sockets and
//! rsocket's Rust API.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener, UnixStream};

use anyhow::{Context, Result};
use socket2::{Domain, SockRef, Socket, Type};

use super::providers::{self, StreamUsage};

pub trait Connection: Read + Write + Sized {
    type Listener;

    /// Returns the listener and its port.
    fn listen(address: SocketAddr) -> io::Result<(Self::Listener, u16)>;
    fn accept(listener: &Self::Listener) -> io::Result<Self>;
    fn connect(server: SocketAddr) -> io::Result<Self>;
    fn finish_sending(&self) -> io::Result<()>;

    fn disable_nagle(&self) -> io::Result<()> {
        Ok(())
    }

    fn usage(&self) -> Option<StreamUsage> {
        None
    }

    /// As [`read_message`]. If `stamps_suffice`, only the stamps (see `pattern`) must be filled in.
    fn receive_block(&mut self, block: &mut [u8], _stamps_suffice: bool) -> Result<bool> {
        read_message(self, block)
    }
}

pub fn with_nodelay<Socket: Connection>(socket: Socket) -> Result<Socket> {
    socket.disable_nagle().context("cannot set TCP_NODELAY")?;
    Ok(socket)
}

/// Fills `message`, or returns false if the stream ends where it would begin.
pub fn read_message(socket: &mut impl Read, message: &mut [u8]) -> Result<bool> {
    let first = socket.read(message).context("cannot receive")?;
    if first > 0 {
        let rest = socket.read_exact(&mut message[first..]);
        rest.context("cannot receive the rest of a message")?;
    }
    Ok(first > 0)
}

/// `std::net` asks for `SOCK_CLOEXEC`, with which librspreload silently makes a TCP socket, and
/// calls `accept4`, which librspreload does not always hook. socket2's raw calls do neither.
impl Connection for TcpStream {
    type Listener = TcpListener;

    fn listen(address: SocketAddr) -> io::Result<(Self::Listener, u16)> {
        let socket = Socket::new_raw(Domain::for_address(address), Type::STREAM, None)?;
        socket.bind(&address.into())?;
        socket.listen(libc::SOMAXCONN)?;
        let listener = TcpListener::from(socket);
        let port = listener.local_addr()?.port();
        Ok((listener, port))
    }

    fn accept(listener: &Self::Listener) -> io::Result<Self> {
        Ok(SockRef::from(listener).accept_raw()?.0.into())
    }

    fn connect(server: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new_raw(Domain::for_address(server), Type::STREAM, None)?;
        socket.connect(&server.into())?;
        Ok(socket.into())
    }

    fn disable_nagle(&self) -> io::Result<()> {
        self.set_nodelay(true)
    }

    fn finish_sending(&self) -> io::Result<()> {
        self.shutdown(Shutdown::Write)
    }
}

impl Connection for rsocket::Stream {
    type Listener = rsocket::Listener;

    fn listen(address: SocketAddr) -> io::Result<(Self::Listener, u16)> {
        let listener = rsocket::Listener::bind(address)?;
        let port = listener.local_addr()?.port();
        Ok((listener, port))
    }

    fn accept(listener: &Self::Listener) -> io::Result<Self> {
        Ok(listener.accept()?.0)
    }

    fn connect(server: SocketAddr) -> io::Result<Self> {
        rsocket::Stream::connect(server)
    }

    fn disable_nagle(&self) -> io::Result<()> {
        self.set_nodelay(true)
    }

    fn finish_sending(&self) -> io::Result<()> {
        self.shutdown(Shutdown::Write)
    }

    fn usage(&self) -> Option<StreamUsage> {
        Some(providers::usage(self.provider(), self.counters()))
    }
}

/// An abstract name that ends in a number, which stands for the port.
fn unix_address(port: u16) -> io::Result<net::SocketAddr> {
    net::SocketAddr::from_abstract_name(format!("rsocket-bench/{port}"))
}

impl Connection for UnixStream {
    type Listener = UnixListener;

    fn listen(_: SocketAddr) -> io::Result<(Self::Listener, u16)> {
        for port in 1..=u16::MAX {
            match UnixListener::bind_addr(&unix_address(port)?) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                bound => return Ok((bound?, port)),
            }
        }
        Err(ErrorKind::AddrInUse.into())
    }

    fn accept(listener: &Self::Listener) -> io::Result<Self> {
        Ok(listener.accept()?.0)
    }

    fn connect(server: SocketAddr) -> io::Result<Self> {
        Self::connect_addr(&unix_address(server.port())?)
    }

    fn finish_sending(&self) -> io::Result<()> {
        self.shutdown(Shutdown::Write)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_may_end_between_messages_only() {
        let mut message = [0; 4];
        let mut pieces = b"ab".chain(&b"cde"[..]);
        assert!(read_message(&mut pieces, &mut message).unwrap());
        assert_eq!(&message, b"abcd");
        assert!(read_message(&mut pieces, &mut message).is_err());
        assert!(!read_message(&mut pieces, &mut message).unwrap());
    }
}
