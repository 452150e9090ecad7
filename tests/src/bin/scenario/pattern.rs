//! Seeded random choices, and streams of bytes in which any loss, repeat or swap shows.

use std::ops::Range;
use std::sync::LazyLock;

use rsocket_tests::{Random, number_setting};

use crate::connection::through_nic;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// The most that one call sends or receives.
pub const LARGEST_PIECE: usize = 128 * KIB;

/// Prime, so that a slip by any number of ring lengths changes the bytes.
const PERIOD: usize = 1_048_573;

const RUN: usize = 251;

/// Random runs from a small pool, since every process makes this and the tests are not optimised.
static TABLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = Random(0);
    let mut pool = Vec::new();
    while pool.len() < 32 * KIB {
        pool.extend_from_slice(&random.word().to_le_bytes());
    }
    let mut table = Vec::with_capacity(2 * PERIOD);
    while table.len() < PERIOD {
        table.extend_from_slice(&pool[random.below(pool.len() - RUN)..][..RUN]);
    }
    table.truncate(PERIOD);
    table.extend_from_within(..);
    table
});

/// The bytes at `offset` of the endless pattern, up to about a mebibyte of them.
pub fn pattern(offset: usize, length: usize) -> &'static [u8] {
    &TABLE[offset % PERIOD..][..length]
}

pub fn seeds() -> Range<u64> {
    match number_setting("TEST_SEED") {
        Some(seed) => seed..seed + 1,
        None if through_nic() => 0..1,
        None => 0..rsocket_tests::seeds(),
    }
}

/// From one byte to the largest piece, with every order of magnitude as likely.
pub fn piece_size(random: &mut Random) -> usize {
    let limit = LARGEST_PIECE >> random.below(LARGEST_PIECE.ilog2() as usize + 1);
    1 + random.below(limit)
}
