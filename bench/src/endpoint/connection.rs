//! The socket operations that the blocking workloads need, for TCP sockets, Unix sockets and
//! rsocket's Rust API.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener, UnixStream};

use anyhow::{Context, Result, ensure};
use socket2::{Domain, SockRef, Socket, Type};

use crate::sample::Sample;

pub trait Connection: Read + Write + Sized {
    /// Returns a function that accepts the next connection, and the port that it listens on.
    fn listen(address: SocketAddr) -> io::Result<(impl Fn() -> io::Result<Self>, u16)>;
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
    fn listen(address: SocketAddr) -> io::Result<(impl Fn() -> io::Result<Self>, u16)> {
        let socket = Socket::new_raw(Domain::for_address(address), Type::STREAM, None)?;
        socket.bind(&address.into())?;
        socket.listen(libc::SOMAXCONN)?;
        let listener = TcpListener::from(socket);
        let port = listener.local_addr()?.port();
        let accept = move || Ok(SockRef::from(&listener).accept_raw()?.0.into());
        Ok((accept, port))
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
    fn listen(address: SocketAddr) -> io::Result<(impl Fn() -> io::Result<Self>, u16)> {
        let listener = rsocket::Listener::bind(address)?;
        let port = listener.local_addr()?.port();
        Ok((move || Ok(listener.accept()?.0), port))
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
        Some(stream_usage(self.provider(), self.counters()))
    }
}

/// An abstract name that ends in a number, which stands for the port.
fn unix_address(port: u16) -> io::Result<net::SocketAddr> {
    net::SocketAddr::from_abstract_name(format!("rsocket-bench/{port}"))
}

impl Connection for UnixStream {
    fn listen(_: SocketAddr) -> io::Result<(impl Fn() -> io::Result<Self>, u16)> {
        for port in 1..=u16::MAX {
            match UnixListener::bind_addr(&unix_address(port)?) {
                Ok(listener) => return Ok((move || Ok(listener.accept()?.0), port)),
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                Err(error) => return Err(error),
            }
        }
        Err(ErrorKind::AddrInUse.into())
    }

    fn connect(server: SocketAddr) -> io::Result<Self> {
        Self::connect_addr(&unix_address(server.port())?)
    }

    fn finish_sending(&self) -> io::Result<()> {
        self.shutdown(Shutdown::Write)
    }
}

/// The provider that a stream of the Rust API reports, and the bytes that it has counted.
pub type StreamUsage = (&'static str, u64);

/// Adds the providers of `streams`, which must have counted every byte. Kernel sockets have none.
/// Only a stream can name its provider: the kernel can only say that TCP did not carry the bytes.
pub fn add_providers(
    mut sample: Sample,
    streams: impl IntoIterator<Item = StreamUsage>,
) -> Result<Sample> {
    let (payload_bytes, mut counted) = (sample.payload_bytes.unwrap_or(0), 0);
    for (provider, bytes) in streams {
        ensure!(!provider.is_empty(), "a stream names no provider");
        sample.providers.insert(provider.to_owned());
        counted += bytes;
    }
    ensure!(
        sample.providers.is_empty() || counted == payload_bytes,
        "the streams counted {counted} bytes, and the program {payload_bytes}"
    );
    Ok(sample)
}

pub fn stream_usage(provider: &'static str, counters: rsocket::Counters) -> StreamUsage {
    (provider, counters.bytes_written + counters.bytes_read)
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

    #[test]
    fn providers_are_named_only_for_all_of_the_bytes() {
        let of = |streams: &[StreamUsage]| {
            let sample = Sample::new(Vec::new(), crate::sample::Work::Bytes(10), Some(10));
            let sample =
                add_providers(sample, streams.to_vec()).map_err(|error| error.to_string())?;
            Ok::<_, String>(Vec::from_iter(sample.providers).join(","))
        };
        assert_eq!(of(&[]).unwrap(), "");
        let mixed = of(&[("shm", 3), ("rxe", 3), ("shm", 4)]);
        assert_eq!(mixed.unwrap(), "rxe,shm");
        assert_eq!(
            of(&[("shm", 9)]).unwrap_err(),
            "the streams counted 9 bytes, and the program 10"
        );
        assert_eq!(of(&[("", 10)]).unwrap_err(), "a stream names no provider");
    }
}
