//! One end of a connection over a NIC. It turns an id's steps into commands to the kernel's
//! connection manager, and the kernel's events into ours.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use rsocket_sys::Descriptor;
use rsocket_verbs::Transition;
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::abi::{self, event};
use super::attributes::{Negotiated, Reads, parameters};
use super::id::{KernelId, command_error};
use super::sys;
use crate::address::scoped;
use crate::backend::{Backend, BackendEvent, HandshakeNumbers, IdDetails, Pair, Phase, StepResult};
use crate::error::{Error, Rejection, Result};
use crate::options::Options;
use crate::path::PathRecord;

/// The default timeout for resolving, which the kernel requires. It outlasts three ARP probes.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct KernelConnection {
    id: KernelId,
    peer: IpAddr,
    port: u8,
    /// A type of service that came too late for the route, and so holds only for what we send.
    late_traffic_class: Option<u8>,
}

impl KernelConnection {
    /// Starts to resolve `peer`.
    pub fn resolve(id: KernelId, peer: SocketAddr, options: Options) -> Result<Self> {
        if matches!(peer, SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0)
        {
            return Err(rsocket_verbs::Error::Invalid("a link-local address needs a scope").into());
        }
        if let Some(value) = options.type_of_service {
            id.set_type_of_service(value)?;
        }
        let begun = id.resolve_address(peer, options.timeout.unwrap_or(RESOLVE_TIMEOUT));
        begun.map_err(resolve_error(peer.ip()))?;
        Ok(Self {
            id,
            peer: peer.ip(),
            port: 0,
            late_traffic_class: None,
        })
    }

    /// The event for a request that a listener has received. An error rejects the request.
    pub fn request_event(id: KernelId, data: Vec<u8>, options: Options) -> Result<BackendEvent> {
        check_user(options)?;
        let mut connection = Box::new(Self {
            id,
            peer: Ipv4Addr::UNSPECIFIED.into(),
            port: 0,
            late_traffic_class: options.type_of_service,
        });
        let mut details = Box::<IdDetails>::default();
        details.options = options;
        connection.record_location(&mut details)?;
        Ok(BackendEvent::ConnectRequest(connection, details, data))
    }

    /// Records the device, port and addresses to which the kernel has bound the id.
    fn record_location(&mut self, details: &mut IdDetails) -> Result<BackendEvent> {
        let (found, providers) = (self.id.addresses()?, details.options.providers);
        let ends = [found.src_addr, found.dst_addr].map(sys::unpack_address);
        let [Some(local), Some(peer)] = ends.map(|end| end.map(scoped)) else {
            return Err(Error::Handshake("its address is neither IPv4 nor IPv6"));
        };
        details.device = Some(providers.device(u64::from_be(found.node_guid))?);
        (details.local, details.peer) = (Some(local), Some(peer));
        (self.port, self.peer) = (found.port_num, peer.ip());
        Ok(BackendEvent::AddressResolved)
    }

    /// Takes `pair` to ready-to-send, and then tells the peer: with `reply` if we accept its
    /// request, and with none if we confirm its reply. The inner error is the kernel's.
    fn make_ready_and_reply(
        &self,
        pair: &mut Pair,
        reply: Option<&[u8]>,
        details: &IdDetails,
    ) -> Result<Result<(), Errno>> {
        let negotiated = match Negotiated::of(&self.id) {
            Ok(negotiated) => negotiated,
            Err(errno) => return Ok(Err(errno)),
        };
        let reads = negotiated.reads(max_reads(details));
        let mut path = negotiated.path(reads)?;
        path.traffic_class = self.late_traffic_class.unwrap_or(path.traffic_class);
        pair.modify(Transition::ReadyToReceive(path))?;
        pair.modify(Transition::ReadyToSend(negotiated.retries()))?;
        let reply = reply.map(|data| parameters(pair.number(), reads, data));
        Ok(self.id.accept(reply))
    }

    /// Translates one of the kernel's events. `None` means that it changes nothing in this phase.
    fn translate(
        &mut self,
        received: &abi::Event,
        phase: Phase,
        details: &mut IdDetails,
    ) -> Option<BackendEvent> {
        // Every status but a rejection's is a negated `errno`.
        let errno = || match received.status {
            status @ -4095..0 => Errno::from_raw_os_error(-status),
            _ => Errno::IO,
        };
        Some(match (received.event, phase) {
            (event::DEVICE_REMOVAL, _) => BackendEvent::DeviceRemoved,
            (event::DISCONNECTED, _) => {
                // If this answer fails, the peer times out, or is told when the id is dropped.
                let _ = self.id.disconnect();
                return (phase != Phase::Closed).then_some(BackendEvent::Disconnected);
            }
            // The peer gave up on our last message, which was lost or late.
            (event::REJECTED, Phase::Connected) => BackendEvent::Disconnected,
            // A change of the peer's link address comes as unreachable. The queue pair will tell.
            (_, Phase::Connected | Phase::Closed) => return None,
            (event::ADDR_RESOLVED, _) => self
                .record_location(details)
                .unwrap_or_else(BackendEvent::Failed),
            (event::ADDR_ERROR, _) => BackendEvent::Failed(resolve_error(self.peer)(errno())),
            (event::ROUTE_RESOLVED, _) => BackendEvent::RouteResolved,
            (event::ROUTE_ERROR, _) => {
                BackendEvent::Failed(command_error("resolving the route")(errno()))
            }
            (event::CONNECT_RESPONSE, _) => BackendEvent::ConnectResponse(received.private_data()),
            (event::ESTABLISHED, _) => BackendEvent::Established,
            (event::REJECTED, _) => {
                let mut private_data = received.private_data();
                if private_data.iter().all(|&byte| byte == 0) {
                    private_data.clear();
                }
                BackendEvent::Rejected(rejection(received.status as u16), private_data)
            }
            (event::CONNECT_ERROR | event::UNREACHABLE, _) => {
                let step = phase.pending_step().unwrap_or("connecting");
                BackendEvent::Failed(command_error(step)(errno()))
            }
            _ => return None,
        })
    }
}

impl Backend for KernelConnection {
    fn port(&self) -> u8 {
        self.port
    }

    fn set_type_of_service(&mut self, value: u8, phase: Phase) -> Result<()> {
        if let Phase::ResolvingAddress | Phase::AddressResolved = phase {
            return self.id.set_type_of_service(value);
        }
        self.late_traffic_class = Some(value);
        Ok(())
    }

    fn resolve_route(&mut self, options: Options) -> Option<BackendEvent> {
        let timeout = options.timeout.unwrap_or(RESOLVE_TIMEOUT);
        Some(match self.id.resolve_route(timeout).err()? {
            REMOVED => BackendEvent::DeviceRemoved,
            errno => BackendEvent::Failed(command_error("resolving the route")(errno)),
        })
    }

    fn set_path(&mut self, path: &PathRecord) -> StepResult {
        let set = self.id.set_path(path);
        set.map(|()| None).map_err(command_error("setting IB_PATH"))
    }

    fn path(&self) -> Result<Option<PathRecord>> {
        self.id.path().map_err(command_error("querying an id"))
    }

    fn handshake_numbers(&self) -> Result<HandshakeNumbers> {
        match Negotiated::of(&self.id) {
            Ok(negotiated) => Ok(negotiated.handshake_numbers()),
            Err(WITHDRAWN) => Err(Error::Withdrawn),
            Err(errno) => Err(command_error("querying an id")(errno)),
        }
    }

    fn probe(&mut self, options: Options) -> Option<BackendEvent> {
        check_user(options).err().map(BackendEvent::Failed)
    }

    fn connect(&mut self, pair: &Pair, data: &[u8], details: &IdDetails) -> Result<()> {
        let request = parameters(pair.number(), Reads::asked(max_reads(details)), data);
        let sent = self.id.connect(request);
        sent.map_err(|errno| fatal_error("connecting", errno, details))
    }

    fn establish(&mut self, pair: &mut Pair, details: &IdDetails) -> Result<()> {
        match self.make_ready_and_reply(pair, None, details)? {
            Err(WITHDRAWN) => Err(Error::Withdrawn),
            sent => sent.map_err(|errno| fatal_error("establishing", errno, details)),
        }
    }

    fn accept(&mut self, pair: &mut Pair, data: &[u8], details: &IdDetails) -> StepResult {
        check_user(details.options)?;
        // The kernel reports nothing of a request, so we learn only now what has become of it.
        match self.make_ready_and_reply(pair, Some(data), details)? {
            Ok(()) => Ok(None),
            Err(WITHDRAWN) => Ok(Some(BackendEvent::Rejected(Rejection::ByPeer, Vec::new()))),
            Err(REMOVED) => Ok(Some(BackendEvent::DeviceRemoved)),
            Err(errno) => Err(command_error("accepting")(errno)),
        }
    }

    fn reject(&mut self, data: &[u8]) -> Result<()> {
        match self.id.reject(data) {
            Err(WITHDRAWN | REMOVED) => Ok(()),
            sent => sent.map_err(command_error("rejecting")),
        }
    }

    fn disconnect(&mut self) -> Result<()> {
        match self.id.disconnect() {
            Err(REMOVED) => Ok(()),
            sent => sent.map_err(command_error("disconnecting")),
        }
    }

    fn next_event(&mut self, phase: Phase, details: &mut IdDetails) -> Option<BackendEvent> {
        loop {
            let event = match self.id.next_event() {
                Ok(received) => self.translate(&received?, phase, details),
                Err(error) => Some(BackendEvent::Failed(error)),
            };
            if event.is_some() {
                return event;
            }
        }
    }

    fn interest(&self, _: Phase) -> Option<(&Descriptor, PollFlags)> {
        Some((&self.id.file, PollFlags::IN))
    }
}

/// The `errno` of a command once the peer has withdrawn its request or reply.
const WITHDRAWN: Errno = Errno::INVAL;
/// The `errno` of every command once the id's device has been removed.
const REMOVED: Errno = Errno::NXIO;

/// The error of a step that closes the id. No removal event can follow, so one is recorded here.
fn fatal_error(step: &'static str, errno: Errno, details: &IdDetails) -> Error {
    if let (REMOVED, Some(device)) = (errno, &details.device) {
        device.set_lost();
    }
    command_error(step)(errno)
}

fn resolve_error(peer: IpAddr) -> impl Fn(Errno) -> Error {
    move |errno| match errno {
        Errno::NODEV | Errno::NETUNREACH | Errno::HOSTUNREACH => Error::NoDevice(peer),
        errno => command_error("resolving the address")(errno),
    }
}

fn max_reads(details: &IdDetails) -> u8 {
    let device = details.device.as_ref();
    device.map_or(0, |device| device.attributes().max_reads)
}

fn check_user(options: Options) -> Result<()> {
    match options.peer_user {
        Some(_) => Err(Error::UnknownUser),
        None => Ok(()),
    }
}

/// Decodes the reason code of InfiniBand's reject message.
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
