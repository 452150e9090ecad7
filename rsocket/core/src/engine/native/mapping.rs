//! A socket's mapped regions, and writes to its peer's.

use rsocket_providers::Any;
use rsocket_verbs::{MemoryRegion, Window};
use rustix::io::Errno;

use super::state::Stage;
use super::{Attempt, Error, Result, State};
use crate::engine::Stream;

impl State {
    /// A mapping is announced as data is, so it needs a stream that could be written.
    fn stream_for_mapping(&mut self) -> Result<&mut Stream> {
        self.poll();
        let errno = match self.stage {
            Stage::Open | Stage::Leaving(_) | Stage::Over => Errno::PIPE,
            _ => Errno::NOTCONN,
        };
        let is_shut = self.write_shut;
        Ok(self.open_stream().filter(|_| !is_shut).ok_or(errno)?)
    }

    /// See [`Stream::map_new`].
    pub fn map_new(&mut self, offset: u64, len: usize) -> Result<(u16, MemoryRegion<Any>)> {
        let mapped = self.stream_for_mapping()?.map_new(offset, len);
        self.notice_end();
        Ok(mapped?)
    }

    /// Whether [`Self::map_memory`] has a card to check the memory.
    pub fn is_on_nic(&self) -> bool {
        (self.stream.as_ref()).is_some_and(|stream| stream.is_on_nic())
    }

    /// Maps the caller's memory, which is written until [`Self::unmap`] or a close has returned.
    /// Where a card does not do that, the service does.
    pub fn map_memory(&mut self, offset: u64, memory: Window<'static>) -> Result<u16> {
        let mapped = self.stream_for_mapping()?.map_memory(offset, memory);
        self.notice_end();
        self.nudge_service();
        Ok(mapped?)
    }

    pub fn unmap(&mut self, slot: u16) {
        if let Some(stream) = &mut self.stream {
            stream.unmap(slot);
            self.notice_end();
        }
    }

    /// Writes one piece of `bytes` to the peer's region at `offset`.
    #[inline]
    pub fn try_write_mapped(&mut self, offset: u64, bytes: &[u8]) -> Attempt<usize> {
        // The peer may have taken the region away, or just have mapped it.
        self.poll();
        self.check_writable().and_then(|()| {
            let stream = self.stream.as_mut();
            match stream.and_then(|stream| stream.write_mapped(offset, bytes)) {
                _ if bytes.is_empty() => Attempt::Done(Ok(0)),
                None => {
                    let cause = format_args!("the peer has no region mapped at offset {offset}");
                    Attempt::Done(Err(Error::caused(Errno::INVAL, cause)))
                }
                Some(0) => self.stall(),
                Some(len) => {
                    self.counters.mapped_bytes_written += len as u64;
                    Attempt::Done(Ok(len))
                }
            }
        })
    }
}
