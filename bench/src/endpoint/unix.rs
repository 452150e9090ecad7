//! Unix sockets, under abstract names that end in a number, which stands for the port.

use std::io::{self, ErrorKind};
use std::net::{Shutdown, SocketAddr};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener, UnixStream};

use super::connection::Connection;

fn name(port: u16) -> io::Result<net::SocketAddr> {
    net::SocketAddr::from_abstract_name(format!("rsocket-bench/{port}"))
}

impl Connection for UnixStream {
    type Listener = UnixListener;

    fn listen(_: SocketAddr) -> io::Result<(Self::Listener, u16)> {
        for port in 1..=u16::MAX {
            match UnixListener::bind_addr(&name(port)?) {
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
        Self::connect_addr(&name(server.port())?)
    }

    fn finish_sending(&self) -> io::Result<()> {
        self.shutdown(Shutdown::Write)
    }
}
