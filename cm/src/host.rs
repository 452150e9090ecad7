//! What the kernel says of this host's addresses and sockets. Nothing is sent.

use std::ffi::CStr;
use std::net::SocketAddr;

use rsocket_verbs::Descriptor;
use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::address::scoped;
use crate::{Error, Result};

/// Asks the kernel, which lets a socket bind only to an address of this host.
pub fn has_address(address: SocketAddr) -> Result<bool> {
    let mut address = scoped(address);
    address.set_port(0);
    let family = if address.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let probe = rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
        .map(Descriptor::transient)
        .map_err(Error::from_call("socket"))?;
    Ok(!address.ip().is_multicast() && rustix::net::bind(&probe, &address).is_ok())
}

/// A request names no interface. Gives its link-local ends that of our own address, unless
/// several interfaces have that address.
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

/// Empty without `/proc`.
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
