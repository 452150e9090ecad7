//! Socket addresses and path records as the kernel lays them out.

use std::net::{SocketAddr, SocketAddrV6};

use rsocket_verbs::Gid;
use rustix::net::AddressFamily;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use super::abi::Storage;
use crate::PathRecord;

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

/// InfiniBand's PathRecord attribute.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    service: [u8; 8],
    destination_gid: [u8; 16],
    source_gid: [u8; 16],
    destination_lid: U16,
    source_lid: U16,
    /// 4 other bits, 20 of flow label and 8 of hop limit.
    flow_and_hops: U32,
    traffic_class: u8,
    /// One bit, then 7 that count paths.
    reversible: u8,
    partition_key: U16,
    /// 12 bits of QoS class, then 4 of service level.
    service_level: U16,
    /// These three have a selector in their top two bits.
    mtu: u8,
    rate: u8,
    packet_lifetime: u8,
    rest: [u8; 7],
}

const REVERSIBLE: u8 = 1 << 7;
const EXACTLY: u8 = 2 << 6;
const VALUE: u8 = (1 << 6) - 1;

/// `path` has been checked.
pub fn pack_path(path: &PathRecord) -> [u8; 64] {
    transmute!(Record {
        destination_gid: path.destination_gid.0,
        source_gid: path.source_gid.0,
        destination_lid: path.destination_lid.into(),
        source_lid: path.source_lid.into(),
        flow_and_hops: (path.flow_label << 8 | u32::from(path.hop_limit)).into(),
        traffic_class: path.traffic_class,
        reversible: REVERSIBLE,
        partition_key: path.partition_key.into(),
        service_level: u16::from(path.service_level).into(),
        mtu: EXACTLY | (path.mtu / 128).trailing_zeros() as u8,
        rate: EXACTLY | path.rate,
        packet_lifetime: EXACTLY | path.packet_lifetime,
        ..Record::new_zeroed()
    })
}

pub fn unpack_path(bytes: [u8; 64]) -> PathRecord {
    let record: Record = transmute!(bytes);
    PathRecord {
        source_gid: Gid(record.source_gid),
        destination_gid: Gid(record.destination_gid),
        source_lid: record.source_lid.get(),
        destination_lid: record.destination_lid.get(),
        flow_label: record.flow_and_hops.get() >> 8 & 0xf_ffff,
        hop_limit: record.flow_and_hops.get() as u8,
        traffic_class: record.traffic_class,
        partition_key: record.partition_key.get(),
        service_level: record.service_level.get() as u8 & 0xf,
        mtu: mtu_bytes((record.mtu & VALUE).into()).unwrap_or(0),
        rate: record.rate & VALUE,
        packet_lifetime: record.packet_lifetime & VALUE,
    }
}

/// A request carries the peer's choice of code, which may be one that has no meaning.
pub fn mtu_bytes(code: u32) -> Option<u32> {
    (1..=5).contains(&code).then(|| 128 << code)
}
