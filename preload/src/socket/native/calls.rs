//! The calls that give a native socket its addresses and its peer, with the answers of Linux's TCP.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::RawFd;

use libc::c_int;
use rsocket_core::engine::{Acceptor, IdOptions, in_family};
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net;

use super::dial::options_of;
use super::listener::Listener;
use super::{Native, Stage};
use crate::descriptors;
use crate::epoll::Watch;
use crate::fd::Handle;
use crate::runtime::signals::Shield;
use crate::socket::blocking::time_left;
use crate::socket::{Socket, State};
use crate::stats::reason::Reason;
use crate::sys::{self, tcp};

impl Native {
    fn wildcard(&self) -> SocketAddr {
        match self.is_ipv6 {
            true => (Ipv6Addr::UNSPECIFIED, 0).into(),
            false => (Ipv4Addr::UNSPECIFIED, 0).into(),
        }
    }

    fn check_family(&self, address: SocketAddr) -> Result<()> {
        match (self.is_ipv6, address) {
            (true, SocketAddr::V4(_)) => Err(Errno::INVAL),
            (false, SocketAddr::V6(_)) => Err(Errno::AFNOSUPPORT),
            _ => Ok(()),
        }
    }

    fn bind(&mut self, address: SocketAddr, options: IdOptions) -> Result<()> {
        self.check_family(address)?;
        if !matches!(self.stage, Stage::New) || self.local.is_some() {
            return Err(Errno::INVAL);
        }
        let id = options
            .id(Some(address))
            .map_err(|error| self.refuse("bind", error))?;
        (self.local, self.permit) = (id.local_address(), id.permit());
        self.stage = Stage::Bound(Box::new(id));
        Ok(())
    }

    fn listen(&mut self, backlog: u32, options: IdOptions) -> Result<()> {
        if matches!(self.stage, Stage::New) && self.local.is_none() {
            self.bind(self.wildcard(), options)?;
        }
        if let Stage::New | Stage::Bound(_) = self.stage {
            let acceptor = self.take_id(options).and_then(Acceptor::new);
            let acceptor = acceptor.map_err(|error| self.refuse("listen", error))?;
            self.stage = Stage::Listening(Listener::new(acceptor, options)?);
        }
        let Stage::Listening(listener) = &mut self.stage else {
            return Err(Errno::INVAL);
        };
        listener.set_backlog(backlog);
        self.news.needs_service = true;
        Ok(())
    }

    /// The result of a `connect`, or `None` while the call is under way.
    fn connected(&mut self) -> Option<Result<()>> {
        Some(match self.stage {
            Stage::Connecting(_) => return None,
            Stage::Open(_) | Stage::Over(_) if self.peer.is_some() => {
                match std::mem::replace(&mut self.is_announced, true) {
                    false => Ok(()),
                    true => Err(Errno::ISCONN),
                }
            }
            Stage::Over(_) | Stage::New | Stage::Bound(_) => {
                (self.stage, self.write_shut) = (Stage::New, false);
                Err(self.error.take().unwrap_or(Errno::CONNABORTED))
            }
            _ => Err(Errno::ISCONN),
        })
    }

    fn shutdown(&mut self, how: c_int) -> Result<()> {
        let (reading, writing) = match how {
            libc::SHUT_RD => (true, false),
            libc::SHUT_WR => (false, true),
            libc::SHUT_RDWR => (true, true),
            _ => return Err(Errno::INVAL),
        };
        self.poll();
        match &mut self.stage {
            Stage::Listening(_) if reading => self.enter(Stage::New),
            Stage::Listening(_) => {}
            Stage::Connecting(_) => self.fail(Errno::CONNRESET),
            Stage::Over(_) if !self.write_shut => self.write_shut = writing,
            Stage::Open(link) => {
                self.read_shut |= reading;
                self.write_shut |= writing;
                match (self.read_shut, self.write_shut) {
                    (true, true) => self.end(true),
                    (false, _) => link.stream.shutdown(),
                    (true, false) => {}
                }
            }
            _ => return Err(Errno::NOTCONN),
        }
        self.news.events |= self.events();
        Ok(())
    }
}

impl State {
    /// Fails if another thread has closed the socket.
    pub(super) fn on_native<T>(
        &mut self,
        work: impl FnOnce(&mut Native) -> Result<T>,
    ) -> Result<T> {
        self.with_native(work).unwrap_or(Err(Errno::BADF))
    }

    pub fn bind(&mut self, address: SocketAddr) -> Result<()> {
        let options = options_of(self.fd());
        self.on_native(|native| native.bind(address, options))
    }

    pub fn listen(&mut self, backlog: c_int) -> Result<()> {
        let options = options_of(self.fd());
        self.on_native(|native| native.listen(backlog as u32, options))
    }

    pub(in crate::socket) fn shut_native_down(&mut self, how: c_int) -> Result<()> {
        self.on_native(|native| native.shutdown(how))
    }

    /// As `connect` with no address family does.
    pub fn disconnect_native(&mut self) -> Result<()> {
        self.on_native(|native| {
            native.close(true);
            let news = std::mem::take(&mut native.news);
            *native = *Native::new(native.is_ipv6);
            native.news = news;
            Ok(())
        })
    }

    /// Gives its epoll registrations to the kernel's socket, and returns its numbers.
    pub fn release_to_kernel(&mut self) -> Vec<RawFd> {
        self.watches.drain(..).for_each(Watch::release_to_kernel);
        self.fds.clone()
    }

    pub fn local_address(&mut self) -> Result<SocketAddr> {
        self.on_native(|native| {
            let address = native.dialling_from().or(native.local);
            Ok(in_family(
                address.unwrap_or(native.wildcard()),
                native.is_ipv6,
            ))
        })
    }

    pub fn peer_address(&mut self) -> Result<SocketAddr> {
        self.on_native(|native| {
            let is_closed = matches!(native.stage, Stage::Over(_)) && native.write_shut;
            let peer = native.peer.filter(|_| !is_closed).ok_or(Errno::NOTCONN)?;
            Ok(in_family(peer, native.is_ipv6))
        })
    }

    /// The value of a `SOL_SOCKET` option that the kernel's idle socket would get wrong.
    pub fn native_option(&mut self, name: c_int) -> Option<c_int> {
        self.with_native(|native| match name {
            libc::SO_ACCEPTCONN => Some(matches!(native.stage, Stage::Listening(_)).into()),
            libc::SO_ERROR => {
                native.poll();
                let orphaned =
                    matches!(native.stage, Stage::Orphaned).then_some(Errno::CONNABORTED);
                Some(
                    native
                        .error
                        .take()
                        .or(orphaned)
                        .map_or(0, Errno::raw_os_error),
                )
            }
            _ => None,
        })?
    }
}

impl Handle<Socket> {
    /// Makes it an ordinary TCP socket if the settings leave out the server's port that it is about
    /// to have: `port`, or else its own. The program's call is then the kernel's to make.
    pub fn heed_ports(&self, port: Option<u16>) -> Result<()> {
        let mut state = self.lock();
        let fd = state.fd();
        let unused = state.with_native(|native| {
            matches!(native.stage, Stage::New | Stage::Bound(_)).then_some(native.local)
        });
        let Some(Some(local)) = unused else {
            return Ok(());
        };
        let port = port.or(local.map(|local| local.port()));
        let Err(reason) = Reason::check_port(port.unwrap_or(0)) else {
            return Ok(());
        };
        if local.is_some() {
            net::bind(sys::borrow(fd), &state.local_address()?)?;
        }
        drop(state);
        descriptors::leave_native_mode(self, reason);
        Ok(())
    }

    pub fn connect(&self, to: SocketAddr) -> Result<()> {
        let shield = Shield::raise();
        let mut state = self.lock();
        let options = options_of(state.fd());
        let is_first = state.on_native(|native| {
            native.check_family(to)?;
            let is_first = matches!(native.stage, Stage::New | Stage::Bound(_));
            if is_first {
                native.start_dial(to, options)?;
            }
            Ok(is_first)
        })?;
        let under_way = if is_first {
            Errno::INPROGRESS
        } else {
            Errno::ALREADY
        };
        let (is_nonblocking, mut deadline) = (state.is_nonblocking(), state.send_timeout());
        drop(state);
        loop {
            if !(is_first && is_nonblocking)
                && let Some(result) = self.lock().on_native(|native| Ok(native.connected()))?
            {
                return result;
            }
            let timeout = match time_left(&shield, &mut deadline, 0) {
                _ if is_nonblocking => return Err(under_way),
                Err(Errno::AGAIN) => return Err(under_way),
                other => other?,
            };
            self.sleep_until(&shield, PollFlags::OUT, timeout);
        }
    }

    /// `flags` are those of `accept4`. Returns the new descriptor and its peer's address.
    pub fn accept(&self, flags: c_int) -> Result<(RawFd, SocketAddr)> {
        if flags & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) != 0 {
            return Err(Errno::INVAL);
        }
        let shield = Shield::raise();
        let mut connection = self.next_connection(&shield)?;
        let fd = match descriptors::with_room(|| tcp::new_socket(connection.is_ipv6, flags)) {
            Ok(fd) => fd,
            Err(errno) => {
                self.lock().with_native(|native| match &mut native.stage {
                    Stage::Listening(listener) => listener.put_back(connection),
                    _ => connection.close(true),
                });
                return Err(errno);
            }
        };
        sys::settings::copy_options(self.lock().fd(), fd);
        let peer = in_family(
            connection.peer.unwrap_or(connection.wildcard()),
            connection.is_ipv6,
        );
        connection.news.needs_service = true;
        descriptors::track_native(fd, connection);
        Ok((fd, peer))
    }

    fn next_connection(&self, shield: &Shield) -> Result<Box<Native>> {
        let mut deadline = None;
        loop {
            let mut state = self.lock();
            let taken = state.on_native(|native| {
                let Stage::Listening(listener) = &mut native.stage else {
                    return Err(Errno::INVAL);
                };
                native.news.needs_service |= listener.claim() || listener.is_full();
                Ok(listener.take())
            })?;
            if let Some(connection) = taken {
                return Ok(connection);
            }
            if state.is_nonblocking() {
                return Err(Errno::AGAIN);
            }
            let deadline = deadline.get_or_insert_with(|| state.receive_timeout());
            drop(state);
            self.sleep_until(shield, PollFlags::IN, time_left(shield, deadline, 0)?);
        }
    }
}
