//! A connected Unix socket that carries the handshake.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Arc;

use rsocket_sys::process_id::ProcessId;
use rsocket_sys::{Descriptor, disposal};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::fcntl_get_seals;
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, sockopt,
};
use zerocopy::IntoBytes;

use super::message::{Message, Wire};
use super::names;
use super::permit::{Permit, is_permitted};
use super::ports::Port;
use crate::options::Options;
use crate::{Address, Error, Rejection, Result};

#[derive(Debug)]
pub struct Link {
    pub socket: Arc<Descriptor>,
    maker: ProcessId,
    /// For a privileged source port. The listener may look for it at any time before it answers.
    _permit: Option<Permit>,
    /// The peer is a stranger, or has sent a file that is not memory. No descriptor may be taken from it.
    is_blocked: bool,
}

pub enum Received {
    Nothing,
    Message(Message),
    Hangup,
}

fn peer_user(socket: &Descriptor) -> Result<u32> {
    super::sys::peer_user(socket.as_fd()).map_err(Error::from_call("SO_PEERCRED"))
}

impl Link {
    /// Calls the listener for `address`, from `port` if the caller has bound one.
    pub fn dial(
        port: Option<Port>,
        address: Address,
        options: Options,
    ) -> Result<Result<Self, Rejection>> {
        Self::check_room()?;
        let (socket, permit) = match port {
            Some(port) => (port.socket, port.permit),
            None => (names::socket().map_err(Error::from_call("socket"))?, None),
        };
        permit.iter().for_each(Permit::assign_to_current_user);
        let mut names = names::to_try(address).into_iter();
        let mut link = match Self::call_first(socket, &mut names, options)? {
            Ok(link) => link,
            refused => return Ok(refused),
        };
        link._permit = permit;
        link.check_privilege(address)?;
        // Only our own code keeps a second listener off a port, so another user may have slipped in
        // front of the first. We cannot tell which is which.
        while names.len() > 0 {
            let socket = names::socket().map_err(Error::from_call("socket"))?;
            match Self::call_first(socket, &mut names, Options::default())? {
                Ok(rival)
                    if rival.user()? != link.user()? && rival.check_privilege(address).is_ok() =>
                {
                    return Err(Error::Contested(address));
                }
                Err(Rejection::Overloaded) => return Ok(Err(Rejection::Overloaded)),
                _ => {}
            }
        }
        Ok(Ok(link))
    }

    /// Fails if the listener at the other end could not have bound that port in the kernel.
    fn check_privilege(&self, address: Address) -> Result<()> {
        let Address::Port(address) = address else {
            return Ok(());
        };
        let (user, port) = (self.user()?, address.port());
        is_permitted(user, port)
            .then_some(())
            .ok_or(Error::Unprivileged { user, port })
    }

    /// Fails while peers hold up the closing of many links, since each new one could join them.
    pub fn check_room() -> Result<()> {
        match disposal::is_congested() {
            true => Err(Error::from_call("closing earlier callers")(Errno::MFILE)),
            false => Ok(()),
        }
    }

    fn call_first(
        socket: Descriptor,
        names: &mut impl Iterator<Item = String>,
        options: Options,
    ) -> Result<Result<Self, Rejection>> {
        for name in names {
            match names::to_unix(&name).and_then(|name| net::connect(&socket, &name)) {
                Ok(()) => return Self::vet(socket, options).map(Ok),
                Err(Errno::CONNREFUSED) => {}
                Err(Errno::AGAIN) => return Ok(Err(Rejection::Overloaded)),
                Err(errno) => return Err(Error::from_call("connect")(errno)),
            }
        }
        Ok(Err(Rejection::NobodyListens))
    }

    /// Checks who is at the other end, before anything is sent or received.
    pub fn vet(socket: Descriptor, options: Options) -> Result<Self> {
        let trust = options
            .peer_user
            .map_or(Ok(()), |expected| match peer_user(&socket)? {
                found if found == expected => Ok(()),
                found => Err(Error::Stranger { found, expected }),
            });
        let is_blocked = trust.is_err();
        let wrap = |socket| Self {
            socket: Arc::new(socket),
            maker: ProcessId::current(),
            _permit: None,
            is_blocked,
        };
        // An urgent byte would make it readable with nothing to read, and hide a descriptor.
        let inline = sockopt::set_socket_oobinline(&socket, true);
        let kept = trust
            .and(inline.map_err(Error::from_call("SO_OOBINLINE")))
            .and_then(|()| socket.kept_copy().map_err(Error::from_call("dup")));
        match kept {
            Ok(kept) => Ok(wrap(kept.unwrap_or(socket))),
            Err(error) => {
                drop(wrap(socket));
                Err(error)
            }
        }
    }

    pub fn user(&self) -> Result<u32> {
        peer_user(&self.socket)
    }

    /// A peer that has gone is no error here: the next `receive` reports it.
    pub fn send(&self, message: &Message) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let memory = message
            .endpoint
            .memory
            .as_ref()
            .map(|memory| [memory.as_fd()]);
        if let Some(memory) = &memory {
            control.push(SendAncillaryMessage::ScmRights(memory));
        }
        let wire = message.encode();
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match net::sendmsg(
            &self.socket,
            &[IoSlice::new(wire.as_bytes())],
            &mut control,
            flags,
        ) {
            Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
            Err(errno) => Err(Error::from_call("sendmsg")(errno)),
        }
    }

    /// Reads one message and no more, since doorbell bytes may follow it.
    pub fn receive(&mut self) -> Result<Received> {
        let mut bytes = [0u8; size_of::<Wire>()];
        let (len, memory) = match self.take(&mut bytes)? {
            None => return Ok(Received::Nothing),
            Some((0, _)) => return Ok(Received::Hangup),
            Some(taken) => taken,
        };
        let mut message = Message::parse(&bytes[..len])?;
        message.endpoint.memory = memory;
        Ok(Received::Message(message))
    }

    /// Takes bytes and the memory that came with them. It looks first, and leaves any other
    /// descriptor where it is, since the last close of one can block.
    fn take(&mut self, bytes: &mut [u8]) -> Result<Option<(usize, Option<Descriptor>)>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        // A file that is left in the socket is never flushed, and one that is taken may need a thread.
        let mut control = match self.is_blocked || disposal::is_congested() {
            true => RecvAncillaryBuffer::default(),
            false => RecvAncillaryBuffer::new(&mut space),
        };
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC | RecvFlags::PEEK;
        let seen = net::recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(bytes)],
            &mut control,
            flags,
        );
        let seen = match seen {
            Ok(seen) if seen.bytes > 0 => seen,
            Ok(_) | Err(Errno::CONNRESET) => return Ok(Some((0, None))),
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Err(errno) => return Err(Error::from_call("recvmsg")(errno)),
        };
        let mut descriptors = Vec::new();
        for part in control.drain() {
            if let RecvAncillaryMessage::ScmRights(passed) = part {
                descriptors.extend(passed.map(Descriptor::transient));
            }
        }
        // Closing even a copy of a FUSE file waits for its server, which may be the peer.
        for file in descriptors
            .iter()
            .filter(|file| fcntl_get_seals(file).is_err())
        {
            file.suspect();
            self.is_blocked = true;
        }
        if descriptors.len() > 1 {
            return Err(Error::Handshake("surplus descriptors"));
        }
        if seen.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Error::from_call("receiving a descriptor")(Errno::MFILE));
        }
        if self.is_blocked && !descriptors.is_empty() {
            return Err(Error::Handshake("a descriptor that is not memory"));
        }
        let (len, _) = net::recv(&self.socket, &mut bytes[..seen.bytes], RecvFlags::DONTWAIT)
            .map_err(Error::from_call("recv"))?;
        Ok(Some((len, descriptors.pop())))
    }

    /// Empties a socket that has been shut down. Returns false if that cannot be done safely.
    fn drain(&mut self) -> bool {
        let mut bytes = [0u8; 1024];
        // An honest peer leaves a message or two, and a socketful of doorbell bytes.
        (0..4)
            .map(|_| self.take(&mut bytes))
            .find(|taken| !matches!(taken, Ok(Some((1.., _)))))
            .is_some_and(|last| last.is_ok())
    }

    /// Whether no descriptor waits in the socket. It reads nothing, so another holder loses nothing.
    fn has_only_bytes(&self) -> bool {
        let mut bytes = [0u8; 1024];
        let seen = net::recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut RecvAncillaryBuffer::default(),
            RecvFlags::DONTWAIT | RecvFlags::PEEK,
        );
        seen.is_ok_and(|seen| seen.bytes < bytes.len() && !seen.flags.contains(ReturnFlags::CTRUNC))
    }

    /// Does not read, because the socket's bytes belong to the completion channel by now.
    pub fn has_hung_up(&self) -> bool {
        let mut watched = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        poll(&mut watched, Some(&Timespec::default())) == Ok(1)
    }

    /// Wakes whoever sleeps on either end.
    pub fn hang_up(&self) {
        // It fails only if the peer has hung up first.
        let _ = net::shutdown(&self.socket, Shutdown::Both);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let is_empty = |link: &Self| ioctl_fionread(&link.socket) == Ok(0);
        let is_safe = if self.maker.is_current() {
            // Closing tells the peer nothing while a queue pair or a forked child holds the socket.
            self.hang_up();
            is_empty(self) || self.drain()
        } else {
            // A forked child's copy is the last only if the parent has hung up, and left what it could not drain.
            !self.has_hung_up() || is_empty(self) || self.has_only_bytes()
        };
        if !is_safe {
            self.socket.suspect();
        }
    }
}
