//! *Mapped regions*, as with librdmacm's `riomap` and `riowrite`: memory of ours that the peer writes
//! directly, and our writes to the peer's.
//!
//! A NIC can write the caller's own memory. Shared memory cannot, so there such writes go through a
//! *staging ring*, and a poll copies them out in their place among the other messages.

use std::collections::BTreeMap;

use rsocket_providers::Any;
use rsocket_verbs::{MemoryRegion, Registration, RemoteAddress, Window};
use rustix::io::Errno;

use crate::engine::control::ControlRegion;
use crate::engine::resources::{Resources, StreamParams, WRITABLE};
use crate::engine::transport::QpTransport;
use crate::protocol::{
    Hello, Inbound, MAX_MESSAGE, Mapping, Mappings, Message, Outbound, STAGING_BYTES,
    STAGING_HEADER, StagingReader, StagingWriter, Transport, Violation, Written,
};

/// Why a region was not mapped.
#[derive(Debug, thiserror::Error)]
pub enum MapError {
    #[error("a region has from 1 byte to 4 GiB, and offsets that do not wrap")]
    Size,
    #[error("a region is mapped at those offsets already")]
    Overlap,
    #[error("the peer has room for {0} mapped regions (librdmacm's RDMA_IOMAPSIZE)")]
    NoSlot(u16),
    #[error("{wanted} bytes would be mapped, and the stream's mappable_bytes is {limit}")]
    NoRoom { wanted: usize, limit: usize },
    #[error(transparent)]
    Verbs(#[from] rsocket_verbs::Error),
}

impl MapError {
    pub fn errno(&self) -> i32 {
        match self {
            Self::Size | Self::Overlap => Errno::INVAL.raw_os_error(),
            Self::NoSlot(_) | Self::NoRoom { .. } => Errno::NOMEM.raw_os_error(),
            Self::Verbs(error) => error.errno(),
        }
    }
}

/// The memory behind one of our mappings.
enum Backing {
    /// A region of this size, which the caller holds.
    Allocated(usize),
    Registered {
        _keys: Registration<Any>,
    },
    Staged(Window<'static>),
}

/// The mapped regions of both ends of one stream.
pub struct MappedRegions {
    pub mappings: Mappings,
    backings: BTreeMap<u16, Backing>,
    staging: Option<MemoryRegion<Any>>,
    reader: StagingReader,
    writer: StagingWriter,
}

impl MappedRegions {
    pub fn new(params: &StreamParams, peer: &Hello) -> Option<Box<Self>> {
        (params.mapping_slots > 0).then(|| {
            Box::new(Self {
                mappings: Mappings::new(params.mapping_slots, peer),
                backings: BTreeMap::new(),
                staging: None,
                reader: StagingReader::default(),
                writer: StagingWriter::default(),
            })
        })
    }

    /// Checks a new region's offsets, and finds it a slot.
    fn vacant_slot(&self, offset: u64, len: usize) -> Result<u16, MapError> {
        let len = u32::try_from(len).map_err(|_| MapError::Size)?;
        if len == 0 || offset.checked_add(len.into()).is_none() {
            return Err(MapError::Size);
        }
        if self.mappings.overlaps(offset, len) {
            return Err(MapError::Overlap);
        }
        let no_slot = MapError::NoSlot(self.mappings.capacity());
        self.mappings.vacant_slot().ok_or(no_slot)
    }

    fn add(&mut self, slot: u16, offset: u64, len: usize, start: RemoteAddress, backing: Backing) {
        let mapping = Mapping {
            offset,
            len: len as u32,
            start,
            is_staged: matches!(backing, Backing::Staged(_)),
        };
        self.mappings.set(slot, mapping);
        self.backings.insert(slot, backing);
    }

    pub fn map_new(
        &mut self,
        resources: &Resources,
        offset: u64,
        len: usize,
    ) -> Result<(u16, MemoryRegion<Any>), MapError> {
        let slot = self.vacant_slot(offset, len)?;
        // A NIC needs no such limit, but obeys it so that what works on a NIC works on shared memory.
        let (wanted, limit) = (self.allocated() + len, resources.params.mappable_bytes);
        if wanted > limit {
            return Err(MapError::NoRoom { wanted, limit });
        }
        let region = MemoryRegion::allocate(&resources.domain, len, WRITABLE)?;
        let start = region.remote_address();
        self.add(slot, offset, len, start, Backing::Allocated(len));
        Ok((slot, region))
    }

    pub fn map_memory(
        &mut self,
        resources: &Resources,
        offset: u64,
        memory: Window<'static>,
    ) -> Result<u16, MapError> {
        let (domain, len) = (&resources.domain, memory.len());
        let slot = self.vacant_slot(offset, len)?;
        let (start, backing) = if resources.transport.nic.is_some() || !self.mappings.peer_stages()
        {
            let keys = Registration::new(domain, memory, WRITABLE)?;
            (keys.remote_address(), Backing::Registered { _keys: keys })
        } else {
            let ring = match &mut self.staging {
                Some(ring) => ring,
                none => none.insert(MemoryRegion::allocate(domain, STAGING_BYTES, WRITABLE)?),
            };
            (ring.remote_address(), Backing::Staged(memory))
        };
        self.add(slot, offset, len, start, backing);
        Ok(slot)
    }

    pub fn unmap(&mut self, slot: u16) {
        if self.backings.remove(&slot).is_some() {
            self.mappings.set(slot, Mapping::default());
        }
    }

    pub fn is_staging(&self) -> bool {
        let mut backings = self.backings.values();
        backings.any(|backing| matches!(backing, Backing::Staged(_)))
    }

    #[inline]
    pub fn may_write(&self, outbound: &Outbound, transport: &QpTransport) -> bool {
        transport.room() > 0 && outbound.has_credit() && self.writer.has_room()
    }

    /// Writes as much of `bytes` as fits at once, at a position in one of the peer's regions.
    #[inline]
    pub fn write(
        &mut self,
        (target, position): (Mapping, usize),
        bytes: &[u8],
        outbound: &mut Outbound,
        transport: &mut QpTransport,
    ) -> Written<usize> {
        let room = transport.room().min(MAX_MESSAGE);
        let len = bytes.len().min(room).min(target.len as usize - position);
        let may_stage = self.may_write(outbound, transport) && transport.nic.is_none();
        if len == 0 || target.is_staged && !may_stage {
            return Ok(0);
        }
        if target.is_staged {
            let record = target.start.offset(self.writer.claim(len, outbound) as u64);
            let offset = target.offset + position as u64;
            let message = Some(Message::Staged { bytes: len as u32 });
            transport.write(record, &offset.to_le_bytes(), None)?;
            transport.write(record.offset(STAGING_HEADER as u64), &bytes[..len], message)?;
        } else {
            transport.write_without_message(target.start.offset(position as u64), &bytes[..len])?;
        }
        Ok(len)
    }

    /// Frees staged records that the peer has copied, and tells the peer of changes to our mappings. A
    /// change needs no more room than data does and goes as soon as it can, so no later data passes it.
    #[inline]
    pub fn sync(&mut self, outbound: &mut Outbound, transport: &mut QpTransport) -> Written {
        self.writer.release(outbound);
        while outbound.has_credit()
            && transport.is_ready()
            && let Some((to, slot, message)) = self.mappings.take_update()
        {
            if message.is_some() {
                outbound.spend_credit();
                transport.write(to, &slot, message)?;
            } else {
                transport.write_without_message(to, &slot)?;
            }
        }
        Ok(())
    }

    /// Acts on one of the peer's messages about mapped regions.
    #[inline(never)]
    pub fn handle(
        &mut self,
        message: Message,
        inbound: &mut Inbound,
        control: &ControlRegion,
    ) -> Result<(), Violation> {
        match message {
            Message::Mapping { slot, is_staged } => {
                self.mappings
                    .apply_update(slot, is_staged, |slot| control.mapping(slot))
            }
            Message::Staged { bytes } => {
                self.copy_staged(bytes)?;
                if self.reader.take_due() {
                    inbound.expedite_credits();
                }
                Ok(())
            }
            _ => Err(Violation::OutOfTurn(message)),
        }
    }

    fn allocated(&self) -> usize {
        let size = |backing: &Backing| match *backing {
            Backing::Allocated(len) => len,
            _ => 0,
        };
        self.backings.values().map(size).sum()
    }

    fn copy_staged(&mut self, bytes: u32) -> Result<(), Violation> {
        let unexpected = Violation::OutOfTurn(Message::Staged { bytes });
        let ring = self.staging.as_ref().ok_or(unexpected)?.memory();
        let (place, bytes) = (self.reader.next(bytes)?, bytes as usize);
        let mut header = [0; STAGING_HEADER];
        ring.read(place, &mut header).ok_or(unexpected)?;
        let offset = u64::from_le_bytes(header);
        let copy = || {
            let (slot, position) = self.mappings.find_own(offset)?;
            let Backing::Staged(memory) = self.backings.get(&slot)? else {
                return None;
            };
            memory.copy_in_order(position, ring.slice(place + STAGING_HEADER, bytes)?)
        };
        copy().ok_or(Violation::NotMapped { offset, bytes })
    }
}
