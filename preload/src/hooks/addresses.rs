//! Calls about a socket's addresses and state, which are ours to answer in native mode.

use std::net::SocketAddr;
use std::ptr;

use libc::{c_int, sockaddr, socklen_t};
use rustix::io::{Errno, Result};
use rustix::net::SocketAddrAny;

use super::real_addresses;
use crate::lifecycle::fds;
use crate::registry::native::NativeState;
use crate::registry::{nic_service, table};
use crate::runtime::{config, real};
use crate::share::relay::addresses::Endpoint;
use crate::socket::native;
use crate::sys::errno::{self, from_c, to_c};
use crate::sys::tcp;

/// `None` for an address with no family.
pub unsafe fn read_address(address: *const sockaddr, len: socklen_t) -> Result<Option<SocketAddr>> {
    let len = len as usize;
    if !(size_of::<libc::sa_family_t>()..=size_of::<libc::sockaddr_storage>()).contains(&len) {
        return Err(Errno::INVAL);
    }
    if address.is_null() {
        return Err(Errno::FAULT);
    }
    // SAFETY: the program gave `len` bytes, which an address can hold. The rest of it stays zero.
    let address = unsafe {
        let mut copy: libc::sockaddr_storage = std::mem::zeroed();
        ptr::copy_nonoverlapping(address.cast::<u8>(), (&raw mut copy).cast(), len);
        // The kernel takes an IPv6 address without its scope, as the oldest programs give it.
        let least = match c_int::from(copy.ss_family) {
            libc::AF_UNSPEC => return Ok(None),
            libc::AF_INET => size_of::<libc::sockaddr_in>(),
            libc::AF_INET6 => size_of::<libc::sockaddr_in6>() - size_of::<u32>(),
            _ => return Err(Errno::AFNOSUPPORT),
        };
        if len < least {
            return Err(Errno::INVAL);
        }
        SocketAddrAny::read((&raw const copy).cast(), size_of_val(&copy) as socklen_t)
    };
    address.try_into().map(Some)
}

/// Cuts the address to the program's buffer, and gives its whole length.
pub unsafe fn write_address(
    address: SocketAddr,
    into: *mut sockaddr,
    len: *mut socklen_t,
) -> Result<usize> {
    let address = SocketAddrAny::from(address);
    // SAFETY: the program gave this length, and a buffer that long.
    unsafe {
        let len = len.as_mut().ok_or(Errno::FAULT)?;
        let room = usize::try_from(*len as c_int).map_err(|_| Errno::INVAL)?;
        if room > 0 && into.is_null() {
            return Err(Errno::FAULT);
        } else if room > 0 {
            let part = room.min(address.addr_len() as usize);
            ptr::copy_nonoverlapping(address.as_ptr().cast::<u8>(), into.cast(), part);
        }
        *len = address.addr_len();
    }
    Ok(0)
}

/// Gives the call's result, or `None` unless the socket is native.
#[inline]
fn on_native(fd: c_int, work: impl FnOnce(&mut NativeState) -> Result<usize>) -> Option<c_int> {
    let socket = table::native_socket(fd)?;
    let socket = socket.native()?;
    Some(to_c(|| work(&mut socket.lock())) as c_int)
}

/// Runs a `bind`, `listen` or `connect`. `port` gives the server's port that the socket is about to
/// have: `Some(None)` for its own, and `None` if the call has none.
///
/// A native socket first becomes an ordinary one if `RSOCKET_PORTS` leaves that port out. A closed socket
/// holds its port until its NIC has finished, so a call that finds the port taken is repeated after that.
pub fn with_port(
    fd: c_int,
    port: impl Fn() -> Option<Option<u16>>,
    call: impl Fn() -> c_int,
) -> c_int {
    let leave_if_excluded = |socket| {
        if let Some(port) = port()
            && let Some((copies, reason)) = native::leave_for_tcp(socket, port)?
        {
            fds::retrack_as_tcp(&copies, reason);
        }
        Ok(0)
    };
    if let Some(socket) = table::native_socket(fd)
        && let Some(socket) = socket.native()
        && to_c(|| leave_if_excluded(socket)) == -1
    {
        return -1;
    }
    to_c(|| match from_c(call()) {
        Err(Errno::ADDRINUSE | Errno::ADDRNOTAVAIL) if config::may_use_service() => {
            if let Some(port @ Some(_)) = port() {
                nic_service::finish_closes(port);
            }
            from_c(call())
        }
        result => result,
    }) as c_int
}

/// `None` if the address has none, which the call itself deals with.
pub unsafe fn port_of(address: *const sockaddr, len: socklen_t) -> Option<u16> {
    // SAFETY: the program gave this address.
    Some(unsafe { read_address(address, len) }.ok()??.port()).filter(|&port| port != 0)
}

system_calls! {
    fn bind(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int {
        with_port(fd, || port_of(address, len).map(Some), || {
            on_native(fd, |state| native::bind(state, read_address(address, len)?.ok_or(Errno::AFNOSUPPORT)?).map(|()| 0))
                .unwrap_or_else(|| real::bind(fd, address, len))
        })
    }

    fn listen(fd: c_int, backlog: c_int) -> c_int {
        let result = with_port(fd, || Some(None), || {
            on_native(fd, |state| native::listen(state, backlog).map(|()| 0)).unwrap_or_else(|| real::listen(fd, backlog))
        });
        if result == 0 && (table::is_socket(fd) || table::listener(fd).is_some()) {
            errno::kept(|| fds::track_listener(fd, || tcp::is_tcp(fd)).inspect(|listener| listener.lock().note_listening()));
        }
        result
    }

    fn getsockname(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int {
        on_native(fd, |state| write_address(state.socket.local_address(), address, len))
            .unwrap_or_else(|| real_addresses::name(fd, Endpoint::Local, (address, len), || real::getsockname(fd, address, len)))
    }

    fn getpeername(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int {
        on_native(fd, |state| write_address(native::peer_address(state)?, address, len))
            .unwrap_or_else(|| real_addresses::name(fd, Endpoint::Peer, (address, len), || real::getpeername(fd, address, len)))
    }
}
