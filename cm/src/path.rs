//! A route through an InfiniBand or RoCE fabric.

use rsocket_verbs::Gid;

use crate::Result;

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
