//! Exclusive and one-shot registrations, and registrations across the upgrade and the way back.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use libc::*;
use rsocket_tests::sys::{Epoll, Fd, SendCall};

use super::epoll::{TOKEN, expect_event, expect_silence, watching};
use crate::connection::{FOREVER, SOON, Steps, fresh_pair};
use crate::lane::{Lane, PING, before_and_after_upgrade, upgraded_pair};
use crate::peer::{ECHO_SERVER, this_program};
use crate::sleeper::while_asleep;
use crate::transcript::fails;

const EXCLUSIVE_INPUT: c_int = EPOLLIN | EPOLLEXCLUSIVE;

fn return_to_tcp(socket: &Fd) {
    socket
        .setsockopt(IPPROTO_IP, IP_MINTTL, 1)
        .expect("IP_MINTTL");
}

/// Proves the lane with round trips in which `server` runs `wait` before it reads, and `rearm` after.
#[track_caller]
fn prove_around(lane: Lane, (client, server): &(Fd, Fd), wait: impl Fn(), rearm: impl Fn()) {
    lane.prove_by(server, || {
        client.put(PING);
        wait();
        server.take(PING);
        rearm();
        server.put(PING);
        client.take(PING);
    });
}

#[track_caller]
fn await_input(set: &Epoll) {
    assert_eq!(set.wait(8, SOON), Ok(vec![(TOKEN, EPOLLIN)]));
}

#[scenario(native)]
fn exclusive_errors_are_linuxs() {
    before_and_after_upgrade(|client, server| {
        let set = watching(server, EXCLUSIVE_INPUT);
        for flag in [EPOLLONESHOT, EPOLLRDHUP, EPOLLPRI, EPOLLRDNORM] {
            expect!(set.add(client, EXCLUSIVE_INPUT | flag, 0), fails(EINVAL));
            expect!(set.add(server, EXCLUSIVE_INPUT | flag, 0), fails(EINVAL));
        }
        expect!(set.add(server, EXCLUSIVE_INPUT, 0), fails(EEXIST));
        expect!(set.modify(server, EPOLLIN, 0), fails(EINVAL));
        expect!(set.modify(client, EXCLUSIVE_INPUT, 0), fails(EINVAL));
        expect!(
            set.add(&Epoll::create().0, EXCLUSIVE_INPUT, 0),
            fails(EINVAL)
        );
        client.put("!");
        expect_event(&set, EPOLLIN);
        expect!(set.delete(server), Ok(()));
        expect!(set.modify(server, EPOLLIN, 0), fails(ENOENT));
        expect!(set.add(server, EPOLLOUT, 0), Ok(()));
        expect!(set.modify(server, EXCLUSIVE_INPUT, 0), fails(EINVAL));
        expect!(set.modify(server, EPOLLIN, TOKEN), Ok(()));
        expect_event(&set, EPOLLIN);
    });
}

#[scenario(native)]
fn every_mode_follows_the_upgrade_and_the_way_back() {
    for mode in [
        0,
        EPOLLET,
        EPOLLONESHOT,
        EPOLLEXCLUSIVE,
        EPOLLEXCLUSIVE | EPOLLET,
    ] {
        let pair = fresh_pair();
        let set = watching(&pair.1, EPOLLIN | mode);
        let rearm = || {
            if mode == EPOLLONESHOT {
                assert_eq!(set.modify(&pair.1, EPOLLIN | mode, TOKEN), Ok(()));
            }
            assert_eq!(set.wait(8, 0), Ok(vec![]));
        };
        prove_around(Lane::Ring, &pair, || await_input(&set), rearm);
        return_to_tcp(&pair.1);
        prove_around(Lane::Tcp, &pair, || await_input(&set), rearm);
        observe!(set.modify(&pair.1, EPOLLIN, TOKEN)).ok();
    }
}

#[scenario(native)]
fn input_wakes_at_least_one_of_two_exclusive_sets() {
    before_and_after_upgrade(|client, server| {
        let (reader, writer) = Fd::pipe();
        let sets = [(); 2].map(|()| watching(server, EXCLUSIVE_INPUT));
        sets.iter()
            .for_each(|set| set.add(&reader, EPOLLIN, 0).expect("EPOLL_CTL_ADD"));
        // Whichever wakes first ends the other's wait.
        let wait = |set: &Epoll| {
            let ready = set.wait(8, FOREVER).expect("epoll_wait");
            writer.send_by(SendCall::Write, b"!").expect("write");
            ready.contains(&(TOKEN, EPOLLIN))
        };
        let mut second = false;
        let first = while_asleep(
            || wait(&sets[0]),
            |_| second = while_asleep(|| wait(&sets[1]), |_| client.put("!")),
        );
        expect!(first || second, true);
    });
}

#[scenario(native, c_api)]
fn one_shots_in_two_sets_follow_the_upgrade() {
    let pair = fresh_pair();
    let sets = [(); 2].map(|()| watching(&pair.1, EPOLLIN | EPOLLONESHOT));
    let wait = || {
        for set in &sets {
            await_input(set);
            assert_eq!(set.wait(8, 0), Ok(vec![]));
        }
    };
    let rearm =
        |set: &Epoll| assert_eq!(set.modify(&pair.1, EPOLLIN | EPOLLONESHOT, TOKEN), Ok(()));
    prove_around(Lane::Ring, &pair, wait, || sets.iter().for_each(rearm));
}

#[scenario(native)]
fn a_spent_one_shot_stays_spent_across_the_upgrade_and_back() {
    let (client, server) = fresh_pair();
    let set = watching(&server, EPOLLOUT | EPOLLONESHOT);
    expect_event(&set, EPOLLOUT);
    Lane::Ring.prove(&client, &server);
    expect_silence(&set);
    return_to_tcp(&server);
    expect_silence(&set);
    expect!(set.add(&server, EPOLLOUT, TOKEN), fails(EEXIST));
    expect!(set.modify(&server, EPOLLOUT | EPOLLONESHOT, TOKEN), Ok(()));
    expect_event(&set, EPOLLOUT);
}

#[scenario(
    native,
    c_api,
    not_on_nic = "a NIC adds a second thread, with which this call falls back to TCP"
)]
fn an_armed_one_shot_stays_armed_across_the_upgrade() {
    let (client, server) = fresh_pair();
    let set = watching(&server, EPOLLRDHUP | EPOLLONESHOT);
    expect!(set.wait(8, 0), Ok(vec![]));
    Lane::Ring.prove(&client, &server);
    drop(client);
    expect_event(&set, EPOLLRDHUP);
    expect_silence(&set);
}

#[scenario(native, c_api)]
fn a_one_shot_goes_to_one_of_several_threads_at_a_time() {
    let (client, server) = fresh_pair();
    let (set, (reader, writer)) = (watching(&server, EPOLLIN | EPOLLONESHOT), Fd::pipe());
    set.add(&reader, EPOLLIN, 0).expect("EPOLL_CTL_ADD");
    let is_taken = AtomicBool::new(false);
    let serve = || {
        while set.wait(1, FOREVER).expect("epoll_wait") == [(TOKEN, EPOLLIN)] {
            assert!(
                !is_taken.swap(true, Ordering::SeqCst),
                "two threads have it"
            );
            server.put(server.recv_text(64, MSG_DONTWAIT).expect("recv"));
            is_taken.store(false, Ordering::SeqCst);
            assert_eq!(set.modify(&server, EPOLLIN | EPOLLONESHOT, TOKEN), Ok(()));
        }
    };
    thread::scope(|scope| {
        (0..3).for_each(|_| _ = scope.spawn(serve));
        Lane::Ring.prove_with_echo(&client);
        drop(writer);
    });
}

#[scenario(native)]
fn a_new_registration_has_one_first_edge() {
    let (client, server) = upgraded_pair();
    let (other, set) = (upgraded_pair(), Epoll::create());
    set.add(&other.1, EPOLLIN, 0).expect("EPOLL_CTL_ADD");
    for _ in 0..20 {
        let copy = client.dup().expect("dup");
        assert_eq!(set.wait(8, 0), Ok(vec![]));
        set.add(&copy, EPOLLOUT | EPOLLET, TOKEN)
            .expect("EPOLL_CTL_ADD");
        assert_eq!(set.wait(8, 0), Ok(vec![(TOKEN, EPOLLOUT)]));
        assert_eq!(set.wait(8, 0), Ok(vec![]));
        set.delete(&copy).expect("EPOLL_CTL_DEL");
    }
    Lane::Ring.prove(&client, &server);
}

#[scenario(native)]
fn two_fds_of_a_socket_are_two_registrations() {
    before_and_after_upgrade(|client, server| {
        let (set, copy) = (watching(server, EPOLLIN), server.dup().expect("dup"));
        expect!(set.add(&copy, EPOLLIN | EPOLLET, 1), Ok(()));
        client.deliver(server, "!");
        expect!(set.wait(8, 0), Ok(vec![(1, EPOLLIN), (TOKEN, EPOLLIN)]));
        expect_event(&set, EPOLLIN);
        server.take("!");
        expect!(set.delete(&copy), Ok(()));
        drop(copy);
        while_asleep(|| expect_event(&set, EPOLLIN), |_| client.put("!"));
    });
}

#[scenario]
fn a_registration_that_outlives_its_fd_reports_unread_bytes() {
    let (client, server) = upgraded_pair();
    let (set, copy) = (watching(&server, EPOLLIN), server.dup().expect("dup"));
    client.deliver(&server, "unread");
    drop(server);
    expect_event(&set, EPOLLIN);
    copy.take("unread");
    expect_silence(&set);
    client.put("!");
    expect_event(&set, EPOLLIN);
}

#[scenario]
fn a_client_waits_in_epoll_for_a_server_without_the_library() {
    let mut program = this_program();
    program.env_remove("LD_PRELOAD").arg(ECHO_SERVER);
    let mut server = program.stdout(Stdio::piped()).spawn().expect("the server");
    let mut output = BufReader::new(server.stdout.take().expect("a pipe")).lines();
    let address = output.next().expect("a line").expect("text");
    let address = address.parse().expect("an address");
    let client = Fd::socket_for(address, SOCK_STREAM | SOCK_NONBLOCK);
    expect!(client.connect(address), fails(EINPROGRESS));
    let set = watching(&client, EPOLLOUT);
    expect_event(&set, EPOLLOUT);
    expect!(set.modify(&client, EPOLLIN, TOKEN), Ok(()));
    Lane::Tcp.prove_by(&client, || {
        client.put(PING);
        await_input(&set);
        client.take(PING);
    });
    drop(client);
    expect!(server.wait().expect("the server").success(), true);
}
