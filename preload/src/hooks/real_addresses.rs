//! Answers questions about a proxy socket's addresses with those of the real socket.

use std::net::SocketAddr;

use libc::{c_int, c_void, sockaddr, socklen_t};
use rustix::io::Errno;

use super::addresses::write_address;
use crate::registry::table;
use crate::share::relay::RealSocketInfo;
use crate::share::relay::addresses::{Endpoint, is_proxy};
use crate::socket::control;
use crate::sys::errno;
use crate::sys::errno::to_c;

/// Puts any proxy socket in place.
fn real_address(fd: c_int, end: Endpoint) -> Option<SocketAddr> {
    errno::kept(|| match table::socket(fd) {
        Some(socket) => control::real_address(socket.tcp()?, end),
        None => end.behind_proxy(fd),
    })
}

/// The kernel checks the arguments, and decides whether the socket still has a peer.
pub unsafe fn name(
    fd: c_int,
    end: Endpoint,
    (into, len): (*mut sockaddr, *mut socklen_t),
    kernel: impl FnOnce() -> c_int,
) -> c_int {
    let Some(real) = real_address(fd, end).filter(|_| !len.is_null()) else {
        return kernel();
    };
    // SAFETY: the program gave this length, and a buffer that long.
    unsafe {
        let mut room = len.read_unaligned();
        match kernel() {
            0 => to_c(|| write_address(real, into, &mut room)) as c_int,
            failure => failure,
        }
    }
}

/// `None` unless the option gives an address or is in an [`RealSocketInfo`], and the kernel's value may be a proxy socket's.
pub unsafe fn option(
    fd: c_int,
    (level, option): (c_int, c_int),
    (value, len): (*mut c_void, *mut socklen_t),
    kernel: impl FnOnce() -> c_int,
) -> Option<c_int> {
    let size = match (level, option) {
        (libc::SOL_SOCKET, libc::SO_PEERNAME) => {
            // SAFETY: the program gave this buffer.
            return Some(unsafe { name(fd, Endpoint::Peer, (value.cast(), len), kernel) });
        }
        (
            libc::SOL_SOCKET,
            libc::SO_COOKIE | libc::SO_NETNS_COOKIE | libc::SO_SNDBUF | libc::SO_RCVBUF,
        ) => {
            let origin = errno::kept(|| {
                table::socket(fd).inspect(|socket| socket.take_proxy());
                is_proxy(fd).then(|| RealSocketInfo::attached_to(fd))?
            })?;
            let (real, result) = (errno::kept(|| origin.option(fd, option))?, kernel());
            if result == 0 {
                // SAFETY: the kernel has just written that many bytes there.
                unsafe {
                    real.as_ptr()
                        .copy_to(value.cast(), real.len().min(len.read_unaligned() as usize))
                };
            }
            return Some(result);
        }
        (libc::SOL_IP, libc::SO_ORIGINAL_DST) => size_of::<libc::sockaddr_in>(),
        (libc::SOL_IPV6, libc::IP6T_SO_ORIGINAL_DST) => size_of::<libc::sockaddr_in6>(),
        _ => return None,
    };
    let called = real_address(fd, Endpoint::OriginalDestination);
    if len.is_null() || !errno::kept(|| is_proxy(fd)) {
        return None;
    }
    let Some(called) = called.filter(|called| called.is_ipv4() == (level == libc::SOL_IP)) else {
        // Connection tracking knows nothing of the real socket, whatever it knows of the proxy.
        return Some(match kernel() {
            0 => to_c(|| Err(Errno::NOENT)) as c_int,
            failure => failure,
        });
    };
    // SAFETY: the program gave this length, and a buffer that long.
    Some(to_c(|| unsafe {
        let mut room = len.read_unaligned();
        if (room as usize) < size {
            return Err(Errno::INVAL);
        }
        write_address(called, value.cast(), &mut room)
    }) as c_int)
}
