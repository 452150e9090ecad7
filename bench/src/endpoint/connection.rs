//! What the blocking workloads ask of a socket, answered by `std::net` and by rsocket's public API.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};

use anyhow::Result;

use super::account::Account;
use super::read_message;
use crate::sys;

pub trait Connection: Read + Write + Sized {
    type Listener;

    /// Also returns the port that it took.
    fn listen(address: SocketAddr) -> io::Result<(Self::Listener, u16)>;
    fn accept(listener: &Self::Listener) -> io::Result<Self>;
    fn connect(server: SocketAddr) -> io::Result<Self>;
    fn finish_sending(&self) -> io::Result<()>;

    fn send_without_delay(&self) -> io::Result<()> {
        Ok(())
    }

    fn account(&self) -> Option<Account> {
        None
    }

    /// As [`read_message`]. If `stamps_suffice`, it need fill in no more of the block than those.
    fn receive_block(&mut self, block: &mut [u8], _stamps_suffice: bool) -> Result<bool> {
        read_message(self, block)
    }
}

impl Connection for TcpStream {
    type Listener = TcpListener;

    fn listen(address: SocketAddr) -> io::Result<(Self::Listener, u16)> {
        let listener = sys::listen(address)?;
        let port = listener.local_addr()?.port();
        Ok((listener, port))
    }

    fn accept(listener: &Self::Listener) -> io::Result<Self> {
        sys::accept(listener)
    }

    fn connect(server: SocketAddr) -> io::Result<Self> {
        sys::connect(server)
    }

    fn send_without_delay(&self) -> io::Result<()> {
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

    fn send_without_delay(&self) -> io::Result<()> {
        self.set_nodelay(true)
    }

    fn finish_sending(&self) -> io::Result<()> {
        self.shutdown(Shutdown::Write)
    }

    fn account(&self) -> Option<Account> {
        Some(Account::new(self.provider(), self.counters()))
    }
}
