//! Asks the kernel about this host's addresses, through UDP sockets and `/proc`. No
//! packet is sent.

use std::ffi::CStr;
use std::net::SocketAddr;

use rsocket_sys::Descriptor;
use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::address::scoped;
use crate::error::{Error, Result};

/// Whether a socket could bind to `address`.
pub fn has_address(address: SocketAddr) -> Result<bool> {
    let mut address = scoped(address);
    address.set_port(0);
    Ok(!address.ip().is_multicast() && net::bind(&udp_socket(address)?, &address).is_ok())
}

/// Whether a connection to `peer` stays on this host. Binding alone cannot tell, since
/// `ip_nonlocal_bind` allows it for any address. Connecting a UDP socket only looks up the route.
pub fn is_this_host(mut peer: SocketAddr) -> Result<bool> {
    if peer.ip().is_loopback() || peer.ip().is_multicast() {
        return has_address(peer);
    }
    peer.set_port(0);
    let probe = udp_socket(peer)?;
    Ok(if peer.is_ipv4() {
        // There is no route from an address that is not ours.
        net::bind(&probe, &peer).is_ok() && net::connect(&probe, &peer).is_ok()
    } else {
        // The best source for an address of ours is that address.
        let source = net::connect(&probe, &peer).and_then(|()| net::getsockname(&probe));
        let source = source.ok().and_then(|any| SocketAddr::try_from(any).ok());
        source.is_some_and(|source| source.ip() == peer.ip())
    })
}

/// A new UDP socket of the family of `address`.
pub fn udp_socket(address: SocketAddr) -> Result<Descriptor> {
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
        .map(Descriptor::transient)
        .map_err(Error::from_call("socket"))
}

/// Gives a request's link-local addresses their scope, which the request does not carry: the
/// interface that has `local`, unless several have it.
pub fn add_scopes(local: &mut SocketAddr, peer: &mut SocketAddr) {
    let (SocketAddr::V6(local), SocketAddr::V6(peer)) = (local, peer) else {
        return;
    };
    if !local.ip().is_unicast_link_local() && !peer.ip().is_unicast_link_local() {
        return;
    }
    let ours = format!("{:032x} ", local.ip().to_bits());
    let table = read_table(c"/proc/thread-self/net/if_inet6");
    let mut interfaces = table.lines().filter_map(|line| {
        let index = line.strip_prefix(&ours)?.split_whitespace().next()?;
        u32::from_str_radix(index, 16).ok()
    });
    if let (Some(interface), None) = (interfaces.next(), interfaces.next()) {
        for end in [local, peer] {
            if end.ip().is_unicast_link_local() {
                end.set_scope_id(interface);
            }
        }
    }
}

/// Reads a file in `/proc`. The result is empty if that is not mounted.
pub fn read_table(path: &CStr) -> String {
    let mut table = Vec::new();
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    if let Ok(file) = rustix::fs::open(path, flags, Mode::empty()) {
        let (file, mut chunk) = (Descriptor::transient(file), [0u8; 4096]);
        while let Ok(len @ 1..) = rustix::io::retry_on_intr(|| rustix::io::read(&file, &mut chunk))
        {
            table.extend_from_slice(&chunk[..len]);
        }
    }
    String::from_utf8_lossy(&table).into_owned()
}
