//! The options of `SOL_RDMA`. As in librdmacm, a size out of range becomes the nearest in range.

use libc::c_int;
use rsocket_core::engine::api::SocketState;
use rsocket_core::engine::native::{Error, Result};
use rustix::io::Errno;

use super::route;
use crate::arguments::{OutParameter, int_value};

const RDMA_SQSIZE: c_int = 0;
const RDMA_RQSIZE: c_int = 1;
const RDMA_INLINE: c_int = 2;
const RDMA_IOMAPSIZE: c_int = 3;
const RDMA_ROUTE: c_int = 4;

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
        RDMA_ROUTE => options.params.path = route::parse(value)?,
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
        RDMA_ROUTE => return route::write(state.path().or(params.path), answer),
        _ => return Err(Errno::NOPROTOOPT.into()),
    };
    answer.write(&size.to_ne_bytes());
    Ok(())
}
