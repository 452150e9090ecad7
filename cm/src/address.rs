//! The addresses on which an id listens, or to which it connects, and their canonical forms.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Address {
    /// An address and port in the manager's own port space, which is apart from TCP's.
    Port(SocketAddr),
    /// A rendezvous named after a TCP connection's addresses, each end giving its own view. A later
    /// connection with the same addresses names the same rendezvous.
    Connection { local: SocketAddr, peer: SocketAddr },
    /// The rendezvous of two sockets on this host, by their `SO_COOKIE`s in either order. The kernel
    /// never gives a cookie to a second socket.
    Sockets([u64; 2]),
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self::Port(address)
    }
}

/// One spelling for each address: an IPv4-mapped one becomes IPv4, and flow and scope are dropped.
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// Like [`canonical`], but a link-local address keeps its scope, without which it has no route.
pub(crate) fn scoped(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() => {
            SocketAddrV6::new(*v6.ip(), v6.port(), 0, v6.scope_id()).into()
        }
        other => canonical(other),
    }
}

/// The address to connect to. As on TCP, the wildcard address means the loopback one.
pub(crate) fn destination(address: SocketAddr) -> SocketAddr {
    match scoped(address) {
        SocketAddr::V4(v4) if v4.ip().is_unspecified() => (Ipv4Addr::LOCALHOST, v4.port()).into(),
        SocketAddr::V6(v6) if v6.ip().is_unspecified() => (Ipv6Addr::LOCALHOST, v6.port()).into(),
        real => real,
    }
}
