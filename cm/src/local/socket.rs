//! The connected Unix socket that carries a local handshake, and its defences against an untrusted
//! peer: checking the peer's user, and never blocking on the `close` of an fd that it sends.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Arc;

use rsocket_sys::process_id::ProcessId;
use rsocket_sys::{Descriptor, deferred_close};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::fcntl_get_seals;
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, sockopt,
};
use zerocopy::IntoBytes;

use super::message::{Message, Wire};
use super::permit::{Permit, is_permitted};
use super::ports::LocalPort;
use super::{names, sys};
use crate::address::Address;
use crate::error::{Error, Rejection, Result};
use crate::options::Options;

#[derive(Debug)]
pub struct HandshakeSocket {
    pub fd: Arc<Descriptor>,
    creator: ProcessId,
    /// Held for a privileged source port, since the listener may check it at any time before it
    /// answers.
    _permit: Option<Permit>,
    /// The peer is the wrong user, or has sent a file that is not a memfd. No fd may be taken from
    /// it.
    is_untrusted: bool,
}

/// The result of a non-blocking read of one message.
pub enum Received {
    Nothing,
    Message(Message),
    Hangup,
}

fn peer_user(socket: &Descriptor) -> Result<u32> {
    sys::peer_user(socket.as_fd()).map_err(Error::from_call("SO_PEERCRED"))
}

impl HandshakeSocket {
    /// Connects to the listener for `address`, from `port` if the id has bound one.
    pub fn connect(
        port: Option<LocalPort>,
        address: Address,
        options: Options,
    ) -> Result<Result<Self, Rejection>> {
        Self::check_close_backlog()?;
        let (socket, permit) = match port {
            Some(port) => (port.socket, port.permit),
            None => (names::socket().map_err(Error::from_call("socket"))?, None),
        };
        permit.iter().for_each(Permit::assign_to_current_user);
        let mut names = names::to_try(address).into_iter();
        let mut first = match Self::connect_first(socket, &mut names, options)? {
            Ok(first) => first,
            refused => return Ok(refused),
        };
        first._permit = permit;
        first.check_privilege(address)?;
        // Only our own code keeps a second listener off a port, so another user may have slipped in
        // front of the first. We cannot tell which is which.
        while names.len() > 0 {
            let socket = names::socket().map_err(Error::from_call("socket"))?;
            match Self::connect_first(socket, &mut names, Options::default())? {
                Ok(rival)
                    if rival.user()? != first.user()? && rival.check_privilege(address).is_ok() =>
                {
                    return Err(Error::Contested(address));
                }
                Err(Rejection::Overloaded) => return Ok(Err(Rejection::Overloaded)),
                _ => {}
            }
        }
        Ok(Ok(first))
    }

    /// Fails if the listener at the other end could not have bound that port in the kernel.
    fn check_privilege(&self, address: Address) -> Result<()> {
        let Address::Port(address) = address else {
            return Ok(());
        };
        let (user, port) = (self.user()?, address.port());
        let refusal = Error::Unprivileged { user, port };
        is_permitted(user, port).then_some(()).ok_or(refusal)
    }

    /// Fails while peers block the closing of many sockets, since each new one could add to those.
    pub fn check_close_backlog() -> Result<()> {
        match deferred_close::is_congested() {
            true => Err(Error::from_call("closing earlier callers")(Errno::MFILE)),
            false => Ok(()),
        }
    }

    /// Connects to the first of `names` that has a listener.
    fn connect_first(
        socket: Descriptor,
        names: &mut impl Iterator<Item = String>,
        options: Options,
    ) -> Result<Result<Self, Rejection>> {
        for name in names {
            match names::to_unix(&name).and_then(|name| net::connect(&socket, &name)) {
                Ok(()) => return Self::check_peer(socket, options).map(Ok),
                Err(Errno::CONNREFUSED) => {}
                Err(Errno::AGAIN) => return Ok(Err(Rejection::Overloaded)),
                Err(errno) => return Err(Error::from_call("connect")(errno)),
            }
        }
        Ok(Err(Rejection::NobodyListens))
    }

    /// Checks who is at the other end, before anything is sent or received.
    pub fn check_peer(socket: Descriptor, options: Options) -> Result<Self> {
        let check_user = |expected| match peer_user(&socket)? {
            found if found == expected => Ok(()),
            found => Err(Error::Stranger { found, expected }),
        };
        let trust = options.peer_user.map_or(Ok(()), check_user);
        let is_untrusted = trust.is_err();
        let wrap = |socket| Self {
            fd: Arc::new(socket),
            creator: ProcessId::current(),
            _permit: None,
            is_untrusted,
        };
        // An urgent byte would make the socket readable with nothing to read, and hide a descriptor.
        let inline = sockopt::set_socket_oobinline(&socket, true);
        let kept = trust
            .and(inline.map_err(Error::from_call("SO_OOBINLINE")))
            .and_then(|()| socket.long_lived_copy().map_err(Error::from_call("dup")));
        match kept {
            Ok(kept) => Ok(wrap(kept.unwrap_or(socket))),
            Err(error) => {
                drop(wrap(socket));
                Err(error)
            }
        }
    }

    pub fn user(&self) -> Result<u32> {
        peer_user(&self.fd)
    }

    /// Sends a message and its memfd. A peer that has gone is no error: the next `receive` reports
    /// it.
    pub fn send(&self, message: &Message) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let memfd = message.endpoint.memory.as_ref();
        let memory = memfd.map(|memfd| [memfd.as_fd()]);
        if let Some(memory) = &memory {
            control.push(SendAncillaryMessage::ScmRights(memory));
        }
        let wire = message.encode();
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let bytes = [IoSlice::new(wire.as_bytes())];
        match net::sendmsg(&self.fd, &bytes, &mut control, flags) {
            Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
            Err(errno) => Err(Error::from_call("sendmsg")(errno)),
        }
    }

    /// Reads one message and no more, since doorbell bytes may follow it.
    pub fn receive(&mut self) -> Result<Received> {
        let mut bytes = [0u8; size_of::<Wire>()];
        let (len, memory) = match self.receive_bytes(&mut bytes)? {
            None => return Ok(Received::Nothing),
            Some((0, _)) => return Ok(Received::Hangup),
            Some(taken) => taken,
        };
        let mut message = Message::parse(&bytes[..len])?;
        message.endpoint.memory = memory;
        Ok(Received::Message(message))
    }

    /// Receives bytes and the memfd that came with them. It peeks first, and leaves any other fd in
    /// the socket, since the last close of one can block.
    fn receive_bytes(&mut self, bytes: &mut [u8]) -> Result<Option<(usize, Option<Descriptor>)>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        // Without a buffer the fds stay in the socket, where they cost nothing. One that is
        // received may need a thread to close it.
        let mut control = match self.is_untrusted || deferred_close::is_congested() {
            true => RecvAncillaryBuffer::default(),
            false => RecvAncillaryBuffer::new(&mut space),
        };
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC | RecvFlags::PEEK;
        let buffers = &mut [IoSliceMut::new(bytes)];
        let peeked = match net::recvmsg(&self.fd, buffers, &mut control, flags) {
            Ok(peeked) if peeked.bytes > 0 => peeked,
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
        for file in descriptors.iter().filter(|it| fcntl_get_seals(it).is_err()) {
            file.defer_close();
            self.is_untrusted = true;
        }
        if descriptors.len() > 1 {
            return Err(Error::Handshake("surplus descriptors"));
        }
        if peeked.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Error::from_call("receiving a descriptor")(Errno::MFILE));
        }
        if self.is_untrusted && !descriptors.is_empty() {
            return Err(Error::Handshake("a descriptor that is not memory"));
        }
        let (len, _) = net::recv(&self.fd, &mut bytes[..peeked.bytes], RecvFlags::DONTWAIT)
            .map_err(Error::from_call("recv"))?;
        Ok(Some((len, descriptors.pop())))
    }

    /// Empties a socket that has been shut down. Returns false if that cannot be done safely.
    fn drain(&mut self) -> bool {
        let mut bytes = [0u8; 1024];
        // An honest peer leaves a message or two, and a socketful of doorbell bytes.
        (0..4)
            .map(|_| self.receive_bytes(&mut bytes))
            .find(|taken| !matches!(taken, Ok(Some((1.., _)))))
            .is_some_and(|last| last.is_ok())
    }

    /// Whether no descriptor waits in the socket. It reads nothing, so another holder loses nothing.
    fn has_only_bytes(&self) -> bool {
        let mut bytes = [0u8; 1024];
        let (into, no_fds) = (&mut [IoSliceMut::new(&mut bytes)], &mut Default::default());
        let flags = RecvFlags::DONTWAIT | RecvFlags::PEEK;
        let peeked = net::recvmsg(&self.fd, into, no_fds, flags);
        peeked.is_ok_and(|peeked| {
            peeked.bytes < bytes.len() && !peeked.flags.contains(ReturnFlags::CTRUNC)
        })
    }

    /// Whether the peer has shut down. It reads nothing: the bytes belong to the completion
    /// channel.
    pub fn has_hung_up(&self) -> bool {
        let mut watched = [PollFd::new(&self.fd, PollFlags::RDHUP)];
        poll(&mut watched, Some(&Timespec::default())) == Ok(1)
    }

    /// Wakes whoever sleeps on either end.
    pub fn hang_up(&self) {
        // This fails only if the peer has hung up first.
        let _ = net::shutdown(&self.fd, Shutdown::Both);
    }
}

impl Drop for HandshakeSocket {
    fn drop(&mut self) {
        let is_empty = |this: &Self| ioctl_fionread(&this.fd) == Ok(0);
        let is_safe = if self.creator.is_current() {
            // Closing tells the peer nothing while a queue pair or a forked child holds the socket.
            self.hang_up();
            is_empty(self) || self.drain()
        } else {
            // A forked child's copy is the last only if the parent has hung up, and left what it could not drain.
            !self.has_hung_up() || is_empty(self) || self.has_only_bytes()
        };
        if !is_safe {
            self.fd.defer_close();
        }
    }
}
