//! One end of a connection that the kernel makes.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rsocket_providers::Any;
use rsocket_sys::Descriptor;
use rsocket_verbs::{Device, QueuePair, Transition};
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::abi::{self, event};
use super::attributes::{Agreement, Reads, parameters};
use super::handle::{Handle, failure};
use super::{Port, port, records};
use crate::address::scoped;
use crate::connection::{self, Details, Phase};
use crate::options::Options;
use crate::{Error, Event, Id, Pairing, PathRecord, Rejection, Result};

/// The kernel needs some limit. This one outlasts its three neighbour probes.
const RESOLVING: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Connection {
    handle: Handle,
    peer: IpAddr,
    port: u8,
    /// A type of service that came too late for the route, and so holds only for what we send.
    own_class: Option<u8>,
}

/// Where the kernel has put an id.
struct Place {
    device: Device<Any>,
    port: u8,
    local: SocketAddr,
    peer: SocketAddr,
}

impl Place {
    fn of(handle: &Handle, options: Options) -> Result<Self> {
        let found = handle.addresses().map_err(failure("querying an id"))?;
        let ends = [found.src_addr, found.dst_addr].map(records::unpack_address);
        let [Some(local), Some(peer)] = ends.map(|end| end.map(scoped)) else {
            return Err(Error::Handshake("its address is neither IPv4 nor IPv6"));
        };
        Ok(Self {
            device: options.providers.device(u64::from_be(found.node_guid))?,
            port: found.port_num,
            local,
            peer,
        })
    }
}

impl Connection {
    /// Starts to resolve `peer`, from `source` if the id is bound.
    pub fn resolve(source: Option<Port>, peer: SocketAddr, options: Options) -> Result<Self> {
        let handle = match source {
            Some(source) => source.into_source(peer, options)?,
            None => port::create(options)?,
        };
        let handle = handle.ok_or(Error::NoDevice(peer.ip()))?;
        if matches!(peer, SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0)
        {
            return Err(rsocket_verbs::Error::Invalid("a link-local address needs a scope").into());
        }
        if let Some(value) = options.type_of_service {
            let set = handle.set_type_of_service(value);
            set.map_err(failure("setting TOS"))?;
        }
        let begun = handle.resolve_address(peer, options.timeout.unwrap_or(RESOLVING));
        begun.map_err(unresolved(peer.ip()))?;
        Ok(Self {
            handle,
            peer: peer.ip(),
            port: 0,
            own_class: None,
        })
    }

    /// The event for a request that a listener has heard. An error drops it, which rejects it.
    pub(super) fn announce(
        handle: Handle,
        private_data: Vec<u8>,
        options: Options,
    ) -> Result<Event> {
        check_user(options)?;
        let place = Place::of(&handle, options)?;
        let connection = Self {
            handle,
            peer: place.peer.ip(),
            port: place.port,
            own_class: options.type_of_service,
        };
        let id = Id::requested(connection, place.device, (place.local, place.peer), options);
        Ok(Event::ConnectRequest { id, private_data })
    }

    fn settle(&mut self, details: &mut Details) -> Result<Event> {
        let place = Place::of(&self.handle, details.options)?;
        self.port = place.port;
        details.device = Some(place.device);
        (details.local, details.peer) = (Some(place.local), Some(place.peer));
        Ok(Event::AddressResolved)
    }

    /// Takes `pair` to ready-to-send, and then tells the peer, with `reply` if it has called us.
    /// The inner error is the kernel's.
    fn answer(
        &self,
        pair: &mut QueuePair<Any>,
        reply: Option<&[u8]>,
        details: &Details,
    ) -> Result<Result<(), Errno>> {
        let agreement = match Agreement::of(&self.handle) {
            Ok(agreement) => agreement,
            Err(errno) => return Ok(Err(errno)),
        };
        let reads = agreement.reads(max_reads(details));
        let mut path = agreement.path(reads)?;
        path.traffic_class = self.own_class.unwrap_or(path.traffic_class);
        pair.modify(Transition::ReadyToReceive(path))?;
        pair.modify(Transition::ReadyToSend(agreement.retries()))?;
        let reply = reply.map(|data| parameters(pair.number(), reads, data));
        Ok(self.handle.accept(reply))
    }

    /// `None` for an event that changes nothing in this phase.
    fn translate(
        &mut self,
        heard: &abi::Event,
        phase: Phase,
        details: &mut Details,
    ) -> Option<Event> {
        // Every status but a rejection's is a negated `errno`.
        let errno = || match heard.status {
            status @ -4095..0 => Errno::from_raw_os_error(-status),
            _ => Errno::IO,
        };
        Some(match (heard.event, phase) {
            (event::DEVICE_REMOVAL, _) => Event::DeviceRemoved,
            (event::DISCONNECTED, _) => {
                // If this answer fails, the peer times out or hears it when the id is dropped.
                let _ = self.handle.disconnect();
                return (phase != Phase::Closed).then_some(Event::Disconnected);
            }
            // The peer gave up on our last message, which was lost or late.
            (event::REJECTED, Phase::Connected) => Event::Disconnected,
            // A change of the peer's link address comes as unreachable. The queue pair will tell.
            (_, Phase::Connected | Phase::Closed) => return None,
            (event::ADDR_RESOLVED, _) => self.settle(details).unwrap_or_else(Event::Failed),
            (event::ADDR_ERROR, _) => Event::Failed(unresolved(self.peer)(errno())),
            (event::ROUTE_RESOLVED, _) => Event::RouteResolved,
            (event::ROUTE_ERROR, _) => Event::Failed(failure("resolving the route")(errno())),
            (event::CONNECT_RESPONSE, _) => Event::ConnectResponse {
                private_data: heard.private_data(),
            },
            (event::ESTABLISHED, _) => Event::Established,
            (event::REJECTED, _) => {
                let mut private_data = heard.private_data();
                if private_data.iter().all(|&byte| byte == 0) {
                    private_data.clear();
                }
                Event::rejected(rejection(heard.status as u16), private_data)
            }
            (event::CONNECT_ERROR | event::UNREACHABLE, _) => {
                Event::Failed(failure(phase.wait().unwrap_or("connecting"))(errno()))
            }
            _ => return None,
        })
    }
}

impl connection::Connection for Connection {
    fn port(&self) -> u8 {
        self.port
    }

    fn set_type_of_service(&mut self, value: u8, phase: Phase) -> Result<()> {
        if let Phase::ResolvingAddress | Phase::AddressResolved = phase {
            let set = self.handle.set_type_of_service(value);
            return set.map_err(failure("setting TOS"));
        }
        self.own_class = Some(value);
        Ok(())
    }

    fn resolve_route(&mut self, options: Options) -> Option<Event> {
        let timeout = options.timeout.unwrap_or(RESOLVING);
        Some(match self.handle.resolve_route(timeout).err()? {
            REMOVED => Event::DeviceRemoved,
            errno => Event::Failed(failure("resolving the route")(errno)),
        })
    }

    fn set_path(&mut self, path: &PathRecord) -> Result<Option<Event>> {
        let set = self.handle.set_path(path);
        set.map(|()| None).map_err(failure("setting IB_PATH"))
    }

    fn path(&self) -> Result<Option<PathRecord>> {
        self.handle.path().map_err(failure("querying an id"))
    }

    fn pairing(&self) -> Result<Pairing> {
        match Agreement::of(&self.handle) {
            Ok(agreement) => Ok(agreement.pairing()),
            Err(WITHDRAWN) => Err(Error::Withdrawn),
            Err(errno) => Err(failure("querying an id")(errno)),
        }
    }

    fn probe(&mut self, options: Options) -> Option<Event> {
        check_user(options).err().map(Event::Failed)
    }

    fn connect(&mut self, pair: &QueuePair<Any>, data: &[u8], details: &Details) -> Result<()> {
        let request = parameters(pair.number(), Reads::asked(max_reads(details)), data);
        let sent = self.handle.connect(request);
        sent.map_err(|errno| broken("connecting", errno, details))
    }

    fn establish(&mut self, pair: &mut QueuePair<Any>, details: &Details) -> Result<()> {
        match self.answer(pair, None, details)? {
            Err(WITHDRAWN) => Err(Error::Withdrawn),
            sent => sent.map_err(|errno| broken("establishing", errno, details)),
        }
    }

    fn accept(
        &mut self,
        pair: &mut QueuePair<Any>,
        data: &[u8],
        details: &Details,
    ) -> Result<Option<Event>> {
        check_user(details.options)?;
        // The kernel reports nothing of a request, so we learn only now what has become of it.
        match self.answer(pair, Some(data), details)? {
            Ok(()) => Ok(None),
            Err(WITHDRAWN) => Ok(Some(Event::rejected(Rejection::ByPeer, Vec::new()))),
            Err(REMOVED) => Ok(Some(Event::DeviceRemoved)),
            Err(errno) => Err(failure("accepting")(errno)),
        }
    }

    fn reject(&mut self, data: &[u8]) -> Result<()> {
        match self.handle.reject(data) {
            Err(WITHDRAWN | REMOVED) => Ok(()),
            sent => sent.map_err(failure("rejecting")),
        }
    }

    fn disconnect(&mut self) -> Result<()> {
        match self.handle.disconnect() {
            Err(REMOVED) => Ok(()),
            sent => sent.map_err(failure("disconnecting")),
        }
    }

    fn next_event(&mut self, phase: Phase, details: &mut Details) -> Option<Event> {
        loop {
            let event = match self.handle.next_event() {
                Ok(heard) => self.translate(&heard?, phase, details),
                Err(error) => Some(Event::Failed(error)),
            };
            if event.is_some() {
                return event;
            }
        }
    }

    fn interest(&self, _: Phase) -> Option<(&Descriptor, PollFlags)> {
        Some((&self.handle.file, PollFlags::IN))
    }
}

/// What a command gives once the peer has taken back its request or reply.
const WITHDRAWN: Errno = Errno::INVAL;
/// What every command gives once the id's device has gone.
const REMOVED: Errno = Errno::NXIO;

/// The error of a step that closes the id, which will therefore never hear of a removal.
fn broken(step: &'static str, errno: Errno, details: &Details) -> Error {
    if let (REMOVED, Some(device)) = (errno, &details.device) {
        device.mark_lost();
    }
    failure(step)(errno)
}

fn unresolved(peer: IpAddr) -> impl Fn(Errno) -> Error {
    move |errno| match errno {
        Errno::NODEV | Errno::NETUNREACH | Errno::HOSTUNREACH => Error::NoDevice(peer),
        errno => failure("resolving the address")(errno),
    }
}

fn max_reads(details: &Details) -> u8 {
    let device = details.device.as_ref();
    device.map_or(0, |device| device.attributes().max_reads)
}

fn check_user(options: Options) -> Result<()> {
    match options.peer_user {
        Some(_) => Err(Error::UnknownUser),
        None => Ok(()),
    }
}

/// From the reason codes of InfiniBand's reject message.
fn rejection(code: u16) -> Rejection {
    match code {
        // No queue pair, no context, no resources, or too few for RDMA reads.
        1..=3 | 27 => Rejection::Overloaded,
        4 => Rejection::TimedOut,
        // No such service.
        8 => Rejection::NobodyListens,
        10 => Rejection::Stale,
        // A field of the primary or the alternate path, the MTU, or a flow label.
        12..=23 | 26 | 32 | 33 => Rejection::BadPath,
        28 => Rejection::ByPeer,
        code => Rejection::Other(code),
    }
}
