//! `bind`, `listen` and the calls that report a socket's addresses. The library answers for a *native* socket, which
//! has no TCP connection behind it, and for a *proxy socket*, the local socket through which a
//! [relay](crate::share::relay) forwards a connection. The program is always told the real connection's addresses.

use std::net::SocketAddr;
use std::ptr;

use libc::{c_int, c_void, sockaddr, socklen_t};
use rustix::io::{Errno, Result};
use rustix::net::SocketAddrAny;

use crate::lifecycle::fds;
use crate::registry::native::NativeState;
use crate::registry::{nic_service, table};
use crate::runtime::config;
use crate::share::relay::RealSocketInfo;
use crate::share::relay::addresses::{Endpoint, is_proxy};
use crate::socket::{control, native};
use crate::sys::errno::{self, from_c, to_c};
use crate::sys::tcp;

/// The program's buffer for an address, and the length of that buffer.
pub type AddressBuffer = (*mut sockaddr, *mut socklen_t);

/// Parses the program's address as the kernel would. `None` stands for `AF_UNSPEC`.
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

/// Writes as much of `address` as fits the program's buffer, and sets `len` to its whole length.
pub unsafe fn write_address(address: SocketAddr, (into, len): AddressBuffer) -> Result<usize> {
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

/// Runs `work` and returns its result for C, or `None` if `fd` is not a native socket.
#[inline]
fn on_native(fd: c_int, work: impl FnOnce(&mut NativeState) -> Result<usize>) -> Option<c_int> {
    table::with_native(fd, |socket| to_c(|| work(&mut socket.lock())) as c_int)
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
    let leave_if_excluded = |socket: &_| {
        if let Some(port) = port()
            && let Some((copies, reason)) = native::leave_for_tcp(socket, port)?
        {
            fds::retrack_as_tcp(&copies, reason);
        }
        Ok(0)
    };
    if table::with_native(fd, |socket| to_c(|| leave_if_excluded(socket))) == Some(-1) {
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

/// The port in the program's address. `None` if it is zero or the address is invalid, which the call itself reports.
pub unsafe fn port_of(address: *const sockaddr, len: socklen_t) -> Option<u16> {
    // SAFETY: the program gave this address.
    Some(unsafe { read_address(address, len) }.ok()??.port()).filter(|&port| port != 0)
}

/// The real connection's address, if `fd` is a proxy socket. A pending proxy socket is installed first.
fn real_address(fd: c_int, end: Endpoint) -> Option<SocketAddr> {
    errno::kept(|| match table::socket(fd) {
        Some(socket) => control::real_address(socket.tcp()?, end),
        None => end.behind_proxy(fd),
    })
}

/// Runs a call that reports an address, and replaces a proxy socket's with the real one. The kernel still
/// checks the arguments, and decides whether the socket has a peer.
unsafe fn with_real_address(
    fd: c_int,
    end: Endpoint,
    (into, len): AddressBuffer,
    kernel: impl FnOnce() -> c_int,
) -> c_int {
    let Some(real) = real_address(fd, end).filter(|_| !len.is_null()) else {
        return kernel();
    };
    // SAFETY: the program gave this length, and a buffer that long.
    unsafe {
        let mut room = len.read_unaligned();
        match kernel() {
            0 => to_c(|| write_address(real, (into, &mut room))) as c_int,
            failure => failure,
        }
    }
}

/// Runs a `getsockopt` for an address or for a value in [`RealSocketInfo`], and replaces a proxy socket's
/// answer with the real socket's. `None` leaves the call to the caller.
pub unsafe fn real_option(
    fd: c_int,
    (level, option): (c_int, c_int),
    (value, len): (*mut c_void, *mut socklen_t),
    kernel: impl FnOnce() -> c_int,
) -> Option<c_int> {
    use libc::{SO_COOKIE, SO_NETNS_COOKIE, SO_RCVBUF, SO_SNDBUF, SOL_SOCKET};
    let size = match (level, option) {
        (SOL_SOCKET, libc::SO_PEERNAME) => {
            let to = (value.cast(), len);
            // SAFETY: the program gave this buffer.
            return Some(unsafe { with_real_address(fd, Endpoint::Peer, to, kernel) });
        }
        (SOL_SOCKET, SO_COOKIE | SO_NETNS_COOKIE | SO_SNDBUF | SO_RCVBUF) => {
            let origin = errno::kept(|| {
                table::socket(fd).inspect(|socket| socket.take_proxy());
                is_proxy(fd).then(|| RealSocketInfo::attached_to(fd))?
            })?;
            let (real, result) = (errno::kept(|| origin.option(fd, option))?, kernel());
            if result == 0 {
                // SAFETY: the kernel has just set the length.
                let len = real.len().min(unsafe { len.read_unaligned() } as usize);
                // SAFETY: the kernel has just written that many bytes there.
                unsafe { real.as_ptr().copy_to(value.cast(), len) };
            }
            return Some(result);
        }
        (libc::SOL_IP, libc::SO_ORIGINAL_DST) => size_of::<libc::sockaddr_in>(),
        (libc::SOL_IPV6, libc::IP6T_SO_ORIGINAL_DST) => size_of::<libc::sockaddr_in6>(),
        _ => return None,
    };
    let original = real_address(fd, Endpoint::OriginalDestination);
    if len.is_null() || !errno::kept(|| is_proxy(fd)) {
        return None;
    }
    let Some(original) = original.filter(|to| to.is_ipv4() == (level == libc::SOL_IP)) else {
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
        write_address(original, (value.cast(), &mut room))
    }) as c_int)
}

system_calls!(
    fn bind(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int {
        let bind_native = |state: &mut NativeState| {
            let address = read_address(address, len)?.ok_or(Errno::AFNOSUPPORT)?;
            native::bind(state, address).map(|()| 0)
        };
        let call = || on_native(fd, bind_native).unwrap_or_else(|| forward!());
        with_port(fd, || port_of(address, len).map(Some), call)
    }

    fn listen(fd: c_int, backlog: c_int) -> c_int {
        let listen_native = |state: &mut NativeState| native::listen(state, backlog).map(|()| 0);
        let call = || on_native(fd, listen_native).unwrap_or_else(|| forward!());
        let result = with_port(fd, || Some(None), call);
        if result == 0 && (table::is_socket(fd) || table::listener(fd).is_some()) {
            let track = || fds::track_listener(fd, || tcp::is_tcp(fd));
            errno::kept(|| track().inspect(|listener| listener.lock().note_listening()));
        }
        result
    }

    fn getsockname(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int {
        let to = (address, len);
        on_native(fd, |state| write_address(state.socket.local_address(), to))
            .unwrap_or_else(|| with_real_address(fd, Endpoint::Local, to, || forward!()))
    }

    fn getpeername(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int {
        let to = (address, len);
        on_native(fd, |state| write_address(native::peer_address(state)?, to))
            .unwrap_or_else(|| with_real_address(fd, Endpoint::Peer, to, || forward!()))
    }
);
