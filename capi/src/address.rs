//! Socket addresses in C's layouts, with the checks of Linux's TCP.

use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, socklen_t};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketAddrAny};

use crate::arguments::{self, OutParameter};

/// A `sockaddr_in6` may lack its last field, the scope.
const SHORTEST_V6: usize = size_of::<sockaddr_in6>() - size_of::<u32>();

/// Reads the program's address, which must be of `family`: IPv4 or IPv6.
///
/// # Safety
/// `address` is null, or valid for `length` bytes.
pub unsafe fn read_address(
    family: AddressFamily,
    address: *const sockaddr,
    length: socklen_t,
) -> Result<SocketAddr> {
    let (length, mut bytes) = (length as usize, [0; size_of::<sockaddr_storage>()]);
    let given = bytes.get_mut(..length).ok_or(Errno::INVAL)?;
    // SAFETY: the caller's promise.
    given.copy_from_slice(unsafe { arguments::items(address.cast(), length) }?);
    let is_ipv4 = family == AddressFamily::INET;
    if length < size_of::<sockaddr_in>() || !is_ipv4 && length < SHORTEST_V6 {
        return Err(Errno::INVAL);
    }
    // SAFETY: the bytes are enough for either structure, and any value of them is valid.
    let (v4, v6) = unsafe {
        let start = bytes.as_ptr();
        let v4 = start.cast::<sockaddr_in>().read_unaligned();
        (v4, start.cast::<sockaddr_in6>().read_unaligned())
    };
    let port = u16::from_be(v4.sin_port);
    if v4.sin_family != family.as_raw() {
        return Err(Errno::AFNOSUPPORT);
    } else if is_ipv4 {
        return Ok((v4.sin_addr.s_addr.to_ne_bytes(), port).into());
    }
    let ip = Ipv6Addr::from(v6.sin6_addr.s6_addr);
    let is_scoped = ip.is_unicast_link_local() && length >= size_of_val(&v6);
    Ok(SocketAddrV6::new(ip, port, 0, if is_scoped { v6.sin6_scope_id } else { 0 }).into())
}

/// Gives the program an address, cut to its buffer, and the address's whole length.
pub fn write_address(address: SocketAddr, answer: OutParameter<'_>) {
    let address = SocketAddrAny::from(address);
    let (start, length) = (address.as_ptr().cast(), address.addr_len() as usize);
    // SAFETY: so many bytes of the address are initialised.
    answer.write_with_full_length(unsafe { std::slice::from_raw_parts(start, length) });
}
