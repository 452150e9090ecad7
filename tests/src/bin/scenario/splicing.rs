//! `splice` into and out of a socket, which stays on its ring.

use std::thread;
use std::time::Duration;

use libc::*;
use rsocket_tests::sys::{Fd, RecvCall, Result, SendCall, signal};

use crate::connection::{Steps, fresh_pair};
use crate::lane::{Lane, before_and_after_upgrade, prove_share, upgraded_pair};
use crate::pattern::{KIB, MIB, pattern};
use crate::signals::{count_signal, interrupt, signals_counted};
use crate::sleeper::while_asleep;
use crate::stages::{at_every_stage, ending_at_every_stage};
use crate::steps::MoreSteps;
use crate::transcript::{fails, text};

const PAGE: usize = 4 * KIB;

struct Pipe {
    reader: Fd,
    writer: Fd,
}

impl Pipe {
    fn holding(contents: &[u8]) -> Self {
        let (reader, writer) = Fd::pipe();
        let pipe = Self { reader, writer };
        pipe.write(contents);
        pipe
    }

    fn empty() -> Self {
        Self::holding(b"")
    }

    fn full() -> Self {
        let pipe = Self::empty();
        let room = pipe.writer.fcntl(F_SETPIPE_SZ, 1).expect("F_SETPIPE_SZ");
        pipe.write(&vec![b'.'; room as usize]);
        pipe
    }

    fn write(&self, contents: &[u8]) {
        let written = self.writer.send_by(SendCall::Write, contents);
        assert_eq!(written, Ok(contents.len()));
    }

    /// All that it holds, which must be something.
    fn read(&self) -> Result<String> {
        let mut buffer = vec![0; self.reader.fionread()?.max(1)];
        let length = self.reader.recv_by(RecvCall::Read, &mut buffer)?;
        Ok(String::from_utf8_lossy(&buffer[..length]).into())
    }
}

#[scenario]
fn into_a_socket_takes_what_is_asked_or_what_is_there() {
    at_every_stage(|client, server| {
        let pipe = Pipe::holding(b"spliced twice");
        client.put("before, ");
        expect!(pipe.reader.splice_to(client, 0, 0), Ok(0));
        expect!(pipe.reader.splice_to(client, 7, SPLICE_F_MORE), Ok(7));
        expect!(pipe.reader.fionread(), Ok(6));
        expect!(pipe.reader.splice_to(client, 100, SPLICE_F_MOVE), Ok(6));
        client.put(", after");
        server.take("before, spliced twice, after");
    });
}

#[scenario(native)]
fn out_of_a_socket_takes_what_is_asked_or_what_is_there() {
    at_every_stage(|client, server| {
        let pipe = Pipe::empty();
        client.deliver(server, "first, read, last");
        expect!(server.splice_to(&pipe.writer, 0, 0), Ok(0));
        expect!(server.splice_to(&pipe.writer, 7, 0), Ok(7));
        server.take("read, ");
        expect!(server.splice_to(&pipe.writer, 100, 0), Ok(4));
        expect!(pipe.read(), text("first, last"));
        client.put("later");
        server.take("later");
    });
}

#[scenario]
fn an_empty_pipe_blocks_unless_told_not_to() {
    before_and_after_upgrade(|client, server| {
        let pipe = Pipe::empty();
        let splice = |flags| pipe.reader.splice_to(client, 16, flags);
        expect!(splice(SPLICE_F_NONBLOCK), fails(EAGAIN));
        pipe.reader.set_status_flag(O_NONBLOCK, true);
        expect!(splice(0), fails(EAGAIN));
        pipe.reader.set_status_flag(O_NONBLOCK, false);
        // The thread that waits for the pipe must not keep others from the socket.
        let send_then_feed = |_| {
            client.put("early, ");
            pipe.write(b"late");
        };
        expect!(while_asleep(|| splice(0), send_then_feed), Ok(4));
        server.take("early, late");
        drop(pipe.writer);
        expect!(pipe.reader.splice_to(client, 16, 0), Ok(0));
    });
}

#[scenario(native)]
fn an_empty_socket_blocks_by_its_own_mode() {
    signal::sigaction(SIGUSR1, count_signal, 0);
    before_and_after_upgrade(|client, server| {
        let pipe = Pipe::empty();
        let splice = |flags| server.splice_to(&pipe.writer, 16, flags);
        // The flag speaks only of the pipe.
        for flags in [0, SPLICE_F_NONBLOCK] {
            expect!(
                while_asleep(|| splice(flags), |_| client.put("late")),
                Ok(4)
            );
            expect!(pipe.read(), text("late"));
        }
        expect!(while_asleep(|| splice(0), interrupt), fails(EINTR));
        server.set_timeout(SO_RCVTIMEO, Duration::from_millis(10));
        expect!(splice(0), fails(EAGAIN));
        server.set_timeout(SO_RCVTIMEO, Duration::ZERO);
        server.set_status_flag(O_NONBLOCK, true);
        expect!(splice(0), fails(EAGAIN));
    });
}

#[scenario(native)]
fn a_full_pipe_leaves_the_bytes_in_the_socket() {
    before_and_after_upgrade(|client, server| {
        let pipe = Pipe::full();
        let splice = |flags| server.splice_to(&pipe.writer, 16, flags);
        client.deliver(server, "kept");
        expect!(splice(SPLICE_F_NONBLOCK), fails(EAGAIN));
        pipe.writer.set_status_flag(O_NONBLOCK, true);
        expect!(splice(0), fails(EAGAIN));
        pipe.writer.set_status_flag(O_NONBLOCK, false);
        let answer_then_make_room = |_| {
            expect!(server.recv_text(16, MSG_PEEK), text("kept"));
            server.put("answer");
            pipe.read().expect("read");
        };
        expect!(while_asleep(|| splice(0), answer_then_make_room), Ok(4));
        expect!(pipe.read(), text("kept"));
        client.take("answer");
    });
}

#[scenario(native)]
fn a_small_pipe_takes_the_bytes_in_parts() {
    let (client, server) = upgraded_pair();
    let (pipe, sent) = (Pipe::full(), pattern(0, 200 * KIB));
    pipe.read().expect("read");
    client.put(sent);
    let mut received = Vec::new();
    while received.len() < sent.len() {
        let moved = server.splice_to(&pipe.writer, MIB, 0).expect("splice");
        let mut part = vec![0; moved];
        assert_eq!(pipe.reader.recv_by(RecvCall::Read, &mut part), Ok(moved));
        received.extend(part);
    }
    assert!(received == sent, "wrong bytes");
    Lane::Ring.prove(&client, &server);
}

#[scenario]
fn a_full_socket_leaves_the_bytes_in_the_pipe() {
    let (client, server) = upgraded_pair();
    let pipe = Pipe::holding(&[b'.'; PAGE]);
    let mut unread = client.fill();
    client.set_status_flag(O_NONBLOCK, true);
    let refusal = loop {
        match pipe.reader.splice_to(&client, PAGE, 0) {
            Ok(moved) => {
                unread += moved;
                pipe.write(&vec![b'.'; moved]);
            }
            refused => break refused,
        }
    };
    expect!((refusal, pipe.reader.fionread()), (fails(EAGAIN), Ok(PAGE)));
    client.set_status_flag(O_NONBLOCK, false);
    thread::scope(|scope| {
        scope.spawn(|| server.drain(unread + PAGE));
        expect!(pipe.reader.splice_to(&client, PAGE, 0), Ok(PAGE));
    });
    Lane::Ring.prove(&client, &server);
}

#[scenario]
fn a_socket_with_little_room_never_blocks_when_told_not_to() {
    for (level, name) in [(IPPROTO_TCP, TCP_NOTSENT_LOWAT), (SOL_SOCKET, SO_SNDBUF)] {
        let (client, server) = upgraded_pair();
        let (pipe, mut sent, mut piped) = (Pipe::empty(), 0, 0);
        expect!(client.setsockopt(level, name, 16384), Ok(()));
        client.set_status_flag(O_NONBLOCK, true);
        let refusal = loop {
            if sent == piped {
                pipe.write(&[b'.'; 64 * KIB]);
                piped += 64 * KIB;
            }
            match pipe.reader.splice_to(&client, MIB, SPLICE_F_NONBLOCK) {
                Ok(moved @ 1..) => sent += moved,
                refused => break refused,
            }
        };
        expect!(refusal, fails(EAGAIN));
        assert_eq!(pipe.reader.fionread(), Ok(piped - sent));
        server.drain(sent);
    }
}

#[scenario(native)]
fn a_pipe_without_a_reader_raises_sigpipe_and_loses_nothing() {
    signal::sigaction(SIGPIPE, count_signal, 0);
    before_and_after_upgrade(|client, server| {
        let (writer, before) = (Fd::pipe().1, signals_counted());
        client.deliver(server, "kept");
        expect!(server.splice_to(&writer, 16, 0), fails(EPIPE));
        expect!(signals_counted() - before, 1);
        client.put(", and more");
        server.take("kept, and more");
    });
}

#[scenario(nic_sample)]
fn end_of_file_comes_after_the_bytes() {
    signal::sigaction(SIGPIPE, count_signal, 0);
    at_every_stage(|client, server| {
        let (pipe, before) = (Pipe::empty(), signals_counted());
        client.deliver(server, "last");
        expect!(client.shutdown(SHUT_WR), Ok(()));
        expect!(server.splice_to(&pipe.writer, 16, 0), Ok(4));
        expect!(server.splice_to(&pipe.writer, 16, 0), Ok(0));
        expect!(pipe.reader.splice_to(client, 16, 0), fails(EPIPE));
        expect!(signals_counted() - before, 1);
        expect!(pipe.read(), text("last"));
    });
}

#[scenario(native)]
fn a_reset_comes_after_the_bytes() {
    ending_at_every_stage(|client, server| {
        let pipe = Pipe::empty();
        client.deliver(&server, "last");
        client.set_linger(0);
        drop(client);
        server.await_reset();
        expect!(server.splice_to(&pipe.writer, 16, 0), Ok(4));
        expect!(server.splice_to(&pipe.writer, 16, 0), fails(ECONNRESET));
        expect!(server.splice_to(&pipe.writer, 16, 0), Ok(0));
    });
}

#[scenario]
fn wrong_arguments_move_nothing() {
    before_and_after_upgrade(|client, server| {
        let (pipe, file) = (Pipe::holding(b"piped"), Fd::file_with(b"filed"));
        client.deliver(server, "kept");
        for (from, to) in [
            (server, &file),
            (&file, client),
            (server, client),
            (server, &pipe.reader),
            (&pipe.writer, client),
        ] {
            observe!(from.splice_to(to, 4, 0)).expect_err("no pipe, or its wrong end");
        }
        for (from, to) in [(server, &pipe.writer), (&pipe.reader, client)] {
            expect!(from.splice_to(to, 4, 1 << 20), fails(EINVAL));
            for offsets in [[Some(0), None], [None, Some(0)]] {
                observe!(from.splice_at(to, offsets, 4, 0)).expect_err("nothing here can seek");
            }
        }
        expect!(pipe.read(), text("piped"));
        client.put("!");
        server.take("kept!");
    });
}

/// As a proxy does, on connections that only `splice` makes busy.
#[scenario]
fn a_proxy_upgrades_both_of_its_connections() {
    const PIECE: usize = 32 * KIB;
    let ((source, inbound), (outbound, sink)) = (fresh_pair(), fresh_pair());
    let pipe = Pipe::empty();
    let forward = |from: &Fd, to: &Fd, mut left: usize| {
        while left > 0 {
            let moved = from.splice_to(&pipe.writer, left, 0).expect("splice");
            assert_eq!(pipe.reader.splice_to(to, moved, 0), Ok(moved));
            left -= moved;
        }
    };
    for end in [&inbound, &outbound] {
        Lane::Ring.prove_by(end, || {
            source.put("ping");
            forward(&inbound, &outbound, 4);
            sink.take("ping");
            sink.put("pong");
            forward(&outbound, &inbound, 4);
            source.take("pong");
        });
    }
    let (before, total) = ([&source, &outbound].map(Fd::tcp_bytes_written), 4 * MIB);
    for piece in (0..total).step_by(PIECE).map(|at| pattern(at, PIECE)) {
        source.put(piece);
        forward(&inbound, &outbound, PIECE);
        sink.take(piece);
    }
    for (end, before) in [&source, &outbound].into_iter().zip(before) {
        prove_share(end.tcp_bytes_written() - before, total, total / 10);
    }
}
