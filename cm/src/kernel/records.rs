//! Socket addresses as the kernel lays them out.

use std::net::{SocketAddr, SocketAddrV6};

use rustix::net::AddressFamily;
use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use super::abi::Storage;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Ipv4 {
    family: u16,
    port: U16,
    ip: [u8; 4],
    rest: [u8; 120],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Ipv6 {
    family: u16,
    port: U16,
    flow: u32,
    ip: [u8; 16],
    scope: u32,
    rest: [u8; 100],
}

/// With the size of its family's `sockaddr`.
pub fn pack_address(address: SocketAddr) -> (Storage, u16) {
    let port = address.port().into();
    match address {
        SocketAddr::V4(address) => {
            let packed = Ipv4 {
                family: AddressFamily::INET.as_raw(),
                port,
                ip: address.ip().octets(),
                ..Ipv4::new_zeroed()
            };
            (transmute!(packed), size_of::<libc::sockaddr_in>() as u16)
        }
        SocketAddr::V6(address) => {
            let packed = Ipv6 {
                family: AddressFamily::INET6.as_raw(),
                port,
                ip: address.ip().octets(),
                scope: address.scope_id(),
                ..Ipv6::new_zeroed()
            };
            (transmute!(packed), size_of::<libc::sockaddr_in6>() as u16)
        }
    }
}

pub fn unpack_address(storage: Storage) -> Option<SocketAddr> {
    let (v4, v6): (Ipv4, Ipv6) = (transmute!(storage), transmute!(storage));
    match AddressFamily::from_raw(v4.family) {
        AddressFamily::INET => Some((v4.ip, v4.port.get()).into()),
        AddressFamily::INET6 => {
            Some(SocketAddrV6::new(v6.ip.into(), v6.port.get(), 0, v6.scope).into())
        }
        _ => None,
    }
}
