//! One of Soft-RoCE's queues: a ring in memory shared with the kernel, with one producer and one
//! consumer. We fill the send and receive queues, and the kernel fills completion queues.

use std::mem::offset_of;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rsocket_verbs::{Error, Result, Window};
use rustix::io::Errno;
use zerocopy::{FromZeros, IntoBytes};

use super::abi::{MapInfo, QueueHeader, ReceiveEntry, SendEntry, Transfer};
use super::uverbs::File;
use crate::kernel::sys::Mapping;
use crate::kernel::work::{Receives, WorkData, WorkRequest};

const PRODUCER: usize = offset_of!(QueueHeader, producer_index);
const CONSUMER: usize = offset_of!(QueueHeader, consumer_index);
const ENTRIES: usize = size_of::<QueueHeader>();

/// One place always stays free, so that equal indices mean an empty ring.
pub struct Ring {
    memory: Mapping,
    entry_bytes: usize,
    mask: u32,
}

impl Ring {
    /// Maps the ring that the kernel described. Its entries must have room for `least` bytes.
    pub fn map(file: &File, place: &MapInfo, least: usize) -> Result<Self> {
        let unfit =
            || Error::Driver("Soft-RoCE laid out a queue in a way that we do not know".to_owned());
        let size = place.size as usize;
        let room = size.checked_sub(ENTRIES).ok_or_else(unfit)?;
        let memory = Mapping::queue(file.as_fd(), place.offset, size)?;
        let header = |offset| memory.word32(offset).load(Relaxed);
        let shift = header(offset_of!(QueueHeader, log2_elem_size));
        let mask = header(offset_of!(QueueHeader, index_mask));
        let entry_bytes = 1usize.checked_shl(shift).ok_or_else(unfit)?;
        if entry_bytes < least || room / entry_bytes <= mask as usize {
            return Err(unfit());
        }
        Ok(Self {
            memory,
            entry_bytes,
            mask,
        })
    }

    #[inline]
    fn entry(&self, index: u32) -> Option<Window<'_>> {
        let offset = ENTRIES + (index & self.mask) as usize * self.entry_bytes;
        self.memory.window().slice(offset, self.entry_bytes)
    }

    /// Takes the oldest entry.
    #[inline]
    pub fn pop(&self, into: &mut [u8]) -> Option<()> {
        let consumer = self.memory.word32(CONSUMER);
        let next = consumer.load(Relaxed);
        // Pairs with the kernel's release of the entry, and of the bytes that it announces.
        if self.memory.word32(PRODUCER).load(Acquire) == next {
            return None;
        }
        self.entry(next)?.read(0, into)?;
        // Pairs with the kernel's acquire before it fills this place again.
        consumer.store(next.wrapping_add(1) & self.mask, Release);
        Some(())
    }

    /// Adds `count` entries, or none.
    #[inline]
    fn push(&mut self, count: u32, fill: impl Fn(Window<'_>) -> Option<()>) -> Result<(), Errno> {
        let producer = self.memory.word32(PRODUCER);
        let first = producer.load(Relaxed);
        // Pairs with the kernel's release when it has finished with an entry.
        let used = first.wrapping_sub(self.memory.word32(CONSUMER).load(Acquire)) & self.mask;
        if count > self.mask - used {
            return Err(Errno::NOMEM);
        }
        for index in 0..count {
            let entry = self.entry(first.wrapping_add(index));
            entry.and_then(&fill).ok_or(Errno::INVAL)?;
        }
        // Pairs with the kernel's acquire before it reads the entries.
        producer.store(first.wrapping_add(count) & self.mask, Release);
        Ok(())
    }

    #[inline]
    pub fn push_send(&mut self, work: &WorkRequest<'_>) -> Result<(), Errno> {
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
        self.push(1, |place| fill(place, entry.as_bytes(), work.data))
    }

    #[inline]
    pub fn push_receives(&mut self, work: Receives<'_>) -> Result<(), Errno> {
        let data = WorkData::Segments(work.into);
        let entry = ReceiveEntry {
            wr_id: work.id,
            _reserved: 0,
            dma: transfer(data)?,
        };
        self.push(work.count, |place| fill(place, entry.as_bytes(), data))
    }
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
