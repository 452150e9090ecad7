//! What `poll`, `select`, epoll and their variants have in common.

use std::time::{Duration, Instant};

use libc::*;
use rsocket_tests::sys::{Fd, RecvCall, SendCall, WaitCall, signal};
use rsocket_tests::wait_until;

use super::epoll::watching;
use crate::connection::{BRIEFLY, FOREVER, SOON, Steps, fresh_pair};
use crate::lane::{Lane, PING, before_and_after_upgrade, upgraded_pair};
use crate::sleeper::{Block, while_asleep};
use crate::steps::MoreSteps;
use crate::transcript::fails;

fn with_every_call(body: impl Fn(WaitCall, &Fd, &Fd)) {
    for call in WaitCall::ALL {
        println!("{call:?}");
        before_and_after_upgrade(|client, server| body(call, client, server));
    }
}

#[scenario(native, c_api)]
fn input_is_reported_until_it_is_read() {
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

#[scenario(native, c_api)]
fn input_wakes_a_sleeper() {
    with_every_call(|call, client, server| {
        let wait = || call.wait(&[(client, EPOLLIN), (server, EPOLLIN)], FOREVER);
        expect!(
            while_asleep(wait, |_| client.put("!")),
            Ok(vec![0, EPOLLIN])
        );
    });
}

#[scenario(native, c_api)]
fn timeouts_run_their_full_length() {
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

#[scenario(native, c_api, nic_sample)]
fn pipes_and_sockets_are_reported_together() {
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

#[scenario(native, c_api)]
fn shutdowns_are_reported_as_hang_ups() {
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

#[scenario(native, c_api)]
fn a_full_socket_wakes_its_reader_and_its_writer_apart() {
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

#[scenario(native, c_api)]
fn each_flag_is_reported_only_when_asked_for() {
    with_every_call(|call, client, server| {
        client.deliver(server, "!");
        for interest in [
            0,
            EPOLLPRI,
            EPOLLRDHUP,
            EPOLLRDNORM,
            EPOLLWRNORM,
            EPOLLRDBAND | EPOLLWRBAND,
            0x3c7,
        ] {
            observe!(call.wait_for(server, interest, 0)).expect("a wait");
        }
    });
}

#[scenario]
fn a_reset_and_urgent_data_wake_a_sleeper() {
    for call in WaitCall::ALL {
        let (client, server) = upgraded_pair();
        let send_urgent = |_| assert_eq!(client.send(b"!", MSG_OOB), Ok(1));
        expect!(
            while_asleep(|| call.wait_for(&server, EPOLLPRI, FOREVER), send_urgent),
            Ok(EPOLLPRI)
        );

        let (client, server) = upgraded_pair();
        server.deliver(&client, "unread");
        let wait = || Block::In(call).until_ending(&server);
        observe!(while_asleep(wait, |_| drop(client))).expect("a wait");
        server.await_reset();
    }
}

#[scenario(native)]
fn poll_answers_each_entry_for_one_socket_apart() {
    before_and_after_upgrade(|client, server| {
        let copy = server.dup().expect("dup");
        let interests = [(server, EPOLLIN), (server, EPOLLPRI), (&copy, EPOLLIN)];
        let wait = || WaitCall::Poll.wait(&interests, FOREVER);
        // The input may come between the kernel's looks at two entries.
        while_asleep(wait, |_| client.put("!")).expect("poll");
        expect!(wait(), Ok(vec![EPOLLIN, 0, EPOLLIN]));
    });
}

#[scenario(native)]
fn time_outs_are_checked_and_select_leaves_what_is_left() {
    before_and_after_upgrade(|client, server| {
        expect!(server.select_within(0, 1500), (Ok(0), 0));
        expect!(server.select_within(-1, 0).0, fails(EINVAL));
        expect!(server.ppoll_within(0, 1), Ok(0));
        let (ready, left) = while_asleep(|| server.select_within(100, 0), |_| client.put("!"));
        expect!((ready, (1..100_000_000).contains(&left)), (Ok(1), true));
        expect!(server.select_within(0, 2_000_000).0, Ok(1));
        expect!(server.ppoll_within(0, 1_000_000_000), fails(EINVAL));
        expect!(server.ppoll_within(-1, 0), fails(EINVAL));
        expect!(server.ppoll_within(i64::MAX, 0), Ok(1));
    });
}

#[scenario(native, c_api)]
fn a_loop_on_any_call_follows_the_upgrade() {
    for call in WaitCall::ALL {
        let (client, server) = fresh_pair();
        server.set_status_flag(O_NONBLOCK, true);
        let set = watching(&server, EPOLLIN);
        let is_epoll = matches!(
            call,
            WaitCall::EpollWait | WaitCall::EpollPwait | WaitCall::EpollPwait2
        );
        let set = is_epoll.then_some(set);
        let is_readable = |timeout| match &set {
            Some(set) => set.wait_by(call, 1, timeout).map(|ready| !ready.is_empty()),
            None => call
                .wait_for(&server, EPOLLIN, timeout)
                .map(|events| events != 0),
        };
        Lane::Ring.prove_by(&server, || {
            assert_eq!(is_readable(0), Ok(false));
            client.put(PING);
            assert_eq!(is_readable(SOON), Ok(true));
            server.take(PING);
            server.put(PING);
            client.take(PING);
        });
    }
}

#[scenario]
fn a_signal_ends_a_wait_on_a_set_inside_another_wait() {
    extern "C" fn ignore(_: c_int) {}
    signal::sigaction(SIGUSR1, ignore, SA_RESTART);
    with_every_call(|call, _, server| {
        let inner = watching(server, EPOLLIN);
        let wait = || call.wait_for(&inner.0, EPOLLIN, FOREVER);
        expect!(
            while_asleep(wait, |thread| signal::send_to_thread(thread, SIGUSR1)),
            fails(EINTR)
        );
    });
}
