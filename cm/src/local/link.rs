//! A connected Unix socket that carries the handshake.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Arc;

use rsocket_verbs::Descriptor;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown,
};
use zerocopy::IntoBytes;

use super::message::{Message, Wire};
use super::names;
use crate::maker::Maker;
use crate::options::Options;
use crate::{Address, Error, Rejection, Result};

#[derive(Debug)]
pub struct Link {
    pub socket: Arc<Descriptor>,
    maker: Maker,
}

pub enum Received {
    Nothing,
    Message(Message),
    Hangup,
}

impl Link {
    /// Calls the listener for `address`, from `socket` if the caller has bound one.
    pub fn dial(
        socket: Option<Descriptor>,
        address: Address,
        options: Options,
    ) -> Result<Result<Self, Rejection>> {
        let socket = socket
            .map_or_else(names::socket, Ok)
            .map_err(Error::from_call("socket"))?;
        for name in names::to_try(address) {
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
        if let Some(expected) = options.peer_user {
            let found =
                super::sys::peer_user(socket.as_fd()).map_err(Error::from_call("SO_PEERCRED"))?;
            if found != expected {
                return Err(Error::Stranger { found, expected });
            }
        }
        Ok(Self {
            socket: Arc::new(socket.keep().map_err(Error::from_call("dup"))?),
            maker: Maker::this_process(),
        })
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
    pub fn receive(&self) -> Result<Received> {
        let mut bytes = [0u8; size_of::<Wire>()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let received = net::recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut control,
            flags,
        );
        let received = match received {
            Ok(received) => received,
            Err(Errno::AGAIN | Errno::INTR) => return Ok(Received::Nothing),
            Err(Errno::CONNRESET) => return Ok(Received::Hangup),
            Err(errno) => return Err(Error::from_call("recvmsg")(errno)),
        };
        let mut descriptors = Vec::new();
        for part in control.drain() {
            if let RecvAncillaryMessage::ScmRights(passed) = part {
                descriptors.extend(passed.map(Descriptor::transient));
            }
        }
        if received.bytes == 0 {
            return Ok(Received::Hangup);
        }
        let mut message = Message::parse(&bytes[..received.bytes])?;
        if descriptors.len() > 1 {
            return Err(Error::Handshake("surplus descriptors"));
        }
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Error::from_call("receiving a descriptor")(Errno::MFILE));
        }
        message.endpoint.memory = descriptors.pop();
        Ok(Received::Message(message))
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
        // Closing tells the peer nothing while a queue pair or a forked child holds the socket.
        if self.maker.is_this_process() {
            self.hang_up();
        }
    }
}
