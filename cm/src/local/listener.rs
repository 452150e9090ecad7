//! A listening socket, and the callers whose requests have not arrived yet.

use std::collections::VecDeque;
use std::net::SocketAddr;

use rsocket_sys::Descriptor;
use rsocket_sys::process_id::ProcessId;
use rustix::io::Errno;
use rustix::net::{self, Shutdown, SocketFlags};

use super::link::{Link, Received};
use super::message::{Kind, Message};
use super::permit::is_permitted;
use super::{Connection, names};
use crate::options::Options;
use crate::{Address, Error, Event, Result, host};

/// An honest caller is silent only while it makes its queue pair.
const MOST_SILENT: usize = 128;

#[derive(Debug)]
pub struct Listener {
    socket: Descriptor,
    address: Address,
    /// Oldest first. Callers that never speak push each other out.
    callers: VecDeque<Link>,
    backlog: usize,
    maker: ProcessId,
    /// For the callers that are left when it closes.
    options: Options,
}

impl Listener {
    pub fn new(address: Address, backlog: u32, options: Options) -> Result<Self> {
        let socket = match names::take(&names::of_listener(address, options.ipv6_only)) {
            Err(Errno::ADDRINUSE) => return Err(Error::AddressInUse(address)),
            other => other.map_err(Error::from_call("bind"))?,
        };
        let socket = socket.keep().map_err(Error::from_call("dup"))?;
        rsocket_sys::fault_point!("answer.name_taken");
        let backlog = backlog.clamp(1, 4096);
        net::listen(&socket, backlog as i32).map_err(Error::from_call("listen"))?;
        Ok(Self {
            socket,
            address,
            callers: VecDeque::new(),
            backlog: backlog as usize,
            maker: ProcessId::current(),
            options,
        })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = &Descriptor> {
        let callers = self.callers.iter().map(|link| &*link.socket);
        callers.chain([&self.socket])
    }

    pub fn next_event(&mut self, options: Options) -> Option<Event> {
        let request = self.next_request(options).transpose()?;
        let event = request.and_then(|(link, request)| {
            self.check_addresses(&link, &request)?;
            Connection::announce(link, request, options)
        });
        Some(event.unwrap_or_else(Event::TurnedAway))
    }

    /// A caller names both ends, and must not pass for one on another host, or for a privileged one.
    fn check_addresses(&self, link: &Link, request: &Message) -> Result<()> {
        let Address::Port(ours) = self.address else {
            return Ok(());
        };
        let (mut source, mut destination) = (request.source, request.destination);
        host::add_scopes(&mut destination, &mut source);
        let is_here = |end: SocketAddr| Ok(end.ip().is_loopback() || host::is_this_host(end)?);
        let is_ours = destination.port() == ours.port()
            && (destination.ip() == ours.ip().to_canonical()
                || ours.ip().to_canonical().is_unspecified() && is_here(destination)?);
        let is_true: Result<bool> = is_here(source);
        if !(is_ours && is_true?) {
            return Err(Error::Handshake("addresses that are not this host's"));
        }
        is_permitted(link.user()?, source.port())
            .then_some(())
            .ok_or(Error::Handshake(
                "a privileged source port that it has no right to",
            ))
    }

    /// An error is about one caller, which has been sent away. The work is bounded by the backlog.
    fn next_request(&mut self, options: Options) -> Result<Option<(Link, Message)>> {
        for _ in 0..self.callers.len() {
            let Some(link) = self.callers.pop_front() else {
                break;
            };
            if let Some(request) = self.hear(link)? {
                return Ok(Some(request));
            }
        }
        for _ in 0..self.backlog {
            Link::check_room()?;
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = match net::accept_with(&self.socket, flags) {
                Err(Errno::AGAIN | Errno::INTR) => break,
                other => Descriptor::transient(other.map_err(Error::from_call("accept"))?),
            };
            rsocket_sys::fault_point!("answer.caller_taken");
            if let Some(request) = self.hear(Link::vet(socket, options)?)? {
                return Ok(Some(request));
            }
        }
        Ok(None)
    }

    fn hear(&mut self, mut link: Link) -> Result<Option<(Link, Message)>> {
        match link.receive() {
            Ok(Received::Message(message)) if message.kind == Kind::Request => {
                Ok(Some((link, message)))
            }
            Ok(Received::Message(_)) => Err(Error::Handshake("it did not start with a request")),
            Ok(Received::Hangup) => Ok(None),
            Ok(Received::Nothing) => {
                if self.callers.len() == self.backlog.min(MOST_SILENT) {
                    self.callers.pop_front();
                }
                self.callers.push_back(link);
                Ok(None)
            }
            Err(error) => {
                if matches!(error, Error::Version { .. }) {
                    // Any message of ours tells the caller our version.
                    link.send(&Message::new(Kind::Reject, &[])?)?;
                }
                Err(error)
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A forked child's copy keeps the name, but must not keep callers waiting for nobody.
        if self.maker.is_current() && net::shutdown(&self.socket, Shutdown::Both).is_ok() {
            loop {
                match net::accept_with(&self.socket, SocketFlags::CLOEXEC) {
                    Ok(caller) => drop(Link::vet(Descriptor::transient(caller), self.options)),
                    Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => break,
                    Err(Errno::INTR | Errno::CONNABORTED) => {}
                    Err(_) => return,
                }
                if Link::check_room().is_err() {
                    break;
                }
            }
            // Callers may be left in its queue, with descriptors of their own.
            self.socket.suspect();
        }
    }
}
