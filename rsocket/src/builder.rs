//! Options that must be chosen before a socket is made. The methods that make one are beside `Listener` and `Stream`.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use rsocket_core::config::settings::{Settings, providers_named};
use rsocket_core::engine::api::SocketHandle;
use rsocket_core::engine::native::{Error, Options};
use rustix::io::Errno;

/// Makes listeners and streams with other than the default options. A listener's streams get its options.
///
/// A bad value gives [`ErrorKind::InvalidInput`], and names itself, when a socket is made.
///
/// ```
/// # fn main() -> std::io::Result<()> {
/// let builder = rsocket::Builder::new().providers("shm").receive_ring(1 << 20);
/// let listener = builder.bind("127.0.0.1:0")?;
/// let stream = builder.connect(listener.local_addr()?)?;
/// assert_eq!(stream.provider(), "shm");
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    providers: Option<String>,
    receive_ring: Option<usize>,
    send_buffer: Option<usize>,
    mappable_bytes: Option<usize>,
    spin: Option<Duration>,
    type_of_service: Option<u8>,
    reuse_address: bool,
    local_addr: Option<SocketAddr>,
}

impl Builder {
    /// The options of [`Listener::bind`](crate::Listener::bind) and [`Stream::connect`](crate::Stream::connect).
    pub fn new() -> Self {
        Self::default()
    }

    /// The providers to use, in order of preference: any of `shm`, `ibverbs` and `rxe`, between commas.
    ///
    /// The default is `RSOCKET_PROVIDERS`, or without that `shm,ibverbs`. A software device, such
    /// as Soft-RoCE, is used only when the providers are named in one of these two ways.
    pub fn providers(mut self, names: &str) -> Self {
        self.providers = Some(names.to_owned());
        self
    }

    /// How many bytes the peer can send that have not been read: from 4 KiB to 256 MiB, and 512 KiB
    /// by default. Room is given back a quarter at a time.
    pub fn receive_ring(mut self, bytes: usize) -> Self {
        self.receive_ring = Some(bytes);
        self
    }

    /// How many bytes a NIC may have on their way: up to 256 MiB, and 256 KiB by default. It is
    /// rounded up to a power of two of at least 64 KiB. Shared memory needs no such buffer.
    pub fn send_buffer(mut self, bytes: usize) -> Self {
        self.send_buffer = Some(bytes);
        self
    }

    /// How many bytes [`Stream::map`](crate::Stream::map) may have mapped at once: up to 256 MiB, and 16 MiB by default.
    /// Until they are mapped, they cost address space at most.
    pub fn mappable_bytes(mut self, bytes: usize) -> Self {
        self.mappable_bytes = Some(bytes);
        self
    }

    /// How long each wait polls before it sleeps. By default that is up to about 60 µs, and only
    /// while that has been saving sleeps.
    pub fn spin(mut self, time: Duration) -> Self {
        self.spin = Some(time);
        self
    }

    /// The traffic class of a NIC's packets, as `IP_TOS` sets TCP's.
    pub fn type_of_service(mut self, class: u8) -> Self {
        self.type_of_service = Some(class);
        self
    }

    /// Lets streams that all set this connect from one [`Self::local_addr`]. A listener does not
    /// need it: a port is free as soon as it is closed.
    pub fn reuse_address(mut self, reuse: bool) -> Self {
        self.reuse_address = reuse;
        self
    }

    /// The address that streams connect from. Listeners ignore it.
    pub fn local_addr(mut self, addr: SocketAddr) -> Self {
        self.local_addr = Some(addr);
        self
    }

    pub(crate) fn start_connect(&self, to: SocketAddr) -> io::Result<SocketHandle> {
        let socket = SocketHandle::new(self.options()?)?;
        if let Some(from) = self.local_addr {
            socket.lock()?.bind(from)?;
        }
        socket.lock()?.start_connect(to)?;
        Ok(socket)
    }

    pub(crate) fn options(&self) -> Result<Options, Error> {
        let mut options = Options::new(match &self.providers {
            None => Settings::providers_from_env()?,
            Some(names) if !names.contains(char::is_alphanumeric) => {
                let cause = format_args!("{names:?} names no provider");
                return Err(Error::caused(Errno::INVAL, cause));
            }
            Some(names) => providers_named(names).map_err(|expected| {
                let cause = format_args!("no such provider in {names:?}: {expected}");
                Error::caused(Errno::INVAL, cause)
            })?,
        });
        let (least, most) = (Options::SMALLEST_RING, Options::LARGEST_RING);
        if let Some(bytes) = self.receive_ring {
            options.set_receive_ring(check_size("receive_ring", bytes, least, most)?);
        }
        if let Some(bytes) = self.send_buffer {
            options.set_send_buffer(check_size("send_buffer", bytes, 1, most)?);
        }
        if let Some(bytes) = self.mappable_bytes {
            options.params.mappable_bytes =
                check_size("mappable_bytes", bytes, 0, Options::MOST_MAPPABLE)?;
        }
        options.spin = self.spin;
        options.id.type_of_service = self.type_of_service;
        options.id.reuses_address = self.reuse_address;
        Ok(options)
    }
}

fn check_size(name: &str, bytes: usize, least: usize, most: usize) -> Result<usize, Error> {
    if !(least..=most).contains(&bytes) {
        let cause = format_args!("{name} is {bytes} bytes, and must be from {least} to {most}");
        return Err(Error::caused(Errno::INVAL, cause));
    }
    Ok(bytes)
}

pub(crate) fn check_timeout(timeout: Option<Duration>) -> io::Result<Option<Duration>> {
    if timeout == Some(Duration::ZERO) {
        let cause = "a time-out cannot be zero";
        return Err(io::Error::new(ErrorKind::InvalidInput, cause));
    }
    Ok(timeout)
}

pub(crate) fn no_address() -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, "the name has no address")
}

/// Tries each address in turn. If every one fails, the error is the last one's.
pub(crate) fn first_success<T>(
    addresses: impl ToSocketAddrs,
    mut attempt: impl FnMut(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    let mut last_error = None;
    for address in addresses.to_socket_addrs()? {
        match attempt(address) {
            Ok(made) => return Ok(made),
            Err(error) => last_error = Some(error),
        }
    }
    Err(last_error.unwrap_or_else(no_address))
}
