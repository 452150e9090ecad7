//! An endless stream of bytes in which any loss, repeat or swap shows.

use std::sync::LazyLock;

/// Prime, so that a slip by any number of ring lengths changes the bytes.
pub const PERIOD: usize = 16_381;

static TABLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let next = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    let states = std::iter::successors(Some(1), next).take(PERIOD);
    states.map(|state| (state >> 24) as u8).collect()
});

pub fn pattern(offset: usize, length: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(length);
    while bytes.len() < length {
        let rest = &TABLE[(offset + bytes.len()) % PERIOD..];
        bytes.extend_from_slice(&rest[..rest.len().min(length - bytes.len())]);
    }
    bytes
}

#[track_caller]
pub fn check(offset: usize, received: &[u8]) {
    let sent = pattern(offset, received.len());
    if received != sent {
        let right = sent.iter().zip(received).take_while(|(a, b)| a == b);
        panic!("wrong bytes after {} of {}", right.count(), sent.len());
    }
}
