//! Finds the far end of a TCP connection on this host, and the user that owns it, by `sock_diag`.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::os::fd::RawFd;

use once_cell::race::OnceNonZeroUsize;
use rsocket_core::config::stats::diag::{self, TcpInfo};
use rustix::io::{Errno, Result};
use rustix::net::sockopt::socket_cookie;

use super::file::borrow;
use super::lines::{number, value_after};
use super::network::LOOPBACK;
use super::tcp;

const SYN_SENT: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FarEnd {
    /// No socket in this network namespace is the far end.
    Elsewhere,
    /// The socket is here, but no process holds it: it has not been accepted yet, or has been closed.
    Unheld,
    /// A socket has the addresses, but only because NAT has changed ours or its own.
    Translated,
    Held {
        user: u32,
        /// The `SO_COOKIE` of our socket, then of the far one. Unlike addresses, they are never reused.
        cookies: [u64; 2],
    },
}

pub fn far_end(fd: RawFd, local: SocketAddr, peer: SocketAddr) -> Result<FarEnd> {
    // A socket that is bound to an interface is found only through that one.
    let interface = match peer {
        SocketAddr::V6(peer) if peer.scope_id() != 0 => peer.scope_id(),
        _ => LOOPBACK,
    };
    let canonical = |end: SocketAddr| (end.ip().to_canonical(), end.port());
    let ends = [peer, local].map(canonical);
    let is_redirected = || {
        let called = tcp::original_destination(fd, local.ip().to_canonical().is_ipv4());
        called.is_some_and(|called| !ends.contains(&canonical(called)))
    };
    let before = tcp::info(fd)?;
    let Some(far) = diag::find(ends, interface)? else {
        return Ok(FarEnd::Elsewhere);
    };
    Ok(match far.inode {
        // With no such connection, the kernel answers with a listener on that port.
        _ if far.ends != ends => FarEnd::Elsewhere,
        // Any user can bind an IPv6 socket to a remote peer's address, and start to connect it to us.
        _ if far.state == SYN_SENT => FarEnd::Elsewhere,
        0 => FarEnd::Unheld,
        _ if is_redirected() => FarEnd::Translated,
        _ => match far.info {
            Some(info) if mirrors(&info, &before, &tcp::info(fd)?) => FarEnd::Held {
                user: far.user,
                cookies: [socket_cookie(borrow(fd))?, far.cookie],
            },
            Some(_) => FarEnd::Translated,
            None => return Err(Errno::PROTO),
        },
    })
}

/// Whether the byte counts in `far` fit those of our own socket, which were read `before` and `after` it.
fn mirrors(far: &TcpInfo, before: &TcpInfo, after: &TcpInfo) -> bool {
    // Some counts include SYN or FIN.
    let at_most = |low: u64, high: u64| low <= high.saturating_add(2);
    at_most(before.bytes_acknowledged, far.bytes_received)
        && at_most(far.bytes_received, after.written())
        && at_most(before.bytes_received, far.written())
        && at_most(far.bytes_acknowledged, after.bytes_received)
}

/// Whether `user` could be anybody: in a user namespace, all who are not mapped show as one id.
pub fn is_overflow_user(user: u32) -> bool {
    /// One more than the overflow id. The cell never blocks.
    static OVERFLOW: OnceNonZeroUsize = OnceNonZeroUsize::new();
    let read = || number("/proc/sys/kernel/overflowuid").ok_or(());
    let overflow =
        OVERFLOW.get_or_try_init(|| Ok::<_, ()>(NonZeroUsize::MIN.saturating_add(read()?)));
    user as usize == overflow.map_or(65534, |id| id.get() - 1) && !are_all_users_mapped()
}

fn are_all_users_mapped() -> bool {
    let is_identity = |line: &str| Some(line.split_whitespace().eq(["0", "0", "4294967295"]));
    value_after("/proc/self/uid_map", "", is_identity) == Some(true)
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
            let held = |ends: [&TcpStream; 2]| {
                Ok(FarEnd::Held {
                    user: rustix::process::geteuid().as_raw(),
                    cookies: ends.map(|end| socket_cookie(end).unwrap()),
                })
            };
            assert_eq!(far_end(fd, local, peer), held([&client, &server]));
            let (own, other) = tcp::addresses(server.as_raw_fd()).unwrap();
            let from_server = far_end(server.as_raw_fd(), own, other);
            assert_eq!(from_server, held([&server, &client]));
            let stranger = SocketAddr::new(local.ip(), 1);
            assert_eq!(far_end(fd, stranger, peer), Ok(FarEnd::Elsewhere));
        }
    }
}
