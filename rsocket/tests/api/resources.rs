//! Descriptors, mappings and threads: how many are used, and that all come back.

use std::fs::{self, File};
use std::io::{Read, Write};

use rsocket::{Interest, Poller, Stream};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::process::{descriptors, has_service, shared_mappings, threads};
use crate::harness::*;
use crate::support::{join, listen, pair, tokens};

/// Uses every part of the API, and ends its streams in each way.
fn exercise(turn: usize) {
    let ((listener, address), poller) = (listen(), Poller::new().unwrap());
    let (mut client, mut server) = join(&listener, address);
    let (_region, _unaccepted) = (server.map(0, 9000).unwrap(), Stream::connect(address));
    Stream::connect(client.local_addr().unwrap()).unwrap_err();
    poller.add(&server, 1, Interest::READABLE).unwrap();
    server.set_read_timeout(Some(BRIEF / 10)).unwrap();
    until(|| server.read(&mut [0]).is_err() && server.counters().sleeps > 0);
    client.write_all(b"!").unwrap();
    assert_eq!(tokens(&poller, None), [1]);
    match turn % 3 {
        0 => server.read_exact(&mut [0]).unwrap(),
        1 => drop(client),
        _ => std::mem::forget(server.borrow_received()),
    }
}

fn nothing_is_left_once_every_socket_is_dropped() {
    let alone = threads();
    let at_rest = || {
        until(|| threads() == alone);
        (descriptors(), shared_mappings())
    };
    exercise(0);
    let before = at_rest();
    (0..scaled(30, 3)).for_each(exercise);
    assert_eq!(at_rest(), before);
}

fn a_listener_and_a_poller_keep_nothing_of_closed_streams() {
    let ((listener, address), poller) = (listen(), Poller::new().unwrap());
    let round = || {
        let (_client, server) = join(&listener, address);
        poller.add(&server, 1, Interest::READABLE).unwrap();
        assert_eq!(tokens(&poller, Some(BRIEF / 4)), []);
    };
    // A thread gets a descriptor of its own when it first sleeps.
    exercise(0);
    round();
    let before = (descriptors(), shared_mappings());
    (0..scaled(30, 5)).for_each(|_| round());
    until(|| descriptors() <= before.0 && shared_mappings() <= before.1);
}

fn one_thread_serves_every_socket_and_takes_no_signal() {
    let alone = threads();
    let _pairs = [(); 4].map(|()| pair());
    until(has_service);
    assert_eq!(threads(), alone + 1);
    let statuses = fs::read_dir("/proc/self/task").unwrap();
    let status = statuses
        .map(|task| fs::read_to_string(task.unwrap().path().join("status")).unwrap())
        .find(|status| status.starts_with("Name:\trsocket\n"))
        .unwrap();
    let mask = status
        .lines()
        .find_map(|line| line.strip_prefix("SigBlk:\t"));
    let mask = u64::from_str_radix(mask.unwrap(), 16).unwrap();
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGCHLD, libc::SIGRTMAX()] {
        assert_ne!(mask & 1 << (signal - 1), 0, "{signal}");
    }
}

fn a_lack_of_descriptors_fails_calls_and_passes() {
    let (listener, address) = listen();
    let (mut client, mut server) = join(&listener, address);
    listener.set_nonblocking(true).unwrap();
    let current = Some(descriptors() as u64 + 100);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current,
            ..getrlimit(Resource::Nofile)
        },
    )
    .unwrap();
    let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();

    let error = Stream::connect(address).unwrap_err();
    assert!(error.to_string().contains("Too many open files"), "{error}");
    std::thread::scope(|scope| {
        // A new thread cannot even get the descriptor that it would be woken by.
        let reader = scope.spawn(|| server.read(&mut [0]).unwrap());
        std::thread::sleep(BRIEF);
        client.write_all(b"!").unwrap();
        assert_eq!(reader.join().unwrap(), 1);
    });
    // Each step of connecting runs short in turn, at one end or the other.
    let client = eventually(|| {
        hoard.pop().unwrap();
        let _ = listener.take_error();
        Stream::connect_timeout(&address, 10 * BRIEF).ok()
    });
    drop(hoard);
    let caller = client.proven().local_addr().unwrap();
    until(|| listener.accept().is_ok_and(|(_, peer)| peer == caller));
}

on_providers! {
    always: [],
    others: [
        nothing_is_left_once_every_socket_is_dropped,
        a_listener_and_a_poller_keep_nothing_of_closed_streams,
        one_thread_serves_every_socket_and_takes_no_signal,
        a_lack_of_descriptors_fails_calls_and_passes,
    ],
}
