//! Epoll sets that reach another process, by `fork`, `exec` or a Unix socket.

use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{EEXIST, ENOENT, EPOLLET, EPOLLIN, EPOLLOUT};
use rsocket_tests::sys::family::{adopt_orphans, daemon, outlive_all_children};
use rsocket_tests::sys::process::{fork, fork_to_outlive, system};
use rsocket_tests::sys::{Epoll, Fd};

use super::epoll::{TOKEN, expect_event, expect_silence, watching};
use crate::connection::{SOON, Steps};
use crate::lane::{Lane, PING, prove_input_on_tcp, round_trip, upgraded_pair};
use crate::partner::{Partner, close_inherited, with_echoing_peer};
use crate::transcript::fails;

/// Proves the lane of a connection whose far end echoes, with a wait on each of `sets` for every reply.
#[track_caller]
fn prove_through(lane: Lane, socket: &Fd, sets: &[&Epoll], token: u64) {
    lane.prove_by(socket, || {
        socket.put(PING);
        for set in sets {
            assert_eq!(set.wait(8, SOON), Ok(vec![(token, EPOLLIN)]));
        }
        socket.take(PING);
    });
}

#[scenario]
fn the_parent_goes_on_with_its_sets_after_a_snapshot() {
    with_echoing_peer(|socket| {
        let sets = [EPOLLET, 0].map(|mode| watching(&socket, EPOLLIN | mode));
        for _ in 0..2 {
            prove_through(Lane::Ring, &socket, &sets.each_ref(), TOKEN);
            let snapshot = Partner::idle();
            prove_through(Lane::Tcp, &socket, &sets.each_ref(), TOKEN);
            snapshot.dismiss();
        }
        prove_through(Lane::Ring, &socket, &sets.each_ref(), TOKEN);
    });
}

#[scenario]
fn a_child_holds_up_new_connections_only_until_it_closes_the_set() {
    let set = Epoll::create();
    expect!(set.wait(8, 0), Ok(vec![]));
    let child = Partner::fork(|baton| {
        baton.receive();
        close_inherited(&set.0);
        baton.lend();
    });
    let (client, server) = upgraded_pair();
    set.add(&server, EPOLLIN, TOKEN).expect("EPOLL_CTL_ADD");
    prove_input_on_tcp(&server, || round_trip(&client, &server));
    child.baton.lend();
    Lane::Ring.prove(&client, &server);
    client.put("!");
    expect_event(&set, EPOLLIN);
    child.dismiss();
}

#[scenario]
fn a_child_makes_a_set_of_its_own() {
    for closes_inherited in [true, false] {
        with_echoing_peer(|socket| {
            let set = watching(&socket, EPOLLIN);
            prove_through(Lane::Ring, &socket, &[&set], TOKEN);
            let child = Partner::fork(|baton| {
                if closes_inherited {
                    close_inherited(&set.0);
                }
                baton.receive();
                prove_through(Lane::Ring, &socket, &[&watching(&socket, EPOLLIN)], TOKEN);
            });
            expect!(set.delete(&socket), Ok(()));
            drop(socket);
            expect_silence(&set);
            child.dismiss();
        });
    }
}

#[scenario]
fn a_daemon_goes_on_with_the_inherited_set() {
    adopt_orphans();
    let _parent = fork_to_outlive(|| {
        let (client, server) = upgraded_pair();
        let set = watching(&server, EPOLLIN);
        expect!(set.wait(8, 0), Ok(vec![]));
        client.deliver(&server, "unread");
        daemon();
        expect_event(&set, EPOLLIN);
        server.take("unread");
        Lane::Ring.prove_by(&server, || {
            client.put(PING);
            assert_eq!(set.wait(8, SOON), Ok(vec![(TOKEN, EPOLLIN)]));
            server.take(PING);
            server.put(PING);
            client.take(PING);
        });
    });
    outlive_all_children();
}

#[scenario]
fn a_childs_changes_hold_after_it_has_gone() {
    with_echoing_peer(|socket| {
        let set = watching(&socket, EPOLLOUT);
        expect_event(&set, EPOLLOUT);
        fork(|| set.modify(&socket, EPOLLIN, 1).expect("EPOLL_CTL_MOD")).join();
        prove_through(Lane::Ring, &socket, &[&set], 1);

        fork(|| set.delete(&socket).expect("EPOLL_CTL_DEL")).join();
        Lane::Ring.prove_with_echo(&socket);
        expect!(set.modify(&socket, EPOLLOUT, 2), fails(ENOENT));

        fork(|| set.add(&socket, EPOLLIN, 3).expect("EPOLL_CTL_ADD")).join();
        prove_through(Lane::Ring, &socket, &[&set], 3);
        expect!(set.add(&socket, EPOLLIN, 4), fails(EEXIST));
    });
}

#[scenario]
fn two_processes_that_wait_on_one_set_both_hear() {
    let set = Epoll::create();
    let other = Partner::fork(|baton| {
        expect!(set.wait(8, 0), Ok(vec![]));
        baton.lend();
        expect_event(&set, EPOLLIN);
        baton.lend();
    });
    other.baton.receive();
    let (client, server) = upgraded_pair();
    set.add(&server, EPOLLIN, TOKEN).expect("EPOLL_CTL_ADD");
    client.put("!");
    other.baton.lend();
    expect_event(&set, EPOLLIN);
    server.take("!");
    prove_input_on_tcp(&server, || round_trip(&client, &server));
    other.dismiss();
    Lane::Ring.prove(&client, &server);
}

#[scenario]
fn a_set_that_crosses_a_unix_socket_reports_unread_bytes_and_later_ones() {
    let receiver = Partner::fork(|baton| {
        let set = Epoll(baton.0.recv_descriptor().expect("the set"));
        expect_event(&set, EPOLLIN);
        baton.lend();
        expect_silence(&set);
        baton.lend();
        expect_event(&set, EPOLLIN);
    });
    let (client, server) = upgraded_pair();
    let set = watching(&server, EPOLLIN);
    client.deliver(&server, "unread");
    receiver.baton.0.send_descriptor(&set.0).expect("sendmsg");
    receiver.baton.receive();
    server.take("unread");
    receiver.baton.lend();
    client.put("!");
    receiver.dismiss();
}

#[scenario]
fn a_set_that_we_did_not_see_made_holds_a_set_of_ours() {
    let (left, right) = Fd::unix_pair();
    let outer = Epoll(
        left.pass_descriptor(&Epoll::create().0, &right)
            .expect("the set"),
    );
    let (client, server) = upgraded_pair();
    let inner = watching(&server, EPOLLIN);
    expect!(outer.add(&inner.0, EPOLLIN, TOKEN), Ok(()));
    expect_silence(&outer);
    client.put("!");
    expect_event(&outer, EPOLLIN);
    server.take("!");
    prove_input_on_tcp(&server, || crate::lane::round_trip(&client, &server));
}

#[scenario]
fn the_parent_goes_on_with_a_set_that_a_program_has_inherited() {
    with_echoing_peer(|socket| {
        let set = watching(&socket, EPOLLIN);
        set.0.keep_across_exec();
        expect!(system("true").success(), true);
        prove_input_on_tcp(&socket, || {
            socket.put(PING);
            assert_eq!(set.wait(8, SOON), Ok(vec![(TOKEN, EPOLLIN)]));
            socket.take(PING);
        });
    });
}

#[scenario]
fn a_new_program_finds_the_unread_bytes_through_the_inherited_set() {
    fork(|| {
        let (client, server) = upgraded_pair();
        let set = watching(&server, EPOLLIN);
        client.deliver(&server, "unread\n");
        [&set.0, &client, &server].into_iter().for_each(Fd::keep_across_exec);
        // With a time-out of zero, `read` only polls.
        let (set, server) = (set.0.number(), server.number());
        let script = format!(
            "until read -t 0 <&{set}; do sleep 0.01; done; read -r line <&{server}; echo $line; ! read -t 0 <&{set}"
        );
        panic!("exec failed: {}", Command::new("bash").args(["-c", &script]).exec());
    })
    .join();
}

#[scenario]
fn the_parent_hears_of_unread_bytes_that_its_child_registered() {
    let ((client, server), set) = (upgraded_pair(), Epoll::create());
    client.deliver(&server, "unread");
    fork(|| set.add(&server, EPOLLIN, TOKEN).expect("EPOLL_CTL_ADD")).join();
    expect_event(&set, EPOLLIN);
    server.take("unread");
    expect_silence(&set);
    client.put("!");
    expect_event(&set, EPOLLIN);
}

#[scenario]
fn a_childs_registration_follows_its_socket_to_a_stream() {
    let (client, server) = upgraded_pair();
    let set = watching(&server, EPOLLIN);
    expect!(set.wait(8, 0), Ok(vec![]));
    client.deliver(&server, "unread\n");
    fork(|| {
        let stream = Fd::inherited(server.number()).fdopen();
        expect_event(&set, EPOLLIN);
        expect!(stream.fgets(), Some("unread\n".into()));
        expect_silence(&set);
        std::mem::forget(stream);
    })
    .join();
    client.put("!");
    expect_event(&set, EPOLLIN);
    server.take("!");
    expect_silence(&set);
}
