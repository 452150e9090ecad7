//! What `poll`, `select`, epoll and their variants have in common.

use crate::connection::{BRIEFLY, FOREVER, SOON, Steps};
use crate::lane::{Lane, before_and_after_upgrade, upgraded_pair};
use crate::sleeper::while_asleep;
use libc::{EPOLLIN, EPOLLOUT, EPOLLRDHUP, SHUT_WR};
use rsocket_tests::sys::{Fd, RecvCall, SendCall, WaitCall};
use rsocket_tests::wait_until;
use std::time::{Duration, Instant};

fn with_every_call(body: impl Fn(WaitCall, &Fd, &Fd)) {
    for call in WaitCall::ALL {
        println!("{call:?}");
        before_and_after_upgrade(|client, server| body(call, client, server));
    }
}

pub fn input_is_reported_until_it_is_read() {
    with_every_call(|call, client, server| {
        expect!(call.wait_for(server, EPOLLIN | EPOLLOUT, 0), Ok(EPOLLOUT));
        client.deliver(server, "ab");
        expect!(
            call.wait_for(server, EPOLLIN | EPOLLOUT, 0),
            Ok(EPOLLIN | EPOLLOUT)
        );
        expect!(call.wait_for(server, EPOLLOUT, 0), Ok(EPOLLOUT));
        server.take("a");
        expect!(call.wait_for(server, EPOLLIN, 0), Ok(EPOLLIN));
        server.take("b");
        expect!(call.wait_for(server, EPOLLIN, 0), Ok(0));
    });
}

pub fn input_wakes_a_sleeper() {
    with_every_call(|call, client, server| {
        let wait = || call.wait(&[(client, EPOLLIN), (server, EPOLLIN)], FOREVER);
        expect!(
            while_asleep(wait, |_| client.put("!")),
            Ok(vec![0, EPOLLIN])
        );
    });
}

pub fn timeouts_run_their_full_length() {
    with_every_call(|call, _, server| {
        for interests in [&[(server, EPOLLIN)][..], &[]] {
            let start = Instant::now();
            expect!(call.wait(interests, BRIEFLY), Ok(vec![0; interests.len()]));
            assert!(
                start.elapsed() >= Duration::from_millis(BRIEFLY as u64),
                "ended early"
            );
        }
    });
}

pub fn pipes_and_sockets_are_reported_together() {
    with_every_call(|call, client, server| {
        let (reader, writer) = Fd::pipe();
        let interests = [(&reader, EPOLLIN), (server, EPOLLIN)];
        let write_pipe = |_| assert_eq!(writer.send_by(SendCall::Write, b"!"), Ok(1));
        expect!(
            while_asleep(|| call.wait(&interests, FOREVER), write_pipe),
            Ok(vec![EPOLLIN, 0])
        );
        client.deliver(server, "!");
        // Beside a ready ring the pipe may be reported late, but it must not starve.
        wait_until("both are reported", || {
            call.wait(&interests, 0) == Ok(vec![EPOLLIN; 2])
        });
        expect!(reader.recv_by(RecvCall::Read, &mut [0]), Ok(1));
        expect!(call.wait(&interests, 0), Ok(vec![0, EPOLLIN]));
    });
}

pub fn shutdowns_are_reported_as_hang_ups() {
    with_every_call(|call, client, server| {
        let everything = EPOLLIN | EPOLLOUT | EPOLLRDHUP;
        client.deliver(server, "last");
        expect!(client.shutdown(SHUT_WR), Ok(()));
        expect!(
            WaitCall::Poll.wait_for(server, EPOLLRDHUP, SOON),
            Ok(EPOLLRDHUP)
        );
        observe!(call.wait_for(server, everything, 0)).expect("a wait");
        server.take("last");
        expect!(call.wait_for(server, EPOLLIN, 0), Ok(EPOLLIN));
        expect!(server.shutdown(SHUT_WR), Ok(()));
        observe!(call.wait_for(server, everything, 0)).expect("a wait");
    });
}

pub fn a_full_socket_wakes_its_reader_and_its_writer_apart() {
    for call in [WaitCall::Poll, WaitCall::Select, WaitCall::EpollWait] {
        let (client, server) = upgraded_pair();
        let unread = client.fill();
        expect!(call.wait_for(&client, EPOLLOUT, 0), Ok(0));
        let wait = |event| call.wait_for(&client, event, FOREVER);
        let wake_reader_then_drain = |_| {
            expect!(
                while_asleep(|| wait(EPOLLIN), |_| server.put("!")),
                Ok(EPOLLIN)
            );
            server.drain(unread);
        };
        expect!(
            while_asleep(|| wait(EPOLLOUT), wake_reader_then_drain),
            Ok(EPOLLOUT)
        );
        client.take("!");
        Lane::Ring.prove(&client, &server);
    }
}
