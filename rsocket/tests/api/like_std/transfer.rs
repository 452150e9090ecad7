//! Reading and writing on one thread.

use std::io::{IoSlice, IoSliceMut, Read, Write};

use super::cases;
use super::support::pair;
use crate::harness::{pattern, scaled, until};

fn references_read_and_write() {
    let (client, server) = pair();
    let mut word = [0; 4];
    for (mut from, mut to) in [(&client, &server), (&server, &client)] {
        from.write_all(b"ping").unwrap();
        from.flush().unwrap();
        to.read_exact(&mut word).unwrap();
        assert_eq!(&std::mem::take(&mut word), b"ping");
    }
}

fn empty_buffers_move_nothing() {
    let (mut client, mut server) = pair();
    assert_eq!(client.write(&[]).unwrap(), 0);
    assert_eq!(client.write_vectored(&[]).unwrap(), 0);
    assert_eq!(client.write_vectored(&[IoSlice::new(&[])]).unwrap(), 0);
    client.write_all(b"x").unwrap();
    assert_eq!(server.read(&mut []).unwrap(), 0);
    assert_eq!(server.peek(&mut []).unwrap(), 0);
    assert_eq!(server.read_vectored(&mut []).unwrap(), 0);
    assert_eq!(server.read(&mut [0; 2]).unwrap(), 1);
}

fn vectors_are_gathered_and_scattered_past_empty_parts() {
    let (mut client, mut server) = pair();
    let parts = [&b""[..], b"ab", b"", b"cdefg", b""].map(IoSlice::new);
    assert_eq!(client.write_vectored(&parts).unwrap(), 7);
    until(|| server.peek(&mut [0; 8]).unwrap() == 7);
    let (mut first, mut second) = ([0; 3], [b'.'; 6]);
    let mut parts = [&mut [][..], &mut first, &mut [], &mut second].map(IoSliceMut::new);
    assert_eq!(server.read_vectored(&mut parts).unwrap(), 7);
    assert_eq!((&first, &second), (b"abc", b"defg.."));
}

fn long_vectors_keep_their_order() {
    let (mut client, mut server) = pair();
    let (mut at, mut buffer) = (0, vec![0; 40_000]);
    for turn in 0..scaled(200, 40) {
        let data = pattern::bytes(at, 40_000 - turn);
        let part = 40 + pattern::size(turn, 9000);
        let parts: Vec<_> = data.chunks(part).map(IoSlice::new).collect();
        assert_eq!(client.write_vectored(&parts).unwrap(), data.len());
        let end = at + data.len();
        while at < end {
            let mut parts: Vec<_> = buffer.chunks_mut(part + 7).map(IoSliceMut::new).collect();
            let len = server.read_vectored(&mut parts).unwrap();
            pattern::check(at, &buffer[..len]);
            at += len;
        }
    }
}

fn a_peek_leaves_its_bytes_and_sees_later_ones() {
    let (mut client, mut server) = pair();
    let mut seen = [0; 8];
    client.write_all(b"abc").unwrap();
    for _ in 0..2 {
        assert_eq!(server.peek(&mut seen[..2]).unwrap(), 2);
        assert_eq!(&seen[..2], b"ab");
    }
    client.write_all(b"def").unwrap();
    until(|| server.peek(&mut seen).unwrap() == 6);
    assert_eq!(&seen[..6], b"abcdef");
    drop(client);
    assert_eq!(server.read(&mut seen).unwrap(), 6);
    assert_eq!(server.peek(&mut seen).unwrap(), 0);
}

fn thousands_of_small_writes_need_no_reader() {
    let (mut client, server) = pair();
    let count = scaled(10_000, 3000);
    for turn in 0..count {
        client.write_all(&pattern::bytes(3 * turn, 3)).unwrap();
    }
    drop(client);
    assert_eq!(pattern::receive(server), 3 * count);
}

fn clones_share_one_stream_which_closes_with_the_last() {
    let (mut client, mut server) = pair();
    let mut clone = client.try_clone().unwrap();
    client.write_all(b"a").unwrap();
    clone.write_all(b"b").unwrap();
    drop(client);
    clone.write_all(b"c").unwrap();
    drop(clone);
    let mut first = [0];
    server.try_clone().unwrap().read_exact(&mut first).unwrap();
    let mut rest = String::new();
    server.read_to_string(&mut rest).unwrap();
    assert_eq!((&first, rest.as_str()), (b"a", "bc"));
}

cases! {
    always: [],
    others: [
        references_read_and_write,
        empty_buffers_move_nothing,
        vectors_are_gathered_and_scattered_past_empty_parts,
        long_vectors_keep_their_order,
        a_peek_leaves_its_bytes_and_sees_later_ones,
        thousands_of_small_writes_need_no_reader,
        clones_share_one_stream_which_closes_with_the_last,
    ],
}
