//! Mapped regions: memory that a stream's peer writes directly, as with librdmacm's `riomap`.

use std::sync::Arc;
use std::{fmt, io};

use rsocket_core::engine::api::{SharedSocket, WaitLimit};
use rsocket_providers::Any;
use rsocket_verbs::MemoryRegion;

use crate::stream::Stream;
use crate::view::View;

/// Memory that the peer writes with no call at this end; see [`Stream::map`].
///
/// Dropping it unmaps it. A write that the peer has begun by then resets the stream, so agree on
/// that first. It stays readable after its stream has closed.
pub struct Region {
    memory: MemoryRegion<Any>,
    offset: u64,
    slot: u16,
    socket: Arc<SharedSocket>,
}

impl Stream {
    /// Maps `len` new zeroed bytes, which the peer can write at the offsets from `offset` on, with
    /// [`Self::write_mapped`] or librdmacm's `riowrite`. Offsets are any numbers that the two agree on.
    ///
    /// Mappings and writes to them keep their order with the stream's bytes. So the peer can write
    /// once it has read anything sent after this call, and its writes have landed once this end has
    /// read anything sent after them. Committed bytes count as sent when their room was reserved.
    ///
    /// A stream can have 64 regions, of [`crate::Builder::mappable_bytes`] in all. A librdmacm peer
    /// allows only as many as its `RDMA_IOMAPSIZE`. Past those the error is
    /// [`io::ErrorKind::OutOfMemory`], and for offsets that are in use [`io::ErrorKind::InvalidInput`].
    ///
    /// ```
    /// # use std::io::{Read, Write};
    /// # fn main() -> std::io::Result<()> {
    /// # let listener = rsocket::Listener::bind("127.0.0.1:0")?;
    /// # let mut writer = rsocket::Stream::connect(listener.local_addr()?)?;
    /// # let (mut owner, _) = listener.accept()?;
    /// let region = owner.map(4096, 100)?;
    /// owner.write_all(b"m")?;
    ///
    /// writer.read_exact(&mut [0])?;
    /// assert_eq!(writer.write_mapped(4096 + 10, b"hello")?, 5);
    /// writer.write_all(b"w")?;
    ///
    /// owner.read_exact(&mut [0])?;
    /// let mut word = [0; 5];
    /// region.view().read_at(10, &mut word);
    /// assert_eq!(&word, b"hello");
    /// # Ok(())
    /// # }
    /// ```
    pub fn map(&self, offset: u64, len: usize) -> io::Result<Region> {
        let (slot, memory) = self.0.lock()?.map_new(offset, len)?;
        Ok(Region {
            memory,
            offset,
            slot,
            socket: Arc::clone(self.0.socket()),
        })
    }

    /// Writes into the peer's regions from `offset` on, and returns how many bytes went.
    ///
    /// It waits as [`io::Write::write`] does, and stops where the regions do. If none has `offset`,
    /// the error is [`io::ErrorKind::InvalidInput`].
    pub fn write_mapped(&self, offset: u64, buf: &[u8]) -> io::Result<usize> {
        Ok(self.0.write_mapped(offset, buf, WaitLimit::SocketDefault)?)
    }
}

impl Region {
    /// Its bytes.
    #[inline]
    pub fn view(&self) -> View<'_> {
        View(self.memory.memory())
    }

    /// The offset at which the peer writes its first byte.
    pub fn offset(&self) -> u64 {
        self.offset
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Ok(mut state) = self.socket.lock() {
            state.unmap(self.slot);
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (offset, len) = (self.offset, self.view().len());
        f.debug_struct("Region")
            .field("offset", &offset)
            .field("len", &len)
            .finish()
    }
}
