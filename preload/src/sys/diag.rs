//! Asks the kernel who owns the far end of a TCP connection on this host.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::os::fd::RawFd;

use once_cell::race::OnceNonZeroUsize;
use rsocket_core::config::stats::diag::{self, Info};
use rustix::io::{Errno, Result};
use rustix::net::sockopt::socket_cookie;

use super::tcp;

const SYN_SENT: u8 = 2;
/// Its index in every network namespace.
const LOOPBACK: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FarEnd {
    Elsewhere,
    /// It is here, but no process holds it: it has not been accepted yet, or has been closed.
    Unheld,
    /// A socket has the addresses, but only because NAT has changed ours or its own.
    Translated,
    Held {
        user: u32,
        /// Our socket's, then its own. Unlike the addresses, they never pass to a later connection.
        cookies: [u64; 2],
    },
}

pub fn far_end(fd: RawFd, local: SocketAddr, peer: SocketAddr) -> Result<FarEnd> {
    // A socket that is bound to an interface is found only through that one.
    let interface = match peer {
        SocketAddr::V6(peer) if peer.scope_id() != 0 => peer.scope_id(),
        _ => LOOPBACK,
    };
    let ends = [peer, local].map(|end| (end.ip().to_canonical(), end.port()));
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
        _ if tcp::is_redirected(fd, local, peer) => FarEnd::Translated,
        _ => match far.info {
            Some(info) if mirrors(&info, &before, &tcp::info(fd)?) => FarEnd::Held {
                user: far.user,
                cookies: [socket_cookie(super::borrow(fd))?, far.cookie],
            },
            Some(_) => FarEnd::Translated,
            None => return Err(Errno::PROTO),
        },
    })
}

/// Whether `far`, taken between two looks at our own socket, can be of its far end.
fn mirrors(far: &Info, before: &Info, after: &Info) -> bool {
    // Some counts take in SYN or FIN.
    let at_most = |low: u64, high: u64| low <= high.saturating_add(2);
    at_most(before.bytes_acknowledged, far.bytes_received)
        && at_most(far.bytes_received, after.written())
        && at_most(before.bytes_received, far.written())
        && at_most(far.bytes_acknowledged, after.bytes_received)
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
    let len = super::proc::open_to_read(path).and_then(|file| rustix::io::read(file, &mut text));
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
            let held = |ends: [&TcpStream; 2]| {
                Ok(FarEnd::Held {
                    user: rustix::process::geteuid().as_raw(),
                    cookies: ends.map(|end| socket_cookie(end).unwrap()),
                })
            };
            assert_eq!(far_end(fd, local, peer), held([&client, &server]));
            assert_eq!(
                far_end(
                    server.as_raw_fd(),
                    server.local_addr().unwrap(),
                    server.peer_addr().unwrap()
                ),
                held([&server, &client])
            );
            assert_eq!(
                far_end(fd, SocketAddr::new(local.ip(), 1), peer),
                Ok(FarEnd::Elsewhere)
            );
        }
    }
}
