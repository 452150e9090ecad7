//! What a stream counts.

use std::io::{self, Read, Write};

use rsocket::Counters;

use crate::harness::{on_providers, until};
use crate::support::{fill, pair};

fn summary(counters: Counters) -> [u64; 4] {
    let Counters {
        bytes_written,
        messages_sent,
        bytes_read,
        mapped_bytes_written,
        ..
    } = counters;
    [
        bytes_written,
        messages_sent,
        bytes_read,
        mapped_bytes_written,
    ]
}

fn a_new_stream_has_counted_nothing() {
    let (client, server) = pair();
    assert_eq!(
        [client.counters(), server.counters()],
        [Counters::default(); 2]
    );
}

fn each_way_of_moving_bytes_counts_once() {
    let (mut client, mut server) = pair();
    let _region = server.map(0, 100).unwrap();
    server.write_all(b"m").unwrap();
    client.read_exact(&mut [0]).unwrap();

    client.write_all(b"abc").unwrap();
    client.try_clone().unwrap().write_all(b"de").unwrap();
    assert_eq!(client.write(&[]).unwrap(), 0);
    drop(client.reserve(50).unwrap());
    client.reserve(50).unwrap().commit(4).unwrap();
    assert_eq!(client.write_mapped(0, &[1; 20]).unwrap(), 20);
    assert_eq!(summary(client.counters()), [9, 3, 1, 20]);

    until(|| server.peek(&mut [0; 9]).unwrap() == 9);
    drop(server.borrow_received().unwrap());
    assert_eq!(summary(server.counters()), [1, 1, 0, 0]);
    server.borrow_received().unwrap().unwrap().consume(2);
    server.read_exact(&mut [0; 3]).unwrap();
    assert_eq!(summary(server.counters()), [1, 1, 5, 0]);
}

fn counts_leave_out_refused_bytes_and_outlast_the_connection() {
    let (client, mut server) = pair();
    client.set_nonblocking(true).unwrap();
    let sent = fill(&client) as u64;
    assert_eq!(client.counters().bytes_written, sent);
    drop(client);
    io::copy(&mut server, &mut io::sink()).unwrap();
    assert_eq!(server.counters().bytes_read, sent);
}

on_providers! {
    always: [],
    others: [
        a_new_stream_has_counted_nothing,
        each_way_of_moving_bytes_counts_once,
        counts_leave_out_refused_bytes_and_outlast_the_connection,
    ],
}
