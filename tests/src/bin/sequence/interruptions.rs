//! Cancellation, `siglongjmp` and signals, aimed at a thread that reads, writes or waits.
//!
//! How far the thread gets is a matter of timing, so nothing prints that. Each step accounts for
//! every byte, and leaves none unread.

use std::time::Instant;

use libc::{EPOLLET, EPOLLIN, MSG_NOSIGNAL};
use rsocket_tests::sys::{Epoll, RecvCall, WaitCall};

use crate::model::End;
use crate::pattern::{PERIOD, check, pattern};
use crate::player::{Player, named, skip};
use crate::quiescence::{timeout, until};
use crate::transfer::ONE_SEGMENT;
use crate::worker::{Call, How, Load, Worker};

/// A busy thread has at most this many calls to make.
const MOST_CALLS: usize = 4000;

/// A writer that is to sleep fills its socket with pieces this large.
const LARGE_PIECE: usize = 50_000;

/// Follows what a stopped writer sent. The pattern does not contain it.
const TRAILER: &[u8] = b"the writer has stopped";

#[derive(Clone, Copy, Debug, PartialEq)]
enum When {
    /// The thread is making calls that need not wait.
    Busy,
    /// The thread has only just run out of work.
    Spinning,
    Asleep,
    /// The thread was asleep, and has only just been sent some bytes. A writer stays asleep.
    Woken,
}

impl When {
    const ALL: [Self; 4] = [Self::Busy, Self::Spinning, Self::Asleep, Self::Woken];
}

/// Does not sleep, since the library's spin would be over by then.
fn catch_up_with(worker: &Worker, bytes: usize) {
    let (start, timeout) = (Instant::now(), timeout());
    while worker.moved() < bytes {
        assert!(start.elapsed() < timeout, "the thread misses bytes");
        std::thread::yield_now();
    }
}

/// A writer may be between calls even if it was asleep, since acknowledgements wake it.
fn signal_writer(worker: &Worker, how: How, is_full: bool) {
    until("a signal ends a write", || {
        let before = worker.handled();
        worker.signal();
        until("the handler runs", || worker.handled() > before);
        how == How::Restart || !is_full || worker.interrupted() + worker.cut_short() > 0
    });
    assert!(worker.interrupted() + worker.cut_short() <= worker.handled());
    assert!(how != How::Restart || worker.interrupted() == 0, "EINTR");
}

impl Player {
    pub fn interrupt(&mut self, end: End, [how, call, when]: [&str; 3], length: usize) {
        let how = named(&How::ALL, &how.replace('-', "")).expect("an interruption");
        let call = named(&Call::ALL, call).expect("a call");
        let when = named(&When::ALL, when).expect("a moment");
        let writer = if call.writes() { end } else { end.peer() };
        if !self.model.streams_from(writer) || self.model[writer.peer()].low_water > 1 {
            return skip("nothing would wake the reader");
        }
        if matches!(how, How::Masked | How::Unmasked) && !call.takes_a_mask() {
            return skip("the call has no mask");
        }
        self.drain_floods();
        self.drain(writer.peer());
        self.socket(end).fionbio(false).expect("FIONBIO");
        match call.writes() {
            true => self.interrupt_writer(end, how, call, when, length),
            false => self.interrupt_reader(end, how, call, when, length.clamp(1, MOST_CALLS)),
        }
        let restored = self.socket(end).fionbio(self.model[end].nonblocking);
        restored.expect("FIONBIO");
        self.await_quiescence_after_bulk(writer.peer());
    }

    fn feed(&mut self, reader: End, length: usize) {
        self.counting(reader.peer(), |player| {
            player.put(reader.peer(), length);
            length
        });
    }

    fn interrupt_reader(&mut self, end: End, how: How, call: Call, when: When, length: usize) {
        let set = matches!(call, Call::Epoll | Call::Edge).then(Epoll::create);
        if let Some(set) = &set {
            let mode = if call == Call::Edge { EPOLLET } else { 0 };
            set.add(self.socket(end), EPOLLIN | mode, 0).expect("add");
        }
        // Every byte starts wrong, so the buffer shows what a call took even if it never returned.
        let piece = if when == When::Busy { 1 } else { length };
        let due = pattern(self.model[end].received, 4 * length + piece);
        let (bytes, limit) = (due.iter().map(|byte| !byte).collect(), usize::MAX);
        let load = Load {
            bytes,
            piece,
            limit,
        };
        let worker = Worker::start(call, how, self.socket(end), set.as_ref(), load);
        match when {
            When::Busy | When::Spinning => self.put(end.peer(), length),
            When::Asleep | When::Woken => self.feed(end, length),
        }
        catch_up_with(&worker, if when == When::Busy { 1 } else { length });
        if matches!(when, When::Asleep | When::Woken) {
            worker.await_sleep();
        }
        if when == When::Woken {
            self.put(end.peer(), length);
        }
        if !how.ends_the_thread() {
            self.signal_reader(end, &worker, (how, call, when), length);
        }
        let remains = worker.stop();
        let pairs = remains.bytes.iter().zip(&due);
        let taken = pairs.take_while(|(seen, due)| seen == due).count();
        assert!(taken >= remains.moved, "wrong bytes after {taken}");
        assert!(taken <= remains.moved + piece, "a call's result was lost");
        self.model.note_received(end, taken);
        if self.model.unread(end) > 0 && !(call == Call::Edge && remains.holds_an_edge) {
            let timeout = timeout().as_millis() as _;
            let events = match &set {
                Some(set) => set
                    .wait(1, timeout)
                    .map(|ready| ready.first().map_or(0, |one| one.1)),
                None => WaitCall::Poll.wait_for(self.socket(end), EPOLLIN, timeout),
            };
            assert_eq!(events, Ok(EPOLLIN), "the event for unread bytes");
        }
        self.take(end, RecvCall::Recv, self.model.unread(end));
    }

    /// The thread must survive the signal, and read what is sent afterwards.
    fn signal_reader(&mut self, end: End, worker: &Worker, case: (How, Call, When), length: usize) {
        let (how, call, when) = case;
        worker.signal();
        // A masked signal waits for the call to return, which takes more bytes.
        if how != How::Masked {
            until("the handler runs", || worker.handled() > 0);
        } else if when == When::Asleep {
            worker.await_sleep();
            assert_eq!(worker.handled(), 0, "a handler ran in spite of the mask");
        }
        self.feed(end, length);
        catch_up_with(worker, self.model.unread(end));
        until("the handler runs", || worker.handled() > 0);
        let can_fail = how != How::Masked && (how != How::Restart || call.waits());
        let must_fail = can_fail && (when == When::Asleep || how == How::Unmasked);
        let due = usize::from(must_fail)..=usize::from(can_fail);
        let seen = worker.interrupted();
        assert!(due.contains(&seen), "{seen} EINTR, and not {due:?}");
        println!("  {} handled, {due:?} EINTR", worker.handled());
    }

    fn interrupt_writer(&mut self, end: End, how: How, call: Call, when: When, length: usize) {
        let (piece, limit) = match (when, length.clamp(1, ONE_SEGMENT / 10)) {
            (When::Busy, piece) => (piece, MOST_CALLS * piece),
            _ => (LARGE_PIECE, usize::MAX),
        };
        let offset = self.model[end].sent;
        let bytes = pattern(offset, PERIOD + piece);
        let load = Load {
            bytes,
            piece,
            limit,
        };
        let worker = Worker::start(call, how, self.socket(end), None, load);
        catch_up_with(&worker, 1);
        if matches!(when, When::Asleep | When::Woken) {
            worker.await_sleep();
        }
        if !how.ends_the_thread() {
            signal_writer(&worker, how, when != When::Busy);
        }
        let moved = worker.stop().moved;
        self.model[end].sent += moved;
        self.take(end.peer(), RecvCall::Recv, moved);
        let rest = self.read_to_a_trailer(end);
        assert!(rest.len() <= piece, "more bytes than were written");
        check(offset + moved, &rest);
        self.model[end].sent += rest.len();
        self.model.note_received(end.peer(), rest.len());
    }

    /// Returns what the writer's last call sent without returning.
    fn read_to_a_trailer(&self, writer: End) -> Vec<u8> {
        let sent = self.socket(writer).send(TRAILER, MSG_NOSIGNAL);
        assert_eq!(sent, Ok(TRAILER.len()));
        let (reader, mut buffer) = (self.socket(writer.peer()), vec![0; LARGE_PIECE]);
        let mut bytes = Vec::new();
        while !bytes.ends_with(TRAILER) {
            WaitCall::Poll.wait_for(reader, EPOLLIN, -1).expect("poll");
            let length = reader.recv(&mut buffer, 0).expect("recv");
            assert_ne!(length, 0, "end of file");
            bytes.extend_from_slice(&buffer[..length]);
        }
        bytes.truncate(bytes.len() - TRAILER.len());
        bytes
    }
}
