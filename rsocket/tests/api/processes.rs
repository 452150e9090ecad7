//! Peers that are killed or exit, and children of a fork.
#![allow(unsafe_code)]

use std::io::ErrorKind::*;
use std::io::{self, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, Stdio, exit};
use std::thread;

use rsocket::{Interest, Listener, Poller, Stream};

use crate::harness::process::{Peer, blocked, called_to, limit_time};
use crate::harness::*;
use crate::support::{assert_names, contents, join, listen, pair, tokens};

/// In the first process, starts a peer and accepts its call. In the peer, plays `part` and exits.
fn with_peer(part: impl FnOnce(&Stream)) -> (Peer, Stream) {
    if let Some(address) = called_to() {
        let stream = Stream::connect(address).unwrap().proven();
        part(&stream);
        exit(0);
    }
    let (listener, address) = listen();
    (Peer::start(address), listener.accept().unwrap().0.proven())
}

fn greet_and_idle(mut stream: &Stream) {
    stream.write_all(b"hi").unwrap();
    loop {
        thread::park();
    }
}

fn a_killed_peer_ends_the_stream_after_its_last_bytes() {
    let (mut peer, mut stream) = with_peer(greet_and_idle);
    stream.read_exact(&mut [0]).unwrap();
    peer.kill();
    eventually(|| stream.map(0, 1).err());
    assert_eq!(stream.read(&mut [0; 2]).unwrap(), 1);
    assert_killed(stream.read(&mut [0]));
    assert_eq!(eventually(|| stream.write(b"!").err()).kind(), BrokenPipe);
}

fn a_killed_peer_wakes_a_reader_a_writer_and_a_poller() {
    let (mut peer, mut stream) = with_peer(greet_and_idle);
    stream.read_exact(&mut [0; 2]).unwrap();
    let poller = Poller::new().unwrap();
    poller.add(&stream, 1, Interest::READABLE).unwrap();
    thread::scope(|scope| {
        let reader = blocked(scope, || stream.peek(&mut [0]));
        let writer = blocked(scope, || io::copy(&mut io::repeat(0), &mut &stream));
        let waiter = blocked(scope, || tokens(&poller, None));
        peer.kill();
        assert_eq!(waiter.join().unwrap(), [1]);
        // Whichever comes first takes the error.
        match (reader.join().unwrap(), kind(writer.join().unwrap())) {
            (Ok(0), ConnectionReset) => {}
            (read, BrokenPipe) => assert_eq!(kind(read), ConnectionReset),
            other => panic!("{other:?}"),
        }
    });
}

fn a_killed_peer_is_noticed_by_one_that_never_waits() {
    let (mut peer, mut stream) = with_peer(greet_and_idle);
    stream.read_exact(&mut [0; 2]).unwrap();
    let clone = stream.try_clone().unwrap();
    clone.set_nonblocking(true).unwrap();
    let room = stream.reserve(100).unwrap();
    peer.kill();
    assert_killed(eventually(|| match clone.peek(&mut [0]) {
        Err(error) if error.kind() == WouldBlock => None,
        read => Some(read),
    }));
    // Its room may have been in the dead peer's ring.
    room.view().write_at(0, &[7; 100]);
    assert_eq!(kind(room.commit(100)), BrokenPipe);
}

fn bytes_written_just_before_an_exit_arrive_and_end_the_stream() {
    let (mut peer, stream) = with_peer(|stream| pattern::send(stream, 400_000));
    assert!(peer.0.wait().unwrap().success());
    assert_eq!(pattern::receive(stream), 400_000);
}

fn an_exit_with_bytes_unread_resets() {
    let (mut peer, mut stream) = with_peer(|stream| _ = stream.peek(&mut [0]).unwrap());
    stream.write_all(b"unread").unwrap();
    assert_eq!(kind(stream.read(&mut [0])), ConnectionReset);
    assert!(peer.0.wait().unwrap().success());
}

fn an_exit_neither_waits_for_a_blocked_thread_nor_fails_its_call() {
    let (mut peer, stream) = with_peer(|stream| {
        thread::scope(|scope| {
            blocked(scope, || {
                let _ = stream.peek(&mut [0]);
                std::process::abort()
            });
            exit(0)
        })
    });
    assert_eq!(pattern::receive(&stream), 0);
    drop(stream);
    assert!(peer.0.wait().unwrap().success());
}

fn a_killed_listener_frees_its_port() {
    if let Some(address) = called_to() {
        let (_listener, own) = listen();
        write!(Stream::connect(address).unwrap(), "{own}").unwrap();
        loop {
            thread::park();
        }
    }
    let (mut peer, stream) = with_peer(|_| unreachable!());
    let address = io::read_to_string(stream).unwrap();
    let mut waiting = Stream::connect(&address).unwrap();
    peer.kill();
    assert_eq!(kind(waiting.read(&mut [0])), ConnectionReset);
    join(&Listener::bind(&address).unwrap(), &address);
}

/// Runs `part` in a forked child, which then exits as a program does.
fn in_child(part: impl FnOnce()) {
    // SAFETY: the child has this thread alone, and only the library's own runs beside it now.
    let child = unsafe { libc::fork() };
    if child == 0 {
        limit_time();
        exit(catch_unwind(AssertUnwindSafe(part)).is_err().into());
    }
    let mut status = -1;
    // SAFETY: it fills a local.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0);
}

fn a_forked_child_is_refused_its_parents_sockets_and_leaves_them_whole() {
    let ((listener, address), poller) = (listen(), Poller::new().unwrap());
    let (mut client, server) = join(&listener, address);
    let region = server.map(0, 2).unwrap();
    region.view().write_at(1, b"p");
    poller.add(&server, 1, Interest::READABLE).unwrap();
    client.write_all(b"a").unwrap();
    let mut all = Some((listener, client, server, poller, region));
    in_child(|| {
        let (listener, mut client, mut server, poller, region) = all.take().unwrap();
        assert_eq!(contents(region.view()), b"\0p");
        assert_names(server.read(&mut [0]), ConnectionAborted, "fork");
        assert_names(client.write(b"x"), ConnectionAborted, "fork");
        assert_names(client.reserve(1), ConnectionAborted, "fork");
        assert_names(listener.accept(), ConnectionAborted, "fork");
        assert_names(
            poller.wait(&mut Vec::new(), None),
            ConnectionAborted,
            "fork",
        );
    });
    in_child(|| ());
    let (listener, mut client, mut server, poller, region) = all.unwrap();
    server.write_all(b"m").unwrap();
    client.read_exact(&mut [0]).unwrap();
    client.write_mapped(0, b"r").unwrap();
    client.write_all(b"b").unwrap();
    drop(client);
    assert_eq!(tokens(&poller, None), [1]);
    assert_eq!(io::read_to_string(server).unwrap(), "ab");
    assert_eq!(contents(region.view()), b"rp");
    join(&listener, address);
}

fn a_forked_child_makes_sockets_of_its_own() {
    let (listener, address) = listen();
    let _busy = join(&listener, address);
    in_child(|| {
        let (client, server) = pair();
        pattern::send(client, 1000);
        assert_eq!(pattern::receive(server), 1000);
        pattern::send(Stream::connect(address).unwrap().proven(), 2000);
    });
    assert_eq!(pattern::receive(listener.accept().unwrap().0), 2000);
}

fn a_started_program_keeps_no_socket_open() {
    let (listener, address) = listen();
    let (client, server) = join(&listener, address);
    let _program = Peer(Command::new("cat").stdin(Stdio::piped()).spawn().unwrap());
    drop((listener, client));
    assert_eq!(pattern::receive(server), 0);
    join(&Listener::bind(address).unwrap(), address);
}

on_providers! {
    always: [bytes_written_just_before_an_exit_arrive_and_end_the_stream],
    others: [
        a_killed_peer_ends_the_stream_after_its_last_bytes,
        a_killed_peer_wakes_a_reader_a_writer_and_a_poller,
        a_killed_peer_is_noticed_by_one_that_never_waits,
        an_exit_with_bytes_unread_resets,
        an_exit_neither_waits_for_a_blocked_thread_nor_fails_its_call,
        a_killed_listener_frees_its_port,
        a_forked_child_is_refused_its_parents_sockets_and_leaves_them_whole,
        a_forked_child_makes_sockets_of_its_own,
        a_started_program_keeps_no_socket_open,
    ],
}
