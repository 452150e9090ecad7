//! Urgent data, which takes a connection back to TCP with its mark in the right place.

use libc::*;
use rsocket_tests::sys::{Fd, WaitCall, signal};
use rsocket_tests::wait_until;

use crate::connection::{SOON, Steps};
use crate::lane::{Lane, upgraded_pair};
use crate::pattern::{KIB, pattern};
use crate::signals::{count_signal, signals_counted};
use crate::sleeper::while_asleep;
use crate::stages::{at_every_stage, ending_at_every_stage};
use crate::transcript::{fails, text};

fn send_urgently(sender: &Fd, receiver: &Fd, data: &str) {
    expect!(sender.send(data.as_bytes(), MSG_OOB), Ok(data.len()));
    expect!(
        WaitCall::Poll.wait_for(receiver, EPOLLPRI, SOON),
        Ok(EPOLLPRI)
    );
}

#[scenario]
fn asking_for_none_fails_and_keeps_the_ring() {
    at_every_stage(|client, server| {
        client.deliver(server, "plain");
        expect!(server.recv_text(8, MSG_OOB), fails(EINVAL));
        expect!(server.is_at_mark(), Ok(false));
        expect!(WaitCall::Poll.wait_for(server, EPOLLPRI, 0), Ok(0));
        client.put("!");
        server.take("plain!");
    });
}

#[scenario(nic_sample)]
fn the_mark_follows_the_unread_bytes() {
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

#[scenario]
fn only_the_last_byte_of_a_send_is_urgent() {
    ending_at_every_stage(|client, server| {
        client.deliver(&server, "ring ");
        send_urgently(&client, &server, "and tcp!");
        client.put("after");
        expect!(server.recv_text(64, MSG_WAITALL), text("ring and tcp"));
        expect!(server.recv_text(8, MSG_OOB), text("!"));
        server.take("after");
    });
}

#[scenario]
fn inline_it_stays_in_the_stream() {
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

#[scenario]
fn a_second_urgent_byte_makes_the_first_ordinary() {
    let (client, server) = upgraded_pair();
    client.deliver(&server, "be");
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

/// Sends each piece, and the digits urgently, with no call at the other end until all have arrived.
fn send_unwatched(sender: &Fd, pieces: &[&str]) {
    for piece in pieces {
        let is_urgent = piece.ends_with(|last: char| last.is_ascii_digit());
        let flags = if is_urgent { MSG_OOB } else { 0 };
        expect!(sender.send(piece.as_bytes(), flags), Ok(piece.len()));
        wait_until("it is acknowledged", || sender.siocoutq() == Ok(0));
    }
}

fn observe_the_rest(client: Fd, server: &Fd) {
    expect!(client.shutdown(SHUT_WR), Ok(()));
    expect!(
        WaitCall::Poll.wait_for(server, EPOLLRDHUP, SOON),
        Ok(EPOLLRDHUP)
    );
    for _ in 0..3 {
        _ = observe!((server.fionread(), server.is_at_mark()));
        _ = observe!(server.recv_text(1, MSG_OOB | MSG_PEEK));
        _ = observe!(server.recv_text(64, 0));
    }
}

const SEVERAL: [&[&str]; 4] = [
    &["1", "cd", "2", "ef"],
    &["1", "2"],
    &["1", "2", "3", "4", "z"],
    &["1", "x2", "3"],
];

#[scenario]
fn unread_ring_bytes_keep_every_urgent_byte_after_them() {
    let cases = |pieces| [(pieces, 0, ""), (pieces, 0, "ab"), (pieces, 1, "")];
    for (pieces, is_inline, read_first) in SEVERAL.into_iter().flat_map(cases) {
        let (client, server) = upgraded_pair();
        expect!(
            server.setsockopt(SOL_SOCKET, SO_OOBINLINE, is_inline),
            Ok(())
        );
        client.deliver(&server, "ab");
        send_unwatched(&client, pieces);
        if !read_first.is_empty() {
            server.take(read_first);
        }
        observe_the_rest(client, &server);
    }
}

#[scenario]
fn an_urgent_byte_that_is_next_gives_way_to_a_second() {
    for pieces in SEVERAL {
        let (client, server) = upgraded_pair();
        send_unwatched(&client, pieces);
        observe_the_rest(client, &server);
    }
}

#[scenario]
fn leftover_bytes_keep_the_urgent_bytes_after_them() {
    for pieces in SEVERAL {
        let (client, server) = upgraded_pair();
        client.deliver(&server, "ab");
        send_urgently(&client, &server, "0");
        expect!(server.recv_text(1, MSG_OOB), text("0"));
        send_unwatched(&client, pieces);
        expect!(server.getsockopt(SOL_SOCKET, SO_OOBINLINE), Ok(0));
        observe_the_rest(client, &server);
        expect!(server.getsockopt(SOL_SOCKET, SO_OOBINLINE), Ok(0));
    }
}

#[scenario]
fn it_follows_bytes_that_spilled() {
    let (client, server) = upgraded_pair();
    client.put(pattern(0, 32 * KIB));
    send_urgently(&client, &server, "!");
    expect!(server.fionread(), Ok(32 * KIB));
    expect!(server.recv_text(8, MSG_OOB), text("!"));
    server.take(pattern(0, 32 * KIB));
    expect!(server.is_at_mark(), Ok(true));
    Lane::Tcp.prove(&client, &server);
}

#[scenario]
fn it_wakes_a_sleeper_and_raises_sigurg() {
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

#[scenario]
fn a_blocked_reader_skips_it() {
    let (client, server) = upgraded_pair();
    let send = |_| {
        assert_eq!(client.send(b"!", MSG_OOB), Ok(1));
        client.put("after");
    };
    expect!(while_asleep(|| server.recv_text(8, 0), send), text("after"));
}

#[scenario]
fn it_comes_before_end_of_file() {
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
