//! The options of `SOL_RDMA`. As in librdmacm, a size out of range becomes the nearest in range.

use libc::c_int;
use rsocket_cm::PathRecord;
use rsocket_core::engine::api::SocketState;
use rsocket_core::engine::native::{Error, Result};
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, native_endian};

use crate::arguments::{OutParameter, int_value};

const RDMA_SQSIZE: c_int = 0;
const RDMA_RQSIZE: c_int = 1;
const RDMA_INLINE: c_int = 2;
const RDMA_IOMAPSIZE: c_int = 3;
const RDMA_ROUTE: c_int = 4;

/// The flags of the record that the kernel would choose: primary, both ways, and for management too.
const PRIMARY: u32 = 0x2b;

/// libibverbs's `ibv_path_data`. The value of `RDMA_ROUTE` is an array of these.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct PathData {
    flags: native_endian::U32,
    _reserved: [u8; 4],
    record: [u8; 64],
}

pub fn set(state: &mut SocketState, name: c_int, value: &[u8]) -> Result<()> {
    if !state.is_idle() && !state.is_listening() {
        let cause = "the options of SOL_RDMA are fixed once a socket starts to connect";
        return Err(Error::caused(Errno::INVAL, cause));
    }
    let options = &mut state.options;
    let size = || int_value(value).map(|size| size as u32);
    match name {
        RDMA_SQSIZE => options.set_send_queue(size()?),
        RDMA_RQSIZE => options.set_receive_queue(size()?),
        RDMA_INLINE => options.set_inline_bytes(size()?),
        RDMA_IOMAPSIZE => options.set_mapping_slots(size()?),
        RDMA_ROUTE => options.params.path = parse_route(value)?,
        _ => return Err(Errno::NOPROTOOPT.into()),
    }
    Ok(())
}

pub fn get(state: &SocketState, name: c_int, answer: OutParameter<'_>) -> Result<()> {
    let params = &state.options.params;
    let size = match name {
        RDMA_SQSIZE => params.send_requests,
        RDMA_RQSIZE => state.options.receive_queue(),
        RDMA_INLINE => params.inline_bytes,
        RDMA_IOMAPSIZE => params.mapping_slots.into(),
        RDMA_ROUTE => return write_route(state.path().or(params.path), answer),
        _ => return Err(Errno::NOPROTOOPT.into()),
    };
    answer.write(&size.to_ne_bytes());
    Ok(())
}

/// An empty value means the route that would be resolved.
fn parse_route(value: &[u8]) -> Result<Option<PathRecord>> {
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

fn write_route(path: Option<PathRecord>, answer: OutParameter<'_>) -> Result<()> {
    if answer.room.len() < size_of::<PathData>() {
        return Err(Errno::INVAL.into());
    }
    let data = path.map(|path| PathData {
        flags: PRIMARY.into(),
        _reserved: [0; 4],
        record: path.to_bytes(),
    });
    answer.write(data.as_slice().as_bytes());
    Ok(())
}
