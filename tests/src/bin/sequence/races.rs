//! Calls on an fd that another thread keeps replacing with `dup2`.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::yield_now;

use libc::EAGAIN;
use rsocket_tests::sys::{Errno, Fd, RecvCall, SendCall};

use crate::bulk::take_by;
use crate::model::End;
use crate::pattern::pattern;
use crate::player::{Player, skip};

/// Each call moves one byte.
const MOST_CALLS: usize = 2000;

/// Gives `body` an fd that is `socket` at one moment, and `other` at the next.
fn while_replacing(socket: &Fd, other: &Fd, body: impl FnOnce(&Fd)) {
    let target = socket.dup().expect("dup");
    let [has_started, is_done] = [false; 2].map(AtomicBool::new);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                for source in [other, socket].repeat(8) {
                    source.dup2(target.number()).expect("dup2").leak();
                    has_started.store(true, Relaxed);
                }
                yield_now();
            }
        });
        while !has_started.load(Relaxed) {
            yield_now();
        }
        body(&target);
        is_done.store(true, Relaxed);
    });
}

impl Player {
    /// `end` writes through such an fd, and then its peer reads through one. `dup2` is atomic, so
    /// each call reaches the socket or the `rival`, which is a file or the same socket.
    pub fn dup2_race(&mut self, end: End, rival: &str, length: usize) {
        let (reader, length) = (end.peer(), length.min(MOST_CALLS));
        if !self.model.streams_from(end) || self.model[reader].low_water > 1 {
            return skip("nothing would wake the reader");
        }
        self.drain_floods();
        self.drain(reader);
        let (file, offset) = (Fd::file_with(b""), self.model[end].sent);
        let rival = (rival == "file").then_some(&file);
        // A socket that is swapped for a file under other threads goes back to TCP.
        if rival.is_some() {
            self.excuse();
        }
        self.sending(end, |player| {
            let socket = player.socket(end);
            while_replacing(socket, rival.unwrap_or(socket), |target| {
                for byte in pattern(offset, length) {
                    let reaches_the_file = || {
                        let before = rival.map(Fd::position);
                        assert_eq!(target.send_by(SendCall::Write, &[byte]), Ok(1));
                        rival.map(Fd::position) != before
                    };
                    while reaches_the_file() {
                        yield_now();
                    }
                }
            });
            length
        });
        let socket = self.socket(reader);
        while_replacing(socket, rival.unwrap_or(socket), |target| {
            take_by(offset, length, |buffer| {
                match target.recv_by(RecvCall::Read, &mut buffer[..1]) {
                    // The file is at its end.
                    Ok(0) if rival.is_some() => Err(Errno(EAGAIN)),
                    received => received,
                }
            });
        });
        self.model.note_received(reader, length);
        self.await_quiescence_after_bulk(reader);
    }
}
