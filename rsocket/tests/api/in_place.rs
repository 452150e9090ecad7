//! Reserving and committing, borrowing and consuming.

use std::io::ErrorKind::*;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::thread;

use rsocket::{Builder, Stream};

use crate::harness::process::blocked;
use crate::harness::{BRIEF, eventually, kind, on_providers, pattern, scaled, until};
use crate::support::{assert_panics, contents, fill, pair, pair_from, sleepy};

/// Mixes whole, partial and abandoned reservations with plain writes.
fn send_in_place(mut stream: Stream, total: usize) {
    let (mut sent, mut turn) = (0, 0);
    while sent < total {
        let most = pattern::size(turn, 60_000).min(total - sent);
        turn += 1;
        if turn % 5 == 0 {
            sent += stream.write(&pattern::bytes(sent, most)).unwrap();
            continue;
        }
        let room = stream.reserve(most).unwrap();
        let len = room.view().len();
        assert!((1..=most).contains(&len));
        room.view().write_at(0, &pattern::bytes(sent, len));
        if let Some(&used) = [len, len / 2].get(turn % 3) {
            room.commit(used).unwrap();
            sent += used;
        }
    }
}

fn receive_in_place(mut stream: Stream) -> usize {
    let (mut got, mut turn) = (0, 0);
    while let Some(loan) = stream.borrow_received().unwrap() {
        let len = loan.view().len();
        assert!(len > 0);
        pattern::check(got, &contents(loan.view()));
        turn += 1;
        if let Some(&used) = [len, len / 2].get(turn % 3) {
            loan.consume(used);
            got += used;
        }
    }
    got
}

fn loans_carry_a_stream_round_rings_of_any_size() {
    for (ring, total) in [(5000, 100_000), (300_000, scaled(8 << 20, 700_000))] {
        let (client, server) = pair_from(&Builder::new().receive_ring(ring).send_buffer(1));
        thread::scope(|scope| {
            scope.spawn(|| send_in_place(client, total));
            assert_eq!(receive_in_place(server), total);
        });
    }
}

fn loans_wait_as_the_mode_and_time_outs_say() {
    let (mut client, mut server) = pair_from(&sleepy());
    server.set_read_timeout(Some(BRIEF)).unwrap();
    assert_eq!(kind(server.borrow_received()), WouldBlock);
    let nothing = client.reserve(0).unwrap();
    assert!(nothing.view().is_empty());
    nothing.commit(0).unwrap();

    client.write_all(&[0; 8192]).unwrap();
    client.set_nonblocking(true).unwrap();
    assert_eq!(kind(client.reserve(1)), WouldBlock);
    client.set_nonblocking(false).unwrap();
    server.set_read_timeout(None).unwrap();
    thread::scope(|scope| {
        let waiter = blocked(scope, || client.reserve(usize::MAX).unwrap().view().len());
        server.read_exact(&mut [0; 8192]).unwrap();
        assert!(waiter.join().unwrap() > 0);
    });
}

fn clones_wait_for_a_loan_to_end() {
    let (mut client, mut server) = pair();
    let (writing, reading) = (client.try_clone().unwrap(), server.try_clone().unwrap());
    thread::scope(|scope| {
        let room = client.reserve(2).unwrap();
        let writer = blocked(scope, || (&writing).write(b"c").unwrap());
        room.view().write_at(0, b"ab");
        room.commit(2).unwrap();
        writer.join().unwrap();
        writing.shutdown(Shutdown::Write).unwrap();

        let loan = server.borrow_received().unwrap().unwrap();
        let reader = blocked(scope, || io::read_to_string(&reading).unwrap());
        loan.consume(1);
        assert_eq!(reader.join().unwrap(), "bc");
    });
}

fn a_clone_sleeps_through_a_loan_on_a_stream_that_is_reset() {
    let (mut client, mut server) = pair();
    let reading = server.try_clone().unwrap();
    client.write_all(b"a").unwrap();
    server.write_all(b"unread").unwrap();
    client.peek(&mut [0]).unwrap();
    thread::scope(|scope| {
        let loan = server.borrow_received().unwrap().unwrap();
        drop(client);
        until(|| reading.peer_addr().is_err());
        let reader = blocked(scope, || kind((&reading).read(&mut [0])));
        loan.consume(1);
        assert_eq!(reader.join().unwrap(), ConnectionReset);
    });
}

fn a_reservation_is_not_disturbed_by_grants_and_mappings() {
    let (mut client, server) = pair_from(&sleepy());
    let clone = client.try_clone().unwrap();
    let room = client.reserve(1000).unwrap();
    room.view().write_at(0, &pattern::bytes(0, 1000));
    let _region = clone.map(0, 100).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| pattern::send(&server, 100_000));
        assert_eq!(pattern::receive((&clone).take(100_000)), 100_000);
    });
    room.commit(1000).unwrap();
    drop((client, clone));
    assert_eq!(pattern::receive(server), 1000);
}

fn lent_bytes_are_not_overwritten_by_a_peer_that_goes_on() {
    let (client, mut server) = pair_from(&sleepy());
    client.set_write_timeout(Some(BRIEF)).unwrap();
    pattern::send(&client, 100);
    until(|| server.peek(&mut [0; 100]).unwrap() == 100);
    let loan = server.borrow_received().unwrap().unwrap();
    assert!(fill(&client) <= 8192 - 100);
    assert_eq!(contents(loan.view()), pattern::bytes(0, 100));
}

fn a_reservation_outlives_either_ends_leaving_and_cannot_be_committed() {
    for own in [Some(Shutdown::Write), Some(Shutdown::Both), None] {
        let (mut client, server) = pair();
        let clone = client.try_clone().unwrap();
        let room = client.reserve(100).unwrap();
        if let Some(how) = own {
            clone.shutdown(how).unwrap();
            assert_eq!(pattern::receive(&server), 0);
        }
        drop(server);
        assert_eq!(clone.peek(&mut [0]).unwrap(), 0);
        eventually(|| clone.map(0, 1).err());
        room.view().write_at(0, &[7; 100]);
        assert_eq!(contents(room.view()), [7; 100]);
        assert_eq!(kind(room.commit(100)), BrokenPipe);
        assert_eq!(kind(client.reserve(1)), BrokenPipe);
    }
}

fn lent_bytes_outlive_either_ends_leaving() {
    for is_own in [true, false] {
        let (mut client, mut server) = pair();
        client.write_all(b"abc").unwrap();
        let clone = server.try_clone().unwrap();
        let loan = server.borrow_received().unwrap().unwrap();
        if is_own {
            clone.shutdown(Shutdown::Both).unwrap();
        }
        drop(client);
        eventually(|| clone.map(0, 1).err());
        assert_eq!(contents(loan.view()), b"abc");
        loan.consume(1);
        assert_eq!(io::read_to_string(clone).unwrap(), "bc");
        assert!(server.borrow_received().unwrap().is_none());
    }
}

fn using_more_than_was_lent_panics_and_moves_nothing() {
    let (mut client, mut server) = pair();
    assert_panics("4 bytes were committed, and 3", || {
        client.reserve(3).unwrap().commit(4)
    });
    client.write_all(b"ab").unwrap();
    drop(client);
    let loan = server.borrow_received().unwrap().unwrap();
    assert_panics("3 bytes were consumed, and 2", || loan.consume(3));
    assert_eq!(io::read_to_string(server).unwrap(), "ab");
}

fn a_forgotten_loan_does_not_keep_its_stream_open() {
    let (mut client, server) = pair();
    std::mem::forget(client.reserve(3).unwrap());
    drop(client);
    assert_eq!(pattern::receive(server), 0);
}

on_providers! {
    always: [loans_carry_a_stream_round_rings_of_any_size],
    others: [
        loans_wait_as_the_mode_and_time_outs_say,
        clones_wait_for_a_loan_to_end,
        a_clone_sleeps_through_a_loan_on_a_stream_that_is_reset,
        a_reservation_is_not_disturbed_by_grants_and_mappings,
        lent_bytes_are_not_overwritten_by_a_peer_that_goes_on,
        a_reservation_outlives_either_ends_leaving_and_cannot_be_committed,
        lent_bytes_outlive_either_ends_leaving,
        using_more_than_was_lent_panics_and_moves_nothing,
        a_forgotten_loan_does_not_keep_its_stream_open,
    ],
}
