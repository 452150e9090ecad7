//! The floor: a ring in shared memory for each direction, with one copy in and one out.
//!
//! It has no lock, no check of the peer, no readiness and no way to sleep.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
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
const RING: usize = 512 << 10;
const PIECE: usize = 32 << 10;
/// Where a ring's two counts and its bytes lie. Processors fetch cache lines in pairs.
const WRITTEN: usize = 0;
const READ: usize = 128;
const BYTES: usize = 4096;
const HALF: usize = BYTES + RING;
/// Set in the count of written bytes once there will be no more.
const ENDED: u64 = 1 << 63;
/// Empty polls between yields. The peer may need this core.
const SPINS: u32 = 256;

pub struct Rings {
    outgoing: Half,
    incoming: Half,
}

/// One end's view of one ring.
struct Half {
    bytes: Window<'static>,
    own_count: &'static AtomicU64,
    peer_count: &'static AtomicU64,
    done: u64,
    /// The peer's count when last read, which spares its cache line.
    known: u64,
}

impl Half {
    fn new(memory: Window<'static>, start: usize, [own, peer]: [usize; 2]) -> Option<Self> {
        Some(Self {
            bytes: memory.slice(start + BYTES, RING)?,
            own_count: memory.word(start + own)?,
            peer_count: memory.word(start + peer)?,
            done: 0,
            known: 0,
        })
    }

    /// Spins until the peer's count is no longer `count`.
    #[inline]
    fn await_change_from(&mut self, count: u64) {
        let mut spins = 0u32;
        while self.known == count {
            // Acquire: pairs with the Release in `advance`.
            self.known = self.peer_count.load(Acquire);
            spins = spins.wrapping_add(1);
            match spins % SPINS {
                _ if self.known != count => {}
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
        let offset = self.done as usize % RING;
        let len = most.min(PIECE).min(RING - offset);
        copy(offset, len).ok_or(ErrorKind::InvalidData)?;
        self.done += len as u64;
        self.own_count.store(self.done, Release);
        Ok(len)
    }
}

impl Rings {
    /// The memory stays mapped until the process ends.
    fn map(memory: &OwnedFd, [outgoing, incoming]: [usize; 2]) -> io::Result<Self> {
        let mapping = Box::leak(Box::new(MmapOptions::new().len(2 * HALF).map_raw(memory)?));
        let start = NonNull::new(mapping.as_mut_ptr()).ok_or(ErrorKind::InvalidData)?;
        // SAFETY: the mapping is never dropped, and is reached through this window alone.
        let memory = unsafe { Window::new(start, mapping.len()) };
        let halves = Half::new(memory, outgoing, [WRITTEN, READ]).zip(Half::new(
            memory,
            incoming,
            [READ, WRITTEN],
        ));
        let (outgoing, incoming) = halves.ok_or(ErrorKind::InvalidData)?;
        Ok(Self { outgoing, incoming })
    }
}

impl Read for Rings {
    #[inline]
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let half = &mut self.incoming;
        half.await_change_from(half.done);
        let (bytes, unread) = (half.bytes, ((half.known & !ENDED) - half.done) as usize);
        half.advance(unread.min(into.len()), |offset, len| {
            bytes.read(offset, &mut into[..len])
        })
    }
}

impl Write for Rings {
    #[inline]
    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        let half = &mut self.outgoing;
        half.await_change_from(half.done.wrapping_sub(RING as u64));
        let (bytes, room) = (half.bytes, RING - (half.done - half.known) as usize);
        half.advance(room.min(from.len()), |offset, len| {
            bytes.write(offset, &from[..len])
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The memory comes through a Unix socket, which has no further use.
impl Connection for Rings {
    type Listener = UnixListener;

    fn listen(address: SocketAddr) -> io::Result<(Self::Listener, u16)> {
        UnixStream::listen(address)
    }

    fn accept(listener: &Self::Listener) -> io::Result<Self> {
        let memory = memfd_create("rings", MemfdFlags::CLOEXEC)?;
        ftruncate(&memory, 2 * HALF as u64)?;
        let (passed, mut space) = ([memory.as_fd()], [MaybeUninit::uninit(); 64]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&passed));
        sendmsg(
            listener.accept()?.0,
            &[IoSlice::new(&[0])],
            &mut control,
            SendFlags::empty(),
        )?;
        Self::map(&memory, [0, HALF])
    }

    fn connect(server: SocketAddr) -> io::Result<Self> {
        let socket = <UnixStream as Connection>::connect(server)?;
        let mut space = [MaybeUninit::uninit(); 64];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::empty(),
        )?;
        let memory = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut passed) => passed.next(),
            _ => None,
        });
        Self::map(&memory.ok_or(ErrorKind::UnexpectedEof)?, [HALF, 0])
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
        let (listener, port) = Rings::listen(address).unwrap();
        address.set_port(port);
        let sent: Vec<u8> = (0..3 * RING + 5).map(|at| (at % 251) as u8).collect();
        let mut received = Vec::new();
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut sender = Rings::connect(address).unwrap();
                sent.chunks(10_007)
                    .for_each(|part| sender.write_all(part).unwrap());
                sender.finish_sending().unwrap();
            });
            Rings::accept(&listener)
                .unwrap()
                .read_to_end(&mut received)
                .unwrap();
        });
        assert!(received == sent);
    }
}
