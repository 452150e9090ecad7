//! The steps of a random sequence that make one call to send or receive.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::*;
use rsocket_tests::sys::{Fd, RecvCall, Result, SendCall, WaitCall, signal};

use crate::calls::{recvmsg, sendmsg};
use crate::model::{End, SURE_TO_ARRIVE};
use crate::pattern::{check, pattern};
use crate::player::{Player, named, skip};
use crate::quiescence::until;

/// This many bytes go in one segment, which neither a reset nor a sleeping reader can cut in two.
pub const ONE_SEGMENT: usize = 1000;

const PIPE_ROOM: usize = 32 << 10;

static SIGPIPES: AtomicUsize = AtomicUsize::new(0);

pub fn count_sigpipes() {
    extern "C" fn count(_: c_int) {
        SIGPIPES.fetch_add(1, Relaxed);
    }
    signal::sigaction(SIGPIPE, count, 0);
}

/// Reads `call+flag+flag`.
fn with_flags(word: &str) -> (&str, c_int) {
    let mut parts = word.split('+');
    let call = parts.next().expect("a call");
    let flags = parts.map(|flag| match flag {
        "dontwait" => MSG_DONTWAIT,
        "more" => MSG_MORE,
        "nosignal" => MSG_NOSIGNAL,
        "oob" => MSG_OOB,
        "peek" => MSG_PEEK,
        "trunc" => MSG_TRUNC,
        "waitall" => MSG_WAITALL,
        _ => panic!("no such flag: {flag}"),
    });
    (call, flags.fold(0, |all, flag| all | flag))
}

fn send_once(socket: &Fd, call: &str, flags: c_int, data: &[u8]) -> Result<usize> {
    match call {
        "send" => socket.send(data, flags),
        "sendmsg" => sendmsg(socket, data, flags),
        "sendfile" => socket.sendfile(&Fd::file_with(data), None, data.len()),
        "splice" => {
            let (reader, writer) = Fd::pipe();
            assert_eq!(writer.send_by(SendCall::Write, data), Ok(data.len()));
            reader.splice_to(socket, data.len(), 0)
        }
        _ => socket.send_by(named(&SendCall::ALL, call).expect("a send call"), data),
    }
}

fn receive_once(socket: &Fd, call: &str, flags: c_int, buffer: &mut [u8]) -> Result<usize> {
    match call {
        "recv" => socket.recv(buffer, flags),
        "recvmsg" => recvmsg(socket, buffer, flags),
        "batch" => {
            let lengths = socket.recvmmsg(buffer, buffer.len() / 3 + 1, MSG_DONTWAIT)?;
            println!("  messages of {lengths:?}");
            Ok(lengths.iter().sum())
        }
        _ => socket.recv_by(named(&RecvCall::ALL, call).expect("a recv call"), buffer),
    }
}

/// A pipe takes only so many fragments at a time, so this goes on until it has `unread` bytes.
fn splice_out(socket: &Fd, unread: usize, buffer: &mut [u8]) -> Result<usize> {
    let ((reader, writer), mut filled) = (Fd::pipe(), 0);
    loop {
        let length = socket.splice_to(&writer, buffer.len() - filled, 0)?;
        if length > 0 {
            let piped = reader.recv_by(RecvCall::Read, &mut buffer[filled..]);
            assert_eq!(piped, Ok(length));
        }
        filled += length;
        if length == 0 || filled >= unread.min(buffer.len()) {
            return Ok(filled);
        }
    }
}

fn set_receive_timeout(socket: &Fd, tv_usec: suseconds_t) {
    let limit = timeval { tv_sec: 0, tv_usec };
    let set = socket.setsockopt(SOL_SOCKET, SO_RCVTIMEO, limit);
    set.expect("SO_RCVTIMEO");
}

impl Player {
    /// Runs `send`, which returns how many bytes went, and notes which lane they took.
    pub fn counting(&mut self, end: End, send: impl FnOnce(&mut Self) -> usize) -> usize {
        let before = self.socket(end).tcp_bytes_written();
        let length = send(self);
        if self.model.flows_from(end) {
            let on_tcp = self.socket(end).tcp_bytes_written().wrapping_sub(before);
            self.model.counted_bytes += length;
            self.model.ring_bytes += length.saturating_sub(on_tcp);
        }
        length
    }

    /// As [`Self::counting`], for a `send` that leaves the model alone.
    pub fn sending(&mut self, end: End, send: impl FnOnce(&mut Self) -> usize) {
        let length = self.counting(end, send);
        if self.model.flows_from(end) {
            self.model[end].sent += length;
        } else if length > 0 {
            self.model.reset = true;
        }
    }

    pub fn send(&mut self, end: End, call: &str, mut length: usize) {
        let (call, flags) = with_flags(call);
        if call == "splice" {
            length = length.min(PIPE_ROOM);
        }
        if self.model.streams_from(end) {
            let flooded = self.model[end.peer()].flood > 0;
            if flooded || self.model.unread(end.peer()) + length > SURE_TO_ARRIVE {
                return self.flood(end, length);
            }
        }
        self.drain_floods();
        length = length.min(match self.model.flows_from(end) {
            true => SURE_TO_ARRIVE.saturating_sub(self.model.unread(end.peer())),
            false => ONE_SEGMENT,
        });
        let data = pattern(self.model[end].sent, length + 1);
        self.sending(end, |player| {
            let socket = player.socket(end);
            let sent = send_once(socket, call, flags, &data[..length]);
            println!("  {sent:?}, {} SIGPIPE", SIGPIPES.swap(0, Relaxed));
            match sent {
                // One more byte releases what the kernel has held back.
                Ok(sent) if flags & MSG_MORE != 0 => {
                    let released = socket.send(&data[sent..][..1], MSG_NOSIGNAL);
                    sent + released.unwrap_or(0)
                }
                _ => sent.unwrap_or(0),
            }
        });
        self.await_quiescence();
    }

    pub fn receive(&mut self, end: End, call: &str, length: usize) {
        let (call, flags) = with_flags(call);
        if self.model[end].flood > 0 {
            let call = named(&RecvCall::ALL, call).unwrap_or(RecvCall::Recv);
            let length = self.model.readable(end, length);
            self.take(end, call, length);
            return self.note_read_from_flood(end, length);
        }
        let wanted = match flags & MSG_WAITALL {
            0 => length.min(self.model[end].low_water),
            _ => length,
        };
        let (socket, mut buffer) = (self.socket(end), vec![0; length]);
        let would_block = self.model.would_block(end, wanted);
        if would_block {
            set_receive_timeout(socket, 1000);
        }
        let received = match call {
            "splice" => splice_out(socket, self.model.unread(end), &mut buffer),
            _ => receive_once(socket, call, flags, &mut buffer),
        };
        if would_block {
            set_receive_timeout(socket, 0);
        }
        println!("  {received:?}");
        let length = received.unwrap_or(0);
        match flags & MSG_TRUNC {
            0 => check(self.model[end].received, &buffer[..length]),
            _ => assert!(buffer == vec![0; buffer.len()], "MSG_TRUNC copied bytes"),
        }
        if flags & MSG_PEEK == 0 {
            self.model.note_received(end, length);
        }
    }

    /// Sends an urgent byte between ordinary ones, and reads up to its mark and past it.
    pub fn urgent(&mut self, end: End) {
        self.drain_floods();
        if !self.model.streams_from(end) {
            return skip("the stream has ended");
        }
        self.excuse();
        let (reader, unread) = (end.peer(), self.model.unread(end.peer()));
        println!("  {:?}", self.socket(end).send(b"!", MSG_OOB));
        until("the urgent byte arrives", || {
            let events = WaitCall::Poll.wait_for(self.socket(reader), EPOLLPRI, 0);
            events == Ok(EPOLLPRI)
        });
        self.put(end, 3);
        println!("  {:?} before the mark", self.socket(reader).fionread());
        let mut byte = [0];
        let received = self.socket(reader).recv(&mut byte, MSG_OOB);
        println!("  {received:?} {byte:?}");
        if unread > 0 {
            self.receive(reader, "recv+dontwait", unread + 10);
        }
        self.take(reader, RecvCall::Recv, self.model.unread(reader));
    }
}
