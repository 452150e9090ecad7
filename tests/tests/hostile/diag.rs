//! The kernel's `sock_diag` answer about one TCP socket on this host.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::net as unix;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType, netlink, sockopt};

use crate::wire;

pub const SYN_RECV: u8 = 3;
const SOCK_DIAG_BY_FAMILY: u16 = 20;

pub struct Socket {
    pub state: u8,
    pub cookie: u64,
}

/// `ends` has the socket's own address first.
pub fn find(ends: [SocketAddr; 2]) -> Socket {
    let mut request = [0u8; 72];
    wire::put(&mut request, 0, &72u32.to_ne_bytes());
    wire::put(&mut request, 4, &SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    wire::put(&mut request, 6, &(libc::NLM_F_REQUEST as u16).to_ne_bytes());
    for (index, end) in ends.into_iter().enumerate() {
        let (family, ip) = match end.ip() {
            IpAddr::V4(ip) => (libc::AF_INET, ip.octets().to_vec()),
            IpAddr::V6(ip) => (libc::AF_INET6, ip.octets().to_vec()),
        };
        wire::put(&mut request, 16, &[family as u8, libc::IPPROTO_TCP as u8]);
        wire::put(&mut request, 24 + 2 * index, &end.port().to_be_bytes());
        wire::put(&mut request, 28 + 16 * index, &ip);
    }
    // Any cookie.
    wire::put(&mut request, 64, &[0xff; 8]);
    let protocol = Some(netlink::SOCK_DIAG);
    let link = net::socket(AddressFamily::NETLINK, SocketType::RAW, protocol).unwrap();
    net::send(&link, &request, SendFlags::empty()).unwrap();
    let mut reply = [0u8; 1024];
    net::recv(&link, &mut reply, RecvFlags::empty()).unwrap();
    assert_eq!(reply[4..6], SOCK_DIAG_BY_FAMILY.to_ne_bytes(), "{ends:?}");
    let word = |at: usize| u64::from(u32::from_ne_bytes(reply[at..][..4].try_into().unwrap()));
    Socket {
        state: reply[17],
        cookie: word(64) << 32 | word(60),
    }
}

/// Where a client's socket would meet the server's end of the connection with these addresses.
pub fn rendezvous(socket: impl AsFd, [client, server]: [SocketAddr; 2]) -> unix::SocketAddr {
    let own = sockopt::socket_cookie(socket).unwrap();
    wire::rendezvous([own, find([server, client]).cookie])
}
