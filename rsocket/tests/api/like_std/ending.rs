//! Shutting down, closing and resetting.

use std::io::ErrorKind::*;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::thread;

use super::support::{fill, pair};
use super::{TcpStream, cases};
use crate::harness::process::blocked;
use crate::harness::{eventually, kind, pattern, scaled, until};

fn write_for_ever(mut stream: &TcpStream) -> io::Result<()> {
    let bytes = vec![0; 1 << 20];
    loop {
        stream.write_all(&bytes)?;
    }
}

fn shutting_down_writing_leaves_the_other_way_open() {
    let (mut client, mut server) = pair();
    client.write_all(b"question").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(kind(client.write(b"more")), BrokenPipe);
    assert_eq!(io::read_to_string(&server).unwrap(), "question");
    assert_eq!(server.read(&mut [0]).unwrap(), 0);
    server.write_all(b"answer").unwrap();
    drop(server);
    assert_eq!(io::read_to_string(&client).unwrap(), "answer");
}

fn shutting_down_reading_keeps_what_has_come_and_the_other_way() {
    let (mut client, mut server) = pair();
    client.write_all(b"early").unwrap();
    until(|| server.peek(&mut [0; 5]).unwrap() == 5);
    server.shutdown(Shutdown::Read).unwrap();
    assert_eq!(io::read_to_string(&server).unwrap(), "early");
    server.write_all(b"still").unwrap();
    drop(server);
    assert_eq!(io::read_to_string(&client).unwrap(), "still");
}

fn a_stream_shut_both_ways_keeps_its_peer() {
    let (mut client, server) = pair();
    client.write_all(b"last").unwrap();
    client.shutdown(Shutdown::Both).unwrap();
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
    assert_eq!(kind(client.write(b"more")), BrokenPipe);
    assert_eq!(io::read_to_string(&server).unwrap(), "last");
    for how in [Shutdown::Read, Shutdown::Write, Shutdown::Both] {
        client.shutdown(how).unwrap();
    }
    assert_eq!(client.peer_addr().unwrap(), server.local_addr().unwrap());
    assert_eq!(server.peer_addr().unwrap(), client.local_addr().unwrap());
}

fn a_shutdown_needs_no_room() {
    let (client, server) = pair();
    client.set_nonblocking(true).unwrap();
    let sent = fill(&client);
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(pattern::receive(&server), sent);
}

fn either_ends_shutdown_wakes_every_reader() {
    use Shutdown::*;
    for (is_own, how) in [(true, Read), (true, Both), (false, Write), (false, Both)] {
        let (stream, peer) = pair();
        thread::scope(|scope| {
            let readers = [(); 2].map(|()| blocked(scope, || stream.peek(&mut [0])));
            let shut = if is_own { &stream } else { &peer };
            shut.shutdown(how).unwrap();
            for reader in readers {
                assert_eq!(reader.join().unwrap().unwrap(), 0);
            }
        });
    }
}

fn a_shutdown_wakes_every_writer() {
    for how in [Shutdown::Write, Shutdown::Both] {
        let (stream, _peer) = pair();
        thread::scope(|scope| {
            let writers = [(); 2].map(|()| blocked(scope, || write_for_ever(&stream)));
            stream.shutdown(how).unwrap();
            for writer in writers {
                assert_eq!(kind(writer.join().unwrap()), BrokenPipe);
            }
        });
    }
}

fn a_drop_delivers_every_byte_first() {
    let (client, server) = pair();
    client.set_nonblocking(true).unwrap();
    let sent = fill(&client);
    drop(client);
    assert_eq!(pattern::receive(&server), sent);
    assert_eq!(
        eventually(|| (&server).write(b"!").err()).kind(),
        BrokenPipe
    );
}

fn the_first_write_after_the_peers_drop_succeeds() {
    let (mut client, server) = pair();
    drop(server);
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
    assert_eq!(client.write(b"lost").unwrap(), 4);
    assert_eq!(
        eventually(|| client.take_error().unwrap()).kind(),
        BrokenPipe
    );
    assert_eq!(kind(client.write(b"!")), BrokenPipe);
}

fn tiny_writes_to_an_idle_reader_all_come_before_the_end() {
    let ((mut client, server), total) = (pair(), scaled(20_000, 2000));
    for byte in pattern::bytes(0, total) {
        client.write_all(&[byte]).unwrap();
    }
    drop(client);
    assert_eq!(pattern::receive(&server), total);
}

fn a_drop_with_unread_bytes_resets_once() {
    let (mut client, server) = pair();
    client.write_all(b"unread").unwrap();
    server.peek(&mut [0]).unwrap();
    drop(server);
    let error = client.read(&mut [0]).unwrap_err();
    assert_eq!(error.kind(), ConnectionReset);
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
    assert_eq!(kind(client.write(b"!")), BrokenPipe);
    assert_eq!(kind(client.peer_addr()), NotConnected);
    assert_eq!(kind(client.shutdown(Shutdown::Both)), NotConnected);
    assert!(client.local_addr().is_ok());
}

fn take_error_takes_a_reset() {
    let (mut client, server) = pair();
    client.write_all(b"unread").unwrap();
    server.peek(&mut [0]).unwrap();
    drop(server);
    let error = eventually(|| client.take_error().unwrap());
    assert_eq!(error.kind(), ConnectionReset);
    assert!(client.take_error().unwrap().is_none());
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
}

fn a_reset_wakes_a_writer() {
    let (client, server) = pair();
    thread::scope(|scope| {
        let writer = blocked(scope, || write_for_ever(&client));
        server.peek(&mut [0]).unwrap();
        drop(server);
        assert_eq!(kind(writer.join().unwrap()), ConnectionReset);
    });
}

fn a_stream_that_both_ends_have_shut_is_no_longer_connected() {
    let (mut client, server) = pair();
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(pattern::receive(&server), 0);
    pattern::send(&server, 1000);
    drop(server);
    assert_eq!(
        eventually(|| client.shutdown(Shutdown::Write).err()).kind(),
        NotConnected
    );
    assert_eq!(kind(client.peer_addr()), NotConnected);
    assert_eq!(pattern::receive(&client), 1000);
    assert_eq!(kind(client.write(b"!")), BrokenPipe);
}

fn ends_that_close_at_once_both_get_every_byte() {
    for turn in 0..scaled(100, 6) {
        let total = pattern::size(turn, 30_000);
        thread::scope(|scope| {
            for mut stream in <[TcpStream; 2]>::from(pair()) {
                scope.spawn(move || {
                    stream.write_all(&pattern::bytes(0, total)).unwrap();
                    assert_eq!(pattern::receive((&stream).take(total as u64)), total);
                    if turn % 2 == 0 {
                        stream.shutdown(Shutdown::Both).unwrap();
                    }
                });
            }
        });
    }
}

cases! {
    always: [a_drop_with_unread_bytes_resets_once],
    others: [
        shutting_down_writing_leaves_the_other_way_open,
        shutting_down_reading_keeps_what_has_come_and_the_other_way,
        a_stream_shut_both_ways_keeps_its_peer,
        a_shutdown_needs_no_room,
        either_ends_shutdown_wakes_every_reader,
        a_shutdown_wakes_every_writer,
        a_drop_delivers_every_byte_first,
        the_first_write_after_the_peers_drop_succeeds,
        tiny_writes_to_an_idle_reader_all_come_before_the_end,
        take_error_takes_a_reset,
        a_reset_wakes_a_writer,
        a_stream_that_both_ends_have_shut_is_no_longer_connected,
        ends_that_close_at_once_both_get_every_byte,
    ],
}
