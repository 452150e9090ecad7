//! Sockets, epoll sets and forks leak no fd, mapping or memory.

use std::fs;

use libc::{EPOLLIN, SOCK_STREAM};
use rsocket_tests::harness::process_info::ProcessInfo;
use rsocket_tests::sys::process::{descriptor_limit, fork, system};
use rsocket_tests::sys::{Epoll, Fd};
use rsocket_tests::wait_until;

use crate::connection::{ANY_PORT, BRIEFLY, Listener, Steps, connect};
use crate::lane::{Lane, round_trip, upgraded_pair};
use crate::stages::scaled;
use crate::steps::MoreSteps;

/// With the library's own, which it leaves out of a listing and not out of a look-up.
pub fn open_descriptors() -> Vec<i32> {
    let table = ProcessInfo(std::process::id()).status("FDSize:") as i32;
    let is_open = |fd: &i32| fs::symlink_metadata(format!("/proc/self/fd/{fd}")).is_ok();
    // The program's are at the bottom of the table, and the library's at the top of its range.
    let top = descriptor_limit().min(table);
    let ends = (0..top).filter(|&fd| fd < 1024 || fd >= top - 1024);
    ends.filter(is_open).collect()
}

#[derive(Debug)]
struct Footprint {
    descriptors: usize,
    mappings: usize,
    private_kib: usize,
}

impl Footprint {
    fn now() -> Self {
        let read = |name| fs::read_to_string(format!("/proc/self/{name}")).expect(name);
        let status = read("status");
        let private = status.lines().find_map(|line| line.strip_prefix("VmData:"));
        let private = private.expect("VmData").trim_end_matches("kB").trim();
        Self {
            descriptors: open_descriptors().len(),
            mappings: read("maps").lines().count(),
            private_kib: private.parse().expect("a number"),
        }
    }

    /// The allocators may add a few mappings and pages of their own.
    fn is_within(&self, earlier: &Self) -> bool {
        self.descriptors <= earlier.descriptors
            && self.mappings <= earlier.mappings + 4
            && self.private_kib <= earlier.private_kib + 512
    }
}

fn leaves_nothing_behind(rounds: usize, round: impl Fn(usize)) {
    (0..9).for_each(&round);
    let before = Footprint::now();
    (0..rounds).for_each(&round);
    // A NIC's resources are released in the background.
    wait_until(
        &format!("{:?} is back to {before:?}", Footprint::now()),
        || Footprint::now().is_within(&before),
    );
}

fn upgrade_and_close_in_some_order(round: usize) {
    let ((client, server), set) = (upgraded_pair(), Epoll::create());
    set.add(&server, EPOLLIN, 0).expect("EPOLL_CTL_ADD");
    client.put("unread");
    set.wait(1, BRIEFLY).expect("epoll_wait");
    let mut all = [client, server, set.0];
    all.rotate_left(round % 3);
}

#[scenario]
fn none_after_ninety_upgraded_connections() {
    leaves_nothing_behind(scaled(90, 9), upgrade_and_close_in_some_order);
}

#[scenario(long)]
fn none_after_three_thousand_upgraded_connections() {
    leaves_nothing_behind(scaled(3000, 9), upgrade_and_close_in_some_order);
}

#[scenario]
fn none_after_ten_thousand_sets_and_sockets() {
    let (client, server) = upgraded_pair();
    let lowest = Fd::pipe().0.number();
    leaves_nothing_behind(scaled(10_000, 300), |round| {
        let (set, socket) = (Epoll::create(), Fd::socket_for(ANY_PORT, SOCK_STREAM));
        assert_eq!(set.0.number(), lowest);
        set.add(&socket, EPOLLIN, 0).expect("EPOLL_CTL_ADD");
        set.add(&server, EPOLLIN, 1).expect("EPOLL_CTL_ADD");
        set.wait(2, 0).expect("epoll_wait");
        let mut both = [set.0, socket];
        both.rotate_left(round % 2);
    });
    Lane::Ring.prove(&client, &server);
}

/// Closes sockets and deletes registrations, beside one that stays and must still be reported.
#[scenario]
fn none_in_a_set_that_nobody_waits_on() {
    let ((client, lasting), set) = (upgraded_pair(), Epoll::create());
    set.add(&lasting, EPOLLIN, 7).expect("EPOLL_CTL_ADD");
    client.deliver(&lasting, "unread");
    leaves_nothing_behind(scaled(1000, 9), |round| {
        let (_client, server) = upgraded_pair();
        set.add(&server, EPOLLIN, 0).expect("EPOLL_CTL_ADD");
        if round % 2 == 0 {
            set.delete(&server).expect("EPOLL_CTL_DEL");
        }
    });
    observe!(set.wait(2, 0).expect("epoll_wait"));
}

#[scenario(long)]
fn none_after_two_hundred_thousand_connections() {
    // An eager library makes a handshake for each one, which costs several times as much.
    let is_eager = std::env::var("RSOCKET_UPGRADE").is_ok_and(|when| when == "eager");
    let connections = scaled(if is_eager { 20_000 } else { 200_000 }, 2000);
    let listener = Listener::open();
    leaves_nothing_behind(connections, |round| {
        let (client, server) = (connect(listener.address), listener.accept());
        if round % (connections / 100) == 0 {
            Lane::Ring.prove(&client, &server);
        }
        round_trip(&client, &server);
        // Ports in TIME_WAIT would run out.
        server.set_linger(0);
        drop(server);
    });
}

#[scenario]
fn none_after_forks_and_programs_that_inherit_unread_bytes() {
    leaves_nothing_behind(20, |round| {
        let (client, server) = upgraded_pair();
        server.keep_across_exec();
        client.deliver(&server, "unread");
        match round % 2 {
            0 => fork(|| ()).join(),
            _ => assert!(system("true").success()),
        }
        server.take("unread");
        [Lane::Ring, Lane::Tcp][round % 2].prove(&client, &server);
    });
}
