//! The path record, which describes a route through an InfiniBand or RoCE fabric, and its wire
//! form.

use rsocket_verbs::Gid;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use crate::error::Result;

/// The fields of an InfiniBand path record that shape a connection. Read one with
/// [`crate::Id::path`], and give one with [`crate::Setting::Path`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathRecord {
    pub source_gid: Gid,
    pub destination_gid: Gid,
    /// Zero on Ethernet.
    pub source_lid: u16,
    pub destination_lid: u16,
    /// 20 bits.
    pub flow_label: u32,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub partition_key: u16,
    /// 4 bits.
    pub service_level: u8,
    /// In bytes: a power of two from 256 to 4096.
    pub mtu: u32,
    /// In InfiniBand's 6-bit encoding, where zero is the port's own rate.
    pub rate: u8,
    /// 4.096 µs times two to this power, in 6 bits. An acknowledgement may take twice as long.
    pub packet_lifetime: u8,
}

impl PathRecord {
    /// A routable path in the default partition, with an MTU that fits ordinary Ethernet.
    pub fn between(source_gid: Gid, destination_gid: Gid) -> Self {
        Self {
            source_gid,
            destination_gid,
            source_lid: 0,
            destination_lid: 0,
            flow_label: 0,
            hop_limit: 64,
            traffic_class: 0,
            partition_key: 0xffff,
            service_level: 0,
            mtu: 1024,
            rate: 0,
            packet_lifetime: 16,
        }
    }

    /// Encodes the path as InfiniBand's PathRecord attribute (`struct ibv_path_record`). A field
    /// that is out of range spoils the result.
    pub fn to_bytes(self) -> [u8; 64] {
        transmute!(Record {
            destination_gid: self.destination_gid.0,
            source_gid: self.source_gid.0,
            destination_lid: self.destination_lid.into(),
            source_lid: self.source_lid.into(),
            flow_and_hops: (self.flow_label << 8 | u32::from(self.hop_limit)).into(),
            traffic_class: self.traffic_class,
            paths: ONE_REVERSIBLE_PATH,
            partition_key: self.partition_key.into(),
            service_level: u16::from(self.service_level).into(),
            mtu: EXACTLY | (self.mtu / 128).trailing_zeros() as u8,
            rate: EXACTLY | self.rate,
            packet_lifetime: EXACTLY | self.packet_lifetime,
            ..Record::new_zeroed()
        })
    }

    /// Decodes what [`Self::to_bytes`] encodes. An unknown MTU code becomes zero.
    pub fn from_bytes(bytes: [u8; 64]) -> Self {
        let record: Record = transmute!(bytes);
        Self {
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

    pub(crate) fn check(&self) -> Result<()> {
        let fault = if !self.mtu.is_power_of_two() || !(256..=4096).contains(&self.mtu) {
            "a path's MTU is a power of two from 256 to 4096"
        } else if self.flow_label >= 1 << 20 {
            "a path's flow label has 20 bits"
        } else if self.service_level >= 1 << 4 {
            "a path's service level has 4 bits"
        } else if self.rate >= 1 << 6 || self.packet_lifetime >= 1 << 6 {
            "a path's rate and packet lifetime have 6 bits each"
        } else {
            return Ok(());
        };
        Err(rsocket_verbs::Error::Invalid(fault).into())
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
    /// One bit for being reversible, then 7 that count paths.
    paths: u8,
    partition_key: U16,
    /// 12 bits of QoS class, then 4 of service level.
    service_level: U16,
    /// These three have a selector in their top two bits.
    mtu: u8,
    rate: u8,
    packet_lifetime: u8,
    rest: [u8; 7],
}

const ONE_REVERSIBLE_PATH: u8 = 0x81;
const EXACTLY: u8 = 2 << 6;
const VALUE: u8 = (1 << 6) - 1;

/// Decodes InfiniBand's MTU code, which comes from a peer and may be unknown.
pub fn mtu_bytes(code: u32) -> Option<u32> {
    (1..=5).contains(&code).then(|| 128 << code)
}
