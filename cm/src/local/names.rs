//! The abstract Unix socket names of local listeners. They carry no version, so that different
//! releases still connect and can report why they disagree.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rsocket_sys::Descriptor;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::address::{Address, canonical};
use crate::error::{self, Error};

pub fn socket() -> Result<Descriptor> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
        .map(Descriptor::transient)
}

pub fn to_unix(name: &str) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(name.as_bytes())
}

/// A new long-lived socket that holds `name`, the name of `address`, until it is closed.
pub fn bind(name: &str, address: Address) -> error::Result<Descriptor> {
    let bound = socket().and_then(|socket| net::bind(&socket, &to_unix(name)?).map(|()| socket));
    let socket = match bound {
        Err(Errno::ADDRINUSE) => return Err(Error::AddressInUse(address)),
        other => other.map_err(Error::from_call("bind"))?,
    };
    socket.into_long_lived().map_err(Error::from_call("dup"))
}

pub fn of_listener(address: Address, ipv6_only: bool) -> String {
    match address {
        Address::Port(address) => {
            let address = canonical(address);
            let only = ipv6_only && address.ip() == Ipv6Addr::UNSPECIFIED;
            let suffix = if only { "/only" } else { "" };
            format!("rsocket/listen/{address}{suffix}")
        }
        Address::Connection { local, peer } => {
            let ends = [canonical(local), canonical(peer)];
            let (low, high) = (ends[0].min(ends[1]), ends[0].max(ends[1]));
            format!("rsocket/tcp/{}/{}", compact(low), compact(high))
        }
        Address::Sockets([one, other]) => {
            format!("rsocket/sockets/{:x}/{:x}", one.min(other), one.max(other))
        }
    }
}

/// The names of the listeners that would take a connection to `address`, the most exact first.
pub fn to_try(address: Address) -> Vec<String> {
    let mut names = vec![of_listener(address, false)];
    if let Address::Port(address) = address {
        let wildcard =
            |ip: IpAddr, only| of_listener(SocketAddr::new(ip, address.port()).into(), only);
        names.push(match canonical(address) {
            SocketAddr::V4(_) => wildcard(Ipv4Addr::UNSPECIFIED.into(), false),
            SocketAddr::V6(_) => wildcard(Ipv6Addr::UNSPECIFIED.into(), true),
        });
        names.push(wildcard(Ipv6Addr::UNSPECIFIED.into(), false));
    }
    names
}

/// A short form of `address`: two IPv6 addresses in their usual form would not fit a socket name.
fn compact(address: SocketAddr) -> String {
    match address {
        SocketAddr::V4(address) => address.to_string(),
        SocketAddr::V6(address) => format!("{:x}:{}", address.ip().to_bits(), address.port()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(local: &str, peer: &str) -> String {
        let (local, peer) = (local.parse().unwrap(), peer.parse().unwrap());
        of_listener(Address::Connection { local, peer }, false)
    }

    #[test]
    fn both_ends_of_a_dual_stack_connection_name_one_rendezvous() {
        let expected = "rsocket/tcp/127.0.0.1:80/127.0.0.1:5000";
        assert_eq!(name("127.0.0.1:5000", "127.0.0.1:80"), expected);
        let mapped = name("[::ffff:127.0.0.1]:80", "[::ffff:127.0.0.1]:5000");
        assert_eq!(mapped, expected);
    }

    #[test]
    fn the_longest_name_fits() {
        let end = "[ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff%4000000000]:65535";
        assert!(to_unix(&name(end, end)).is_ok());
    }
}
