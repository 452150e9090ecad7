//! Epoll sets that are themselves watched, by `poll`, `select` or another set.
//!
//! The kernel must know when such a set is ready, so the input of its sockets stays on TCP.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use libc::*;
use rsocket_tests::sys::process::usage;
use rsocket_tests::sys::{Epoll, Fd, RecvCall, SendCall, WaitCall};
use rsocket_tests::{Random, wait_until};

use super::epoll::{TOKEN, expect_event, expect_silence, watching};
use crate::connection::{BRIEFLY, FOREVER, SOON, Steps, fresh_pair};
use crate::lane::{Lane, PING, prove_input_on_tcp, round_trip, upgraded_pair};
use crate::sleeper::while_asleep;
use crate::transcript::fails;

const WATCHERS: [WaitCall; 3] = [WaitCall::Poll, WaitCall::Select, WaitCall::EpollWait];

/// Runs `body` on a new connection, and on one that has upgraded before any set is nested.
fn on_tcp_and_from_the_ring(body: impl Fn(&Fd, &Fd)) {
    for (client, server) in [fresh_pair(), upgraded_pair()] {
        body(&client, &server);
    }
}

/// Sets of which the first holds `socket`, and each other the one before it.
fn tower(socket: &Fd, interest: c_int, height: usize) -> Vec<Epoll> {
    let mut sets = vec![watching(socket, interest)];
    for below in 0..height - 1 {
        sets.push(watching(&sets[below].0, EPOLLIN));
    }
    sets
}

fn top(sets: &[Epoll]) -> &Epoll {
    sets.last().expect("a set")
}

#[track_caller]
fn expect_nothing_now(set: &Epoll) {
    expect!(set.wait(8, 0), Ok(vec![]));
}

#[scenario]
fn a_set_is_readable_exactly_while_it_has_an_event() {
    for call in WaitCall::ALL {
        println!("{call:?}");
        on_tcp_and_from_the_ring(|client, server| {
            let inner = watching(server, EPOLLIN);
            let look = || call.wait_for(&inner.0, EPOLLIN | EPOLLOUT, 0);
            expect!(look(), Ok(0));
            client.deliver(server, "ab");
            expect!(look(), Ok(EPOLLIN));
            expect_event(&inner, EPOLLIN);
            server.take("a");
            expect!(look(), Ok(EPOLLIN));
            server.take("b");
            expect!(look(), Ok(0));
            client.deliver(server, "c");
            server.take("c");
            expect!(look(), Ok(0));
            expect!(inner.modify(server, EPOLLOUT, TOKEN), Ok(()));
            expect!(look(), Ok(EPOLLIN));
            expect!(inner.delete(server), Ok(()));
            expect!(look(), Ok(0));
        });
    }
}

#[scenario]
fn an_inner_edge_or_one_shot_counts_until_it_is_taken() {
    for (call, mode) in WATCHERS
        .into_iter()
        .flat_map(|call| [(call, EPOLLET), (call, EPOLLONESHOT)])
    {
        on_tcp_and_from_the_ring(|client, server| {
            let inner = watching(server, EPOLLIN | mode);
            let look = || call.wait_for(&inner.0, EPOLLIN, 0);
            client.deliver(server, "a");
            expect!([look(), look()], [Ok(EPOLLIN); 2]);
            expect_event(&inner, EPOLLIN);
            expect!(look(), Ok(0));
            client.deliver(server, "b");
            expect!(look(), Ok(if mode == EPOLLET { EPOLLIN } else { 0 }));
            expect!(inner.modify(server, EPOLLIN | mode, TOKEN), Ok(()));
            expect!(look(), Ok(EPOLLIN));
        });
    }
}

#[scenario]
fn input_wakes_a_sleeper_at_any_height() {
    for call in WATCHERS {
        on_tcp_and_from_the_ring(|client, server| {
            for height in 1..=3 {
                let sets = tower(server, EPOLLIN, height);
                let wait = |timeout| call.wait_for(&top(&sets).0, EPOLLIN, timeout);
                for _ in 0..2 {
                    expect!(
                        while_asleep(|| wait(FOREVER), |_| client.put("!")),
                        Ok(EPOLLIN)
                    );
                    sets.iter().rev().for_each(|set| expect_event(set, EPOLLIN));
                    server.take("!");
                    expect!(wait(1), Ok(0));
                }
            }
        });
    }
}

#[scenario]
fn the_highest_tower_that_linux_allows_works() {
    let (client, server) = upgraded_pair();
    let sets = tower(&server, EPOLLIN, 5);
    expect!(Epoll::create().add(&top(&sets).0, EPOLLIN, 0), fails(ELOOP));
    expect!(sets[0].add(&sets[1].0, EPOLLIN, 0), fails(ELOOP));
    expect!(sets[0].add(&sets[0].0, EPOLLIN, 0), fails(EINVAL));
    while_asleep(|| expect_event(top(&sets), EPOLLIN), |_| client.put("!"));
    server.take("!");
    expect_silence(top(&sets));
    drop(sets);
    Lane::Ring.prove(&client, &server);
}

#[scenario(nic_sample)]
fn an_outer_edge_fires_once_for_each_arrival() {
    for height in [1, 2] {
        on_tcp_and_from_the_ring(|client, server| {
            let sets = tower(server, EPOLLIN, height);
            let outer = watching(&top(&sets).0, EPOLLIN | EPOLLET);
            for arrival in ["a", "b", "c"] {
                while_asleep(|| expect_event(&outer, EPOLLIN), |_| client.put(arrival));
                expect_nothing_now(&outer);
                expect_event(&sets[0], EPOLLIN);
                expect_nothing_now(&outer);
            }
            server.take("a");
            expect_silence(&outer);
            expect!(
                outer.modify(&top(&sets).0, EPOLLIN | EPOLLET, TOKEN),
                Ok(())
            );
            expect_event(&outer, EPOLLIN);
            client.deliver(server, "d");
            server.take("bcd");
            expect_nothing_now(&outer);
        });
    }
}

#[scenario]
fn an_outer_one_shot_is_spent_only_on_a_real_event() {
    on_tcp_and_from_the_ring(|client, server| {
        let inner = watching(server, EPOLLIN);
        let outer = watching(&inner.0, EPOLLIN | EPOLLONESHOT);
        expect_silence(&outer);
        client.deliver(server, "a");
        server.take("a");
        expect_nothing_now(&outer);
        client.put("b");
        expect_event(&outer, EPOLLIN);
        client.deliver(server, "c");
        expect_nothing_now(&outer);
        expect!(
            outer.modify(&inner.0, EPOLLIN | EPOLLONESHOT, TOKEN),
            Ok(())
        );
        expect_event(&outer, EPOLLIN);
    });
}

#[scenario]
fn a_busy_loop_over_nested_sets_hears_every_request() {
    for (inner_mode, outer_mode) in [(0, 0), (EPOLLET, EPOLLET), (EPOLLONESHOT, EPOLLONESHOT)] {
        let (client, server) = fresh_pair();
        let inner = watching(&server, EPOLLIN | inner_mode);
        let outer = watching(&inner.0, EPOLLIN | outer_mode);
        prove_input_on_tcp(&server, || {
            client.put(PING);
            assert_eq!(outer.wait(1, SOON), Ok(vec![(TOKEN, EPOLLIN)]));
            assert_eq!(inner.wait(1, 0), Ok(vec![(TOKEN, EPOLLIN)]));
            server.take(PING);
            if inner_mode == EPOLLONESHOT {
                assert_eq!(inner.modify(&server, EPOLLIN | inner_mode, TOKEN), Ok(()));
                assert_eq!(outer.modify(&inner.0, EPOLLIN | outer_mode, TOKEN), Ok(()));
            }
            assert_eq!(outer.wait(1, 0), Ok(vec![]));
            server.put(PING);
            client.take(PING);
        });
    }
}

#[scenario]
fn a_watcher_that_slept_while_the_connection_was_busy_hears_it() {
    for (call, height) in WATCHERS.into_iter().flat_map(|call| [(call, 1), (call, 2)]) {
        let (client, server) = fresh_pair();
        let sets = tower(&server, 0, height);
        let chat_then_send = |_| {
            prove_input_on_tcp(&server, || round_trip(&client, &server));
            sets[0]
                .modify(&server, EPOLLIN, TOKEN)
                .expect("EPOLL_CTL_MOD");
            client.put("!");
        };
        let wait = || call.wait_for(&top(&sets).0, EPOLLIN, FOREVER);
        expect!(while_asleep(wait, chat_then_send), Ok(EPOLLIN));
        expect!(sets[0].wait(8, 0), Ok(vec![(TOKEN, EPOLLIN)]));
    }
}

#[scenario]
fn a_watcher_sleeps_through_a_return_to_tcp() {
    for call in WATCHERS {
        let (client, server) = upgraded_pair();
        let sets = tower(&server, EPOLLIN, 2);
        let fall_back_then_send = |_| {
            server
                .setsockopt(SOL_SOCKET, SO_TIMESTAMP, 1)
                .expect("SO_TIMESTAMP");
            client.put("!");
        };
        let wait = || call.wait_for(&top(&sets).0, EPOLLIN, FOREVER);
        expect!(while_asleep(wait, fall_back_then_send), Ok(EPOLLIN));
        expect_event(&sets[0], EPOLLIN);
        server.take("!");
        expect!(call.wait_for(&top(&sets).0, EPOLLIN, 0), Ok(0));
        Lane::Tcp.prove(&client, &server);
    }
}

#[scenario]
fn threads_sleep_on_the_inner_and_the_outer_set_at_once() {
    on_tcp_and_from_the_ring(|client, server| {
        let inner = watching(server, EPOLLIN);
        // The set becomes nested under its first sleeper.
        while_asleep(
            || expect_event(&inner, EPOLLIN),
            |_| {
                let outer = watching(&inner.0, EPOLLIN);
                let woken = while_asleep(|| outer.wait(1, FOREVER), |_| client.put("!"));
                assert_eq!(woken, Ok(vec![(TOKEN, EPOLLIN)]));
            },
        );
        server.take("!");
        while_asleep(|| expect_event(&inner, EPOLLIN), |_| client.put("!"));
    });
}

#[scenario]
fn a_set_joins_and_leaves_several_outer_sets() {
    on_tcp_and_from_the_ring(|client, server| {
        let (inner, first) = (watching(server, EPOLLIN), Epoll::create());
        client.deliver(server, "!");
        let join = |_| first.add(&inner.0, EPOLLIN, TOKEN).expect("EPOLL_CTL_ADD");
        while_asleep(|| expect_event(&first, EPOLLIN), join);
        let second = watching(&inner.0, EPOLLIN);
        expect!(second.add(&inner.0, EPOLLIN, 0), fails(EEXIST));
        expect_event(&second, EPOLLIN);
        expect!(first.delete(&inner.0), Ok(()));
        server.take("!");
        while_asleep(|| expect_event(&second, EPOLLIN), |_| client.put("!"));
        expect_nothing_now(&first);
        drop(inner);
        expect_nothing_now(&second);
    });
}

#[scenario]
fn both_levels_mix_sockets_and_pipes_fairly() {
    let (pairs, pipes) = (
        [(); 2].map(|()| upgraded_pair()),
        [(); 2].map(|()| Fd::pipe()),
    );
    let sets = [Epoll::create(), Epoll::create()];
    let [inner, outer] = &sets;
    outer.add(&inner.0, EPOLLIN, 2).expect("EPOLL_CTL_ADD");
    for (set, ((client, server), (reader, writer))) in sets.iter().zip(pairs.iter().zip(&pipes)) {
        set.add(server, EPOLLIN, 0).expect("EPOLL_CTL_ADD");
        set.add(reader, EPOLLIN, 1).expect("EPOLL_CTL_ADD");
        client.deliver(server, "!");
        expect!(writer.send_by(SendCall::Write, b"!"), Ok(1));
    }
    for (set, count) in [(outer, 3), (inner, 2)] {
        expect!(
            set.wait(8, 0),
            Ok((0..count).map(|token| (token, EPOLLIN)).collect())
        );
        let mut heard = BTreeSet::new();
        wait_until("every descriptor has had a turn", || {
            let ready = set.wait(1, 0).expect("epoll_wait");
            assert_eq!(ready.len(), 1);
            heard.extend(ready);
            heard.len() as u64 == count
        });
    }
    pairs[0].1.take("!");
    expect!(WaitCall::Poll.wait_for(&inner.0, EPOLLIN, 0), Ok(EPOLLIN));
    expect!(pipes[0].0.recv_by(RecvCall::Read, &mut [0]), Ok(1));
    expect!(WaitCall::Poll.wait_for(&inner.0, EPOLLIN, 0), Ok(0));
}

#[scenario]
fn a_hang_up_and_room_to_write_reach_the_outer_set() {
    let (client, server) = upgraded_pair();
    let unread = client.fill();
    let sets = tower(&client, EPOLLOUT, 2);
    expect_nothing_now(top(&sets));
    while_asleep(
        || expect_event(top(&sets), EPOLLIN),
        |_| server.drain(unread),
    );
    expect_event(&sets[0], EPOLLOUT);
    expect!(sets[0].modify(&client, EPOLLRDHUP, TOKEN), Ok(()));
    prove_input_on_tcp(&client, || round_trip(&client, &server));
    expect_nothing_now(top(&sets));
    while_asleep(|| expect_event(top(&sets), EPOLLIN), |_| drop(server));
    expect_event(&sets[0], EPOLLRDHUP);
}

#[scenario(native)]
fn idle_watchers_use_no_processor_time_and_leave_no_descriptors() {
    let count = || crate::leaks::open_descriptors().len();
    let (client, server) = upgraded_pair();
    let before = count();
    for call in WATCHERS {
        let sets = tower(&server, EPOLLIN, 2);
        // An edge that has been taken leaves the inner sets readable, and its watcher asleep.
        let outer = watching(&top(&sets).0, EPOLLIN | EPOLLET);
        client.put("!");
        expect_event(&outer, EPOLLIN);
        let start = usage().processor_time;
        expect!(call.wait_for(&outer.0, EPOLLIN, 15 * BRIEFLY), Ok(0));
        let used = usage().processor_time - start;
        assert!(used.as_millis() < 3 * BRIEFLY as u128, "used {used:?}");
        server.take("!");
    }
    Lane::Ring.prove(&client, &server);
    expect!(count() - before, 0);
}

/// Allows the outer sets to be readable with no event, as they may be in native mode.
#[scenario(native)]
fn no_wake_up_is_lost_on_its_way_to_the_top() {
    for (call, mode) in WATCHERS
        .into_iter()
        .flat_map(|call| [(call, 0), (call, EPOLLET)])
    {
        let (client, server) = upgraded_pair();
        let unread = server.fill();
        let sets = tower(&server, EPOLLIN | mode, 2);
        let hear = |events: c_int, cause: &mut (dyn FnMut() + Send)| {
            sets[0]
                .modify(&server, events | mode, TOKEN)
                .expect("EPOLL_CTL_MOD");
            thread::scope(|scope| {
                scope.spawn(|| {
                    thread::sleep(Duration::from_millis(2));
                    cause();
                });
                wait_until("the event comes", || {
                    assert_eq!(call.wait_for(&top(&sets).0, EPOLLIN, SOON), Ok(EPOLLIN));
                    top(&sets).wait(1, 0).expect("epoll_wait");
                    sets[0].wait(1, 0) == Ok(vec![(TOKEN, events)])
                });
            });
        };
        for _ in 0..10 {
            hear(EPOLLIN, &mut || client.put("!"));
            server.take("!");
        }
        hear(EPOLLOUT, &mut || client.drain(unread));
        hear(EPOLLRDHUP, &mut || {
            client.shutdown(SHUT_WR).expect("shutdown")
        });
    }
}

/// Echoes for one-shot registrations, until the entry with `TOKEN` is ready.
fn serve_through(call: WaitCall, outer: &Epoll, inner: &Epoll, pairs: &[(Fd, Fd)]) {
    loop {
        match call {
            WaitCall::EpollWait => outer.wait(1, FOREVER).map(drop),
            WaitCall::EpollPwait => Ok(()),
            _ => call.wait_for(&outer.0, EPOLLIN, FOREVER).map(drop),
        }
        .expect("a wait");
        let timeout = if call == WaitCall::EpollPwait {
            FOREVER
        } else {
            0
        };
        for (token, _) in inner.wait(1, timeout).expect("epoll_wait") {
            let Some((_, server)) = pairs.get(token as usize) else {
                return;
            };
            server.put(server.recv_text(64, MSG_DONTWAIT).expect("recv"));
            inner
                .modify(server, EPOLLIN | EPOLLONESHOT, token)
                .expect("EPOLL_CTL_MOD");
        }
    }
}

#[scenario(native)]
fn no_wake_up_is_lost_among_threads_that_wait_at_different_levels() {
    use WaitCall::{EpollPwait, EpollWait, Poll};
    for calls in [
        &[EpollWait][..],
        &[Poll],
        &[EpollWait, EpollWait],
        &[EpollWait, Poll, EpollPwait],
    ] {
        let (pairs, (reader, writer)) = ([(); 2].map(|()| fresh_pair()), Fd::pipe());
        let sets = tower(&reader, EPOLLIN, 3);
        for (token, (_, server)) in (0..).zip(&pairs) {
            sets[0]
                .add(server, EPOLLIN | EPOLLONESHOT, token)
                .expect("EPOLL_CTL_ADD");
        }
        thread::scope(|scope| {
            let (sets, pairs) = (&sets, &pairs);
            for &call in calls {
                scope.spawn(move || serve_through(call, top(sets), &sets[0], pairs));
            }
            let mut random = Random(0);
            for (_, server) in pairs {
                prove_input_on_tcp(server, || {
                    // Requests land before, as and after the waiters go to sleep.
                    thread::sleep(Duration::from_micros(random.below(2) as u64 * 40));
                    pairs.iter().for_each(|(client, _)| client.put(PING));
                    pairs.iter().for_each(|(client, _)| client.take(PING));
                });
            }
            drop(writer);
        });
    }
}
