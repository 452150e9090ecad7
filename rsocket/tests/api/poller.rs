//! What a poller reports, to one thread.

use std::io::ErrorKind::*;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rsocket::{Interest, Poller, Stream};

use crate::harness::*;
use crate::support::{events, join, listen, pair, pair_from, sleepy, tokens};

const READABLE: Interest = Interest::READABLE;
const WRITABLE: Interest = Interest::WRITABLE;

#[track_caller]
fn assert_quiet(poller: &Poller) {
    for timeout in [Duration::ZERO, BRIEF] {
        let start = Instant::now();
        assert_eq!(events(poller, Some(timeout)), []);
        assert!(start.elapsed() >= timeout);
    }
}

/// Whether its one member is readable, writable, closed for reading and in error.
fn state(poller: &Poller) -> [bool; 4] {
    let [event] = events(poller, None).try_into().unwrap();
    [
        event.is_readable(),
        event.is_writable(),
        event.is_read_closed(),
        event.is_error(),
    ]
}

fn a_stream_is_reported_for_as_long_as_it_is_ready() {
    let ((mut client, mut server), poller) = (pair_from(&sleepy()), Poller::new().unwrap());
    assert_quiet(&poller);
    poller.add(&server, u64::MAX, READABLE).unwrap();
    assert_quiet(&poller);
    client.write_all(b"ab").unwrap();
    for _ in 0..2 {
        assert_eq!(tokens(&poller, None), [u64::MAX]);
        assert_eq!(tokens(&poller, Some(Duration::ZERO)), [u64::MAX]);
        assert_eq!(state(&poller), [true, false, false, false]);
        server.read_exact(&mut [0]).unwrap();
    }
    assert_quiet(&poller);

    poller.modify(&server, 2, READABLE | WRITABLE).unwrap();
    assert_eq!(state(&poller), [false, true, false, false]);
    server.write_all(&[0; 8192]).unwrap();
    assert_quiet(&poller);
    client.read_exact(&mut [0; 8192]).unwrap();
    assert_eq!(tokens(&poller, Some(Duration::MAX)), [2]);
}

fn an_end_and_a_reset_are_reported() {
    let ((mut client, server), poller) = (pair(), Poller::new().unwrap());
    poller.add(&client, 1, READABLE).unwrap();
    assert_quiet(&poller);
    server.shutdown(Shutdown::Write).unwrap();
    assert_eq!(state(&poller), [true, false, true, false]);
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
    drop(client);

    let (mut client, server) = pair();
    poller.add(&client, 1, READABLE).unwrap();
    client.write_all(b"unread").unwrap();
    server.peek(&mut [0]).unwrap();
    assert_quiet(&poller);
    drop(server);
    assert_eq!(state(&poller), [true; 4]);
    assert_eq!(
        client.take_error().unwrap().unwrap().kind(),
        ConnectionReset
    );
    assert_eq!(state(&poller), [true, true, true, false]);
}

fn members_are_added_once_and_leave_when_removed_or_closed() {
    let ((client, _server), (_reader, pipe)) = (pair(), io::pipe().unwrap());
    let (poller, clone) = (Poller::new().unwrap(), client.try_clone().unwrap());
    for _ in 0..2 {
        assert_eq!(kind(poller.modify(&client, 1, WRITABLE)), NotFound);
        assert_eq!(kind(poller.modify(&pipe, 2, WRITABLE)), NotFound);
        assert_eq!(kind(poller.remove(&client)), NotFound);
        assert_eq!(kind(poller.remove(&pipe)), NotFound);
        poller.add(&client, 1, WRITABLE).unwrap();
        poller.add(&pipe, 2, WRITABLE).unwrap();
        assert_eq!(kind(poller.add(&clone, 3, WRITABLE)), AlreadyExists);
        assert_eq!(kind(poller.add(&pipe, 4, WRITABLE)), AlreadyExists);
        assert_eq!(tokens(&poller, None), [1, 2]);
        poller.remove(&clone).unwrap();
        poller.remove(&pipe).unwrap();
        assert_quiet(&poller);
    }
    poller.add(&client, 1, WRITABLE).unwrap();
    poller.add(&pipe, 2, WRITABLE).unwrap();
    drop((client, pipe));
    assert_eq!(tokens(&poller, None), [1]);
    drop(clone);
    assert_quiet(&poller);
}

fn a_descriptor_keeps_its_token_when_its_number_is_used_again() {
    let ((_first_reader, first), (_second_reader, second)) =
        (io::pipe().unwrap(), io::pipe().unwrap());
    let (poller, _duplicate) = (Poller::new().unwrap(), first.try_clone().unwrap());
    let mut number = OwnedFd::from(first);
    poller.add(&number, 1, WRITABLE).unwrap();
    rustix::io::dup2(&second, &mut number).unwrap();
    poller.add(&number, 2, WRITABLE).unwrap();
    assert_eq!(tokens(&poller, None), [1, 2]);
    poller.remove(&number).unwrap();
    assert_eq!(tokens(&poller, None), [1]);
}

fn a_listener_is_readable_while_it_has_a_caller() {
    let ((listener, address), poller) = (listen(), Poller::new().unwrap());
    listener.set_nonblocking(true).unwrap();
    poller.add(&listener, 1, READABLE).unwrap();
    for _ in 0..2 {
        assert_quiet(&poller);
        let _client = Stream::connect(address).unwrap();
        assert_eq!(state(&poller), [true, false, false, false]);
        listener.accept().unwrap().0.proven();
    }
}

fn just_the_ready_ones_of_many_streams_and_pipes_are_reported() {
    let ((listener, address), poller) = (listen(), Poller::new().unwrap());
    let mut ends: Vec<(Box<dyn Write>, Box<dyn Read>)> = Vec::new();
    for _ in 0..scaled(60, 5) {
        let ((client, server), (reader, writer)) = (join(&listener, address), io::pipe().unwrap());
        poller.add(&server, ends.len() as u64, READABLE).unwrap();
        poller
            .add(&reader, ends.len() as u64 + 1, READABLE)
            .unwrap();
        ends.push((Box::new(client), Box::new(server)));
        ends.push((Box::new(writer), Box::new(reader)));
    }
    for step in [7, 1, 3, 2] {
        let chosen: Vec<_> = (0..ends.len() as u64).step_by(step).collect();
        for (writer, _) in ends.iter_mut().step_by(step) {
            writer.write_all(b"!").unwrap();
        }
        until(|| {
            let ready = tokens(&poller, None);
            assert!(ready.iter().all(|token| chosen.contains(token)));
            ready == chosen
        });
        for (_, reader) in ends.iter_mut().step_by(step) {
            reader.read_exact(&mut [0]).unwrap();
        }
        assert_quiet(&poller);
    }
}

fn a_stream_that_is_always_ready_hides_no_other_member() {
    let ((mut client, server), (reader, mut writer)) = (pair(), io::pipe().unwrap());
    let poller = Poller::new().unwrap();
    poller.add(&server, 1, READABLE).unwrap();
    poller.add(&reader, 2, READABLE).unwrap();
    assert_quiet(&poller);
    poller.add(&client, 3, WRITABLE).unwrap();
    assert_eq!(tokens(&poller, None), [3]);
    client.write_all(b"!").unwrap();
    until(|| tokens(&poller, None) == [1, 3]);
    writer.write_all(b"!").unwrap();
    until(|| tokens(&poller, None) == [1, 2, 3]);
}

fn two_pollers_each_report_one_stream() {
    let (mut client, server) = pair();
    let pollers = [(); 2].map(|()| Poller::new().unwrap());
    for poller in &pollers {
        poller.add(&server, 1, READABLE).unwrap();
        assert_quiet(poller);
    }
    process::without_service(|| {
        client.write_all(b"!").unwrap();
        assert_eq!(pollers.map(|poller| tokens(&poller, None)), [[1]; 2]);
    });
}

on_providers! {
    always: [],
    others: [
        a_stream_is_reported_for_as_long_as_it_is_ready,
        an_end_and_a_reset_are_reported,
        members_are_added_once_and_leave_when_removed_or_closed,
        a_descriptor_keeps_its_token_when_its_number_is_used_again,
        a_listener_is_readable_while_it_has_a_caller,
        just_the_ready_ones_of_many_streams_and_pipes_are_reported,
        a_stream_that_is_always_ready_hides_no_other_member,
        two_pollers_each_report_one_stream,
    ],
}
