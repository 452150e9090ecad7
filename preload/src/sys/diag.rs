//! Asks the kernel who owns the far end of a TCP connection on this host.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::os::fd::RawFd;

use once_cell::race::OnceNonZeroUsize;
use rsocket_verbs::Descriptor;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::tcp;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// The attribute that holds a `tcp_info`.
const INET_DIAG_INFO: u16 = 2;
const SYN_SENT: u8 = 2;
/// Its index in every network namespace.
const LOOPBACK: u32 = 1;

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [U16; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    header: Header,
    family: u8,
    protocol: u8,
    extensions: [u8; 2],
    states: u32,
    id: SocketId,
}

#[derive(FromBytes)]
#[repr(C)]
struct Answer {
    family: u8,
    state: u8,
    _timers: [u8; 2],
    id: SocketId,
    _queues: [u32; 3],
    user: u32,
    inode: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FarEnd {
    Elsewhere,
    /// It is here, but no process holds it: it has not been accepted yet, or has been closed.
    Unheld,
    /// A socket has the addresses, but only because NAT has changed ours or its own.
    Translated,
    OwnedBy(u32),
}

pub fn far_end(fd: RawFd, local: SocketAddr, peer: SocketAddr) -> Result<FarEnd> {
    // A socket that is bound to an interface is found only through that one.
    let interface = match peer {
        SocketAddr::V6(peer) if peer.scope_id() != 0 => peer.scope_id(),
        _ => LOOPBACK,
    };
    let ends = [peer, local].map(|end| (end.ip().to_canonical(), end.port()));
    let request = Request {
        header: Header {
            len: size_of::<Request>() as u32,
            kind: SOCK_DIAG_BY_FAMILY,
            flags: libc::NLM_F_REQUEST as u16,
            ..Header::default()
        },
        family: if ends[0].0.is_ipv4() {
            libc::AF_INET
        } else {
            libc::AF_INET6
        } as u8,
        protocol: libc::IPPROTO_TCP as u8,
        extensions: [1 << (INET_DIAG_INFO - 1), 0],
        states: u32::MAX,
        id: SocketId {
            ports: ends.map(|(_, port)| port.into()),
            addresses: ends.map(|(ip, _)| to_wire(ip)),
            interface,
            cookie: [u32::MAX; 2],
        },
    };
    let mut reply = [0u8; 1024];
    let before = tcp::info(fd)?;
    exchange(request.as_bytes(), &mut reply)?;
    let (header, body) = Header::read_from_prefix(&reply).map_err(|_| Errno::PROTO)?;
    if header.kind != SOCK_DIAG_BY_FAMILY {
        return match i32::read_from_prefix(body).map(|(code, _)| code.wrapping_neg()) {
            Ok(libc::ENOENT) => Ok(FarEnd::Elsewhere),
            Ok(code @ 1..4096) => Err(Errno::from_raw_os_error(code)),
            _ => Err(Errno::PROTO),
        };
    }
    let (answer, attributes) = Answer::read_from_prefix(body).map_err(|_| Errno::PROTO)?;
    let found = [0, 1].map(|end| {
        (
            from_wire(answer.family, answer.id.addresses[end]),
            answer.id.ports[end].get(),
        )
    });
    Ok(match answer.inode {
        // With no such connection, the kernel answers with a listener on that port.
        _ if found != ends => FarEnd::Elsewhere,
        // Any user can bind an IPv6 socket to a remote peer's address, and start to connect it to us.
        _ if answer.state == SYN_SENT => FarEnd::Elsewhere,
        0 => FarEnd::Unheld,
        _ if tcp::is_redirected(fd, local, peer) => FarEnd::Translated,
        _ => match tcp_info_in(attributes) {
            Some(far) if far.mirrors(&before, &tcp::info(fd)?) => FarEnd::OwnedBy(answer.user),
            Some(_) => FarEnd::Translated,
            None => return Err(Errno::PROTO),
        },
    })
}

fn tcp_info_in(mut attributes: &[u8]) -> Option<tcp::Info> {
    loop {
        let ([len, kind], rest) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
        let len = usize::from(len).checked_sub(4)?;
        if kind == INET_DIAG_INFO {
            return Some(tcp::Info::read_from_prefix(rest.get(..len)?).ok()?.0);
        }
        attributes = rest.get(len.next_multiple_of(4)..)?;
    }
}

fn exchange(request: &[u8], reply: &mut [u8]) -> Result<()> {
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
    let socket = Descriptor::transient(net::socket_with(
        family,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        protocol,
    )?);
    net::send(&socket, request, SendFlags::empty())?;
    // The kernel answers before `send` returns.
    let (_, _, sender) = net::recvfrom(&socket, reply, RecvFlags::DONTWAIT)?;
    match sender.map(netlink::SocketAddrNetlink::try_from) {
        Some(Ok(sender)) if sender.pid() == 0 => Ok(()),
        _ => Err(Errno::PROTO),
    }
}

fn to_wire(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

fn from_wire(family: u8, bytes: [u8; 16]) -> IpAddr {
    match i32::from(family) {
        libc::AF_INET => [bytes[0], bytes[1], bytes[2], bytes[3]].into(),
        _ => Ipv6Addr::from(bytes).to_canonical(),
    }
}

/// Whether `user` could be anybody: in a user namespace, all who are not mapped show as one id.
pub fn is_overflow_user(user: u32) -> bool {
    /// One more than the id. It never blocks.
    static OVERFLOW: OnceNonZeroUsize = OnceNonZeroUsize::new();
    let read = || {
        let id = *numbers_in(c"/proc/sys/kernel/overflowuid").first()?;
        Some(NonZeroUsize::MIN.saturating_add(id as usize))
    };
    let overflow = OVERFLOW.get_or_try_init(|| read().ok_or(()));
    let overflow = overflow.map_or(65534, |id| id.get() - 1);
    user as usize == overflow && numbers_in(c"/proc/self/uid_map") != [0, 0, u32::MAX]
}

fn numbers_in(path: &std::ffi::CStr) -> Vec<u32> {
    let mut text = [0u8; 128];
    let len = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
        .and_then(|file| rustix::io::read(Descriptor::transient(file), &mut text));
    let text = String::from_utf8_lossy(&text[..len.unwrap_or(0)]);
    text.split_whitespace()
        .filter_map(|word| word.parse().ok())
        .collect()
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn the_far_end_is_found_once_accepted_and_a_listener_is_not_mistaken_for_it() {
        for (bound, dialled) in [
            ("127.0.0.1", "127.0.0.1"),
            ("::1", "::1"),
            ("::ffff:127.0.0.1", "127.0.0.1"),
        ] {
            let listener = TcpListener::bind((bound, 0)).unwrap();
            let client =
                TcpStream::connect((dialled, listener.local_addr().unwrap().port())).unwrap();
            let (local, peer) = (client.local_addr().unwrap(), client.peer_addr().unwrap());
            let fd = client.as_raw_fd();
            assert_eq!(far_end(fd, local, peer), Ok(FarEnd::Unheld));

            let (server, _) = listener.accept().unwrap();
            let us = Ok(FarEnd::OwnedBy(rustix::process::geteuid().as_raw()));
            assert_eq!(far_end(fd, local, peer), us);
            assert_eq!(
                far_end(
                    server.as_raw_fd(),
                    server.local_addr().unwrap(),
                    server.peer_addr().unwrap()
                ),
                us
            );
            assert_eq!(
                far_end(fd, SocketAddr::new(local.ip(), 1), peer),
                Ok(FarEnd::Elsewhere)
            );
        }
    }
}
