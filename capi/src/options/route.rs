//! The value of `RDMA_ROUTE`: an array of libibverbs's `ibv_path_data`.

use rsocket::socket::{Error, Result};
use rsocket_cm::PathRecord;
use rsocket_verbs::Gid;
use rustix::io::Errno;
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, native_endian};

use crate::arguments::Answer;

/// The flags of the record that the kernel would choose: primary, both ways, and for management too.
const PRIMARY: u32 = 0x2b;
/// It is reversible, and there is one of it.
const ONE_REVERSIBLE_PATH: u8 = 0x81;
/// The top two bits of the MTU, the rate and the lifetime say how the other six compare.
const EXACTLY: u8 = 2 << 6;
const VALUE: u8 = 0x3f;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct PathData {
    flags: native_endian::U32,
    _before: [u8; 12],
    destination_gid: [u8; 16],
    source_gid: [u8; 16],
    destination_lid: U16,
    source_lid: U16,
    flow_and_hops: U32,
    traffic_class: u8,
    paths: u8,
    partition_key: U16,
    service_level: U16,
    mtu: u8,
    rate: u8,
    packet_lifetime: u8,
    _after: [u8; 7],
}

const _: () = assert!(size_of::<PathData>() == 72);

/// An empty value means the route that would be resolved.
pub fn parse(value: &[u8]) -> Result<Option<PathRecord>> {
    let invalid = |cause| Error::caused(Errno::INVAL, cause);
    let records = <[PathData]>::ref_from_bytes(value)
        .map_err(|_| invalid("a route is an array of struct ibv_path_data"))?;
    let primary = records.iter().find(|data| data.flags.get() == PRIMARY);
    let Some(data) = primary.or(records.first()) else {
        return Ok(None);
    };
    let mut path = PathRecord::between(Gid(data.source_gid), Gid(data.destination_gid));
    path.source_lid = data.source_lid.get();
    path.destination_lid = data.destination_lid.get();
    path.flow_label = data.flow_and_hops.get() >> 8 & 0xf_ffff;
    path.hop_limit = data.flow_and_hops.get() as u8;
    path.traffic_class = data.traffic_class;
    path.partition_key = data.partition_key.get();
    path.service_level = data.service_level.get() as u8 & 0xf;
    path.mtu = match data.mtu & VALUE {
        code @ 1..=5 => 128 << code,
        _ => return Err(invalid("a route's MTU is from IBV_MTU_256 to IBV_MTU_4096")),
    };
    path.rate = data.rate & VALUE;
    path.packet_lifetime = data.packet_lifetime & VALUE;
    Ok(Some(path))
}

fn to_data(path: PathRecord) -> PathData {
    PathData {
        flags: PRIMARY.into(),
        destination_gid: path.destination_gid.0,
        source_gid: path.source_gid.0,
        destination_lid: path.destination_lid.into(),
        source_lid: path.source_lid.into(),
        flow_and_hops: (path.flow_label << 8 | u32::from(path.hop_limit)).into(),
        traffic_class: path.traffic_class,
        paths: ONE_REVERSIBLE_PATH,
        partition_key: path.partition_key.into(),
        service_level: u16::from(path.service_level).into(),
        mtu: EXACTLY | (path.mtu / 128).max(1).ilog2() as u8,
        rate: EXACTLY | path.rate,
        packet_lifetime: EXACTLY | path.packet_lifetime,
        ..PathData::new_zeroed()
    }
}

pub fn give(path: Option<PathRecord>, answer: Answer<'_>) -> Result<()> {
    if answer.room.len() < size_of::<PathData>() {
        return Err(Errno::INVAL.into());
    }
    answer.give(path.map(to_data).as_slice().as_bytes());
    Ok(())
}
