//! A listener for local connections: a listening Unix socket, and the accepted sockets whose
//! requests have not arrived yet.

use std::collections::VecDeque;
use std::net::SocketAddr;

use rsocket_sys::Descriptor;
use rsocket_sys::process_id::ProcessId;
use rustix::io::Errno;
use rustix::net::{self, Shutdown, SocketFlags};

use super::connection::LocalConnection;
use super::message::{Message, MessageKind};
use super::names;
use super::permit::is_permitted;
use super::socket::{HandshakeSocket, Received};
use crate::address::Address;
use crate::backend::BackendEvent;
use crate::error::{Error, Result};
use crate::host;
use crate::options::Options;

/// The most clients that may be connected with no request sent. An honest client is silent only
/// while it makes its queue pair.
const MAX_SILENT: usize = 128;

/// A client's socket, and its first message.
type Request = (HandshakeSocket, Message);

#[derive(Debug)]
pub struct LocalListener {
    socket: Descriptor,
    address: Address,
    /// Clients that have sent nothing yet, oldest first. When it is full, the oldest is dropped.
    clients: VecDeque<HandshakeSocket>,
    backlog: usize,
    creator: ProcessId,
    /// For checking the clients that are still queued when the listener is dropped.
    options: Options,
}

impl LocalListener {
    pub fn new(address: Address, backlog: u32, options: Options) -> Result<Self> {
        let socket = names::bind(&names::of_listener(address, options.ipv6_only), address)?;
        rsocket_sys::fault_point!("answer.name_taken");
        let backlog = backlog.clamp(1, 4096);
        net::listen(&socket, backlog as i32).map_err(Error::from_call("listen"))?;
        Ok(Self {
            socket,
            address,
            clients: VecDeque::new(),
            backlog: backlog as usize,
            creator: ProcessId::current(),
            options,
        })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = &Descriptor> {
        let clients = self.clients.iter().map(|socket| &*socket.fd);
        clients.chain([&self.socket])
    }

    pub fn next_event(&mut self, options: Options) -> Option<BackendEvent> {
        let request = self.next_request(options).transpose()?;
        let event = request.and_then(|(socket, request)| {
            self.check_addresses(&socket, &request)?;
            LocalConnection::request_event(socket, request, options)
        });
        Some(event.unwrap_or_else(BackendEvent::TurnedAway))
    }

    /// A client names both addresses, and must not pass for one on another host or a privileged
    /// port.
    fn check_addresses(&self, socket: &HandshakeSocket, request: &Message) -> Result<()> {
        let Address::Port(ours) = self.address else {
            return Ok(());
        };
        let (mut source, mut destination) = (request.source, request.destination);
        host::add_scopes(&mut destination, &mut source);
        let is_here = |end: SocketAddr| Ok(end.ip().is_loopback() || host::is_this_host(end)?);
        let is_ours = destination.port() == ours.port()
            && (destination.ip() == ours.ip().to_canonical()
                || ours.ip().to_canonical().is_unspecified() && is_here(destination)?);
        let is_source_here: Result<bool> = is_here(source);
        if !(is_ours && is_source_here?) {
            return Err(Error::Handshake("addresses that are not this host's"));
        }
        let forged = Error::Handshake("a privileged source port that it has no right to");
        let has_right = is_permitted(socket.user()?, source.port());
        has_right.then_some(()).ok_or(forged)
    }

    /// Finds the next request. An error concerns one client, which has been dropped. The backlog
    /// bounds the work.
    fn next_request(&mut self, options: Options) -> Result<Option<Request>> {
        for _ in 0..self.clients.len() {
            let Some(socket) = self.clients.pop_front() else {
                break;
            };
            if let Some(request) = self.try_receive_request(socket)? {
                return Ok(Some(request));
            }
        }
        for _ in 0..self.backlog {
            HandshakeSocket::check_close_backlog()?;
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let accepted = match net::accept_with(&self.socket, flags) {
                Err(Errno::AGAIN | Errno::INTR) => break,
                other => Descriptor::transient(other.map_err(Error::from_call("accept"))?),
            };
            rsocket_sys::fault_point!("answer.caller_taken");
            let socket = HandshakeSocket::check_peer(accepted, options)?;
            if let Some(request) = self.try_receive_request(socket)? {
                return Ok(Some(request));
            }
        }
        Ok(None)
    }

    fn try_receive_request(&mut self, mut socket: HandshakeSocket) -> Result<Option<Request>> {
        match socket.receive() {
            Ok(Received::Message(message)) if message.kind == MessageKind::Request => {
                Ok(Some((socket, message)))
            }
            Ok(Received::Message(_)) => Err(Error::Handshake("it did not start with a request")),
            Ok(Received::Hangup) => Ok(None),
            Ok(Received::Nothing) => {
                if self.clients.len() == self.backlog.min(MAX_SILENT) {
                    self.clients.pop_front();
                }
                self.clients.push_back(socket);
                Ok(None)
            }
            Err(error) => {
                if matches!(error, Error::Version { .. }) {
                    // Any message of ours tells the client our version.
                    socket.send(&Message::new(MessageKind::Reject, &[])?)?;
                }
                Err(error)
            }
        }
    }
}

impl Drop for LocalListener {
    fn drop(&mut self) {
        // A forked child's copy keeps the name, but must not keep clients waiting for nobody.
        if self.creator.is_current() && net::shutdown(&self.socket, Shutdown::Both).is_ok() {
            loop {
                match net::accept_with(&self.socket, SocketFlags::CLOEXEC)
                    .map(Descriptor::transient)
                {
                    Ok(client) => drop(HandshakeSocket::check_peer(client, self.options)),
                    Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => break,
                    Err(Errno::INTR | Errno::CONNABORTED) => {}
                    Err(_) => return,
                }
                if HandshakeSocket::check_close_backlog().is_err() {
                    break;
                }
            }
            // Clients may be left in its queue, with descriptors of their own.
            self.socket.defer_close();
        }
    }
}
