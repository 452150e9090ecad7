//! Copies a stream out of its two *lanes*, the shared ring and TCP, in the order in which it was sent.
//!
//! In every function here, `queued` is how many bytes TCP held before the ring was last polled. Asking
//! in the other order could swap bytes; see [`Lanes::next`].

use rsocket_core::engine::Stream;
use rsocket_core::protocol::{Lanes, Piece};
use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::kernel_socket::KernelSocket;
use super::request::ReceiveRequest;
use super::scatter::Scatter;

/// Holds a stream's unread ring bytes: the ring itself, or a copy that outlives it.
pub trait RingSource {
    fn lanes(&self) -> &Lanes;
    fn peek(&self, skip: usize, into: &mut [u8]) -> usize;
    fn consume(&mut self, piece: Piece);
}

impl RingSource for Stream {
    #[inline]
    fn lanes(&self) -> &Lanes {
        self.inbound().lanes()
    }

    #[inline]
    fn peek(&self, skip: usize, into: &mut [u8]) -> usize {
        self.peek(skip, into)
    }

    #[inline]
    fn consume(&mut self, piece: Piece) {
        self.consume(piece);
    }
}

/// The bytes that came from each lane.
#[derive(Clone, Copy, Default)]
pub struct Copied {
    pub ring: usize,
    pub tcp: usize,
}

impl Copied {
    #[inline]
    pub fn total(self) -> usize {
        self.ring + self.tcp
    }

    #[inline]
    fn add(&mut self, piece: Piece) {
        match piece {
            Piece::Ring(len) => self.ring += len,
            Piece::Tcp(len) => self.tcp += len,
        }
    }
}

/// Reads or peeks for `request`. Returns what was taken, which for a peek is nothing.
#[inline(never)]
pub fn deliver(
    source: &mut impl RingSource,
    socket: impl KernelSocket,
    queued: usize,
    request: &mut ReceiveRequest<'_>,
) -> Copied {
    // Probing a truncated mapping needs the `SIGBUS` handler, which only an upgrade installs.
    if (request.got == 0 || request.peeks) && source.lanes().deliverable(0) > 0 {
        request.into.probe(source.lanes().deliverable(queued));
    }
    if request.peeks {
        let mut into = request.into;
        request.got = peek(source, socket, queued, &mut into);
        request.into.has_faulted = into.has_faulted;
        return Copied::default();
    }
    let copied = read(source, socket, queued, &mut request.into, request.got > 0);
    request.got += copied.total();
    copied
}

/// As [`deliver`], when TCP holds nothing.
#[inline(always)]
pub fn deliver_ring(stream: &mut Stream, socket: impl KernelSocket, request: &mut ReceiveRequest) {
    if request.peeks {
        deliver(stream, socket, 0, request);
        return;
    }
    if request.got == 0 {
        request.into.probe(stream.inbound().unread());
    }
    while stream.inbound().unread() > 0
        && let len @ 1.. = (request.into).fill(usize::MAX, |buffer| Some(stream.read(buffer)))
    {
        request.got += len;
    }
}

/// `None` on a fault. Callers ask for no more than is queued, so this never takes the socket's error.
fn receive_queued(socket: impl KernelSocket, into: &mut [u8], flags: RecvFlags) -> Option<usize> {
    match socket.receive(into, flags) {
        Err(Errno::FAULT) => None,
        received => Some(received.unwrap_or(0)),
    }
}

/// Takes all the bytes that are in order and fit. `has_started` says that the program's call has some already.
#[inline]
pub fn read(
    source: &mut impl RingSource,
    socket: impl KernelSocket,
    queued: usize,
    into: &mut Scatter<'_>,
    has_started: bool,
) -> Copied {
    let mut copied = Copied::default();
    while let Some(piece) = source.lanes().next(queued - copied.tcp) {
        let has_bytes = has_started || copied.total() > 0;
        let len = into.fill(piece.bytes(), |buffer| match piece {
            Piece::Ring(_) => Some(source.peek(0, buffer)),
            // A read stops at the urgent mark, but the kernel would take this one to start there.
            Piece::Tcp(_) if has_bytes && socket.is_at_urgent_mark() => Some(0),
            Piece::Tcp(_) => receive_queued(socket, buffer, RecvFlags::empty()),
        });
        if len == 0 {
            break;
        }
        source.consume(piece.at_most(len));
        copied.add(piece.at_most(len));
    }
    copied
}

/// As [`read`], but takes nothing.
#[cold]
fn peek(
    source: &impl RingSource,
    socket: impl KernelSocket,
    queued: usize,
    into: &mut Scatter<'_>,
) -> usize {
    let mut tcp = vec![0; queued.min(into.room())];
    let peek = |tcp| receive_queued(socket, tcp, RecvFlags::PEEK).unwrap_or(0);
    let queued = if tcp.is_empty() { 0 } else { peek(&mut tcp) };
    let (mut lanes, mut copied) = (source.lanes().clone(), Copied::default());
    while let Some(piece) = lanes.next(queued - copied.tcp) {
        let len = into.fill(piece.bytes(), |buffer| match piece {
            Piece::Ring(_) => Some(source.peek(copied.ring, buffer)),
            Piece::Tcp(_) if copied.ring > 0 && socket.is_at_urgent_mark() => Some(0),
            Piece::Tcp(_) => {
                buffer.copy_from_slice(&tcp[copied.tcp..][..buffer.len()]);
                Some(buffer.len())
            }
        });
        if len == 0 {
            break;
        }
        lanes.advance(piece.at_most(len));
        copied.add(piece.at_most(len));
    }
    copied.total()
}
