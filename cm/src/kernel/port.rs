//! A port in the kernel's space, and the requests that come to it.

use std::net::{Ipv4Addr, SocketAddr};

use rsocket_sys::Descriptor;
use rustix::io::Errno;

use super::abi::{self, event};
use super::handle::{Handle, failure};
use super::{Connection, records};
use crate::address::scoped;
use crate::options::Options;
use crate::{Error, Event, Result};

#[derive(Debug)]
pub struct Port {
    handle: Handle,
    address: SocketAddr,
}

impl Port {
    /// `address` is one of this host's. `None` if the kernel cannot take calls there.
    pub fn bind(address: SocketAddr, options: Options) -> Result<Option<Self>> {
        let mut address = scoped(address);
        // The kernel would take it for a wildcard, and let in callers from every network.
        if address.ip().is_loopback() {
            return Ok(None);
        }
        let Some(handle) = create(options)? else {
            return Ok(None);
        };
        if address.is_ipv6() {
            // Without it, even one IPv6 address would keep the IPv4 wildcard from its port.
            let only = options.ipv6_only || !address.ip().is_unspecified();
            let set = handle.set_flag(abi::AFONLY, only);
            set.map_err(failure("setting AFONLY"))?;
        }
        match handle.bind(address) {
            Err(Errno::NODEV) => return Ok(None),
            Err(Errno::ACCESS) => return Err(Error::PrivilegedPort(address.port())),
            bound => bound.map_err(conflict("bind", address))?,
        }
        let bound = handle.addresses().map_err(failure("querying an id"))?;
        address = records::unpack_address(bound.src_addr).unwrap_or(address);
        Ok(Some(Self { handle, address }))
    }

    pub fn number(&self) -> u16 {
        self.address.port()
    }

    pub fn descriptor(&self) -> &Descriptor {
        &self.handle.file
    }

    pub fn listen(&self, backlog: u32) -> Result<()> {
        let listening = self.handle.listen(backlog.max(1));
        listening.map_err(conflict("listen", self.address))
    }

    /// The id from which to call `peer`.
    pub(super) fn into_source(self, peer: SocketAddr, options: Options) -> Result<Option<Handle>> {
        let Self { handle, address } = self;
        if address.is_ipv4() == peer.is_ipv4() {
            return Ok(Some(handle));
        }
        if address.is_ipv4() || !address.ip().is_unspecified() || options.ipv6_only {
            return Err(Error::from_call("resolving the address")(
                Errno::AFNOSUPPORT,
            ));
        }
        // The kernel's dual-stack wildcard takes IPv4 calls, but makes none.
        drop(handle);
        let port = Self::bind((Ipv4Addr::UNSPECIFIED, address.port()).into(), options)?;
        Ok(port.map(|port| port.handle))
    }

    pub fn next_event(&self, options: Options) -> Option<Event> {
        loop {
            let heard = match self.handle.next_event() {
                Ok(heard) => heard?,
                Err(error) => return Some(Event::Failed(error)),
            };
            match heard.event {
                event::CONNECT_REQUEST => {
                    let request = self.handle.take_request(heard.id).and_then(|handle| {
                        Connection::announce(handle, heard.private_data(), options)
                    });
                    return Some(request.unwrap_or_else(Event::TurnedAway));
                }
                // A wildcard belongs to no device, and never hears this.
                event::DEVICE_REMOVAL => return Some(Event::DeviceRemoved),
                _ => {}
            }
        }
    }
}

/// An id that is not bound yet. `None` if this process has no connection manager.
pub(super) fn create(options: Options) -> Result<Option<Handle>> {
    let handle = Handle::create()?;
    if let (Some(handle), true) = (&handle, options.reuse_address) {
        let set = handle.set_flag(abi::REUSEADDR, true);
        set.map_err(failure("setting REUSEADDR"))?;
    }
    Ok(handle)
}

/// The kernel says `EADDRNOTAVAIL` where a wildcard is one of the two that overlap.
fn conflict(command: &'static str, address: SocketAddr) -> impl Fn(Errno) -> Error {
    move |errno| match errno {
        Errno::ADDRINUSE | Errno::ADDRNOTAVAIL => Error::AddressInUse(address.into()),
        errno => failure(command)(errno),
    }
}
