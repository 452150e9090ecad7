//! The steps of a random sequence that send more bytes than the receiver's buffer is sure to hold.
//!
//! How much a full socket takes is the one thing that Linux does not repeat. So nothing prints the
//! size of a flood, and a step whose result would depend on it drains the flood first.

use libc::{EAGAIN, EPOLLIN, EPOLLOUT, MSG_DONTWAIT, MSG_NOSIGNAL};
use rsocket_tests::sys::{Errno, Fd, RecvCall, SendCall, WaitCall};

use crate::model::{End, SURE_TO_ARRIVE};
use crate::pattern::{check, pattern};
use crate::player::{Player, named, skip};

/// No power of two, so that pieces straddle the ends of rings and windows.
const PIECE: usize = 50_000;

/// Any socket takes this much before it is full.
const SURE_TO_FIT: usize = 2 * SURE_TO_ARRIVE;

/// Receives and checks exactly `length` bytes, from a call that may not wait for them.
pub fn take_by(
    mut offset: usize,
    length: usize,
    mut receive: impl FnMut(&mut [u8]) -> Result<usize, Errno>,
) {
    let (end, mut buffer) = (offset + length, vec![0; length.min(4 * PIECE)]);
    while offset < end {
        let room = buffer.len().min(end - offset);
        match receive(&mut buffer[..room]) {
            Ok(0) => panic!("end of file, {} bytes early", end - offset),
            Ok(received) => {
                check(offset, &buffer[..received]);
                offset += received;
            }
            Err(Errno(EAGAIN)) => std::thread::yield_now(),
            Err(error) => panic!("{error:?}, with {} bytes to come", end - offset),
        }
    }
}

/// A blocking socket must take it all in one call.
fn send_all(socket: &Fd, call: SendCall, mut data: &[u8], nonblocking: bool) {
    while nonblocking && !data.is_empty() {
        match socket.send_by(call, data) {
            Err(Errno(EAGAIN)) => _ = WaitCall::Poll.wait_for(socket, EPOLLOUT, -1),
            sent => data = &data[sent.expect("send")..],
        }
    }
    assert_eq!(socket.send_by(call, data), Ok(data.len()));
}

impl Player {
    /// Sends a few bytes that must go, and does not wait for them to arrive.
    pub fn put(&mut self, end: End, length: usize) {
        let data = pattern(self.model[end].sent, length);
        assert_eq!(self.socket(end).send(&data, MSG_NOSIGNAL), Ok(length));
        self.model[end].sent += length;
    }

    /// Receives exactly `length` bytes, and waits for them as the socket's mode requires.
    pub fn take(&mut self, end: End, call: RecvCall, length: usize) {
        let (socket, state) = (self.socket(end), self.model[end]);
        let wait = |timeout| WaitCall::Poll.wait_for(socket, EPOLLIN, timeout);
        take_by(state.received, length, |buffer| {
            // The last bytes may be too few to wake anyone.
            if state.low_water > 1 {
                return wait(0).and_then(|_| socket.recv(buffer, MSG_DONTWAIT));
            }
            if state.nonblocking {
                wait(-1)?;
            }
            socket.recv_by(call, buffer)
        });
        self.model[end].received += length;
    }

    /// Sends up to `most` bytes that nobody reads yet.
    pub fn flood(&mut self, end: End, most: usize) {
        if !self.model.streams_from(end) {
            return skip("the stream has ended");
        }
        let (reader, offset) = (end.peer(), self.model[end].sent);
        let sure = self.model.readable(reader, usize::MAX);
        let was_flooded = self.model[reader].flood > 0;
        let mut total = 0;
        while total < most {
            let piece = pattern(offset + total, PIECE.min(most - total));
            match self.socket(end).send(&piece, MSG_DONTWAIT) {
                Err(Errno(EAGAIN)) => break,
                sent => total += sent.expect("send"),
            }
        }
        self.model[end].sent += total;
        if !was_flooded {
            let sure = sure.saturating_add(most).min(SURE_TO_FIT);
            assert!(self.model.unread(reader) >= sure, "full too soon");
            self.model[reader].flood = sure;
        }
        println!("  a flood");
    }

    pub fn note_read_from_flood(&mut self, end: End, length: usize) {
        println!("  {length} bytes");
        match self.model[end].flood {
            0 => {}
            sure if sure == length => self.drain(end),
            _ => self.model[end].flood -= length,
        }
    }

    pub fn drain(&mut self, end: End) {
        let unread = self.model.unread(end);
        self.take(end, RecvCall::Recv, unread);
        if std::mem::take(&mut self.model[end].flood) > 0 {
            println!("  {end:?} drains its flood");
            self.await_quiescence_after_bulk(end);
        } else {
            println!("  {end:?} drains {unread} bytes");
        }
    }

    pub fn drain_floods(&mut self) {
        for end in End::BOTH {
            if self.model[end].flood > 0 {
                self.drain(end);
            }
        }
    }

    /// Brings both rings to their full size, so that later steps seldom spill. Its bytes are not counted.
    pub fn grow(&mut self) {
        let counts = (self.model.counted_bytes, self.model.ring_bytes);
        for end in [End::BOTH; 2].concat() {
            self.stream(end, "write", "read", SURE_TO_ARRIVE);
        }
        (self.model.counted_bytes, self.model.ring_bytes) = counts;
    }

    /// One thread sends while another reads it all, and whatever came before it.
    pub fn stream(&mut self, end: End, send: &str, recv: &str, length: usize) {
        if !self.model.streams_from(end) {
            return skip("the stream has ended");
        }
        let send = named(&SendCall::ALL, send).expect("a send call");
        let recv = named(&RecvCall::ALL, recv).expect("a recv call");
        let (reader, state) = (end.peer(), self.model[end]);
        let data = pattern(state.sent, length);
        self.sending(end, |player| {
            // The thread borrows the descriptors while this one updates the model.
            let copies = std::mem::take(&mut player.copies[end as usize]);
            let writer = &copies.last().expect("an open end").fd;
            std::thread::scope(|scope| {
                scope.spawn(|| send_all(writer, send, &data, state.nonblocking));
                player.take(reader, recv, player.model.unread(reader) + length);
            });
            player.copies[end as usize] = copies;
            length
        });
        self.model[reader].flood = 0;
        self.await_quiescence_after_bulk(reader);
    }
}
