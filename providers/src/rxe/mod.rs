//! Soft-RoCE with no C library: the entries of its mapped queues. The rest is [`crate::uverbs`].

pub mod abi;
mod ring;

use rsocket_verbs::{Result, Segment, Window};
use rustix::io::Errno;
use zerocopy::{FromZeros, IntoBytes};

use self::abi::{ReceiveEntry, SendEntry, Transfer};
use self::ring::Ring;
use crate::kernel::abi::WorkCompletion;
use crate::kernel::{Data, Kernel, Work};
use crate::uverbs::{Context, File, Native};

pub type Rxe = Kernel<Context<SoftRoce>>;

pub enum SoftRoce {}

pub struct Requests {
    sends: Ring,
    receives: Ring,
}

impl Native for SoftRoce {
    const NAME: &str = "rxe";
    const DRIVER_ID: u32 = abi::DRIVER_ID;
    const ABI_VERSION: u32 = 2;

    type QueueResponse = abi::CreateCqResponse;
    type PairResponse = abi::CreateQpResponse;
    type Completions = Ring;
    type Requests = Requests;

    fn map_queue(file: &File, response: Self::QueueResponse) -> Result<Ring> {
        Ring::map(file, &response.mi, size_of::<WorkCompletion>())
    }

    fn map_pair(file: &File, response: Self::PairResponse) -> Result<Requests> {
        Ok(Requests {
            sends: Ring::map(file, &response.sq_mi, size_of::<SendEntry>())?,
            receives: Ring::map(file, &response.rq_mi, size_of::<ReceiveEntry>())?,
        })
    }

    #[inline]
    fn poll(queue: &Ring) -> Option<WorkCompletion> {
        let mut entry = WorkCompletion::new_zeroed();
        queue.pop(entry.as_mut_bytes())?;
        Some(entry)
    }

    #[inline]
    fn post_send(
        pair: &mut Requests,
        work: &Work<'_>,
        doorbell: impl FnOnce() -> Result<(), Errno>,
    ) -> Result<(), Errno> {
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
        pair.sends
            .push(1, |place| fill(place, entry.as_bytes(), work.data))?;
        doorbell()
    }

    #[inline]
    fn post_receives(
        pair: &mut Requests,
        id: u64,
        into: &[Segment],
        count: u32,
    ) -> Result<(), Errno> {
        let data = Data::Segments(into);
        let entry = ReceiveEntry {
            wr_id: id,
            _reserved: 0,
            dma: transfer(data)?,
        };
        pair.receives
            .push(count, |place| fill(place, entry.as_bytes(), data))
    }
}

#[inline]
fn transfer(data: Data<'_>) -> Result<Transfer, Errno> {
    let (bytes, segments) = match data {
        Data::Inline(bytes) => (bytes.len() as u64, 0),
        Data::Segments(list) => (list.iter().map(|it| u64::from(it.len)).sum(), list.len()),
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
fn fill(place: Window<'_>, entry: &[u8], data: Data<'_>) -> Option<()> {
    place.write(0, entry)?;
    match data {
        Data::Inline(bytes) => place.write(entry.len(), bytes),
        Data::Segments(list) => place.write(entry.len(), list.as_bytes()),
    }
}
