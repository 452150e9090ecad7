//! Writes work requests into the send and receive queues that Soft-RoCE shares with us.

use rsocket_verbs::{Result, Segment, Window};
use rustix::io::Errno;
use zerocopy::{FromZeros, IntoBytes};

use super::abi::{ReceiveEntry, SendEntry, Transfer};
use super::ring::Ring;
use crate::kernel::work::{WorkData, WorkRequest};

#[inline]
pub fn push_send(sends: &mut Ring, work: &WorkRequest<'_>) -> Result<(), Errno> {
    let entry = SendEntry {
        wr_id: work.id,
        opcode: work.opcode,
        send_flags: work.flags,
        imm_data: work.immediate,
        remote_addr: work.remote.address,
        rkey: work.remote.key,
        iova: work.remote.address,
        dma: transfer(work.data)?,
        ..FromZeros::new_zeroed()
    };
    sends.push(1, |place| fill(place, entry.as_bytes(), work.data))
}

/// Adds the same receive `count` times.
#[inline]
pub fn push_receives(ring: &mut Ring, id: u64, into: &[Segment], count: u32) -> Result<(), Errno> {
    let data = WorkData::Segments(into);
    let entry = ReceiveEntry {
        wr_id: id,
        _reserved: 0,
        dma: transfer(data)?,
    };
    ring.push(count, |place| fill(place, entry.as_bytes(), data))
}

#[inline]
fn transfer(data: WorkData<'_>) -> Result<Transfer, Errno> {
    let (bytes, segments) = match data {
        WorkData::Inline(bytes) => (bytes.len() as u64, 0),
        WorkData::Segments(list) => (list.iter().map(|it| u64::from(it.len)).sum(), list.len()),
    };
    let length = bytes.try_into().map_err(|_| Errno::MSGSIZE)?;
    Ok(Transfer {
        length,
        resid: length,
        num_sge: segments as u32,
        ..FromZeros::new_zeroed()
    })
}

#[inline]
fn fill(place: Window<'_>, entry: &[u8], data: WorkData<'_>) -> Option<()> {
    place.write(0, entry)?;
    match data {
        WorkData::Inline(bytes) => place.write(entry.len(), bytes),
        WorkData::Segments(list) => place.write(entry.len(), list.as_bytes()),
    }
}
