//! A port in the kernel connection manager's port space, and the connection requests that arrive on
//! it.

use std::net::{Ipv4Addr, SocketAddr};

use rsocket_sys::Descriptor;
use rustix::io::Errno;

use super::abi::{self, event};
use super::connection::KernelConnection;
use super::id::{KernelId, command_error};
use super::sys;
use crate::address::scoped;
use crate::backend::BackendEvent;
use crate::error::{Error, Result};
use crate::options::Options;

#[derive(Debug)]
pub struct KernelPort {
    id: KernelId,
    address: SocketAddr,
}

impl KernelPort {
    /// Binds `address`, one of this host's. `None` if the kernel cannot take connections there.
    pub fn bind(address: SocketAddr, options: Options) -> Result<Option<Self>> {
        let mut address = scoped(address);
        // The kernel would take loopback for a wildcard, and admit peers from every network.
        if address.ip().is_loopback() {
            return Ok(None);
        }
        let Some(id) = create(options)? else {
            return Ok(None);
        };
        if address.is_ipv6() {
            // Without `AFONLY`, even one IPv6 address would keep the IPv4 wildcard from its port.
            let only = options.ipv6_only || !address.ip().is_unspecified();
            let set = id.set_flag(abi::AFONLY, only);
            set.map_err(command_error("setting AFONLY"))?;
        }
        match id.bind(address) {
            Err(Errno::NODEV) => return Ok(None),
            Err(Errno::ACCESS) => return Err(Error::PrivilegedPort(address.port())),
            bound => bound.map_err(conflict("bind", address))?,
        }
        let bound = id.addresses()?;
        address = sys::unpack_address(bound.src_addr).unwrap_or(address);
        Ok(Some(Self { id, address }))
    }

    pub fn number(&self) -> u16 {
        self.address.port()
    }

    pub fn descriptor(&self) -> &Descriptor {
        &self.id.file
    }

    pub fn listen(&self, backlog: u32) -> Result<()> {
        let listening = self.id.listen(backlog.max(1));
        listening.map_err(conflict("listen", self.address))
    }

    /// The id from which to connect to `peer`.
    fn into_source(self, peer: SocketAddr, options: Options) -> Result<Option<KernelId>> {
        let Self { id, address } = self;
        if address.is_ipv4() == peer.is_ipv4() {
            return Ok(Some(id));
        }
        if address.is_ipv4() || !address.ip().is_unspecified() || options.ipv6_only {
            let failed = Error::from_call("resolving the address");
            return Err(failed(Errno::AFNOSUPPORT));
        }
        // The kernel's dual-stack wildcard accepts IPv4 connections, but cannot make them.
        drop(id);
        let port = Self::bind((Ipv4Addr::UNSPECIFIED, address.port()).into(), options)?;
        Ok(port.map(|port| port.id))
    }

    pub fn next_event(&self, options: Options) -> Option<BackendEvent> {
        loop {
            let received = match self.id.next_event() {
                Ok(received) => received?,
                Err(error) => return Some(BackendEvent::Failed(error)),
            };
            match received.event {
                event::CONNECT_REQUEST => {
                    let request = self.id.take_request(received.id).and_then(|id| {
                        KernelConnection::request_event(id, received.private_data(), options)
                    });
                    return Some(request.unwrap_or_else(BackendEvent::TurnedAway));
                }
                // A wildcard belongs to no device, and never gets this event.
                event::DEVICE_REMOVAL => return Some(BackendEvent::DeviceRemoved),
                _ => {}
            }
        }
    }
}

/// Starts to resolve `peer`, from `source` if the id is bound.
pub fn resolve(
    source: Option<KernelPort>,
    peer: SocketAddr,
    options: Options,
) -> Result<KernelConnection> {
    let id = match source {
        Some(source) => source.into_source(peer, options)?,
        None => create(options)?,
    };
    KernelConnection::resolve(id.ok_or(Error::NoDevice(peer.ip()))?, peer, options)
}

/// An id that is not bound yet. `None` if this process has no connection manager.
fn create(options: Options) -> Result<Option<KernelId>> {
    let id = KernelId::create()?;
    if let (Some(id), true) = (&id, options.reuse_address) {
        let set = id.set_flag(abi::REUSEADDR, true);
        set.map_err(command_error("setting REUSEADDR"))?;
    }
    Ok(id)
}

/// The kernel says `EADDRNOTAVAIL` where a wildcard is one of the two that overlap.
fn conflict(command: &'static str, address: SocketAddr) -> impl Fn(Errno) -> Error {
    move |errno| match errno {
        Errno::ADDRINUSE | Errno::ADDRNOTAVAIL => Error::AddressInUse(address.into()),
        errno => command_error(command)(errno),
    }
}
