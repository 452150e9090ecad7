//! The sending side of a queue pair on shared memory. It does a NIC's work on the posting thread:
//! checks the keys, copies the bytes into the peer's [`Arena`], and commits a slot of its
//! [`Inbox`].

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use rsocket_sys::{Descriptor, prefetch};
use rsocket_verbs::{
    Access, CompletionKind, Error, Failure, Operation, Path, Payload, RemoteAddress, Result,
    Segment, Window,
};

use super::arena::{Arena, Extent};
use super::channel;
use super::inbox::{Gate, Inbox, MAX_MESSAGE, Slot};
use super::large_write::{self, LargeWriter};

/// How far past a write to prefetch: far enough that a reader which waits for the next write does
/// not take the cache line back.
const AHEAD: usize = 8 * prefetch::LINE;

pub struct Sender {
    peer: Arena,
    inbox: Inbox,
    incarnation: u32,
    pub doorbell: Arc<Descriptor>,
    committed: u64,
    /// The peer's count of posted receives when last read, which spares its cache line.
    posted: u64,
    writer: LargeWriter,
}

impl Sender {
    pub fn new(path: Path) -> Result<Self> {
        let incomplete = Error::Invalid("a path over shared memory needs memory and a doorbell");
        let (memfd, doorbell) = (path.peer.memory.as_ref().zip(path.doorbell)).ok_or(incomplete)?;
        let peer = Arena::adopt(memfd, path.peer_memory_limit)?;
        Ok(Self {
            inbox: Inbox::locate(&peer, path.peer.number)?,
            peer,
            incarnation: path.peer.sequence,
            doorbell,
            committed: 0,
            posted: 0,
            writer: LargeWriter::default(),
        })
    }

    #[inline(always)]
    fn gate(&self) -> Gate {
        Gate(self.inbox.gate(&self.peer).load(Acquire))
    }

    /// Whether the peer has frozen its queue pair. Its [`Gate`] changes before anything else does,
    /// so this explains any failure that a freeze caused.
    pub fn is_frozen(&self) -> bool {
        self.gate() == Gate::frozen(self.incarnation)
    }

    #[inline]
    pub fn writable(&self, at: RemoteAddress, len: u32) -> Option<Window<'_>> {
        let allowed = self.gate().admits(self.incarnation)?;
        remote_window(&self.peer, at, len, Access::REMOTE_WRITE, allowed).ok()
    }

    #[inline(always)]
    pub fn execute(
        &mut self,
        local: &Arena,
        operation: Operation,
        payload: Payload<'_>,
    ) -> Result<CompletionKind, Failure> {
        let source = Source { local, payload };
        let bytes = source.check(match operation {
            Operation::Read { .. } => Access::LOCAL_WRITE,
            _ => Access::empty(),
        })?;
        let allowed = self.gate().admits(self.incarnation);
        let allowed = allowed.ok_or(Failure::RetryExceeded)?;
        match operation {
            Operation::Write { to, immediate } => {
                if immediate.is_some() {
                    // The reader's core holds the cache lines of both the slot and the bytes.
                    // Prefetching lets the two transfers overlap.
                    let slot = ptr::from_ref(self.inbox.slot(&self.peer, self.committed));
                    prefetch::for_writing(slot);
                    prefetch::for_writing(slot.wrapping_byte_add(2 * prefetch::LINE));
                    self.reserve()?;
                }
                if bytes > 0 {
                    let target =
                        remote_window(&self.peer, to, bytes, Access::REMOTE_WRITE, allowed)?;
                    rsocket_sys::fault_point!("send.before_copy");
                    match payload {
                        Payload::Inline(bytes) if bytes.len() >= large_write::MIN_BYTES => {
                            self.writer.write(target, bytes)
                        }
                        _ => source.copy(0, target),
                    }
                    .ok_or(Failure::LocalProtection)?;
                    // A commit waits for every earlier store, so prefetch for the next write.
                    prefetch::for_writing(target.as_ptr().wrapping_add(target.len() + AHEAD));
                }
                if let Some(immediate) = immediate {
                    rsocket_sys::fault_point!("send.before_commit");
                    self.commit(Slot::Write { bytes, immediate })?;
                }
                Ok(CompletionKind::Written)
            }
            Operation::Read { from } => {
                if bytes > 0 {
                    let remote =
                        remote_window(&self.peer, from, bytes, Access::REMOTE_READ, allowed)?;
                    source.fill(remote).ok_or(Failure::LocalProtection)?;
                }
                Ok(CompletionKind::Read)
            }
            Operation::Send { immediate } => {
                self.reserve()?;
                let scattered = self.scatter(source, bytes as usize);
                // Committed even on a failure, so that the peer's receive fails too.
                self.commit(Slot::Send { bytes, immediate })?;
                scattered.map(|()| CompletionKind::Sent)
            }
            _ => Err(Failure::RemoteInvalidRequest),
        }
    }

    /// Makes sure that the peer has a receive posted.
    #[inline(always)]
    fn reserve(&mut self) -> Result<(), Failure> {
        if self.committed >= self.posted {
            self.posted = self.inbox.posted(&self.peer).load(Acquire);
            if self.committed >= self.posted {
                return Err(Failure::ReceiverNotReady);
            }
        }
        Ok(())
    }

    /// Copies a send's bytes into the buffers of the peer's next receive.
    fn scatter(&self, source: Source<'_>, len: usize) -> Result<(), Failure> {
        let mut done = 0;
        for word in self.inbox.buffers(&self.peer, self.committed) {
            let buffer = self.peer.window(Extent::from_word(word.load(Relaxed)));
            let part = buffer.and_then(|buffer| buffer.slice(0, buffer.len().min(len - done)));
            let part = part.ok_or(Failure::RemoteOperation)?;
            source.copy(done, part).ok_or(Failure::LocalProtection)?;
            done += part.len();
        }
        if done < len {
            return Err(Failure::RemoteInvalidRequest);
        }
        Ok(())
    }

    /// Fills the peer's next slot, and rings its doorbell if that slot was armed.
    #[inline(always)]
    fn commit(&mut self, entry: Slot) -> Result<(), Failure> {
        let lap = self.inbox.lap(self.committed);
        let slot = self.inbox.slot(&self.peer, self.committed);
        // AcqRel: publishes the payload to `Receiver::take`, and meets `Receiver::flag_next_slot`.
        let before = slot.swap(entry.encode(lap), AcqRel);
        self.committed += 1;
        if lap.is_of(before) {
            match Slot::decode(before, lap) {
                Slot::Frozen => return Err(Failure::RetryExceeded),
                Slot::Armed => channel::ring(&self.doorbell),
                _ => {}
            }
        }
        Ok(())
    }
}

/// The peer's bytes at `remote`, if both its region and its queue pair allow `needed`.
#[inline(always)]
fn remote_window(
    peer: &Arena,
    remote: RemoteAddress,
    len: u32,
    needed: Access,
    allowed: Access,
) -> Result<Window<'_>, Failure> {
    peer.resolve(remote.key, remote.address, len, needed)
        .filter(|_| allowed.contains(needed))
        .and_then(|extent| peer.window(extent))
        .ok_or(Failure::RemoteAccess)
}

/// A request's local bytes.
#[derive(Clone, Copy)]
struct Source<'a> {
    local: &'a Arena,
    payload: Payload<'a>,
}

impl<'a> Source<'a> {
    /// Checks every segment before any byte moves, and returns the total length.
    #[inline(always)]
    fn check(self, needed: Access) -> Result<u32, Failure> {
        let total = match self.payload {
            Payload::Inline(bytes) => bytes.len(),
            _ => self
                .windows(needed)
                .try_fold(0, |total, window| Some(total + window?.len()))
                .ok_or(Failure::LocalProtection)?,
        };
        if total > MAX_MESSAGE as usize {
            return Err(Failure::LocalLength);
        }
        Ok(total as u32)
    }

    fn windows(self, needed: Access) -> impl Iterator<Item = Option<Window<'a>>> {
        let list = match self.payload {
            Payload::Segments(list) => list,
            _ => &[],
        };
        let used = list.iter().filter(|segment| segment.len > 0);
        used.map(move |&Segment { address, len, key }| {
            self.local
                .window(self.local.resolve(key, address, len, needed)?)
        })
    }

    /// Fills `to` with the bytes that follow the first `skip`.
    #[inline(always)]
    fn copy(self, mut skip: usize, to: Window<'_>) -> Option<()> {
        if let Payload::Inline(bytes) = self.payload {
            return to.write(0, bytes.get(skip..skip + to.len())?);
        }
        let mut done = 0;
        for window in self.windows(Access::empty()) {
            let window = window?;
            let start = skip.min(window.len());
            let len = (window.len() - start).min(to.len() - done);
            to.copy(done, window.slice(start, len)?)?;
            skip -= start;
            done += len;
        }
        Some(())
    }

    /// Scatters `from` over the segments.
    fn fill(self, from: Window<'_>) -> Option<()> {
        let mut done = 0;
        for window in self.windows(Access::LOCAL_WRITE) {
            let window = window?;
            window.copy(0, from.slice(done, window.len())?)?;
            done += window.len();
        }
        Some(())
    }
}
