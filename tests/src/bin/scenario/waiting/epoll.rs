//! What only epoll has: registrations that last, and their modes.

use std::collections::BTreeSet;

use libc::*;
use rsocket_tests::sys::{Epoll, Fd, SendCall};
use rsocket_tests::wait_until;

use crate::connection::{BRIEFLY, FOREVER, Listener, SOON, Steps};
use crate::lane::{Lane, PING, before_and_after_upgrade, upgraded_pair};
use crate::sleeper::while_asleep;
use crate::transcript::fails;

/// Uses all 64 bits, which a program may fill with anything.
pub const TOKEN: u64 = 0xfeed_face_cafe_beef;

pub fn watching(fd: &Fd, interest: c_int) -> Epoll {
    let set = Epoll::create();
    set.add(fd, interest, TOKEN).expect("EPOLL_CTL_ADD");
    set
}

#[track_caller]
pub fn expect_event(set: &Epoll, events: c_int) {
    expect!(set.wait(8, SOON), Ok(vec![(TOKEN, events)]));
}

#[track_caller]
pub fn expect_silence(set: &Epoll) {
    expect!(set.wait(8, BRIEFLY), Ok(vec![]));
}

#[scenario(native, c_api)]
fn level_triggering_repeats_until_read() {
    before_and_after_upgrade(|client, server| {
        let set = watching(server, EPOLLIN);
        client.put("ab");
        for byte in ["a", "b"] {
            expect_event(&set, EPOLLIN);
            expect_event(&set, EPOLLIN);
            server.take(byte);
        }
        expect_silence(&set);
    });
}

#[scenario(native, c_api, nic_sample)]
fn edge_triggering_fires_once_for_each_arrival_or_modification() {
    let (client, server) = upgraded_pair();
    let set = watching(&server, EPOLLIN | EPOLLET);
    for arrival in ["a", "b"] {
        client.put(arrival);
        expect_event(&set, EPOLLIN);
        expect_silence(&set);
    }
    server.take("a");
    expect_silence(&set);
    expect!(set.modify(&server, EPOLLIN | EPOLLET, TOKEN), Ok(()));
    expect_event(&set, EPOLLIN);
    expect_silence(&set);
    server.take("b");
    Lane::Ring.prove(&client, &server);
}

#[scenario(native, c_api)]
fn an_edge_carries_all_current_events() {
    let (client, server) = upgraded_pair();
    let set = watching(&server, EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET);
    expect_event(&set, EPOLLOUT);
    expect_silence(&set);
    client.put("!");
    expect_event(&set, EPOLLIN | EPOLLOUT);
    expect!(client.shutdown(SHUT_WR), Ok(()));
    expect_event(&set, EPOLLIN | EPOLLOUT | EPOLLRDHUP);
    expect_silence(&set);
}

#[scenario(native, c_api)]
fn one_shot_stays_silent_until_rearmed() {
    before_and_after_upgrade(|client, server| {
        let set = watching(server, EPOLLIN | EPOLLONESHOT);
        client.put("a");
        expect_event(&set, EPOLLIN);
        client.deliver(server, "b");
        expect_silence(&set);
        expect!(set.modify(server, EPOLLIN | EPOLLONESHOT, TOKEN), Ok(()));
        expect_event(&set, EPOLLIN);
        // The kernel's own events are disarmed with the ring's.
        expect!(client.shutdown(SHUT_WR), Ok(()));
        expect_silence(&set);
    });
}

#[scenario(native, c_api)]
fn control_errors_are_linuxs() {
    before_and_after_upgrade(|client, server| {
        let set = watching(server, EPOLLIN);
        client.deliver(server, "!");
        expect!(set.add(server, EPOLLOUT, 1), fails(EEXIST));
        expect!(set.modify(client, EPOLLOUT, 1), fails(ENOENT));
        expect!(set.delete(client), fails(ENOENT));
        expect!(set.wait(0, 0), fails(EINVAL));
        expect_event(&set, EPOLLIN);
        expect!(set.delete(server), Ok(()));
        expect!(set.delete(server), fails(ENOENT));
        expect_silence(&set);
        expect!(set.add(server, EPOLLIN, TOKEN), Ok(()));
        expect_event(&set, EPOLLIN);
    });
}

#[scenario(native, c_api)]
fn a_registration_from_before_connect_follows_the_upgrade() {
    let listener = Listener::open();
    let client = Fd::socket_for(listener.address, SOCK_STREAM | SOCK_NONBLOCK);
    let set = watching(&client, EPOLLOUT | EPOLLET);
    expect!(client.connect(listener.address), fails(EINPROGRESS));
    let server = listener.accept();
    expect_event(&set, EPOLLOUT);
    expect!(set.modify(&client, EPOLLIN | EPOLLET, TOKEN), Ok(()));
    Lane::Ring.prove_by(&client, || {
        client.put(PING);
        server.take(PING);
        server.put(PING);
        assert_eq!(set.wait(8, SOON), Ok(vec![(TOKEN, EPOLLIN)]));
        client.take(PING);
    });
}

#[scenario(native)]
fn a_copy_of_a_set_shares_its_registrations() {
    before_and_after_upgrade(|client, server| {
        let original = watching(server, EPOLLIN);
        let copy = Epoll(original.0.dup().expect("dup"));
        expect!(copy.add(server, EPOLLIN, 1), fails(EEXIST));
        drop(original);
        client.put("!");
        expect_event(&copy, EPOLLIN);
    });
}

#[scenario(native, c_api)]
fn every_set_hears_of_the_same_input() {
    before_and_after_upgrade(|client, server| {
        let [first, second] =
            [EPOLLIN, EPOLLIN | EPOLLET].map(|interest| watching(server, interest));
        let wake_both = |_| while_asleep(|| expect_event(&second, EPOLLIN), |_| client.put("!"));
        expect!(
            while_asleep(|| first.wait(8, FOREVER), wake_both),
            Ok(vec![(TOKEN, EPOLLIN)])
        );
    });
}

#[scenario]
fn a_registration_lasts_until_the_last_copy_closes() {
    let (client, server) = upgraded_pair();
    let (set, copy) = (watching(&server, EPOLLIN), server.dup());
    drop(server);
    client.put("!");
    expect_event(&set, EPOLLIN);
    drop(copy);
    expect_silence(&set);
}

#[scenario(native, c_api)]
fn a_small_event_buffer_starves_nobody() {
    let pairs: Vec<_> = (0..5).map(|_| upgraded_pair()).collect();
    let ((reader, writer), set) = (Fd::pipe(), Epoll::create());
    for (token, (client, server)) in (0..).zip(&pairs) {
        set.add(server, EPOLLIN, token).expect("EPOLL_CTL_ADD");
        client.deliver(server, "!");
    }
    set.add(&reader, EPOLLIN, 5).expect("EPOLL_CTL_ADD");
    expect!(writer.send_by(SendCall::Write, b"!"), Ok(1));
    for most in [1, 2] {
        let mut heard = BTreeSet::new();
        wait_until("every descriptor has had a turn", || {
            let ready = set.wait(most, 0).expect("epoll_wait");
            assert_eq!(ready.len(), most);
            heard.extend(ready);
            heard.len() == 6
        });
        observe!(heard);
    }
}

#[scenario(native, c_api)]
fn control_from_another_thread_wakes_a_sleeper() {
    before_and_after_upgrade(|client, server| {
        let set = Epoll::create();
        let sleep = || expect_event(&set, EPOLLIN);
        client.deliver(server, "!");
        while_asleep(sleep, |_| {
            set.add(server, EPOLLIN, TOKEN).expect("EPOLL_CTL_ADD")
        });
        expect!(set.modify(server, 0, TOKEN), Ok(()));
        while_asleep(sleep, |_| {
            set.modify(server, EPOLLIN, TOKEN).expect("EPOLL_CTL_MOD")
        });
        server.take("!");
        expect!(set.delete(server), Ok(()));
        while_asleep(sleep, |_| {
            set.add(server, EPOLLIN, TOKEN).expect("EPOLL_CTL_ADD");
            client.put("!");
        });
    });
}
