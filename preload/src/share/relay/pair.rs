//! Makes the local TCP connection behind a proxy socket, with the real connection's IP addresses where it can.
//! The program gets the *near* end, and the relay keeps the *far* one.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};

use rsocket_core::engine::wait::retry::retry_until;
use rsocket_sys::Descriptor;
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, sockopt};

use crate::runtime::clock::{self, MILLISECOND, Nanos};
use crate::runtime::kernel_poll::{poll_entry, poll_timeout};
use crate::sys::{borrow, network, tcp};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// How long to wait for a handshake in this namespace, before a private one is tried. It is over when `connect`
/// returns, unless a firewall drops it, loopback is down or the kernel has deferred its packets.
const FIRST_TRY: Nanos = 2 * MILLISECOND;

pub struct Pair {
    pub near: Descriptor,
    pub far: Descriptor,
    /// The two sockets have a network namespace of their own.
    pub is_private: bool,
}

fn family_of(is_ipv4: bool) -> AddressFamily {
    match is_ipv4 {
        true => AddressFamily::INET,
        false => AddressFamily::INET6,
    }
}

fn socket_for(address: SocketAddr, kind: SocketType) -> Result<Descriptor> {
    let family = family_of(address.is_ipv4());
    let socket = Descriptor::transient(net::socket_with(family, kind, FLAGS, None)?);
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    Ok(socket)
}

fn any_port(mut address: SocketAddr) -> SocketAddr {
    address.set_port(0);
    address
}

/// Whether `address` is this host's. Binding alone proves nothing where `ip_nonlocal_bind` is set. With IPv4 a
/// route can start only at a local address, and with IPv6 only a local address is chosen as its own source.
fn is_local(address: SocketAddr) -> bool {
    let ip = address.ip().to_canonical();
    // No packet is sent.
    let source = || {
        let probe = socket_for(address, SocketType::DGRAM).ok()?;
        if ip.is_ipv4() {
            net::bind(&probe, &any_port(address)).ok()?;
        }
        net::connect(&probe, &address).ok()?;
        Some(tcp::local_address(probe.as_raw_fd())?.ip())
    };
    ip.is_loopback() || source() == Some(address.ip())
}

/// The near end has the IP addresses of a socket with these two, unless the peer is remote and no
/// network namespace can be made.
pub fn connect((local, peer): (SocketAddr, SocketAddr)) -> Result<Pair> {
    let in_this_namespace = |listener, deadline| {
        let sockets = two_sockets(local)?;
        join(sockets, any_port(local), any_port(listener), deadline)
    };
    let is_local = is_local(peer);
    if is_local && let Ok(pair) = in_this_namespace(peer, clock::now() + FIRST_TRY) {
        return Ok(pair);
    }
    in_private_namespace(local, peer)
        .or_else(|_| in_this_namespace(if is_local { peer } else { local }, Nanos::MAX))
}

fn two_sockets(address: SocketAddr) -> Result<[Descriptor; 2]> {
    let socket = || socket_for(address, SocketType::STREAM);
    Ok([socket()?, socket()?])
}

fn in_private_namespace(local: SocketAddr, peer: SocketAddr) -> Result<Pair> {
    let family = family_of(peer.ip().to_canonical().is_ipv4());
    let sockets = network::in_private_namespace(family, || two_sockets(local))?;
    // IPv6 otherwise binds only to an address that an interface has.
    (sockets.iter()).try_for_each(|socket| sockopt::set_ip_freebind(socket, true))?;
    let on_loopback = |mut address: SocketAddr| {
        if let SocketAddr::V6(address) = &mut address {
            address.set_scope_id(network::LOOPBACK);
        }
        address
    };
    let mut pair = join(sockets, on_loopback(local), on_loopback(peer), Nanos::MAX)?;
    sockopt::set_ip_freebind(&pair.near, false)?;
    pair.is_private = true;
    Ok(pair)
}

fn join(
    [near, listener]: [Descriptor; 2],
    local: SocketAddr,
    peer: SocketAddr,
    deadline: Nanos,
) -> Result<Pair> {
    net::bind(&listener, &peer)?;
    net::listen(&listener, 16)?;
    net::bind(&near, &local)?;
    match net::connect(&near, &net::getsockname(&listener)?) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(errno) => return Err(errno),
    }
    let mut far = Err(Errno::TIMEDOUT);
    retry_until(|| {
        far = match net::accept_with(&listener, FLAGS).map(Descriptor::transient) {
            Err(Errno::AGAIN) => sockopt::socket_error(&near)
                .flatten()
                .and(Err(Errno::TIMEDOUT)),
            // A stranger may have connected to the listener.
            Ok(far) if !are_joined(&near, &far) => Err(Errno::TIMEDOUT),
            accepted => accepted,
        };
        !matches!(far, Err(Errno::TIMEDOUT)) || clock::now() >= deadline
    });
    Ok(Pair {
        near,
        far: far?,
        is_private: false,
    })
}

fn are_joined(near: &Descriptor, far: &Descriptor) -> bool {
    let plain = |(local, peer)| [local, peer].map(|end: SocketAddr| (end.ip(), end.port()));
    let swapped = tcp::addresses(far.as_raw_fd()).map(|(local, peer)| plain((peer, local)));
    swapped.is_some() && swapped == tcp::addresses(near.as_raw_fd()).map(plain)
}

/// Reads all that is left on a near end whose far end has closed, or is about to.
pub fn read_to_end(fd: RawFd) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    loop {
        let mut piece = vec![0; tcp::queued(fd).max(1)];
        match net::recv(borrow(fd), &mut piece, RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Ok(bytes),
            Ok((len, _)) => bytes.extend(&piece[..len]),
            Err(Errno::AGAIN) => poll_timeout(&mut [poll_entry(fd, PollFlags::IN)], None),
            Err(errno) => return Err(errno),
        }
    }
}

/// Whether the socket has bytes to send, and its peer will take no more until its program reads.
pub fn is_window_closed(fd: RawFd) -> bool {
    // Indexes of the 32-bit words of `tcp_info`.
    const SEGMENT_SIZE: usize = 4;
    const IN_FLIGHT: usize = 6;
    const UNSENT: usize = 36;
    const WINDOW: usize = 57;
    let info = tcp::option::<[u32; WINDOW + 1]>(fd, libc::IPPROTO_TCP, libc::TCP_INFO);
    // Before Linux 5.4 the window is not shown.
    info.map_or(tcp::unacknowledged(fd) > 0, |info| {
        info[IN_FLIGHT] == 0 && info[WINDOW] < info[UNSENT].min(info[SEGMENT_SIZE])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_private_namespace_gives_both_addresses_of_any_connection() {
        for ends in [
            ["192.0.2.1:22", "198.51.100.7:40000"],
            ["[::ffff:192.0.2.1]:22", "[::ffff:198.51.100.7]:40000"],
            ["[2001:db8::1]:22", "[2001:db8:1::2]:40000"],
            ["[fe80::1%1]:22", "[fe80::2%1]:40000"],
        ] {
            let [local, peer] = ends.map(|end| end.parse().unwrap());
            match in_private_namespace(local, peer) {
                Err(Errno::PERM | Errno::NOSPC) => return println!("no namespace can be made"),
                pair => {
                    let Pair { near, far, .. } = pair.unwrap();
                    assert_eq!(tcp::addresses(near.as_raw_fd()), Some((local, peer)));
                    assert_eq!(rustix::io::write(&near, b"hello"), Ok(5));
                    drop(near);
                    assert_eq!(read_to_end(far.as_raw_fd()).unwrap(), b"hello");
                }
            }
        }
    }
}
