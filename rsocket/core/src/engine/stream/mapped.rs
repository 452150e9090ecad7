//! Regions that the peer writes directly, and our writes to the peer's.
//!
//! A card can write the caller's own memory. Shared memory cannot, so there such writes go through
//! a staging ring, and a poll copies them out in their place among the other messages.

use std::collections::BTreeMap;

use rsocket_providers::Any;
use rsocket_verbs::{MemoryRegion, Registration, RemoteAddress, Window};
use rustix::io::Errno;

use super::Stream;
use crate::engine::Plan;
use crate::engine::resources::WRITABLE;
use crate::protocol::{
    Hello, MAX_MESSAGE, Mapping, Mappings, Message, STAGING_BYTES, STAGING_HEADER, StagingReader,
    StagingWriter, Transport, Violation,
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

/// What is behind one of our mappings.
enum Backing {
    /// A region of this size, which the caller holds.
    Allocated(usize),
    Registered {
        _keys: Registration<Any>,
    },
    Staged(Window<'static>),
}

pub struct Mapped {
    mappings: Mappings,
    backings: BTreeMap<u16, Backing>,
    staging: Option<MemoryRegion<Any>>,
    reader: StagingReader,
    writer: StagingWriter,
}

impl Mapped {
    pub fn new(plan: &Plan, peer: &Hello) -> Option<Box<Self>> {
        (plan.mapping_slots > 0).then(|| {
            Box::new(Self {
                mappings: Mappings::new(plan.mapping_slots, peer),
                backings: BTreeMap::new(),
                staging: None,
                reader: StagingReader::default(),
                writer: StagingWriter::default(),
            })
        })
    }

    /// A slot for a region, and the mapping that it needs, but for its address.
    fn plan(&self, offset: u64, len: usize) -> Result<(u16, Mapping), MapError> {
        let len = u32::try_from(len)
            .ok()
            .filter(|&len| len > 0 && offset.checked_add(len.into()).is_some())
            .ok_or(MapError::Size)?;
        if self.mappings.overlaps(offset, len) {
            return Err(MapError::Overlap);
        }
        let slot = self.mappings.vacant_slot();
        let mapping = Mapping {
            offset,
            len,
            ..Mapping::default()
        };
        Ok((
            slot.ok_or(MapError::NoSlot(self.mappings.capacity()))?,
            mapping,
        ))
    }

    fn add(&mut self, slot: u16, mapping: Mapping, start: RemoteAddress, backing: Backing) {
        let is_staged = matches!(backing, Backing::Staged(_));
        self.mappings.set(
            slot,
            Mapping {
                start,
                is_staged,
                ..mapping
            },
        );
        self.backings.insert(slot, backing);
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

impl Stream {
    /// Maps new memory at `offset`. Give the slot to [`Self::unmap`] before dropping the region.
    pub fn map_new(
        &mut self,
        offset: u64,
        len: usize,
    ) -> Result<(u16, MemoryRegion<Any>), MapError> {
        let mapped = self.mapped.as_mut().ok_or(MapError::NoSlot(0))?;
        let (slot, mapping) = mapped.plan(offset, len)?;
        // A card needs no such limit. It has one so that what works on it works on shared memory.
        let (wanted, limit) = (mapped.allocated() + len, self.resources.plan.mappable_bytes);
        if wanted > limit {
            return Err(MapError::NoRoom { wanted, limit });
        }
        let region = MemoryRegion::allocate(&self.resources.domain, len, WRITABLE)?;
        mapped.add(
            slot,
            mapping,
            region.remote_address(),
            Backing::Allocated(len),
        );
        self.tend_mappings();
        Ok((slot, region))
    }

    /// Maps the caller's memory, which is written until it is unmapped or the stream is dropped.
    /// While [`Self::is_staging`], writes land only when the stream is polled.
    pub fn map_memory(&mut self, offset: u64, memory: Window<'static>) -> Result<u16, MapError> {
        let (is_on_nic, domain) = (self.is_on_nic(), &self.resources.domain);
        let mapped = self.mapped.as_mut().ok_or(MapError::NoSlot(0))?;
        let (slot, mapping) = mapped.plan(offset, memory.len())?;
        let (start, backing) = if is_on_nic || !mapped.mappings.peer_stages() {
            let keys = Registration::new(domain, memory, WRITABLE)?;
            (keys.remote_address(), Backing::Registered { _keys: keys })
        } else {
            let ring = match mapped.staging.take() {
                Some(ring) => ring,
                None => MemoryRegion::allocate(domain, STAGING_BYTES, WRITABLE)?,
            };
            (
                mapped.staging.insert(ring).remote_address(),
                Backing::Staged(memory),
            )
        };
        mapped.add(slot, mapping, start, backing);
        self.tend_mappings();
        Ok(slot)
    }

    /// Writes that have arrived land first. One that comes later ends the stream, as on a card.
    pub fn unmap(&mut self, slot: u16) {
        self.poll();
        if let Some(mapped) = &mut self.mapped
            && mapped.backings.remove(&slot).is_some()
        {
            mapped.mappings.set(slot, Mapping::default());
            self.tend_mappings();
        }
    }

    pub fn is_staging(&self) -> bool {
        let mut backings = self
            .mapped
            .iter()
            .flat_map(|mapped| mapped.backings.values());
        backings.any(|backing| matches!(backing, Backing::Staged(_)))
    }

    /// Whether [`Self::write_mapped`] can take a byte, whichever region it is for.
    #[inline]
    pub fn may_write_mapped(&self) -> bool {
        self.resources.poster.room() > 0
            && self.outbound().has_credit()
            && (self.mapped.as_ref()).is_some_and(|mapped| mapped.writer.has_room())
    }

    /// Writes to the peer's region at `offset`, as much as it can at once. `None` if there is none.
    #[inline]
    pub fn write_mapped(&mut self, offset: u64, bytes: &[u8]) -> Option<usize> {
        let may_stage = self.may_write_mapped() && !self.is_on_nic();
        let mapped = self.mapped.as_mut()?;
        let (target, position) = mapped.mappings.find_target(offset)?;
        let room = (self.resources.poster.room()).min(MAX_MESSAGE);
        let bytes = &bytes[..bytes.len().min(room).min(target.len as usize - position)];
        if bytes.is_empty() || target.is_staged && !may_stage {
            return Some(0);
        }
        let place = (target.is_staged).then(|| {
            mapped
                .writer
                .claim(bytes.len(), &mut self.endpoint.outbound)
        });
        Some(self.write(|_, poster| {
            if let Some(place) = place {
                let record = target.start.offset(place as u64);
                let message = Message::Staged {
                    bytes: bytes.len() as u32,
                };
                poster.write(record, &offset.to_le_bytes(), None)?;
                poster.write(record.offset(STAGING_HEADER as u64), bytes, Some(message))?;
            } else {
                poster.write_alone(target.start.offset(position as u64), bytes)?;
            }
            Ok(bytes.len())
        }))
    }

    #[inline(never)]
    pub(super) fn handle_mapped(&mut self, message: Message) -> Result<(), Violation> {
        match (message, &mut self.mapped) {
            (Message::Mapping { slot, is_staged }, Some(mapped)) => {
                let control = &self.resources.poster.control;
                (mapped.mappings).learn(slot, is_staged, |slot| control.mapping(slot))
            }
            (Message::Staged { bytes }, Some(mapped)) => {
                mapped.copy_staged(bytes)?;
                if mapped.reader.take_due() {
                    self.endpoint.inbound.hurry_credits();
                }
                Ok(())
            }
            _ => Err(Violation::OutOfTurn(message)),
        }
    }

    /// News needs no more than data does, and goes as soon as it can, so no later data passes it.
    #[inline]
    pub(super) fn tend_mappings(&mut self) {
        if let Some(mapped) = &mut self.mapped {
            mapped.writer.release(&self.endpoint.outbound);
            if mapped.mappings.has_news() {
                self.send_news();
            }
        }
    }

    #[cold]
    fn send_news(&mut self) {
        while self.outbound().has_credit()
            && self.resources.poster.is_ready()
            && let Some(mapped) = &mut self.mapped
            && let Some((to, slot, message)) = mapped.mappings.take_news()
        {
            self.write(|endpoint, poster| match message {
                Some(_) => {
                    endpoint.outbound.spend_credit();
                    poster.write(to, &slot, message)
                }
                None => poster.write_alone(to, &slot),
            });
        }
    }
}
