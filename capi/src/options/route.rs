//! The value of `RDMA_ROUTE`: an array of libibverbs's `ibv_path_data`.

use rsocket_cm::PathRecord;
use rsocket_core::engine::native::{Error, Result};
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, native_endian};

use crate::arguments::OutParameter;

/// The flags of the record that the kernel would choose: primary, both ways, and for management too.
const PRIMARY: u32 = 0x2b;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct PathData {
    flags: native_endian::U32,
    _reserved: [u8; 4],
    record: [u8; 64],
}

/// An empty value means the route that would be resolved.
pub fn parse(value: &[u8]) -> Result<Option<PathRecord>> {
    let invalid = |cause| Error::caused(Errno::INVAL, cause);
    let records = <[PathData]>::ref_from_bytes(value)
        .map_err(|_| invalid("a route is an array of struct ibv_path_data"))?;
    let primary = records.iter().find(|data| data.flags.get() == PRIMARY);
    let path = (primary.or(records.first())).map(|data| PathRecord::from_bytes(data.record));
    if path.is_some_and(|path| path.mtu == 0) {
        return Err(invalid("a route's MTU is from IBV_MTU_256 to IBV_MTU_4096"));
    }
    Ok(path)
}

fn to_data(path: PathRecord) -> PathData {
    PathData {
        flags: PRIMARY.into(),
        _reserved: [0; 4],
        record: path.to_bytes(),
    }
}

pub fn write(path: Option<PathRecord>, answer: OutParameter<'_>) -> Result<()> {
    if answer.room.len() < size_of::<PathData>() {
        return Err(Errno::INVAL.into());
    }
    answer.write(path.map(to_data).as_slice().as_bytes());
    Ok(())
}
