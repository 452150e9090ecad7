//! Time-outs and non-blocking mode.

use std::io::ErrorKind::*;
use std::io::{Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use super::support::{fill, listen, pair};
use super::{TcpStream, cases};
use crate::harness::process::blocked;
use crate::harness::{BRIEF, eventually, kind, pattern, unless_blocked};

fn time_outs_are_kept_and_cannot_be_zero() {
    let (stream, _peer) = pair();
    let both = || {
        (
            stream.read_timeout().unwrap(),
            stream.write_timeout().unwrap(),
        )
    };
    assert_eq!(both(), (None, None));
    let [zero, three, five] = [0, 3, 5].map(|seconds| Some(Duration::from_secs(seconds)));
    stream.set_read_timeout(three).unwrap();
    stream.try_clone().unwrap().set_write_timeout(five).unwrap();
    assert_eq!(kind(stream.set_read_timeout(zero)), InvalidInput);
    assert_eq!(kind(stream.set_write_timeout(zero)), InvalidInput);
    assert_eq!(both(), (three, five));
    stream.set_read_timeout(None).unwrap();
    assert_eq!(both(), (None, five));
}

fn a_read_times_out_and_the_stream_goes_on() {
    let (mut client, mut server) = pair();
    server.set_read_timeout(Some(5 * BRIEF)).unwrap();
    let start = Instant::now();
    assert_eq!(kind(server.read(&mut [0])), WouldBlock);
    // Load can only lengthen it. The kernel's own may be short by a tick.
    assert!(start.elapsed() >= 4 * BRIEF);
    server
        .set_read_timeout(Some(Duration::from_nanos(1)))
        .unwrap();
    assert_eq!(kind(server.peek(&mut [0])), WouldBlock);

    server.set_read_timeout(Some(Duration::MAX)).unwrap();
    thread::scope(|scope| {
        let reader = blocked(scope, || server.read(&mut [0; 2]));
        client.write_all(b"!").unwrap();
        assert_eq!(reader.join().unwrap().unwrap(), 1);
    });
}

fn a_write_that_times_out_counts_what_it_sent() {
    let (client, server) = pair();
    client.set_write_timeout(Some(BRIEF)).unwrap();
    let sent = fill(&client);
    drop(client);
    assert!(sent > 0);
    assert_eq!(pattern::receive(server), sent);
}

fn a_non_blocking_stream_never_waits() {
    let (client, mut server) = pair();
    client.try_clone().unwrap().set_nonblocking(true).unwrap();
    assert_eq!(kind((&client).read(&mut [0])), WouldBlock);
    assert_eq!(kind(client.peek(&mut [0])), WouldBlock);
    let mut all = vec![0; fill(&client)];
    server.read_exact(&mut all).unwrap();
    pattern::check(0, &all);
    assert_eq!(eventually(|| unless_blocked((&client).write(b"!"))), 1);

    client.set_nonblocking(false).unwrap();
    thread::scope(|scope| {
        let reader = blocked(scope, || (&client).read(&mut [0; 2]));
        server.write_all(b"!").unwrap();
        assert_eq!(reader.join().unwrap().unwrap(), 1);
    });
}

fn a_non_blocking_listener_gives_blocking_streams() {
    let (listener, address) = listen();
    listener.set_nonblocking(true).unwrap();
    assert_eq!(kind(listener.accept()), WouldBlock);
    assert_eq!(kind(listener.incoming().next().unwrap()), WouldBlock);
    let client = TcpStream::connect(address).unwrap();
    let (mut server, _) = eventually(|| unless_blocked(listener.accept()));
    thread::scope(|scope| {
        let reader = blocked(scope, || server.read(&mut [0]));
        drop(client);
        assert_eq!(reader.join().unwrap().unwrap(), 0);
    });
}

cases! {
    always: [],
    others: [
        time_outs_are_kept_and_cannot_be_zero,
        a_read_times_out_and_the_stream_goes_on,
        a_write_that_times_out_counts_what_it_sent,
        a_non_blocking_stream_never_waits,
        a_non_blocking_listener_gives_blocking_streams,
    ],
}
