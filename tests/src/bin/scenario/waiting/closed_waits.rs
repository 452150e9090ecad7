//! Closing a socket or a set while another thread waits on it.

use std::mem::ManuallyDrop;
use std::thread;
use std::time::Duration;

use libc::{EAGAIN, EBADF, EPOLLIN, EPOLLOUT, MSG_DONTWAIT, POLLNVAL};
use rsocket_tests::sys::{Epoll, Fd, SendCall, WaitCall};

use super::epoll::{TOKEN, expect_event, watching};
use crate::connection::{BRIEFLY, FOREVER, Steps, fresh_pair};
use crate::lane::{Lane, upgraded_pair};
use crate::sleeper::{wait_until_asleep, while_asleep};
use crate::transcript::{fails, text};

const CALLS: [WaitCall; 2] = [WaitCall::Poll, WaitCall::Select];

/// A name for the same fd that does not close it.
fn alias(fd: &Fd) -> ManuallyDrop<Fd> {
    ManuallyDrop::new(Fd::inherited(fd.number()))
}

fn on_each_lane(body: impl Fn(WaitCall, Fd, Fd)) {
    for call in CALLS {
        println!("{call:?}");
        for make in [fresh_pair, upgraded_pair] {
            let (client, server) = make();
            body(call, client, server);
        }
    }
}

/// Gives a thread that has been woken wrongly the time to return.
fn require_still_asleep(thread: libc::pid_t) {
    thread::sleep(Duration::from_millis(BRIEFLY as u64));
    wait_until_asleep(thread);
}

#[scenario(native)]
fn poll_keeps_the_connection_open_until_input_wakes_it() {
    on_each_lane(|call, client, server| {
        let number = alias(&server);
        let close_then_send = |thread| {
            drop(server);
            require_still_asleep(thread);
            expect!(client.recv_text(1, MSG_DONTWAIT), fails(EAGAIN));
            client.put("!");
        };
        // What `select` says depends on the kernel's version.
        let woken = while_asleep(|| call.wait_for(&number, EPOLLIN, FOREVER), close_then_send);
        assert!(observe!(woken) == Ok(POLLNVAL.into()) || call == WaitCall::Select);
        observe!(client.recv_text(1, 0)).expect_err("a reset");
    });
}

#[scenario(native)]
fn poll_reports_the_closed_fd_when_another_wakes_it() {
    on_each_lane(|call, client, server| {
        let (number, (reader, writer)) = (alias(&server), Fd::pipe());
        let close_then_write = |thread| {
            drop(server);
            require_still_asleep(thread);
            writer.send_by(SendCall::Write, b"!").expect("write");
        };
        let wait = || call.wait(&[(&number, EPOLLIN), (&reader, EPOLLIN)], FOREVER);
        observe!(while_asleep(wait, close_then_write)).expect("a wait");
        expect!(client.recv_text(1, 0), text(""));
    });
}

#[scenario(native)]
fn poll_looks_at_the_fds_next_owner_when_it_wakes() {
    on_each_lane(|call, client, server| {
        let (reader, writer) = Fd::pipe();
        let replace_then_send = |thread| {
            reader.dup2(server.number()).expect("dup2").leak();
            client.put("!");
            require_still_asleep(thread);
            writer.send_by(SendCall::Write, b"!").expect("write");
        };
        let wait = || call.wait(&[(&server, EPOLLIN), (&reader, EPOLLIN)], FOREVER);
        expect!(while_asleep(wait, replace_then_send), Ok(vec![EPOLLIN; 2]));
    });
}

#[scenario(native, c_api)]
fn an_fd_that_was_closed_before_the_call_is_refused() {
    let (_client, server) = upgraded_pair();
    let closed = alias(&upgraded_pair().1);
    let interests = [(&server, EPOLLIN), (&*closed, EPOLLIN | EPOLLOUT)];
    expect!(
        WaitCall::Poll.wait(&interests, FOREVER),
        Ok(vec![0, POLLNVAL.into()])
    );
    expect!(WaitCall::Select.wait(&interests, FOREVER), fails(EBADF));
}

#[scenario(native, c_api)]
fn epoll_forgets_a_closed_socket_and_sleeps_on() {
    let ((client, server), other) = (upgraded_pair(), upgraded_pair());
    let set = watching(&other.1, EPOLLIN);
    set.add(&server, EPOLLIN, 0).expect("EPOLL_CTL_ADD");
    while_asleep(
        || expect_event(&set, EPOLLIN),
        |thread| {
            drop(server);
            expect!(client.recv_text(1, 0), text(""));
            require_still_asleep(thread);
            other.0.put("!");
        },
    );
}

#[scenario]
fn a_closed_set_still_wakes_its_sleeper() {
    for is_nested in [false, true] {
        let (client, server) = upgraded_pair();
        let inner = is_nested.then(|| watching(&server, EPOLLIN));
        let set = watching(inner.as_ref().map_or(&server, |inner| &inner.0), EPOLLIN);
        let number = ManuallyDrop::new(Epoll(Fd::inherited(set.0.number())));
        let close_then_send = |thread| {
            drop(set);
            require_still_asleep(thread);
            client.put("!");
        };
        expect!(
            while_asleep(|| number.wait(8, FOREVER), close_then_send),
            Ok(vec![(TOKEN, EPOLLIN)])
        );
        server.take("!");
        drop(inner);
        Lane::Ring.prove(&client, &server);
    }
}

#[scenario(native)]
fn a_wait_outlasts_its_fd_while_the_set_has_another() {
    let (client, server) = upgraded_pair();
    let set = watching(&server, 0);
    let copy = Epoll(set.0.dup().expect("dup"));
    let number = ManuallyDrop::new(Epoll(Fd::inherited(set.0.number())));
    while_asleep(
        || expect_event(&number, EPOLLIN),
        |thread| {
            drop(set);
            copy.modify(&server, EPOLLIN, TOKEN).expect("EPOLL_CTL_MOD");
            require_still_asleep(thread);
            client.put("!");
        },
    );
    server.take("!");
    Lane::Ring.prove(&client, &server);
}
