//! Urgent data, which takes a connection back to TCP with its mark in the right place.

use crate::connection::{SOON, Steps};
use crate::lane::{Lane, upgraded_pair};
use crate::pattern::{KIB, pattern};
use crate::signals::{count_signal, signals_counted};
use crate::sleeper::while_asleep;
use crate::stages::{at_every_stage, ending_at_every_stage};
use crate::transcript::{fails, text};
use libc::*;
use rsocket_tests::sys::{Fd, WaitCall, signal};
use rsocket_tests::wait_until;

fn send_urgently(sender: &Fd, receiver: &Fd, data: &str) {
    expect!(sender.send(data.as_bytes(), MSG_OOB), Ok(data.len()));
    expect!(
        WaitCall::Poll.wait_for(receiver, EPOLLPRI, SOON),
        Ok(EPOLLPRI)
    );
}

pub fn asking_for_none_fails_and_keeps_the_ring() {
    at_every_stage(|client, server| {
        client.deliver(server, "plain");
        expect!(server.recv_text(8, MSG_OOB), fails(EINVAL));
        expect!(server.is_at_mark(), Ok(false));
        expect!(WaitCall::Poll.wait_for(server, EPOLLPRI, 0), Ok(0));
        client.put("!");
        server.take("plain!");
    });
}

pub fn the_mark_follows_the_unread_bytes() {
    ending_at_every_stage(|client, server| {
        client.deliver(&server, "before");
        send_urgently(&client, &server, "!");
        client.put("after");
        expect!((server.is_at_mark(), server.fionread()), (Ok(false), Ok(6)));
        expect!(server.recv_text(8, MSG_OOB | MSG_PEEK), text("!"));
        expect!(server.recv_text(2, 0), text("be"));
        expect!(server.is_at_mark(), Ok(false));
        expect!(server.recv_text(64, MSG_PEEK), text("fore"));
        expect!(server.recv_text(64, 0), text("fore"));
        expect!(server.is_at_mark(), Ok(true));
        expect!(server.recv_text(8, MSG_OOB), text("!"));
        expect!(server.recv_text(8, MSG_OOB), fails(EINVAL));
        expect!(server.recv_text(64, 0), text("after"));
        expect!(server.is_at_mark(), Ok(false));
    });
}

pub fn only_the_last_byte_of_a_send_is_urgent() {
    ending_at_every_stage(|client, server| {
        client.deliver(&server, "ring ");
        send_urgently(&client, &server, "and tcp!");
        client.put("after");
        expect!(server.recv_text(64, MSG_WAITALL), text("ring and tcp"));
        expect!(server.recv_text(8, MSG_OOB), text("!"));
        server.take("after");
    });
}

pub fn inline_it_stays_in_the_stream() {
    ending_at_every_stage(|client, server| {
        expect!(server.setsockopt(SOL_SOCKET, SO_OOBINLINE, 1), Ok(()));
        client.deliver(&server, "before");
        send_urgently(&client, &server, "!");
        expect!(server.recv_text(8, MSG_OOB), fails(EINVAL));
        expect!((server.is_at_mark(), server.fionread()), (Ok(false), Ok(7)));
        expect!(server.recv_text(64, 0), text("before"));
        expect!(server.is_at_mark(), Ok(true));
        expect!(server.recv_text(64, 0), text("!"));
    });
}

pub fn a_second_urgent_byte_makes_the_first_ordinary() {
    let (client, server) = upgraded_pair();
    client.deliver(&server, "be");
    // With only ring bytes unread before it the first would be dropped, as docs/limits.md says.
    send_urgently(&client, &server, "fore1");
    client.put("between");
    expect!(client.send(b"2", MSG_OOB), Ok(1));
    wait_until("the second arrives", || {
        server.recv_text(1, MSG_OOB | MSG_PEEK) == text("2")
    });
    expect!(server.recv_text(64, 0), text("before1between"));
    expect!(server.recv_text(8, MSG_OOB), text("2"));
    Lane::Tcp.prove(&client, &server);
}

pub fn it_follows_bytes_that_spilled() {
    let (client, server) = upgraded_pair();
    client.put(pattern(0, 32 * KIB));
    send_urgently(&client, &server, "!");
    expect!(server.fionread(), Ok(32 * KIB));
    expect!(server.recv_text(8, MSG_OOB), text("!"));
    server.take(pattern(0, 32 * KIB));
    expect!(server.is_at_mark(), Ok(true));
    Lane::Tcp.prove(&client, &server);
}

pub fn it_wakes_a_sleeper_and_raises_sigurg() {
    signal::sigaction(SIGURG, count_signal, SA_RESTART);
    for call in [WaitCall::Poll, WaitCall::EpollWait] {
        let (client, server) = upgraded_pair();
        let send = |_| assert_eq!(client.send(b"!", MSG_OOB), Ok(1));
        let wait = || call.wait_for(&server, EPOLLPRI, SOON);
        expect!(while_asleep(wait, send), Ok(EPOLLPRI));
    }
    let (client, server) = upgraded_pair();
    expect!(server.fcntl(F_SETOWN, std::process::id() as c_int), Ok(0));
    expect!(client.send(b"!", MSG_OOB), Ok(1));
    wait_until("SIGURG arrives", || signals_counted() == 1);
    expect!(server.recv_text(8, MSG_OOB), text("!"));
}

pub fn a_blocked_reader_skips_it() {
    let (client, server) = upgraded_pair();
    let send = |_| {
        assert_eq!(client.send(b"!", MSG_OOB), Ok(1));
        client.put("after");
    };
    expect!(while_asleep(|| server.recv_text(8, 0), send), text("after"));
}

pub fn it_comes_before_end_of_file() {
    ending_at_every_stage(|client, server| {
        client.deliver(&server, "before");
        send_urgently(&client, &server, "!");
        expect!(client.shutdown(SHUT_WR), Ok(()));
        expect!(client.send(b"!", MSG_OOB | MSG_NOSIGNAL), fails(EPIPE));
        expect!(server.recv_text(8, MSG_OOB), text("!"));
        expect!(server.recv_text(64, 0), text("before"));
        expect!(server.recv_text(64, 0), text(""));
    });
}
