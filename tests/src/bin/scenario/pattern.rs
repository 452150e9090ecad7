//! Seeded random choices, and streams of bytes in which any loss, repeat or swap shows.

use crate::connection::through_card;
use std::ops::Range;
use std::sync::LazyLock;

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
    let setting = |name| {
        let value = std::env::var(name).ok()?;
        Some(
            value
                .parse()
                .unwrap_or_else(|_| panic!("{name}={value} is not a number")),
        )
    };
    match setting("TEST_SEED") {
        Some(seed) => seed..seed + 1,
        None if through_card() => 0..1,
        None => 0..setting("TEST_SEEDS").unwrap_or(2),
    }
}

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.word() as usize % limit
    }

    pub fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// From one byte to the largest piece, with every order of magnitude as likely.
    pub fn piece_size(&mut self) -> usize {
        let limit = LARGEST_PIECE >> self.below(LARGEST_PIECE.ilog2() as usize + 1);
        1 + self.below(limit)
    }
}
