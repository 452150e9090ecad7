//! Lists the IPv4 UDP sockets of this thread's network namespace, in which a peer's permit for a
//! privileged port shows.

use std::net::{Ipv4Addr, SocketAddrV4};

use rsocket_sys::Descriptor;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use crate::host;

pub struct Row {
    pub local: SocketAddrV4,
    pub remote: SocketAddrV4,
    pub owner: u32,
}

/// Reads the list from `/proc`. `None` if that is not mounted.
pub fn from_proc() -> Option<Vec<Row>> {
    let table = host::read_table(c"/proc/thread-self/net/udp");
    (!table.is_empty()).then(|| table.lines().filter_map(parse_line).collect())
}

fn parse_line(line: &str) -> Option<Row> {
    let address = |column: &str| {
        let (ip, port) = column.split_once(':')?;
        let ip = u32::from_str_radix(ip, 16).ok()?.to_ne_bytes();
        let port = u16::from_str_radix(port, 16).ok()?;
        Some(SocketAddrV4::new(ip.into(), port))
    };
    let mut columns = line.split_whitespace();
    Some(Row {
        local: address(columns.nth(1)?)?,
        remote: address(columns.next()?)?,
        owner: columns.nth(4)?.parse().ok()?,
    })
}

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const HEADER: usize = size_of::<libc::nlmsghdr>();

/// Asks `sock_diag`, which a sandbox may deny and a kernel may lack.
pub fn from_netlink() -> Option<Vec<Row>> {
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
    let socket = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol);
    let socket = Descriptor::transient(socket.ok()?);
    net::send(&socket, &dump_request(), SendFlags::empty()).ok()?;
    let (mut rows, mut space) = (Vec::new(), vec![0; 8192]);
    loop {
        // The kernel makes each part of a dump as the one before is read.
        let (len, _) = net::recv(&socket, &mut space[..], RecvFlags::DONTWAIT).ok()?;
        let mut rest = &space[..len];
        while !rest.is_empty() {
            if u16::from_ne_bytes(field(rest, 4)?) != SOCK_DIAG_BY_FAMILY {
                return Some(rows);
            }
            let len = (u32::from_ne_bytes(field(rest, 0)?) as usize).next_multiple_of(4);
            rows.push(parse_message(rest.get(HEADER..len)?)?);
            rest = &rest[len..];
        }
    }
}

/// A header, and an `inet_diag_req_v2` for sockets in any state.
fn dump_request() -> [u8; 72] {
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
    let mut request = [0; 72];
    request[..4].copy_from_slice(&72u32.to_ne_bytes());
    request[4..6].copy_from_slice(&SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    request[6..8].copy_from_slice(&flags.to_ne_bytes());
    request[HEADER..][..2].copy_from_slice(&[libc::AF_INET as u8, libc::IPPROTO_UDP as u8]);
    request[HEADER..][4..8].fill(0xff);
    request
}

/// Parses an `inet_diag_msg`.
fn parse_message(message: &[u8]) -> Option<Row> {
    let address = |ip_at, port_at| {
        let ip = Ipv4Addr::from(field::<4>(message, ip_at)?);
        let port = u16::from_be_bytes(field(message, port_at)?);
        Some(SocketAddrV4::new(ip, port))
    };
    Some(Row {
        local: address(8, 4)?,
        remote: address(24, 6)?,
        owner: u32::from_ne_bytes(field(message, 64)?),
    })
}

fn field<const LEN: usize>(bytes: &[u8], offset: usize) -> Option<[u8; LEN]> {
    bytes.get(offset..)?.first_chunk().copied()
}
