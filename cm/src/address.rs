//! Where two ids meet.

use std::net::SocketAddr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Address {
    /// An address and port in the manager's own port space, which is apart from TCP's.
    Port(SocketAddr),
    /// The meeting place of the two ends of a TCP connection. Each names it from its own side.
    Connection { local: SocketAddr, peer: SocketAddr },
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
