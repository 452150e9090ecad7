//! Reading a [`Stream`]: offering and growing its receive ring, taking bytes out of it, and mapping
//! regions for the peer to write.

use rsocket_providers::{Any, discard_pages};
use rsocket_sys::clock::Nanos;
use rsocket_sys::prefetch;
use rsocket_verbs::{MemoryRegion, Window};

use super::mapped::{MapError, MappedRegions};
use super::state::Stream;
use crate::engine::error::Error;
use crate::engine::resources::WRITABLE;
use crate::protocol::Piece;

/// How far ahead bytes are prefetched, for a program that reads a backlog in small pieces.
const READ_AHEAD: usize = 8 * prefetch::LINE;

impl Stream {
    /// Starts granting windows. `tcp_read` is how many bytes the program has read from TCP so far.
    pub fn offer(&mut self, tcp_read: u64) {
        self.endpoint.inbound.offer(tcp_read);
        self.grant();
    }

    /// Stays on the ring's small blocks until they prove too small again.
    pub fn keep_small_ring(&mut self) {
        self.endpoint.inbound.keep_small_ring();
    }

    /// Registers the ring's large blocks, and grants those from now on.
    pub fn grow_ring(&mut self) -> Result<(), Error> {
        let bytes = self.inbound().geometry().large_bytes();
        let domain = &self.resources.domain;
        let blocks = match &mut self.resources.large_blocks {
            Some(blocks) => blocks,
            none => none.insert(MemoryRegion::allocate(domain, bytes, WRITABLE)?),
        };
        rsocket_sys::fault_point!("receive.ring_grown");
        self.endpoint.inbound.grow_ring(blocks.remote_address());
        self.grant();
        Ok(())
    }

    /// Call this before polling for more data. While the sender floods the ring, it spins for up
    /// to 2 µs: see [`crate::engine::wait::pacing`].
    #[inline(always)]
    pub fn pace_polling(&mut self) {
        if !self.is_on_nic() {
            let (messages, sent) = (self.inbound().messages(), self.outbound().sent());
            self.pacer.pace(messages, sent);
        }
    }

    /// Prefetches the bytes that a waiting reader will want next. They then cross from the sender's
    /// core along with their completion, and not after it.
    #[inline]
    pub fn prefetch_next(&self) {
        if let Some(offset) = self.inbound().read_offset() {
            let (memory, offset) = self.resources.ring_at(offset);
            prefetch::for_reading(memory.as_ptr().wrapping_add(offset));
        }
    }

    /// Copies unread ring bytes, after the first `skip`, and returns how many there were.
    #[inline]
    pub fn peek(&self, skip: usize, into: &mut [u8]) -> usize {
        let mut done = 0;
        while done < into.len() {
            let range = self.endpoint.inbound.readable(skip + done);
            let end = into.len().min(done + range.len());
            let (memory, offset) = self.resources.ring_at(range.start);
            if end == done || memory.read(offset, &mut into[done..end]).is_none() {
                break;
            }
            done = end;
        }
        done
    }

    /// Copies and consumes the contiguous ring bytes that come next in the stream, as far as they fit.
    #[inline(always)]
    pub fn read(&mut self, into: &mut [u8]) -> usize {
        let Some(Piece::Ring(run)) = self.inbound().lanes().next(0) else {
            return 0;
        };
        let range = self.inbound().readable(0);
        let len = run.min(range.len()).min(into.len());
        let (memory, offset) = self.resources.ring_at(range.start);
        if range.len() > len + READ_AHEAD {
            prefetch::for_reading(memory.as_ptr().wrapping_add(offset + len + READ_AHEAD));
        }
        if memory.read(offset, &mut into[..len]).is_none() {
            return 0;
        }
        self.consume(Piece::Ring(len));
        len
    }

    /// For a receive without a copy: the first contiguous unread bytes.
    #[inline]
    pub fn unread_bytes(&self) -> Option<Window<'_>> {
        let range = self.inbound().readable(0);
        let (memory, offset) = self.resources.ring_at(range.start);
        memory.slice(offset, range.len())
    }

    /// Records that the program has read `piece`, publishes the new cursor, and grants what is due.
    #[inline(always)]
    pub fn consume(&mut self, piece: Piece) {
        let inbound = &mut self.endpoint.inbound;
        let control = &self.resources.transport.control;
        rsocket_sys::fault_point!("receive.copied");
        inbound.consume(piece);
        match piece {
            Piece::Ring(_) => control.set_ring_read(inbound.received() - inbound.unread() as u64),
            Piece::Tcp(_) => control.set_tcp_read(inbound.lanes().tcp_read()),
        }
        rsocket_sys::fault_point!("receive.cursor_stored");
        self.grant();
    }

    /// When ring bytes last arrived, or zero if none has. On shared memory the ends have one clock,
    /// and the sender supplies the time, so a hostile one can make it any number. On a NIC it is the
    /// time of the poll that found the bytes.
    pub fn last_arrival(&self) -> Nanos {
        self.resources.transport.control.arrival()
    }

    /// Frees the pages of our own large ring, with whatever is unread there. Does nothing until the
    /// stream has stopped, after which a write that is still in progress does not count.
    pub fn discard_own_ring(&mut self) {
        if let Some(blocks) = &self.resources.large_blocks
            && self.closing.is_stopped
            && !self.is_on_nic()
        {
            discard_pages(blocks.memory());
        }
    }

    /// Maps new memory at `offset`. Give the slot to [`Self::unmap`] before dropping the region.
    pub fn map_new(
        &mut self,
        offset: u64,
        len: usize,
    ) -> Result<(u16, MemoryRegion<Any>), MapError> {
        let mapped = self.mapped.as_mut().ok_or(MapError::NoSlot(0))?;
        let added = mapped.map_new(&self.resources, offset, len)?;
        self.sync_mappings();
        Ok(added)
    }

    /// Maps the caller's memory, which the peer may write until it is unmapped or the stream is dropped.
    /// While [`Self::is_staging`], writes take effect only when the stream is polled.
    pub fn map_memory(&mut self, offset: u64, memory: Window<'static>) -> Result<u16, MapError> {
        let mapped = self.mapped.as_mut().ok_or(MapError::NoSlot(0))?;
        let slot = mapped.map_memory(&self.resources, offset, memory)?;
        self.sync_mappings();
        Ok(slot)
    }

    /// Unmaps a region, after applying the writes that have arrived. A later write ends the stream, on
    /// shared memory as on a NIC.
    pub fn unmap(&mut self, slot: u16) {
        self.poll();
        if let Some(mapped) = &mut self.mapped {
            mapped.unmap(slot);
            self.sync_mappings();
        }
    }

    /// Whether any region is written through the staging ring, and so needs the stream to be polled.
    pub fn is_staging(&self) -> bool {
        (self.mapped.as_deref()).is_some_and(MappedRegions::is_staging)
    }
}
