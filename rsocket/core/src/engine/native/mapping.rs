//! A native socket's *mapped regions*, which the peer writes with no call at this end, and our writes to
//! the peer's. Both keep their order with the stream's bytes.

use rsocket_providers::Any;
use rsocket_verbs::{MemoryRegion, Window};
use rustix::io::Errno;

use super::error::{Attempt, Error, Result};
use super::socket::NativeSocket;
use crate::engine::stream::Stream;

impl NativeSocket {
    /// A mapping is announced as data is, so it needs a stream that could be written.
    fn stream_for_mapping(&mut self) -> Result<&mut Stream> {
        self.send_batch();
        self.poll();
        let errno = self.endpoints.map_or(Errno::NOTCONN, |_| Errno::PIPE);
        let is_shut = self.write_shut;
        Ok(self.open_stream().filter(|_| !is_shut).ok_or(errno)?)
    }

    /// Maps `len` new bytes at `offset`. Give the slot to [`Self::unmap`] before dropping the region.
    pub fn map_new(&mut self, offset: u64, len: usize) -> Result<(u16, MemoryRegion<Any>)> {
        let mapped = self.stream_for_mapping()?.map_new(offset, len);
        self.notice_end();
        Ok(mapped?)
    }

    /// Maps the caller's memory, which is written until [`Self::unmap`] or a close has returned.
    /// A NIC writes it directly. On shared memory the service thread copies each write there.
    pub fn map_memory(&mut self, offset: u64, memory: Window<'static>) -> Result<u16> {
        let mapped = self.stream_for_mapping()?.map_memory(offset, memory);
        self.notice_end();
        self.request_service();
        Ok(mapped?)
    }

    pub fn unmap(&mut self, slot: u16) {
        self.send_batch();
        if let Some(stream) = &mut self.stream {
            stream.unmap(slot);
            self.notice_end();
        }
    }

    /// Writes one piece of `bytes` to the peer's region at `offset`.
    #[inline]
    pub fn try_write_mapped(&mut self, offset: u64, bytes: &[u8]) -> Attempt<usize> {
        self.send_batch();
        // The peer may have taken the region away, or just have mapped it.
        self.poll();
        let Some(stream) = self.writable_stream() else {
            return self.stall_or_fail();
        };
        match stream.write_mapped(offset, bytes) {
            _ if bytes.is_empty() => Attempt::Done(Ok(0)),
            None => {
                let cause = format_args!("the peer has no region mapped at offset {offset}");
                Attempt::Done(Err(Error::caused(Errno::INVAL, cause)))
            }
            Some(0) => self.stall_or_fail(),
            Some(len) => {
                self.counters.mapped_bytes_written += len as u64;
                Attempt::Done(Ok(len))
            }
        }
    }
}
