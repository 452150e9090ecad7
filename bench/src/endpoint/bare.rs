//! The `bare` transport, which shows the least that shared memory can cost: a ring for each
//! direction, with one copy in and one out.
//!
//! The rings have no lock, no check of the peer, no readiness and no way to sleep.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::{hint, thread};

use memmap2::MmapOptions;
use rsocket_verbs::Window;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use super::connection::Connection;

/// The sizes of rsocket's own ring and of its longest message.
const RING_BYTES: usize = 512 << 10;
const LONGEST_COPY: usize = 32 << 10;
/// The offsets of a ring's two counts and of its data. Processors fetch cache lines in pairs.
const WRITTEN_AT: usize = 0;
const READ_AT: usize = 128;
const DATA_AT: usize = 4096;
const RING_SPAN: usize = DATA_AT + RING_BYTES;
/// Set in the count of written bytes once there will be no more.
const ENDED: u64 = 1 << 63;
/// Empty polls between yields. The peer may need this core.
const SPINS: u32 = 256;

pub struct Rings {
    outgoing: RingEnd,
    incoming: RingEnd,
}

/// One end's view of one ring.
struct RingEnd {
    bytes: Window<'static>,
    own_count: &'static AtomicU64,
    peer_count: &'static AtomicU64,
    done: u64,
    /// The peer's count when last read, which saves fetching its cache line again.
    peer_cached: u64,
}

impl RingEnd {
    fn new(memory: Window<'static>, start: usize, [own, peer]: [usize; 2]) -> Option<Self> {
        Some(Self {
            bytes: memory.slice(start + DATA_AT, RING_BYTES)?,
            own_count: memory.word(start + own)?,
            peer_count: memory.word(start + peer)?,
            done: 0,
            peer_cached: 0,
        })
    }

    /// Spins until the peer's count is no longer `count`.
    #[inline]
    fn spin_while_peer_at(&mut self, count: u64) {
        let mut spins = 0u32;
        while self.peer_cached == count {
            // Acquire: pairs with the Release in `advance`.
            self.peer_cached = self.peer_count.load(Acquire);
            spins = spins.wrapping_add(1);
            match spins % SPINS {
                _ if self.peer_cached != count => {}
                0 => thread::yield_now(),
                _ => hint::spin_loop(),
            }
        }
    }

    /// Lets `copy` move up to `most` bytes, given their offset and number, and tells the peer.
    #[inline]
    fn advance(
        &mut self,
        most: usize,
        copy: impl FnOnce(usize, usize) -> Option<()>,
    ) -> io::Result<usize> {
        let offset = self.done as usize % RING_BYTES;
        let len = most.min(LONGEST_COPY).min(RING_BYTES - offset);
        copy(offset, len).ok_or(ErrorKind::InvalidData)?;
        self.done += len as u64;
        self.own_count.store(self.done, Release);
        Ok(len)
    }
}

impl Rings {
    /// The memory stays mapped until the process ends.
    fn map(memory: &OwnedFd, [outgoing, incoming]: [usize; 2]) -> io::Result<Self> {
        let mapping = MmapOptions::new().len(2 * RING_SPAN).map_raw(memory)?;
        let mapping = Box::leak(Box::new(mapping));
        let start = NonNull::new(mapping.as_mut_ptr()).ok_or(ErrorKind::InvalidData)?;
        // SAFETY: the mapping is never dropped, and is reached through this window alone.
        let memory = unsafe { Window::new(start, mapping.len()) };
        let end = |start, counts| RingEnd::new(memory, start, counts).ok_or(ErrorKind::InvalidData);
        Ok(Self {
            outgoing: end(outgoing, [WRITTEN_AT, READ_AT])?,
            incoming: end(incoming, [READ_AT, WRITTEN_AT])?,
        })
    }
}

impl Read for Rings {
    #[inline]
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let ring = &mut self.incoming;
        ring.spin_while_peer_at(ring.done);
        let bytes = ring.bytes;
        let unread = ((ring.peer_cached & !ENDED) - ring.done) as usize;
        ring.advance(unread.min(into.len()), |offset, len| {
            bytes.read(offset, &mut into[..len])
        })
    }
}

impl Write for Rings {
    #[inline]
    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        let ring = &mut self.outgoing;
        ring.spin_while_peer_at(ring.done.wrapping_sub(RING_BYTES as u64));
        let bytes = ring.bytes;
        let room = RING_BYTES - (ring.done - ring.peer_cached) as usize;
        ring.advance(room.min(from.len()), |offset, len| {
            bytes.write(offset, &from[..len])
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The server passes the shared memory over a Unix socket, which is then closed.
impl Connection for Rings {
    fn listen(address: SocketAddr) -> io::Result<(impl Fn() -> io::Result<Self>, u16)> {
        let (accept, port) = UnixStream::listen(address)?;
        let accept_rings = move || {
            let memory = memfd_create("rings", MemfdFlags::CLOEXEC)?;
            ftruncate(&memory, 2 * RING_SPAN as u64)?;
            let (passed, mut space) = ([memory.as_fd()], [MaybeUninit::uninit(); 64]);
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&passed));
            let byte = [IoSlice::new(&[0])];
            sendmsg(accept()?, &byte, &mut control, SendFlags::empty())?;
            Self::map(&memory, [0, RING_SPAN])
        };
        Ok((accept_rings, port))
    }

    fn connect(server: SocketAddr) -> io::Result<Self> {
        let socket = <UnixStream as Connection>::connect(server)?;
        let mut space = [MaybeUninit::uninit(); 64];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let byte = &mut [0];
        let into = &mut [IoSliceMut::new(byte)];
        recvmsg(socket, into, &mut control, RecvFlags::empty())?;
        let memory = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut passed) => passed.next(),
            _ => None,
        });
        Self::map(&memory.ok_or(ErrorKind::UnexpectedEof)?, [RING_SPAN, 0])
    }

    fn finish_sending(&self) -> io::Result<()> {
        self.outgoing.own_count.fetch_or(ENDED, Release);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_go_round_the_ring_whole_and_then_end() {
        let mut address = SocketAddr::from(([127, 0, 0, 1], 0));
        let (accept, port) = Rings::listen(address).unwrap();
        address.set_port(port);
        let sent: Vec<u8> = (0..3 * RING_BYTES + 5).map(|at| (at % 251) as u8).collect();
        let mut received = Vec::new();
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut sender = Rings::connect(address).unwrap();
                sent.chunks(10_007)
                    .for_each(|part| sender.write_all(part).unwrap());
                sender.finish_sending().unwrap();
            });
            accept().unwrap().read_to_end(&mut received).unwrap();
        });
        assert!(received == sent);
    }
}
