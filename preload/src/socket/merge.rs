//! Copies a stream out of the ring and TCP, in the order that the lanes give.
//!
//! `queued` is always what TCP held before the ring was last polled; see [`Lanes::next`].

use std::os::fd::RawFd;

use rsocket_core::engine::Stream;
use rsocket_core::protocol::{Lanes, Piece};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use super::Scatter;
use crate::sys::borrow;
use crate::sys::tcp::is_at_urgent_mark;

/// Holds the ring's side of a stream.
pub trait Source {
    fn lanes(&self) -> &Lanes;
    fn peek(&self, skip: usize, into: &mut [u8]) -> usize;
    fn consume(&mut self, piece: Piece);
}

impl Source for Stream {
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

/// Asking for no more than is queued means that it never consumes the socket's error.
fn from_kernel(fd: RawFd, into: &mut [u8], flags: RecvFlags) -> Option<usize> {
    match recv(borrow(fd), into, flags | RecvFlags::DONTWAIT) {
        Err(Errno::FAULT) => None,
        received => Some(received.map_or(0, |(len, _)| len)),
    }
}

/// `has_started` says that the program's call has taken bytes already.
#[inline]
pub fn read(
    source: &mut impl Source,
    fd: RawFd,
    queued: usize,
    into: &mut Scatter<'_>,
    has_started: bool,
) -> Copied {
    let mut copied = Copied::default();
    while let Some(piece) = source.lanes().next(queued - copied.tcp) {
        let len = into.fill(piece.bytes(), |buffer| match piece {
            Piece::Ring(_) => Some(source.peek(0, buffer)),
            // A read stops at the urgent mark, and the kernel takes this one to be starting there.
            Piece::Tcp(_) if (has_started || copied.total() > 0) && is_at_urgent_mark(fd) => {
                Some(0)
            }
            Piece::Tcp(_) => from_kernel(fd, buffer, RecvFlags::empty()),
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
pub fn preview(source: &impl Source, fd: RawFd, queued: usize, into: &mut Scatter<'_>) -> usize {
    let mut tcp = vec![0; queued.min(into.room())];
    let queued = if tcp.is_empty() {
        0
    } else {
        from_kernel(fd, &mut tcp, RecvFlags::PEEK).unwrap_or(0)
    };
    let (mut lanes, mut copied) = (source.lanes().clone(), Copied::default());
    while let Some(piece) = lanes.next(queued - copied.tcp) {
        let len = into.fill(piece.bytes(), |buffer| match piece {
            Piece::Ring(_) => Some(source.peek(copied.ring, buffer)),
            Piece::Tcp(_) if copied.ring > 0 && is_at_urgent_mark(fd) => Some(0),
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
