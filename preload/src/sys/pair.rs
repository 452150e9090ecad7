//! Makes a TCP connection with both ends in this process.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use rsocket_verbs::Descriptor;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::tcp;
use crate::wait::settle::settle;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn bound_to(mut address: SocketAddr) -> Result<Descriptor> {
    let family = if address.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let socket = Descriptor::transient(net::socket_with(family, SocketType::STREAM, FLAGS, None)?);
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    address.set_port(0);
    net::bind(&socket, &address)?;
    Ok(socket)
}

/// The first end has the IP addresses of a socket with these two, as far as they are this host's.
pub fn connect((local, peer): (SocketAddr, SocketAddr)) -> Result<(Descriptor, Descriptor)> {
    let is_here = peer.ip().to_canonical().is_loopback();
    let listener = bound_to(if is_here { peer } else { local })?;
    net::listen(&listener, 16)?;
    let near = bound_to(local)?;
    match net::connect(&near, &net::getsockname(&listener)?) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(errno) => return Err(errno),
    }
    let mut far = Err(Errno::TIMEDOUT);
    settle(|| {
        far = match net::accept_with(&listener, FLAGS).map(Descriptor::transient) {
            Err(Errno::AGAIN) => sockopt::socket_error(&near)
                .flatten()
                .and(Err(Errno::TIMEDOUT)),
            // Anybody may call a listener.
            Ok(far) if !are_joined(&near, &far) => Err(Errno::TIMEDOUT),
            accepted => accepted,
        };
        !matches!(far, Err(Errno::TIMEDOUT))
    });
    Ok((near, far?))
}

fn are_joined(near: &Descriptor, far: &Descriptor) -> bool {
    let swapped = tcp::addresses(far.as_raw_fd()).map(|(local, peer)| (peer, local));
    swapped.is_some() && swapped == tcp::addresses(near.as_raw_fd())
}
