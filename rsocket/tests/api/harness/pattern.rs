//! Bytes that show where in a stream they belong.

use std::io::{Read, Write};

/// The `len` bytes from position `start` on. Their period is no multiple of a ring's size.
pub fn bytes(start: usize, len: usize) -> Vec<u8> {
    const PERIOD: usize = 251;
    let period: Vec<u8> = (start..start + PERIOD.min(len))
        .map(|at| (at % PERIOD) as u8)
        .collect();
    let mut all = period.repeat(len.div_ceil(PERIOD));
    all.truncate(len);
    all
}

#[track_caller]
pub fn check(start: usize, got: &[u8]) {
    let len = got.len();
    assert!(got == bytes(start, len), "wrong bytes in {start}+{len}");
}

/// From 1 to `most`, with small sizes as common as large ones.
pub fn size(turn: usize, most: usize) -> usize {
    let mixed = turn.wrapping_mul(2_654_435_761) >> 7;
    mixed % (most >> (turn % 4 * 4)).max(1) + 1
}

pub fn send(mut sink: impl Write, total: usize) {
    let (mut sent, mut turn) = (0, 0);
    while sent < total {
        let len = size(turn, 100_000).min(total - sent);
        sink.write_all(&bytes(sent, len)).unwrap();
        (sent, turn) = (sent + len, turn + 1);
    }
}

/// Checks everything up to the end of the stream, and returns how much that was.
pub fn receive(mut source: impl Read) -> usize {
    let (mut buffer, mut got, mut turn) = (vec![0; 70_000], 0, 0);
    loop {
        let len = source.read(&mut buffer[..size(turn, 70_000)]).unwrap();
        if len == 0 {
            return got;
        }
        check(got, &buffer[..len]);
        (got, turn) = (got + len, turn + 1);
    }
}
