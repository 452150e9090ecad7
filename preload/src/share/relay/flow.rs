//! One direction of a relayed connection: first any backlog of unread ring bytes, then the source's TCP stream.
//!
//! Bytes are peeked at, and taken only once they have been sent, so the relay never holds any.

use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};

use rsocket_core::protocol::Piece;
use rsocket_sys::Descriptor;
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown};

use super::detach::span;
use crate::connection::Backlog;
use crate::sys::tcp;

/// One of the two sockets between which a relay forwards.
pub struct RelaySocket {
    pub socket: Descriptor,
    /// Why the socket takes no more bytes.
    pub error: Option<Errno>,
    pub has_hung_up: bool,
}

impl RelaySocket {
    pub fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum FlowState {
    #[default]
    Reading,
    /// The destination is full.
    Writing,
    /// The source is shut down for reading, and so always polls as readable, but may yet get bytes.
    Idle,
    Done,
}

#[derive(Default)]
pub struct Flow {
    backlog: Backlog,
    /// The index of the backlog's next piece, and how many of its ring bytes have been sent.
    piece: usize,
    taken: usize,
    has_carried_urgent: bool,
    /// The source gives end of file whenever it is empty, though no FIN has come.
    pub is_read_shut: bool,
    pub moved: u64,
    pub state: FlowState,
}

impl Flow {
    pub fn after(backlog: Backlog) -> Self {
        Self {
            backlog,
            ..Self::default()
        }
    }

    pub fn memory(&self) -> [Range<usize>; 2] {
        [span(&self.backlog.ring_bytes), span(&self.backlog.pieces)]
    }

    /// Whether the program could go on with the real socket from here, and lose nothing.
    pub fn may_stop(&self) -> bool {
        self.state != FlowState::Done && !self.has_backlog() && !self.has_carried_urgent
    }

    pub fn has_backlog(&self) -> bool {
        self.piece < self.backlog.pieces.len()
    }

    /// Moves what it can without waiting. `events` are those of `from`.
    pub fn step(
        &mut self,
        from: &mut RelaySocket,
        to: &mut RelaySocket,
        events: PollFlags,
        buffer: &mut [u8],
    ) {
        if to.error.is_some() {
            self.state = FlowState::Done;
        }
        while self.state != FlowState::Done {
            self.state = FlowState::Reading;
            let piece = self.backlog.pieces.get(self.piece).copied();
            let moved = match piece.unwrap_or(Piece::Tcp(usize::MAX)) {
                Piece::Ring(len) => {
                    let bytes = &self.backlog.ring_bytes[self.taken..][..len];
                    try_send(to, bytes, SendFlags::empty()).inspect(|sent| self.taken += sent)
                }
                Piece::Tcp(len) => {
                    let len = len.min(buffer.len());
                    let has_urgent = events.contains(PollFlags::PRI);
                    self.forward(from, to, has_urgent, &mut buffer[..len])
                }
            };
            match moved {
                Ok(0) => return,
                Ok(len) => self.advance(len),
                Err(Errno::AGAIN) => return self.state = FlowState::Writing,
                Err(_) => self.state = FlowState::Done,
            }
            // The next read could pass an urgent byte that `events` does not know of.
            if piece.is_none() {
                return;
            }
        }
    }

    fn advance(&mut self, len: usize) {
        self.moved += len as u64;
        if let Some(Piece::Ring(left) | Piece::Tcp(left)) = self.backlog.pieces.get_mut(self.piece)
        {
            *left -= len;
            self.piece += usize::from(*left == 0);
        }
    }

    /// Returns how much it moved, or why `to` took nothing.
    fn forward(
        &mut self,
        from: &mut RelaySocket,
        to: &mut RelaySocket,
        has_urgent: bool,
        buffer: &mut [u8],
    ) -> Result<usize> {
        let now = RecvFlags::DONTWAIT;
        let peek = now | RecvFlags::PEEK;
        if has_urgent
            && tcp::is_at_urgent_mark(from.fd())
            && let Ok((1, _)) = recv(&from.socket, &mut buffer[..1], peek | RecvFlags::OOB)
        {
            try_send(to, &buffer[..1], SendFlags::OOB)?;
            self.has_carried_urgent = true;
            let _ = recv(&from.socket, &mut buffer[..1], now | RecvFlags::OOB);
            return Ok(1);
        }
        let lacks_fin = self.is_read_shut && matches!(tcp::read_so_far(from.fd()), Ok(Some(_)));
        match recv(&from.socket, &mut *buffer, peek).map(|(len, _)| len) {
            Ok(len @ 1..) => {
                let sent = try_send(to, &buffer[..len], SendFlags::empty())?;
                rsocket_sys::fault_point!("relay.forwarded");
                // Drops the bytes that were peeked at and sent.
                let _ = recv(&from.socket, &mut buffer[..sent], now | RecvFlags::TRUNC);
                return Ok(sent);
            }
            Err(Errno::AGAIN) => return Ok(0),
            Err(errno) => from.error = Some(errno),
            Ok(0) if lacks_fin => {
                self.state = FlowState::Idle;
                return Ok(0);
            }
            // Ring bytes that follow missing TCP bytes can never be delivered.
            Ok(0) if self.has_backlog() => from.error = Some(Errno::CONNRESET),
            // A holder has reset the socket, which clears its counts, and has taken the error too.
            Ok(0) if tcp::info(from.fd()).is_ok_and(|info| info.segments_received == 0) => {
                from.error = Some(Errno::CONNRESET);
            }
            // `EPIPE` is what a reset gives once the end of file has come.
            Ok(0) if from.error.is_none_or(|errno| errno == Errno::PIPE) => {
                _ = shutdown(&to.socket, Shutdown::Write);
            }
            Ok(0) => {}
        }
        self.state = FlowState::Done;
        Ok(0)
    }
}

fn try_send(to: &mut RelaySocket, bytes: &[u8], flags: SendFlags) -> Result<usize> {
    let flags = flags | SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    send(&to.socket, bytes, flags).inspect_err(|&errno| {
        if errno != Errno::AGAIN {
            to.error = Some(errno);
        }
    })
}
